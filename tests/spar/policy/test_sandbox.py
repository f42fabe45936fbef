import gc

import numpy as np
import psutil
import pytest

from spar.certification.off_policy.finite import never_faults
from spar.errors import BadInput
from spar.policy.cost import safe_batch_size
from spar.policy.runner import Runner
from spar.policy.sessions import PolicyFault
from tests import graphs, tasks
from tests.rig import policy_of

SIGNATURE = "(float[N, 1] obs) => (float[N, 1] action)"


def rows_of(model):
    return safe_batch_size(model.SerializeToString())


def children():
    return {child.pid for child in psutil.Process().children() if "sandbox" in str(child.cmdline())}


def test_only_a_graph_whose_shapes_bound_its_cost_runs_in_process():
    square = (
        "pairs = Gemm<transB = 1>(obs, obs) wide = Tile(pairs, many) total = ReduceSum(wide) action = Add(obs, total)"
    )
    assert rows_of(tasks.linear(1)) == rows_of(graphs.summing()) == 4096
    assert rows_of(graphs.graph(SIGNATURE, f"many = Constant<value_ints = [1, 1000]>() {square}")) == 64
    for model in (graphs.looping(), graphs.greedy(), graphs.slow()):
        assert rows_of(model) == 0


def test_an_overrun_is_only_its_own_row_s_fault_once_deployed_and_its_process_ends_with_the_runner():
    before = children()
    runner = Runner(policy_of(graphs.greedy()), deployed=True)
    distribution, faults = runner.distribution(np.array([[1], [2], [-1]]))
    assert (faults.tolist(), distribution.mode().ravel().tolist()) == ([False, True, False], [1, 0, -1])
    del runner
    gc.collect()
    assert children() <= before


def test_a_graph_that_fills_memory_as_it_loads_is_refused():
    body = "n = Constant<value_ints = [4000000000]>() z = ConstantOfShape(n) s = ReduceSum(z) action = Add(obs, s)"
    with pytest.raises((BadInput, PolicyFault), match=r"too much memory|too long"):
        policy_of(graphs.graph(SIGNATURE, body))


@pytest.mark.parametrize(
    ("steps", "safe"),
    [
        ([("Div", 0.1), ("MatMul", [[3]]), ("Relu",), ("MatMul", [[2]]), ("Tanh",), ("Clip", -1, np.inf)], True),
        ([("MatMul", [[1e30]]), ("Tanh",)], False),
        ([("Add", np.nan)], False),
        ([("Div", 0)], False),
        ([("Sqrt",)], False),
        ([("Exp",)], False),
    ],
)
def test_a_graph_is_shown_never_to_fault_only_if_it_cannot(steps, safe):
    assert never_faults(policy_of(tasks.chain(*steps))) == safe
