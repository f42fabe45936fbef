import numpy as np
import pytest
from scipy import stats

from spar.errors import BadInput
from spar.policy.noise import KeyedNoise
from spar.policy.runner import Runner
from tests import graphs
from tests.rig import policy_of

ROWS = 6000
NORMAL = stats.norm(0, 1).cdf
LOOP = """four = Constant<value_int = 4>()
sum = Loop<body = body (int64 i, bool on, float[N, 3] x) => (bool more, float[N, 3] y) {
    more = Identity(on) draw = RandomNormalLike<scale = 0.5>(x) y = Add(x, draw)
}>(four, "", obs) action = Identity(sum)"""


def draws(body, output="float[N, 3] action", rows=ROWS, step=0, observation=(0, 0, 0)):
    runner = Runner(policy_of(graphs.graph(f"(float[N, 3] obs) => ({output})", body)))
    noise = KeyedNoise(range(rows), [step] * rows)
    distribution, faults, _ = runner.advance(np.tile(np.float32(observation), (rows, 1)), None, None, noise)
    assert not faults.any()
    return distribution.mode()


@pytest.mark.parametrize(
    ("body", "cdf"),
    [
        ("action = RandomUniformLike<low = -1.0, high = 3.0, seed = 1.0>(obs)", stats.uniform(-1, 4).cdf),
        ("action = RandomNormalLike<mean = 2.0, scale = 0.5>(obs)", stats.norm(2, 0.5).cdf),
        ("noise = RandomNormal<shape = [1, 3]>() action = Add(obs, noise)", NORMAL),
        ("a = RandomNormalLike<scale = 0.6>(obs) b = RandomNormalLike<scale = 0.8>(obs) action = Add(a, b)", NORMAL),
        (LOOP, NORMAL),
    ],
    ids=["uniform", "normal", "with no batch axis", "two operators", "in a loop"],
)
def test_keyed_draws_have_the_operator_s_distribution_and_are_independent(body, cdf):
    actions = np.hstack([draws(body, step=step) for step in (0, 1)])
    assert stats.kstest(actions.ravel(), cdf).pvalue > 1e-4
    neighbours = np.hstack([actions[1:], actions[:-1]])
    assert np.abs(np.corrcoef(neighbours.T) - np.eye(12)).max() < 0.06
    np.testing.assert_allclose(draws(body, rows=3), actions[:3, :3], atol=1e-5)  # whatever else is in the batch


def test_discrete_draws_have_their_chances():
    chances = [0.1, 0.3, 0.6]
    chosen = draws("action = Multinomial(obs)", "int32[N, 1] action", observation=np.log(chances))
    assert np.bincount(chosen) / ROWS == pytest.approx(chances, abs=0.025)
    assert draws("action = Bernoulli(obs)", observation=chances).mean(axis=0) == pytest.approx(chances, abs=0.025)
    dropout = (
        "ratio = Constant<value_float = 0.25>() on = Constant<value = bool {1}>() action = Dropout(obs, ratio, on)"
    )
    kept = draws(dropout, observation=(3, 3, 3))
    assert (set(kept.ravel()), np.mean(kept == 0)) == ({0, 4}, pytest.approx(0.25, abs=0.02))


def test_randomness_that_cannot_be_keyed_is_refused():
    body = "action = Scan<num_scan_inputs = 1, body = b (float[3] x) => (float[3] y) {y = RandomNormalLike(x)}>(obs)"
    with pytest.raises(BadInput, match="cannot control"):
        draws(body)
