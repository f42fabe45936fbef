"""Staged rollouts in a workspace, through the real endpoints."""

import time
from contextlib import ExitStack, closing

import numpy as np
import pytest

from spar.controller import actions
from spar.controller.loop import Controller
from spar.controller.operator.status import status
from spar.controller.rules import promotion
from spar.experience import ExperienceWriter
from tests import rig, tasks

SHOP = {"task": {"return_range": (0, 1), "horizon": 1}, "gate": {"evidence": "canary", "canary_share": 0.5}}


class Shop:
    def __init__(self, workspace, client, clock):
        self.workspace, self.client, self.clock, self.rng = workspace, client, clock, np.random.default_rng(0)
        self.controller = Controller(workspace)

    def minute(self, rates=(0.3, 0.45), count=2000, **columns):
        """Each version has a click rate. Returns the version of each decision."""
        reply = self.client.post("/v1/act/batch", json={"observations": [[1]] * count} | columns).json()
        versions = np.array(reply["versions"])
        values = 1.0 * (self.rng.random(count) < np.array(rates)[np.minimum(versions, 2) - 1])
        self.client.post("/v1/rewards/batch", json={"episode_ids": reply["episode_ids"], "values": values.tolist()})
        self.clock.passes(61)
        return versions

    def settle(self):
        for _ in range(4):
            self.controller.tick()
        time.sleep(0.15)  # for the server to follow the ledger

    def offer(self):
        self.number = rig.offer(self.workspace, tasks.linear(0.9))
        rig.tick_until(self.controller, lambda: self.version.state != "screening")
        time.sleep(0.3)

    @property
    def version(self):
        return rig.version(self.workspace, self.number)

    def until_decided(self, *arguments, **options):
        minutes = []
        while self.version.state == "certifying":
            minutes.append(self.minute(*arguments, **options))
            self.settle()
            assert len(minutes) < 100
        return minutes


@pytest.fixture
def shop(tmp_path, clock):
    with ExitStack() as stack:

        def make(**sections):
            workspace = rig.make_workspace(tmp_path, base=SHOP, **sections)
            made = Shop(workspace, stack.enter_context(rig.served(workspace)), clock)
            stack.callback(made.controller.close)
            return made

        yield make


def test_a_better_canary_climbs_and_passes_with_no_floor_and_no_calibration(shop, tmp_path):
    site = shop(gate={"certifications": 1000})
    site.minute()
    site.offer()
    shares = [(versions == 2).mean() for versions in site.until_decided((0.3, 0.38), count=500)]
    assert (site.version.state, site.version.floor, site.workspace.ledger.state().head.trials) == (
        "awaiting_approval",
        None,
        1,
    )
    assert (shares[0] < 0.1, 0.4 < max(shares) < 0.6) == (True, True)
    assert site.version.margin == pytest.approx(0.015, rel=0.15)
    assert -site.version.margin <= site.version.lift_lower_bound < 0.15
    assert set(site.minute()) == {1}
    rig.spar("export", 2, "--out", tmp_path / "out", "--dir", tmp_path)
    assert rig.spar("verify", tmp_path / "out", "--json").json["lift"] == pytest.approx(site.version.lift)


def test_a_share_that_is_lowered_in_a_trial_counts_at_once(shop):
    site = shop(gate={"canary_share": [0.5]})
    site.minute()
    site.offer()
    rig.edit(site.workspace, gate={"canary_share": 0.02})
    site.settle()
    assert 0 < (site.minute((0.3, 0.3)) == 2).mean() < 0.04


def test_a_worse_canary_stays_small_and_stops_though_it_clears_the_floor(shop):
    site = shop(gate={"floor": 0.1})
    site.minute()
    site.offer()
    versions = np.concatenate(site.until_decided((0.3, 0.15), count=500))
    assert (site.version.state, (versions == 2).mean() < 0.15, (versions == 2).sum() < 1500) == ("failed", True, True)


@pytest.mark.parametrize("evidence", ["canary", "off_policy"])
def test_no_pass_comes_before_the_least_duration_and_no_budget_ends_it(tmp_path, clock, evidence):
    gate = {"evidence": evidence, "canary_share": [0.5], "min_duration": 600, "max_episodes": 3000}
    policy = {"exploration": "epsilon_greedy", "exploration_scale": 0.4}
    workspace = rig.make_workspace(tmp_path, tasks.threshold(5), SHOP, gate=gate, policy=policy)
    with rig.served(workspace) as client, closing((site := Shop(workspace, client, clock)).controller):

        def minute():
            reply = client.post("/v1/act/batch", json={"observations": [[1]] * 2000}).json()
            client.post("/v1/rewards/batch", json={"episode_ids": reply["episode_ids"], "values": reply["actions"]})
            clock.passes(61)

        minute()
        site.number, site.minute = rig.offer(workspace, tasks.threshold(0)), minute
        site.settle()
        assert (len(site.until_decided()), site.version.verdict) == (11, "pass")


def test_units_keep_their_side_on_every_server_for_a_window_and_are_judged_whole(shop):
    site, units = shop(gate={"canary_share": [0.5], "unit_window": 300}), [f"user {at % 400}" for at in range(2000)]
    site.minute(units=units)
    site.offer()
    with rig.served(site.workspace) as other:
        time.sleep(0.3)
        elsewhere = other.post("/v1/act/batch", json={"observations": [[1]] * 400, "units": units[:400]}).json()
        other.post("/v1/rewards/batch", json={"episode_ids": elsewhere["episode_ids"], "values": [0] * 400})
    minutes = site.until_decided(units=units)
    assert all(versions.tolist() == elsewhere["versions"] * 5 for versions in minutes[:4])
    assert 150 < elsewhere["versions"].count(2) < 250
    certificate = site.workspace.ledger.trial(1).result
    assert (certificate.verdict, certificate.per_unit, len(minutes) >= 5) == ("pass", True, True)
    assert certificate.lift == pytest.approx(0.15 * (certificate.claim.split.unit_episodes - 1), rel=0.5)


