"""Simulators that step many copies at once."""

import numpy as np
import pytest

from spar import Client
from spar.certification.outcomes import with_columns
from spar.certification.simulator.pool import RolloutPool
from spar.errors import BadInput
from spar.policy.runner import Runner
from spar.settings import GateSettings
from spar.simulation.rounds import open_simulator
from spar.task import Requirements, Task, Terms
from spar.training.trainer import Trainer
from tests import graphs, rig, tasks
from tests.outside import simulators
from tests.outside.test_action_kinds import follower, settings_for
from tests.outside.ways import env_of

POLICY = rig.policy_of(tasks.linear(1))


def lanes(**options):
    return Task(env="tests.outside.simulators:Lanes", env_kwargs={"seed": 0} | options, return_range=(0, 1))


def outcomes(task, *ranges, policy=POLICY, workers=1, **requirements):
    with RolloutPool(
        Terms(task=task, requirements=Requirements(**requirements)), GateSettings(workers=workers), rig.ROOT
    ) as pool:
        return with_columns(*(batch for own in ranges for batch in pool.outcomes(policy, 2**28, own)))


@pytest.mark.parametrize(("mode", "tensors"), [("NextStep", False), ("SameStep", True), ("Disabled", False)])
def test_short_episodes_are_not_favoured_in_any_mode(mode, tensors):
    found = outcomes(lanes(mode=mode, tensors=tensors), range(2000), bad_event="won", bad_event_rate=0.5)
    assert (len(found), found["return"].mean()) == (2000, pytest.approx(0.5, abs=0.04))
    assert (found["steps"] == np.where(found["return"], 1, 20)).all()
    assert (found["bad"] == found["return"]).all()


def test_episodes_depend_neither_on_the_workers_nor_on_where_a_trial_resumes():
    assert (outcomes(lanes(), range(200)) == outcomes(lanes(), range(3), range(3, 70), range(70, 200), workers=2)).all()


def test_copies_with_terrains_of_their_own_count_in_a_random_order():
    assert 0.3 < outcomes(lanes(flaw="terrains", copies=512), range(60))["return"].mean() < 0.7


@pytest.mark.parametrize("copies", [2, 64])
@pytest.mark.parametrize(
    ("flaw", "said"),
    [
        ("deaf", "different episodes for the same seed"),
        ("constant", "whatever the seed"),
        ("shared", "more alike within a round"),
    ],
)
def test_a_vector_whose_episodes_are_not_independent_is_refused(flaw, said, copies):
    with pytest.raises(BadInput, match=said):
        outcomes(lanes(flaw=flaw, copies=copies), range(10))


@pytest.mark.parametrize("shows", ["reward", "info"])
def test_a_shared_draw_is_found_though_it_shows_late_and_only_to_the_incumbent_or_in_a_metric(tmp_path, shows):
    ours, theirs = (tasks.save(tasks.linear(gain), tmp_path / f"{gain}.onnx") for gain in (-1, 1))
    task = "--env", env_of(tmp_path, "Weather", shows=shows), "--return-range", 0, 1, "--bad-event", "crash", 0.05
    done = rig.spar("certify", ours, "--against", theirs, *task, "--seed", 0, cwd=tmp_path)
    assert (done.returncode, "more alike within a round" in done.stderr) == (2, True)


def test_infos_may_come_as_a_list():
    task = Task(env="tests.outside.simulators:listed_infos", return_range=(0, 500))
    assert len(outcomes(task, range(9), policy=rig.policy_of(tasks.linear(np.ones((4, 2))), n_actions=2))) == 9


def test_one_that_is_seeded_only_as_it_is_made_is_made_again_for_each_round():
    task = lanes().replace(env_kwargs={"flaw": "deaf"})
    assert outcomes(task, range(1000))["return"].mean() == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize(
    ("kind", "mode"), [("dict", "SameStep"), ("tuple", "Disabled"), ("chunks", "NextStep"), ("start", "NextStep")]
)
def test_gymnasium_s_own_vectors_take_every_kind_of_action(kind, mode):
    task = Task(env="tests.outside.simulators:panels", env_kwargs={"kind": kind, "mode": mode}, return_range=(0, 2))
    with RolloutPool(Terms(task=task), GateSettings(workers=1), rig.ROOT) as pool:
        policy = rig.policy_of(follower(kind, 1.0), pool.spaces(), **settings_for(kind))
        assert with_columns(*pool.outcomes(policy, 0, range(20)))["return"] == pytest.approx([1] * 20)


def test_a_native_vector_form_is_used_and_agrees_with_the_plain_one():
    task = Task(env="CartPole-v1").with_preset()
    lean = graphs.graph(
        "(float[N, 4] x) => (float[N, 2] logits)",
        "w = Constant<value = float[4, 2] {0, 0, 0, 0, 0, 1, 0, 0}>() logits = MatMul(x, w)",
    )
    policy, native = rig.policy_of(lean), open_simulator(task, rig.ROOT, native=True)
    plain = [
        len(own)
        for first in range(0, 512, 16)
        for own in open_simulator(task, rig.ROOT).run(Runner(policy), range(first, first + 16))
    ]
    assert (native.copies, outcomes(task, range(1000), policy=policy)["return"].mean()) == (
        256,
        pytest.approx(np.mean(plain), rel=0.04),
    )


def test_a_fault_ends_only_its_own_episode():
    half = graphs.graph(
        "(float[N, 1] x) => (float[N, 1] action)", "h = Constant<value_float = 0.02>() y = Sub(x, h) action = Sqrt(y)"
    )
    found = outcomes(lanes(), range(1000), policy=rig.policy_of(half))
    assert (found["ending"] != 0).mean() == pytest.approx(0.01 + 0.5 * (1 - 0.98**20), abs=0.05)


def test_the_trainer_explores_in_a_vector_and_a_client_plays_one_of_tensors(tmp_path):
    workspace = rig.make_workspace(
        tmp_path, base={"task": dict(lanes(tensors=True)), "gate": {"floor": 0.1, "workers": 1}}
    )
    trainer = Trainer(workspace)
    while trainer.learner is None:
        trainer.tick()
    trainer.feed.save()
    assert Trainer(workspace).feed.simulator_steps == trainer.feed.simulator_steps > 1000
    with rig.serving(tmp_path) as (_, url), Client(url) as client:
        assert set(client.play(simulators.Lanes(copies=8, tensors=True), 16, seed=0)) == {0, 1}
