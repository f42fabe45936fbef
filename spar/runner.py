"""The one piece of code that runs a policy: for the server, for rollouts and for off-policy evaluation."""

import numpy as np

from spar.arrays import Array
from spar.distributions import Distribution, EpsilonGreedy, Gaussian, Softmax
from spar.inference import Graph, PolicyFault, Session
from spar.policy import Policy


class Runner:
    def __init__(self, policy: Policy) -> None:
        self.spec = spec = policy.spec
        self.dtype = np.dtype(spec.dtype)
        self.explores = spec.exploration != "none"
        self.graph = Graph(Session(policy.graph), spec, spec.spaces.parts)
        spaces = spec.spaces
        shapes = {"action": spaces.action_shape, "logits": (spaces.choices or 0,), "index": ()}
        self._output_shape = shapes[spec.output_kind]
        self._low, self._high = (
            np.array(unlimited, np.float32)
            if limit is None
            else np.array(limit, np.float32).reshape(spaces.action_shape)
            for limit, unlimited in ((spaces.low, -np.inf), (spaces.high, np.inf))
        )

    def distribution(self, observations: Array, masks: Array | None = None) -> tuple[Distribution, Array]:
        """As `advance`, at the start of an episode."""
        return self.advance(observations, masks)[:2]

    def advance(
        self, observations: Array, masks: Array | None = None, states: Array | None = None
    ) -> tuple[Distribution, Array, Array]:
        """How the policy acts on each observation, on which rows it is at fault, and each row's next state.

        `masks` says which discrete actions are allowed. A policy that is not recurrent has states of no width.
        """
        spec, scale = self.spec, self.spec.exploration_scale or 0.0
        if states is None:
            states = np.zeros((len(observations), self.graph.state_size), np.float32)
        if spec.output_kind == "action":
            outputs, faults, states = self._outputs(np.ascontiguousarray(observations, self.dtype), None, states)
            return Gaussian(outputs, scale, self._low, self._high), faults, states
        outputs, faults, states = self._outputs(np.ascontiguousarray(observations, self.dtype), masks, states)
        if spec.output_kind == "logits" and masks is not None:
            outputs = np.where(masks, outputs, -np.inf)
        if spec.exploration == "softmax":
            return Softmax(outputs, scale), faults, states
        best = outputs.argmax(axis=1) if spec.output_kind == "logits" else outputs
        if masks is not None:
            faults |= ~masks[np.arange(len(best)), best]
        return EpsilonGreedy(best, scale, spec.spaces.choices or 1, masks), faults, states

    def _outputs(self, observations: Array, masks: Array | None, states: Array) -> tuple[Array, Array, Array]:
        count = len(observations)
        try:
            outputs, following = self.graph.run(observations, masks, states)
            outputs = outputs.reshape(count, *self._output_shape)
        except (PolicyFault, ValueError):
            if count <= 1:
                dtype = np.int64 if self.spec.output_kind == "index" else np.float32
                return np.zeros((count, *self._output_shape), dtype), np.ones(count, bool), states
            # One row's fault is no other row's.
            halves = [
                self._outputs(observations[half], None if masks is None else masks[half], states[half])
                for half in (slice(count // 2), slice(count // 2, None))
            ]
            outputs, faults, following = map(np.concatenate, zip(*halves, strict=True))
            return outputs, faults, following
        if self.spec.output_kind == "index":
            sound = (outputs >= 0) & (outputs < (self.spec.spaces.choices or np.inf))
        else:
            sound = np.isfinite(outputs) if masks is None else np.isfinite(outputs) | ~masks
        if np.count_nonzero(sound) == sound.size:  # quicker than all()
            return outputs, np.zeros(count, bool), following
        return np.where(sound, outputs, 0), np.asarray(~sound.reshape(count, -1).all(axis=1)), following
