"""The controller with a real ledger, simulator workers and, for live evidence, the real endpoints."""

import itertools
from contextlib import closing

import numpy as np
import pytest

from spar.controller import actions
from spar.controller.candidates.calibration import calibrate_incumbent
from spar.controller.loop import Controller
from spar.controller.operator import status
from spar.controller.rules import promotion
from spar.errors import Refused
from spar.policy.runner import Runner
from tests import rig, tasks

AUTOMATIC = {"approval": "automatic"}


def gain_of(workspace, number):
    return Runner(workspace.policy(number)).distribution(np.ones((1, 1)))[0].mode().item()


def stages(workspace):
    return [version.state.value for version in workspace.ledger.state().versions.values()]


def test_only_a_better_candidate_spends_risk_and_it_waits_for_approval(workspace):
    for gain in (0.0, 0.25, 0.9):  # under the floor; over it but under the incumbent; better
        rig.offer(workspace, tasks.linear(gain))
    rig.settle(workspace)
    assert stages(workspace) == ["deployed", "refused", "refused", "awaiting_approval"]
    assert workspace.ledger.state().head.trials == 1
    assert workspace.ledger.trial(1).first_seed >= 2**28


def test_a_waiting_candidate_is_compared_again_with_a_new_incumbent(workspace):
    for gain in (0.7, 0.8, 1.0):
        rig.offer(workspace, tasks.linear(gain))
    rig.settle(workspace)
    actions.approve(workspace, 3, None, "", "test")
    rig.settle(workspace)
    assert stages(workspace) == ["retired", "refused", "deployed", "awaiting_approval"]
    assert workspace.ledger.state().head.trials == 4
    assert workspace.ledger.trial(4).claim.comparison.against == workspace.policy(3).digest


@pytest.mark.parametrize("trouble", ["crash", "die", "hang", "nan", "under"])
def test_a_faulty_evaluation_never_approves_and_its_risk_stays_spent(tmp_path, trouble):
    workspace = rig.make_workspace(
        tmp_path, task={"env_kwargs": {"trouble": trouble}}, gate={"episode_seconds": 2}, promotion=AUTOMATIC
    )
    rig.offer(workspace, tasks.linear(1))
    rig.settle(workspace)
    assert stages(workspace) == ["deployed", "inconclusive"]
    assert workspace.ledger.state().head.risk_spent == 0.025


def test_a_restart_goes_on_with_the_same_trial_and_seeds(tmp_path):
    workspace = rig.make_workspace(tmp_path, gate={"floor": 9.0})
    rig.offer(workspace, tasks.linear(0.9))
    with closing(Controller(workspace)) as controller:
        rig.tick_until(controller, lambda: workspace.ledger.evidence(1))
    before = np.concatenate(workspace.ledger.evidence(1))
    rig.settle(workspace)
    evidence = np.concatenate(workspace.ledger.evidence(1))
    assert (stages(workspace)[1], workspace.ledger.state().head.trials) == ("awaiting_approval", 1)
    assert np.array_equal(evidence[: len(before)], before)
    returns = evidence["return"]
    assert len(set(returns)) == len(returns) == workspace.ledger.trial(1).result.episodes


def test_editing_the_floor_voids_a_certification_under_way(tmp_path):
    workspace = rig.make_workspace(tmp_path, gate={"floor": 9.0}, promotion=AUTOMATIC)
    rig.offer(workspace, tasks.linear(0.9))
    with closing(Controller(workspace)) as controller:
        rig.tick_until(controller, lambda: workspace.ledger.evidence(1))
        rig.edit(workspace, gate={"floor": 7.0})
        rig.tick_until(controller, lambda: not workspace.ledger.state().candidates)
    assert (stages(workspace), workspace.ledger.state().floor.value) == (["deployed", "stale"], 7)


def test_each_polyak_rung_is_a_mix_with_its_own_certificate(tmp_path):
    workspace = rig.make_workspace(tmp_path, promotion=AUTOMATIC | {"switch": "polyak"})
    rig.offer(workspace, tasks.linear(0.9))
    rig.settle(workspace)
    deployed = [event["deployed"] for event in workspace.ledger.events() if event["kind"] == "promoted"]
    assert [gain_of(workspace, number) for number in deployed] == pytest.approx([0.45, 0.6, 0.9])
    for number in deployed:
        trial = workspace.ledger.trial(rig.version(workspace, number).trial)
        assert (trial.result.verdict, trial.claim.digest) == ("pass", workspace.policy(number).digest)


def test_a_ladder_stops_at_a_rung_that_fails(tmp_path):
    def two_layers(first, second):
        return tasks.chain(("Mul", first), ("Mul", second))

    workspace = rig.make_workspace(tmp_path, two_layers(0.3, 1), promotion=AUTOMATIC | {"switch": "polyak"})
    rig.offer(workspace, two_layers(-1, -1))
    rig.settle(workspace)
    assert stages(workspace) == ["deployed", "cancelled", "failed"]


def test_a_gradual_switch_needs_matching_graphs_and_says_so(workspace):
    number = rig.offer(workspace, tasks.linear(1, then=["Tanh"]))
    rig.settle(workspace)
    with pytest.raises(Refused, match="matching graphs"):
        actions.approve(workspace, number, "polyak", "", "test")
    assert stages(workspace)[1] == "awaiting_approval"


