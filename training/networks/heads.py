"""How the networks treat each kind of action: the actor's last step, and the critics' view of an action."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from spar.arrays import Array
from spar.errors import BadInput
from spar.policy.actions import action_space
from spar.policy.actions.continuous import Continuous
from spar.policy.actions.discrete import Discrete, Indexed
from spar.policy.spec import Policy, Spaces, Spec
from spar.training.onnx.initial_graph import within_the_data
from spar.training.onnx.to_torch import Layer, clip

_NOISE_CLIP_SIGMAS, _UNTRIED_HANDICAP = 2.5, 2


class Head:
    """Networks see actions as the action space encodes them. This class is for continuous ones."""

    follows_critics = True
    """Whether the actor may climb the critics' gradient offline. If not, it only weights the data's own actions."""

    def __init__(self, spaces: Spaces, device: torch.device) -> None:
        self._spaces = spaces
        self._limits = [torch.tensor(limit, device=device) for limit in (spaces.low, spaces.high) if limit]

    def action(self, outputs: Tensor) -> Tensor:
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

    def comparable(self, served: Array, ours: Array) -> tuple[Array, Array]:
        """A graph's actions and the actor's, as numbers that are close if they act alike."""
        return served.reshape(ours.shape), ours

    def within_data(self, last: Layer, export: Callable[[], Policy], actions: Array) -> Policy:
        """Exports the actor, with its actions clipped to the range of the data set's actions."""
        low, high, spaces = actions.min(axis=0), actions.max(axis=0), self._spaces
        narrower = spaces.low and spaces.high and ((low > spaces.low) | (high < spaces.high)).any()
        return within_the_data(export(), low, high) if narrower else export()


class DiscreteHead(Head):
    """The actor gives probabilities, and the critics the expected value under them."""

    follows_critics = False

    def __init__(self, spaces: Spaces, device: torch.device) -> None:
        if not spaces.n_actions:
            raise BadInput("The trainer needs the number of actions: give task.env, or a policy that outputs logits.")
        self._space = Discrete(spaces)

    def action(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(dim=-1)

    def smoothed(self, actions: Tensor, sigma: Tensor) -> Tensor:
        return actions

    def joined(self, observations: Tensor, actions: Tensor) -> Tensor:
        return observations

    def value(self, outputs: Tensor, actions: Tensor) -> Tensor:
        return (outputs * actions).sum(dim=2)

    def comparable(self, served: Array, ours: Array) -> tuple[Array, Array]:
        """Compares the probabilities of the chosen actions, because a tie may break either way."""
        return ours[np.arange(len(ours)), self._space.positions(served)][:, None], ours.max(axis=1, keepdims=True)

    @torch.no_grad()
    def within_data(self, last: Layer, export: Callable[[], Policy], actions: Array) -> Policy:
        """An action that the data never took always scores under one that it did. It can still be learnt later."""
        assert last.bias is not None
        tried = np.unique(self._space.positions(actions.astype(int))).tolist()
        for action in set(range(len(last.bias))) - set(tried):
            last.weight[action], last.bias[action] = last.weight[tried[0]], last.bias[tried[0]] - _UNTRIED_HANDICAP
        return export()


_ELSEWHERE = "Train candidates elsewhere, and submit them."
_HEADS: dict[type, type[Head]] = {Continuous: Head, Discrete: DiscreteHead, Indexed: DiscreteHead}


def head_for(spec: Spec, device: torch.device) -> Head:
    require_trainable(spec.spaces, spec.output_kind)
    if spec.chunk_steps:
        raise BadInput(f"The trainer cannot train a policy that gives chunks of actions. {_ELSEWHERE}")
    return _HEADS[type(action_space(spec.spaces, spec.output_kind))](spec.spaces, device)


def require_trainable(spaces: Spaces, output_kind: str | None = None) -> None:
    if type(action_space(spaces, output_kind)) not in _HEADS:
        raise BadInput(f"The trainer cannot train a policy whose action is {spaces.describe_actions()}. {_ELSEWHERE}")
    if spaces.features:
        raise BadInput(f"The trainer cannot train a policy that observes text or lists. {_ELSEWHERE}")
