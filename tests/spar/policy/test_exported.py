"""An exported graph, in bare onnxruntime, beside the runner that certifies."""

import numpy as np
import onnxruntime
import pytest

from spar.policy.exported import exported
from spar.policy.loading import read_policy
from spar.policy.runner import Runner
from spar.settings import PolicySettings
from tests import graphs, rig, tasks
from tests.rig import policy_of

SHARED = rig.ROOT.parent / "shared" / "data"
ROWS = np.float32([[-5], [0.25], [9]])


def run(policy, **feeds):
    return onnxruntime.InferenceSession(exported(policy).SerializeToString()).run(None, feeds)


@pytest.mark.parametrize("kind", ["float16", "float", "double"])
def test_limits_hold_in_every_type(kind):
    policy = policy_of(
        graphs.graph(f"({kind}[N, 1] obs) => ({kind}[N, 1] y)", "y = Neg(obs)"), action_low=-0.3, action_high=0.4
    )
    (actions,) = run(policy, obs=ROWS.astype(policy.spec.dtype))
    assert (actions == Runner(policy).distribution(ROWS)[0].mode()).all()
    assert np.float32(-0.3) <= actions.astype(float).min() < actions.astype(float).max() <= np.float32(0.4)


def test_the_best_allowed_action_is_chosen_and_a_mask_may_be_left_out():
    policy = policy_of(tasks.linear([[0, 1, 2]], output="logits"))
    assert run(policy, obs=ROWS)[0].tolist() == [0, 2, 2]
    assert run(policy, obs=ROWS, action_mask=np.array([[0, 1, 1], [1, 1, 0], [1, 0, 0]], bool))[0].tolist() == [1, 1, 0]
    with pytest.raises(Exception, match="the_policy_gave_no_finite_action"):
        run(policy, obs=ROWS, action_mask=np.array([[0, 1, 1], [0, 0, 0], [1, 0, 0]], bool))


@pytest.mark.parametrize("output", ["action", "logits"])
@pytest.mark.parametrize("x", [0, -1], ids=["infinite", "not a number"])
def test_where_spar_would_refuse_it_raises(output, x):
    policy = policy_of(tasks.linear([[1, 1]], output=output, then=["Log"]))
    with pytest.raises(Exception, match="the_policy_gave_no_finite_action"):
        run(policy, obs=np.float32([[1], [x]]))


def test_recurrent_state_and_graphs_with_no_batch_go_through():
    action, state = run(policy_of(graphs.summing(), action_high=1), obs=ROWS, memory_in=ROWS)
    assert (action.ravel().tolist(), state.ravel().tolist()) == ([-10, 0.5, 1], [-10, 0.5, 18])
    unbatched = policy_of(graphs.graph("(float[2] obs) => (float[2] logits)", "logits = Neg(obs)"))
    assert run(unbatched, obs=np.float32([3, 1]))[0].tolist() == 1


def test_a_graph_whose_rows_sway_each_other_takes_one_at_a_time():
    model = graphs.graph("(float[N, 1] obs) => (float[N, 1] action)", "mean = ReduceMean(obs) action = Add(obs, mean)")
    assert run(policy_of(model), obs=ROWS[:1])[0] == -10
    with pytest.raises(Exception, match="invalid dimensions"):
        run(policy_of(model), obs=ROWS)


@pytest.mark.skipif(not SHARED.is_dir(), reason="the public policies are not here")
@pytest.mark.parametrize(
    "name", ["foreign-onnx/3DBall", "foreign-onnx/BallChase", "foreign-onnx/go1_policy", "policies/ppo_CartPole"]
)
def test_other_tools_graphs_run_in_process_and_export(name):
    policy = read_policy(SHARED / f"{name}.onnx", PolicySettings(action_high=None if "CartPole" in name else 0.1))
    runner, row = (
        Runner(policy),
        np.random.default_rng(0).random((1, *policy.spec.spaces.observation_shape), np.float32),
    )
    idle = {"state_ins": np.zeros(1, "f")} if "BallChase" in name else {}
    assert not runner.sandboxed
    np.testing.assert_allclose(
        run(policy, **{policy.spec.inputs[0]: row}, **idle)[0], runner.distribution(row)[0].mode(), atol=1e-6
    )