def test_harm_to_units_stops_a_canary_long_before_their_window_closes(shop, tmp_path):
    site, units = shop(gate={"canary_share": [0.5]}), [f"user {at % 1000}" for at in range(2000)]
    site.offer()
    assert (len(site.until_decided((0.5, 0.1), units=units)) < 4, site.version.state) == (True, "failed")
    rig.spar("export", 2, "--out", tmp_path / "out", "--dir", tmp_path)
    assert rig.spar("verify", tmp_path / "out").returncode == 1


@pytest.mark.parametrize(("setting", "column"), [("canary_units", "units"), ("canary_contexts", "contexts")])
def test_a_canary_can_be_limited_and_its_certificate_says_so(shop, tmp_path, setting, column):
    names = [f"staff {at}" for at in range(1000)]
    site = shop(gate={"canary_share": [0.5], "unit_window": 30, setting: names})
    site.offer()
    for versions in site.until_decided(**{column: [*names, *["public"] * 500, *[None] * 500]}):
        assert (set(versions[:1000]), set(versions[1000:])) == ({1, 2}, {1})
    rig.spar("export", 2, "--out", tmp_path / "out", "--dir", tmp_path)
    assert f"Scope     only the {column} staff 0" in rig.spar("verify", tmp_path / "out").stdout


def test_a_pause_takes_a_canary_off_at_once_and_a_resume_brings_it_back(shop):
    (site := shop()).offer()
    for paused in (True, False):
        actions.commit(site.workspace, promotion.Pause(paused))
        time.sleep(0.5)
        assert (2 in site.minute((0.3, 0.3))) != paused


def test_a_canary_whose_episodes_go_missing_is_stopped(shop, monkeypatch):
    (site := shop(gate={"canary_share": [0.5]})).offer()
    append = ExperienceWriter.append
    monkeypatch.setattr(ExperienceWriter, "append", lambda own, **more: more.get("version") == 2 or append(own, **more))
    site.until_decided()
    assert (site.version.state, "do not fit their shares" in site.version.reason) == ("inconclusive", True)


@pytest.mark.parametrize(("live", "ending"), [(9.5, "awaiting_approval"), (3, "failed")])
def test_each_stage_must_pass_in_turn(tmp_path, live, ending):
    workspace = rig.make_workspace(tmp_path, gate={"evidence": ["shadow", "canary"], "canary_share": [0.5]})
    number, states = rig.offer(workspace, tasks.linear(0.9)), set()
    with rig.served(workspace) as client, closing(Controller(workspace)) as controller:

        def traffic():
            states.add(rig.version(workspace, number).state)
            reply = client.post("/v1/act", json={"observation": [1], "episode_id": (name := str(time.time()))}).json()
            assert reply["version"] == 1 or rig.version(workspace, number).passed
            client.post(f"/v1/episodes/{name}/end", json={"reward": 6.5 if reply["version"] == 1 else live})

        rig.tick_until(
            controller, lambda: rig.version(workspace, number).verdict, lambda: [traffic() for _ in range(5)]
        )
    assert (states, rig.version(workspace, number).state) == ({"screening", "certifying"}, ending)
    assert [workspace.ledger.trial(trial).claim.source for trial in (1, 2)] == ["shadow", "canary"]
    rig.spar("export", number, "--out", tmp_path / "out", "--dir", tmp_path)
    assert rig.spar("verify", tmp_path / "out" / "stage-1", "--json").json["verdict"] == "pass"


def test_a_simulator_that_is_not_listed_turns_no_canary_down(tmp_path):
    workspace = rig.make_workspace(tmp_path, gate={"evidence": "canary"})
    number = rig.offer(workspace, tasks.linear(0))
    with closing(Controller(workspace)) as controller:
        controller.tick()
    assert rig.version(workspace, number).state == "certifying"


@pytest.mark.parametrize(("margin", "code"), [([], 1), (["--margin", "10%"], 0)])
def test_a_candidate_that_is_a_little_worse_passes_only_by_an_operator_s_margin(workspace, margin, code):
    policy = tasks.save(tasks.linear(0.27), workspace.folder / "worse.onnx")
    done = rig.spar("submit", policy, "--wait", *margin, "--dir", workspace.folder, "--json")
    assert (done.returncode, workspace.ledger.state().head.trials) == (code, 1 - code)
    assert code or done.json["lift"] == pytest.approx(-0.15, rel=0.1)


def test_a_plan_covers_each_open_source_and_recommends_one_that_exposes_nobody(shop, tmp_path):
    site = shop(task={"env": "tests.tasks:Copy", "return_range": (0, 10), "horizon": 1}, gate={"workers": 1})
    site.minute()
    site.settle()
    site.workspace.joined().catch_up()
    plan = rig.spar("plan", "--dir", tmp_path, "--json").json
    sources = {source["source"]: source for source in plan["sources"]}
    assert (plan["recommended"], sources["shadow"]["exposure"], plan["exposure"] > 0) == ("shadow", 0, True)
    assert "does not explore" in sources["off_policy"]["note"]
    assert "Use shadow." in rig.spar("plan", "--dir", tmp_path).stdout
    assert status(site.workspace)["risk"]["trials"] == 0
