import pickle

import numpy as np
import onnx
import pytest
from scipy import stats

from spar.errors import BadInput
from spar.policy.loading import read_policy
from spar.policy.runner import Runner
from spar.policy.spec import PolicyStore, Spaces
from spar.settings import PolicySettings
from spar.system.store import Store
from tests import tasks
from tests.rig import policy_of

LIMITED = Spaces(observation_shape=(1,), action_shape=(1,), low=(-0.5,), high=(1.0,))


def act(policy, observations):
    distribution, faults = Runner(policy).distribution(np.array(observations))
    return distribution.sample(np.random.default_rng(0)), faults


def test_the_digest_covers_weights_limits_and_exploration():
    policies = [
        policy_of(tasks.linear(1)),
        policy_of(tasks.linear(2)),
        policy_of(tasks.linear(1), LIMITED),
        policy_of(tasks.linear(1), exploration="gaussian", exploration_scale=0.1),
        policy_of(tasks.linear(1), exploration="gaussian", exploration_scale=0.2),
    ]
    assert len({policy.digest for policy in policies}) == len(policies)
    assert policy_of(tasks.linear(1)).digest == policies[0].digest


def test_the_store_refuses_bytes_that_changed(tmp_path):
    store, policy = PolicyStore(tmp_path, Store(tmp_path)), policy_of(tasks.linear(1), LIMITED)
    assert store.get(store.put(policy)) == policy
    tasks.save(tasks.linear(2), tmp_path / policy.digest / "policy.onnx")
    (tmp_path / policy.bundle[0]).write_bytes(policy_of(tasks.linear(2), LIMITED).bundle[1])
    with pytest.raises(BadInput, match="does not match its digest"):
        store.get(policy.digest)


def test_weights_in_a_second_file_are_taken_in_and_a_missing_one_is_named(tmp_path):
    path = tmp_path / "policy.onnx"
    onnx.save(tasks.linear(2), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    policy = read_policy(path, PolicySettings())
    (tmp_path / "weights.bin").unlink()
    assert act(policy, [[1]])[0] == 2
    with pytest.raises(BadInput, match=r"weights\.bin"):
        read_policy(path, PolicySettings())


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_pickle_is_refused_without_being_loaded(tmp_path):
    from spar.data.loading import read_dataset
    from spar.data.tables import read_table

    path = tmp_path / "model.onnx"
    path.write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    for read in (
        lambda: read_policy(path, PolicySettings()),
        lambda: read_dataset(path),
        lambda: read_table(path, ["a"]),
    ):
        with pytest.raises(BadInput):
            read()
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (tasks.linear(np.ones((3, 1))), {}, r"observations have shape \[1\]"),
        (tasks.linear(np.ones((1, 2))), {}, r"takes actions of shape \[1\]"),
        (tasks.threshold(0), {}, "scores for 2 discrete actions"),
        (tasks.linear(1), {"exploration": "softmax"}, "use gaussian"),
        (tasks.linear(1), {"output": "value"}, "which output"),
    ],
)
def test_a_graph_that_does_not_fit_is_refused(model, settings, message):
    with pytest.raises(BadInput, match=message):
        policy_of(model, LIMITED, **settings)


@pytest.mark.parametrize("batch", [1, 4, "batch"])
def test_a_frozen_batch_size_serves_any_batch(batch):
    observations = np.arange(7.0)[:, None]
    assert (act(policy_of(tasks.linear(2, batch=batch)), observations)[0] == 2 * observations).all()


def test_actions_stay_in_their_limits():
    assert act(policy_of(tasks.linear(1), LIMITED), [[-9], [0.25], [9]])[0].ravel().tolist() == [-0.5, 0.25, 1]


def test_a_fault_is_neither_clipped_away_nor_shared_with_other_rows():
    _, faults = act(policy_of(tasks.linear(1, then=["Log"]), LIMITED), [[1], [-1], [0], [2]])
    assert faults.tolist() == [False, True, True, False]


def test_a_clipped_gaussian_gives_the_whole_tail_to_its_limit():
    policy = policy_of(tasks.linear(1), LIMITED, exploration="gaussian", exploration_scale=0.5)
    distribution, _ = Runner(policy).distribution(np.full((4, 1), 0.75))
    normal = stats.norm(0.75, 0.5)
    expected = [normal.logcdf(-0.5), normal.logpdf(0.25), normal.logsf(1), -np.inf]
    assert distribution.log_prob(np.array([[-0.5], [0.25], [1], [1.5]])) == pytest.approx(expected)
    actions, _ = act(policy, np.full((20_000, 1), 0.75))
    assert np.mean(actions == 1) == pytest.approx(normal.sf(1), abs=0.01)


@pytest.mark.parametrize(
    ("kind", "scale", "chances"),
    [("epsilon_greedy", 0.3, [0.1, 0.1, 0.8]), ("softmax", 0.5, np.array([1, 4, 9]) / 14), ("none", 1, [0, 0, 1])],
)
def test_discrete_actions_come_with_their_exact_probabilities(kind, scale, chances):
    model = tasks.linear([[0, 0, 0]], np.log([1, 2, 3]), output="logits")
    policy = policy_of(model, exploration=kind, exploration_scale=scale)
    distribution, _ = Runner(policy).distribution(np.zeros((3, 1)))
    assert np.exp(distribution.log_prob(np.arange(3))) == pytest.approx(chances)
    actions, _ = act(policy, np.zeros((20_000, 1)))
    assert np.bincount(actions) / len(actions) == pytest.approx(chances, abs=0.01)


@pytest.mark.parametrize(
    ("kind", "scale", "chances"),
    [("epsilon_greedy", 0.3, [0.15, 0.85, 0]), ("softmax", 0.5, [0.2, 0.8, 0]), ("none", 1, [0, 1, 0])],
)
def test_a_mask_gives_the_forbidden_action_s_probability_to_the_others(kind, scale, chances):
    model = tasks.linear([[0, 0, 0]], np.log([1, 2, 3]), output="logits")
    runner, count = Runner(policy_of(model, exploration=kind, exploration_scale=scale)), 20_000
    distribution, _ = runner.distribution(np.zeros((count, 1)), np.tile([True, True, False], (count, 1)))
    assert np.exp(distribution.log_prob(np.arange(count) % 3))[:3] == pytest.approx(chances)
    shares = np.bincount(distribution.sample(np.random.default_rng(0)), minlength=3) / count
    assert (shares[2], shares) == (0, pytest.approx(chances, abs=0.01))


def test_declared_limits_narrow_the_simulator_s():
    policy = policy_of(tasks.linear(1), LIMITED, action_low=-2, action_high=[0.5])
    assert act(policy, [[-9], [9]])[0].ravel().tolist() == [-0.5, 0.5]
    assert act(policy_of(tasks.linear(1), action_low=0), [[-9], [9]])[0].ravel().tolist() == [0, 9]
    with pytest.raises(BadInput, match="no room"):
        policy_of(tasks.linear(1), LIMITED, action_low=3)
