"""A short run of the benchmark that counts false passes through the real server, controller and workers."""

import pytest

from benchmarks import outside


@pytest.mark.parametrize("source", outside.SOURCES)
def test_a_true_claim_passes_and_false_ones_do_not(source, monkeypatch):
    # With so little risk a false pass is a fault and not bad luck. The window leaves room for a busy machine.
    monkeypatch.setattr(outside, "RISK", 1e-5)
    monkeypatch.setattr(outside, "WINDOW_SECONDS", 2)
    control, *false = outside.measure(source, trials=len(outside.candidates(source)), seed=0)["verdicts"]
    assert control == ("control", "pass")
    assert {name for name, verdict in false if verdict != "pass"} == {own.name for own in outside.candidates(source)}
