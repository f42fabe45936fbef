"""How the networks treat each kind of action: the actor's last step, and the critics' view of an action."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from spar.arrays import Array
from spar.errors import BadInput
from spar.policy.actions import action_space
from spar.policy.actions.base import ActionSpace
from spar.policy.actions.composite import Composite
from spar.policy.actions.continuous import Continuous
from spar.policy.actions.discrete import Discrete, Switch
from spar.policy.spec import Policy, Spec
from spar.training.onnx.initial_graph import within_the_data
from spar.training.onnx.layers import Layer
from spar.training.onnx.operators import clip

ELSEWHERE = "Train candidates elsewhere, and submit them."
_NOISE_CLIP_SIGMAS, _UNTRIED_HANDICAP = 2.5, 2


class Head:
    """Networks see actions as the action space encodes them. This class is for continuous ones."""

    follows_critics = True
    """Whether the actor may climb the critics' gradient offline. If not, it only weights the data's own actions."""

    def __init__(self, space: ActionSpace, device: torch.device) -> None:
        self._spaces = spaces = space.spaces
        self.tolerance = torch.from_numpy(1e-3 * space.scale).to(device)
        """How far a graph's action may be from the network's."""
        self.features, self.n_values = np.arange(space.n_features), space.n_values
        """The numbers of an action that the critics take in, and how many outputs they have."""
        self._limits = [torch.tensor(limit, device=device) for limit in (spaces.low, spaces.high) if limit]

    def action(self, outputs: Tensor, masks: Tensor | None = None) -> Tensor:
        return clip(outputs, *self._limits) if self._limits else outputs

    def smoothed(self, actions: Tensor, sigma: Tensor) -> Tensor:
        """The actions with TD3's target policy smoothing noise added."""
        noise = torch.randn_like(actions).clamp_(-_NOISE_CLIP_SIGMAS, _NOISE_CLIP_SIGMAS)
        return self.action(actions.addcmul(noise, sigma))

    def joined(self, observations: Tensor, actions: Tensor) -> Tensor:
        """The critics' input."""
        return torch.cat([observations, actions], dim=1)

    def value(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """Q [critics, rows], from the critics' outputs."""
        return outputs[:, :, 0]

    def within_data(self, last: Layer, export: Callable[[], Policy], actions: Array) -> Policy:
        """Exports the actor, with its actions clipped to the range of the data set's actions."""
        low, high, spaces = actions.min(axis=0), actions.max(axis=0), self._spaces
        narrower = spaces.low and spaces.high and ((low > spaces.low) | (high < spaces.high)).any()
        return within_the_data(export(), low, high) if narrower else export()


class DiscreteHead(Head):
    """The actor gives probabilities, and the critics the expected value under them."""

    follows_critics = False

    def __init__(self, space: Discrete, device: torch.device) -> None:
        if not space.n_values:
            raise BadInput("The trainer needs the number of actions: give task.env, or a policy that outputs logits.")
        super().__init__(space, device)
        self._space, self.tolerance = space, 10 * self.tolerance

    def action(self, outputs: Tensor, masks: Tensor | None = None) -> Tensor:
        return self.logits(outputs, masks).softmax(dim=-1)

    def logits(self, outputs: Tensor, masks: Tensor | None) -> Tensor:
        outputs = functional.pad(outputs, (1, 0)) if isinstance(self._space, Switch) else outputs
        return outputs if masks is None else outputs.masked_fill(masks == 0, -1e30)

    def smoothed(self, actions: Tensor, sigma: Tensor) -> Tensor:
        return actions

    def joined(self, observations: Tensor, actions: Tensor) -> Tensor:
        return observations

    def value(self, outputs: Tensor, actions: Tensor) -> Tensor:
        return (outputs * actions).sum(dim=2)

    @torch.no_grad()
    def within_data(self, last: Layer, export: Callable[[], Policy], actions: Array) -> Policy:
        """An action that the data never took always scores under one that it did. It can still be learnt later."""
        assert last.bias is not None
        tried = np.unique(self._space.positions(actions.astype(int))).tolist()
        for action in set(range(len(last.bias))) - set(tried):
            last.weight[action], last.bias[action] = last.weight[tried[0]], last.bias[tried[0]] - _UNTRIED_HANDICAP
        return export()


class CompositeHead(Head):
    """Q adds up an expected value for each discrete part. Those all depend on the continuous parts."""

    def __init__(self, space: Composite, device: torch.device) -> None:
        super().__init__(space, device)
        self._heads = [_HEADS[type(leaf)](leaf, device) for leaf in space.leaves]
        self._outputs = [math.prod(leaf.output_shape) for leaf in space.leaves]
        self._masks = [leaf.mask_size or 0 for leaf in space.leaves]
        self._sizes = [len(leaf.scale) for leaf in space.leaves]
        discrete = np.repeat(np.array(self._masks) > 0, self._sizes)
        self.features, self.n_values = np.flatnonzero(~discrete), 1 + int(discrete.sum())
        self._continuous, self._discrete = (
            torch.tensor(np.flatnonzero(own), device=device) for own in (~discrete, discrete)
        )
        self.tolerance = torch.cat([head.tolerance for head in self._heads])

    def action(self, outputs: Tensor, masks: Tensor | None = None) -> Tensor:
        allowed = [None] * len(self._heads) if masks is None else masks.split_with_sizes(self._masks, 1)
        parts = zip(self._heads, outputs.split_with_sizes(self._outputs, 1), allowed, strict=True)
        return torch.cat([head.action(own, mask) for head, own, mask in parts], dim=1)

    def smoothed(self, actions: Tensor, sigma: Tensor) -> Tensor:
        parts = zip(self._heads, *(own.split_with_sizes(self._sizes, -1) for own in (actions, sigma)), strict=True)
        return torch.cat([head.smoothed(own, noise) for head, own, noise in parts], dim=1)

    def joined(self, observations: Tensor, actions: Tensor) -> Tensor:
        return torch.cat([observations, actions[:, self._continuous]], dim=1)

    def value(self, outputs: Tensor, actions: Tensor) -> Tensor:
        return outputs[:, :, 0] + (outputs[:, :, 1:] * actions[:, self._discrete]).sum(dim=2)


_HEADS: dict[type, Callable[[Any, torch.device], Head]] = {
    Continuous: Head,
    Discrete: DiscreteHead,
    Switch: DiscreteHead,
    Composite: CompositeHead,
}


def head_for(spec: Spec, device: torch.device) -> Head:
    """The spec is that of a plain policy."""
    if type(space := action_space(spec.spaces, spec.output_kind)) not in _HEADS:
        raise BadInput(
            f"The trainer cannot train a policy whose action is {spec.spaces.describe_actions()}. {ELSEWHERE}"
        )
    return _HEADS[type(space)](space, device)
