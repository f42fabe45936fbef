"""What an objective must say."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor, nn

from spar.simulator import Player
from training.actor import Actor
from training.critics import Critics
from training.recipes import Recipe


class Networks(NamedTuple):
    actor: Actor
    critics: Critics
    target_actor: Actor
    target_critics: Critics


class Objective(nn.Module, ABC):
    """Its own parameters, if it has any, train with the actor's. `weight` is the penalty's, and 0 drops it."""

    def __init__(self, actor: Actor, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe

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
        """The actor with its own way to explore. None: add noise to its export."""
        return None


def bellman_error(values: Tensor, targets: Tensor) -> Tensor:
    """Each critic's mean squared error, added up."""
    return len(values) * nn.functional.mse_loss(values, targets.expand_as(values))
