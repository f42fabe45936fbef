"""Gradual switches: the mixed policies between the incumbent and a candidate."""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import numpy_helper

from spar.arrays import Array
from spar.errors import Refused
from spar.joining.outcomes import Outcomes
from spar.ledger import Version
from spar.policy.runner import Runner
from spar.policy.spec import Policy
from spar.task import Requirements
from spar.workspace import Workspace

RECENT_STEPS = 4096
SMALLEST_STEP = 1 / 64


def next_rung(workspace: Workspace, candidate: Version) -> tuple[float, Policy]:
    """The candidate's share in the next rung, and that rung. A share of 1 is the candidate itself."""
    incumbent = workspace.ledger.state().incumbent
    reached = (incumbent.tau or 0) if incumbent.rung_of == candidate.number else 0
    mix = mixer(workspace.policy(candidate.fallback or incumbent.number), workspace.policy(candidate.number))
    promotion = workspace.settings.promotion
    if candidate.switch == "polyak":
        tau = min(tau for tau in promotion.rungs if tau > reached)
    else:
        current = workspace.policy(incumbent.number)
        tau = trusted_share(mix, current, reached, _recent_observations(workspace, current), promotion.radius)
    return tau, mix(tau)


def mixer(base: Policy, candidate: Policy) -> Callable[[float], Policy]:
    """τ → the policy with weights (1 − τ) base + τ candidate."""
    (base_layout, starts), (layout, ends) = _layout_and_weights(base), _layout_and_weights(candidate)
    unshared = {"exploration", "exploration_scale"}
    if base_layout != layout or base.spec.model_dump(exclude=unshared) != candidate.spec.model_dump(exclude=unshared):
        raise Refused(
            "A gradual switch mixes weights, so it needs matching graphs, and the candidate's differs from the "
            "incumbent's. Approve it with --switch hard."
        )

    def mix(tau: float) -> Policy:
        if tau == 1:
            return candidate
        model = onnx.load_from_string(candidate.graph)
        for tensor in model.graph.initializer:
            if tensor.name in ends:
                start, end = starts[tensor.name], ends[tensor.name]
                mixed = np.where(start == end, end, (1 - tau) * start + tau * end).astype(end.dtype)
                tensor.CopyFrom(numpy_helper.from_array(mixed, tensor.name))
        return Policy(model.SerializeToString(), candidate.spec)

    return mix


def trusted_share(
    mix: Callable[[float], Policy], current: Policy, reached: float, observations: Array, radius: float
) -> float:
    """About the largest share whose actions stay within `radius` of the current ones. The result is checked."""
    if current.spec.stateful:
        raise Refused(
            "A trust region cannot be sized for a policy with a state. Approve it with --switch polyak or hard."
        )
    before, _ = (runner := Runner(current)).distribution(observations)

    def within(tau: float) -> bool:
        after, faults = Runner(mix(tau)).distribution(observations)
        return runner.actions.distance(after.mode(), before.mode()) <= radius and not faults.any()

    if within(1):
        return 1
    near, far = reached, 1.0
    for _ in range(12):
        middle = (near + far) / 2
        near, far = (middle, far) if within(middle) else (near, middle)
    if near - reached < SMALLEST_STEP:
        raise Refused(
            f"Within a radius of {radius:g}, a rung gets less than 1/{1 / SMALLEST_STEP:g} of the way, and each "
            "one spends risk. Raise promotion.radius, or approve it with --switch hard."
        )
    return near


def _layout_and_weights(policy: Policy) -> tuple[list[object], dict[str, Array]]:
    """What must be equal for two graphs to mix, and the weights that are mixed."""
    model = onnx.load_from_string(policy.graph)
    tensors = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    weights = {name: values for name, values in tensors.items() if values.dtype.kind == "f"}
    nodes = [(node.op_type, list(node.input), list(node.output), list(node.attribute)) for node in model.graph.node]
    fixed = {name: (own.shape, own.dtype) if name in weights else own.tolist() for name, own in tensors.items()}
    return [list(model.opset_import), nodes, fixed], weights


def _recent_observations(workspace: Workspace, policy: Policy) -> Array:
    rows = workspace.joined().catch_up().latest(RECENT_STEPS, 1)
    observations = Outcomes(rows, workspace.settings.task).episodes(Requirements()).observations
    if not len(observations):
        raise Refused("A trust-region switch is sized on live episodes, and none has ended yet.")
    return observations.reshape(-1, *policy.spec.spaces.observation_shape)[-RECENT_STEPS:]
