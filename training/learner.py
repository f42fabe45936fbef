"""The one update loop."""

import random
from copy import deepcopy
from enum import Enum, auto

import torch
from torch import Tensor, nn

from spar.simulation.playing import Player
from spar.training.config import Config
from spar.training.devices import Captures
from spar.training.networks.actor import Actor
from spar.training.networks.adam import Adam, flatten
from spar.training.networks.critics import Critics
from spar.training.objectives import OBJECTIVES, Networks, advantage_weighted_loss
from spar.training.replay import Replay

_DIVERGENCE_FACTOR = 100
_MOST_DOUBLINGS = 4


class Phase(Enum):
    PRETRAIN = auto()
    """Offline, with the penalty on every batch."""
    EVALUATE = auto()
    """The critics learn the value of the actor as it is."""
    IMITATE = auto()
    """After a reset: the actor copies the anchor, and the critics learn its value."""
    IMPROVE = auto()


class Learner:
    def __init__(self, actor: Actor, replay: Replay, config: Config, seed: int = 0) -> None:
        self.updates, self.action_scale = 0, replay.action_scale()
        actor.scale = torch.from_numpy(self.action_scale).to(actor.device)
        self.critics = Critics(*replay.observation_moments(), actor, config)
        self.objective = OBJECTIVES[config.objective](actor, config)
        self._replay, self._config, self._coin = replay, config, random.Random(seed)
        unit = replay.typical_reward() if config.normalise_rewards else 1.0
        self._reward_unit = torch.tensor(float(unit), device=actor.device)
        self._captures = Captures(config.cuda_graphs and actor.device.type == "cuda")
        self._anchor: Actor | None = None
        self.restart(actor)

    def restart(self, actor: Actor) -> None:
        """Go on with this actor, and with whichever weights now take gradients. Call it after a reset."""
        self.actor, rate = actor, self._config.learning_rate
        actor.scale = torch.from_numpy(self.action_scale).to(actor.device)
        self._networks = networks = Networks(actor, self.critics, deepcopy(actor), deepcopy(self.critics))
        self._critic_adam = Adam(_trained(self.critics), rate)
        self._actor_adam = Adam(_trained(actor) + _trained(self.objective), rate * self._config.actor_learning_share)
        self._target_weights = flatten(_trained(networks.target_critics)), flatten(_trained(networks.target_actor))
        self._captures.forget()

    def anchor_to(self, anchor: Actor) -> None:
        """Sets the actor that the penalty pulls towards. Until this is called, the anchor is the data's action."""
        self._anchor = anchor
        self._captures.forget()

    def explorer(self) -> Player | None:
        return self.objective.explorer(self.actor)

    def train(self, phase: Phase) -> None:
        """One round of updates."""
        draws = tuple(self.draw(phase) for _ in range(self._config.round))
        self._captures.run((phase, draws), lambda: self._round(phase, draws))
        self.updates += len(draws)

    def draw(self, phase: Phase) -> tuple[int, float]:
        """For one batch: how many of its rows are recent, and the penalty's weight."""
        config = self._config
        if phase is Phase.PRETRAIN:
            return 0, config.pretraining_weight
        if config.penalty == "incumbent":
            halvings = min(max((config.trusted_steps // len(self._replay)).bit_length() - 1, 0), _MOST_DOUBLINGS)
            recent = round(config.batch_size * (1 - config.offline_share)) if self._replay.recent else 0
            return recent, config.penalty_weight * 2**halvings
        if self._replay.recent <= config.online_start:
            return 0, config.penalty_weight
        return (0, config.penalty_weight) if self._coin.random() < config.offline_share else (config.batch_size, 0)

    @torch.no_grad()
    def diverged(self) -> bool:
        """Whether a weight is not finite, or a value is far beyond any that the rewards could add up to."""
        observations = self._replay.sample(64, (0,)).observations
        largest = self.critics(observations, self.actor(observations)).abs().max()
        possible = (self._replay.largest_reward / self._reward_unit + 1) / (1 - self._config.discount)
        return not (largest < _DIVERGENCE_FACTOR * possible and self._actor_adam.flat.isfinite().all())

    def tensors(self) -> dict[str, Tensor]:
        """Every tensor of the learner's state, by name. They share memory with the learner."""
        modules = self._networks._asdict() | {"objective": self.objective}
        tensors = {f"{name}.{key}": value for name in modules for key, value in modules[name].state_dict().items()}
        moments = {"actor_adam": self._actor_adam.moments, "critic_adam": self._critic_adam.moments}
        return tensors | moments | {"reward_unit": self._reward_unit}

    def _round(self, phase: Phase, draws: tuple[tuple[int, float], ...]) -> None:
        config, networks, objective, size = self._config, self._networks, self.objective, self._config.batch_size
        batch = self._replay.sample(size, tuple(recent for recent, _ in draws))
        observations, actions = batch.observations.chunk(len(draws)), batch.actions.chunk(len(draws))
        actor_turns = [] if phase is Phase.EVALUATE else range(config.actor_delay - 1, len(draws), config.actor_delay)
        with torch.no_grad():
            following = objective.next_values(networks, batch.next_observations)
            targets = torch.addcmul(batch.rewards / self._reward_unit, batch.discounts, following).chunk(len(draws))
            anchors = dict(enumerate(actions))
            if self._anchor and actor_turns:
                anchored = self._anchor(torch.cat([observations[turn] for turn in actor_turns]))
                anchors = dict(zip(actor_turns, anchored.chunk(len(actor_turns)), strict=True))
        for turn, (_, weight) in enumerate(draws):
            loss = objective.critic_loss(networks, observations[turn], actions[turn], targets[turn], weight)
            self._critic_adam.descend(loss)
            if turn in actor_turns and phase is Phase.IMITATE:
                errors = (self.actor(observations[turn]) - anchors[turn]) / self.actor.scale
                self._actor_adam.descend(errors.square().mean())
            elif turn in actor_turns and phase is Phase.PRETRAIN and not self.actor.head.follows_critics:
                self._actor_adam.descend(advantage_weighted_loss(networks, observations[turn], actions[turn]))
            elif turn in actor_turns:
                self._actor_adam.descend(objective.actor_loss(networks, observations[turn], anchors[turn], weight))
        for target, adam in zip(self._target_weights, (self._critic_adam, self._actor_adam), strict=True):
            target.lerp_(adam.flat[: len(target)], config.tau)


def _trained(network: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in network.parameters() if weight.requires_grad]
