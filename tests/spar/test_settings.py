from pathlib import Path

import pytest

from spar.errors import BadInput
from spar.settings import Settings


def read(tmp_path, text):
    (tmp_path / "spar.toml").write_text(text, encoding="utf-8")
    return Settings.read(tmp_path / "spar.toml")


def test_the_commented_file_reads_back_as_it_was_written(tmp_path):
    layer = {
        "task": {"env": 'odd"\nname', "env_kwargs": {"a": {"b": [1, 2]}}, "return_range": (0, 1)},
        "requirements": {"context_floors": {"wet road": 0.5}},
    }
    settings = Settings.layered(layer)
    assert read(tmp_path, settings.commented()) == settings


def test_a_secret_is_never_written():
    assert "s3cret" not in Settings.layered({"operator": {"webhook_secret": "s3cret" * 4}}).commented()


def test_the_environment_overrides_one_setting_and_leaves_its_neighbours(tmp_path, monkeypatch):
    monkeypatch.setenv("SPAR_GATE__DELTA", "0.01")
    gate = read(tmp_path, "\ufeff[gate]\ndelta = 0.1\nfloor = 3").gate
    assert (gate.delta, gate.floor) == (0.01, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[gate]\nflor = 1", "gate.flor: there is no such name"),
        ("[gate]\ndelta = 2", "gate.delta"),
        ("[gate]\nfloor = nan", "gate.floor"),
        ("[task]\nreturn_range = [2, 1]", "lower limit"),
        ("[promotion]\nrungs = [0.5]", "end at 1"),
        ("format = 2", "format"),
        ("[gate", "line 1|end of document"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, text)


def test_the_defaults_are_the_safe_ones():
    settings = Settings()
    assert settings.promotion.approval == "operator"
    assert settings.policy.exploration == "none"
    assert "canary" not in settings.stages
    assert settings.server.host == "127.0.0.1"


def test_the_manual_lists_the_settings_as_they_are():
    assert Settings().commented() in Path("docs/settings.md").read_text(encoding="utf-8")