def test_trust_region_rungs_move_live_actions_by_at_most_the_radius(tmp_path):
    workspace = rig.make_workspace(tmp_path, promotion={"switch": "trust_region", "radius": 0.25})
    number = rig.offer(workspace, tasks.linear(0.9))
    rig.settle(workspace)
    with pytest.raises(Refused, match="live episodes"):
        actions.approve(workspace, number, None, "", "test")
    with rig.served(workspace) as client:
        client.post("/v1/act", json={"observation": [1.0], "episode_id": "a"})
        client.post("/v1/episodes/a/end", json={"reward": 0})
    actions.approve(workspace, number, None, "", "test")
    rig.settle(workspace)
    gains = [
        gain_of(workspace, e["deployed"]) for e in workspace.ledger.events() if e["kind"] in ("founded", "promoted")
    ]
    assert np.diff(gains) == pytest.approx([0.25, 0.25, 0.1], abs=0.002)
    assert np.diff(gains).max() <= 0.25 + 1e-6


@pytest.mark.parametrize("recovery", [False, True])
def test_recovery_admits_a_candidate_under_the_floor_only_by_choice_and_labels_it(tmp_path, recovery):
    workspace = rig.make_workspace(tmp_path, gate={"floor": 9.0, "recovery": recovery}, promotion=AUTOMATIC)
    rig.offer(workspace, tasks.linear(0.6))
    rig.settle(workspace)
    deployed = status.status(workspace)["deployed"]
    assert (deployed["version"], deployed["rule"]) == ((2, "recovery") if recovery else (1, None))
    if recovery:
        assert (deployed["floor"], deployed["lift_lower_bound"] >= -deployed["margin"]) == (None, True)
        assert workspace.ledger.state().floor.value == 9


def test_the_floor_rises_well_past_where_early_stopping_would_leave_it(tmp_path):
    workspace = rig.make_workspace(tmp_path, gate={"rising_floor": True}, promotion=AUTOMATIC)
    rig.offer(workspace, tasks.linear(0.9))
    rig.settle(workspace)
    assert 8 < workspace.ledger.state().floor.value < 9.5 * 0.95


BANDIT = {
    "task": {"return_range": (0, 1), "horizon": 1},
    "gate": {"floor": 0.6},
    "server": {"reward_window": 5},
    "promotion": AUTOMATIC,
}
EXPLORING = {"exploration": "epsilon_greedy", "exploration_scale": 0.3}


def traffic(client, count=25):
    env, seeds = tasks.Sign(), itertools.count()
    return lambda: [rig.play(client, env, next(seeds))[0]["version"] for _ in range(count)]


def test_with_no_simulator_only_episodes_after_the_spending_of_risk_certify(tmp_path):
    workspace = rig.make_workspace(tmp_path, tasks.threshold(0.7), BANDIT, policy=EXPLORING)
    with rig.served(workspace) as client, closing(Controller(workspace)) as controller:
        play = traffic(client)
        for _ in range(20):
            play()
        worse, better = (rig.offer(workspace, tasks.threshold(at)) for at in (5, 0))
        rig.tick_until(controller, lambda: rig.version(workspace, better).state == "certifying", play)
        for _ in range(5):
            controller.tick()
        assert workspace.ledger.evidence(1) == []
        rig.tick_until(controller, lambda: workspace.ledger.state().head.incumbent == better, play)
    assert rig.version(workspace, worse).state == "refused"
    assert 0.6 <= rig.version(workspace, better).lower_bound < 0.85


def test_an_incumbent_without_propensities_is_refused_at_no_risk(tmp_path):
    workspace = rig.make_workspace(tmp_path, tasks.threshold(0.7), BANDIT)
    number = rig.offer(workspace, tasks.threshold(0))
    rig.settle(workspace)
    assert "does not explore" in rig.version(workspace, number).reason
    assert workspace.ledger.state().head.trials == 0


@pytest.mark.parametrize(
    ("model", "ending"), [(tasks.threshold(0), "deployed"), (tasks.linear([[1, 0]], output="logits"), "failed")]
)
def test_a_canary_gets_no_more_than_its_share_and_stops_on_harm(tmp_path, model, ending):
    workspace = rig.make_workspace(
        tmp_path, tasks.threshold(0.7), BANDIT, gate={"evidence": "canary", "canary_share": 0.1}
    )
    with rig.served(workspace) as client, closing(Controller(workspace)) as controller:
        number, play, versions = rig.offer(workspace, model), traffic(client, 10), []
        controller.tick()
        assert "not certified" in status.status(workspace)["warnings"][0]
        assert client.post("/v1/act", json={"observation": [0], "version": number}).json()["version"] == 1
        rig.tick_until(controller, lambda: rig.version(workspace, number).verdict, lambda: versions.extend(play()))
        rig.settle(workspace)
        assert rig.version(workspace, number).state == ending
        assert 0 < versions.count(number) <= 0.1 * len(versions) + len(versions) ** 0.5
        rig.eventually(lambda: {*play(), *play(), *play()} == {workspace.ledger.state().head.incumbent})


def test_with_no_simulator_the_floor_is_calibrated_on_live_episodes(tmp_path):
    base = {"task": BANDIT["task"], "gate": {"epsilon": 0.2}}
    workspace = rig.make_workspace(tmp_path, tasks.threshold(0.7), base)
    assert (status.status(workspace)["floor"], status.status(workspace)["floor_problem"]) == (None, None)
    with rig.served(workspace) as client:
        play = traffic(client, 50)
        for _ in calibrate_incumbent(workspace, None, "test", dataset_mean=0.95):
            play()
    report = status.status(workspace)
    assert report["calibration"]["lower_bound"] < 0.65 < report["calibration"]["upper_bound"]
    assert (report["floor"], report["regime"]) == (pytest.approx(0.75), "inferior")
    assert "under the floor" in report["warnings"][0]
    actions.commit(workspace, promotion.Pause(True))
    assert status.status(workspace)["paused"]
