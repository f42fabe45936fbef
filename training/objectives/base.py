"""The interface of an objective, and the losses that objectives share."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from spar.simulation.playing import Player
from spar.training.config import Config
from spar.training.networks.actor import Actor
from spar.training.networks.critics import Critics

_SHARPNESS = 3.0


class Networks(NamedTuple):
    actor: Actor
    critics: Critics
    target_actor: Actor
    target_critics: Critics


class Objective(nn.Module, ABC):
    """Its own parameters, if it has any, train with the actor's. `weight` is the penalty's, and 0 drops it."""

    def __init__(self, actor: Actor, config: Config) -> None:
        super().__init__()
        self.config = config

    @abstractmethod
    def next_values(self, networks: Networks, observations: Tensor) -> Tensor:
        """What the critics' target bootstraps from."""

    @abstractmethod
    def critic_loss(
        self, networks: Networks, observations: Tensor, actions: Tensor, targets: Tensor, weight: float
    ) -> Tensor: ...

    @abstractmethod
    def actor_loss(self, networks: Networks, observations: Tensor, anchors: Tensor, weight: float) -> Tensor: ...

    def explorer(self, actor: Actor) -> Player | None:
        """A player with the objective's own exploration, or None to add noise to the exported actor."""
        return None


def bellman_error(values: Tensor, targets: Tensor) -> Tensor:
    """Each critic's mean squared error, added up."""
    return len(values) * nn.functional.mse_loss(values, targets.expand_as(values))


def advantage_weighted_loss(networks: Networks, observations: Tensor, actions: Tensor) -> Tensor:
    """−exp(A(s, a) / β) log π(a | s), for the discrete actions in the data.

    Critics know nothing of an action that was not taken, and may rate it best. This loss never moves towards one.
    """
    chances = networks.actor(observations)
    with torch.no_grad():
        taken, expected = (networks.critics(observations, own).mean(dim=0) for own in (actions, chances))
        advantages = taken - expected
        weights = (_SHARPNESS * advantages / (advantages.square().mean().sqrt() + 1e-6)).clamp(max=_SHARPNESS).exp()
    loss: Tensor = -(weights * ((chances * actions).sum(dim=1) + 1e-8).log()).sum() / weights.sum()
    return loss
