"""The update: TD3, with the actor held near an anchor.

    critics:  (Q(s, a) − r − γ min Q'(s', π'(s') + noise))²
    actor:    −Q(s, π(s)) / mean|Q| + w (π(s) − anchor(s))²

Behind a gate the live data is the incumbent's, so it never corrects the learner's own errors. The anchor
keeps the learner where that data still speaks of it. Offline, the anchor is the data's action: TD3+BC.
"""

from copy import deepcopy

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from spar.settings import TrainingSettings
from training.actor import Actor
from training.adam import Adam, flatten
from training.critics import Critics
from training.replay import Batch, Replay

ROUND = 8
"""Updates between moves of the target networks. Their targets are computed in one pass."""
TARGET_RATE = 0.08
TARGET_SMOOTHING_SIGMA = 0.1
ACTOR_DELAY = 2


def configure_torch(settings: TrainingSettings) -> None:
    torch.manual_seed(settings.seed)
    torch.set_num_threads(settings.threads)
    torch.set_flush_denormal(True)  # Adam's moments for idle units decay into these, which are very slow


class Learner:
    def __init__(self, actor: Actor, anchor: Actor | None, replay: Replay, settings: TrainingSettings) -> None:
        self.anchor, self.updates = anchor, 0
        self._replay, self._settings = replay, settings
        spaces = actor.policy.spec.spaces
        self._discrete = spaces.choices is not None
        self.action_scale = torch.ones(replay.action_size)
        """Half the width of the action limits, so that noise and penalties suit any units."""
        if spaces.low is not None and spaces.high is not None:
            half = (torch.tensor(spaces.high) - torch.tensor(spaces.low)) / 2
            self.action_scale = torch.where((half > 0) & (half < 1e6), half, 1.0)
        self._critics = Critics(*replay.observation_moments(), replay.action_size, settings.hidden_size, self._discrete)
        self._target_critics = deepcopy(self._critics)
        self._critic_adam = Adam(_trained(self._critics), settings.learning_rate)
        self._target_critic_weights = flatten(_trained(self._target_critics))
        self.adopt(actor)

    def adopt(self, actor: Actor) -> None:
        """Train this actor from now on, with the critics as they are."""
        self.actor, self._target_actor = actor, deepcopy(actor)
        self._actor_adam = Adam(_trained(actor), self._settings.learning_rate)
        self._target_actor_weights = flatten(_trained(self._target_actor))

    def train(self, anchor_weight: float | None) -> None:
        """One round. With no weight, the actor only imitates its anchor while the critics learn its value."""
        size = self._settings.batch_size
        batch = self._replay.sample(ROUND * size, self._settings.offline_share)
        with torch.no_grad():
            states, actions = self._critics.normalised(batch.observations), batch.actions / self.action_scale
            targets = self._targets(batch)
            some = slice(ROUND * size // ACTOR_DELAY)
            anchored = self.anchor(batch.observations[some]) / self.action_scale if self.anchor else actions
        for update in range(ROUND):
            rows = slice(update * size, (update + 1) * size)
            values = self._critics(states[rows], actions[rows])
            self._critic_adam.descend(mse_loss(values, targets[rows].expand_as(values)))
            if (update + 1) % ACTOR_DELAY == 0:
                rows = slice(update // ACTOR_DELAY * size, (update // ACTOR_DELAY + 1) * size)
                self._actor_adam.descend(
                    self._actor_loss(batch.observations[rows], states[rows], anchored[rows], anchor_weight)
                )
        self._target_critic_weights.lerp_(self._critic_adam.flat, TARGET_RATE)
        self._target_actor_weights.lerp_(self._actor_adam.flat, TARGET_RATE)
        self.updates += ROUND

    def _targets(self, batch: Batch) -> Tensor:
        actions = self._target_actor(batch.next_observations)
        if not self._discrete:
            noise = torch.randn_like(actions).clamp_(-2.5, 2.5)
            actions = self.actor.limited(actions.addcmul(noise, self.action_scale, value=TARGET_SMOOTHING_SIGMA))
        values = self._target_critics(self._critics.normalised(batch.next_observations), actions / self.action_scale)
        return torch.addcmul(batch.rewards, batch.discounts, values.amin(dim=0))

    def _actor_loss(
        self, observations: Tensor, states: Tensor, anchored: Tensor, anchor_weight: float | None
    ) -> Tensor:
        actions = self.actor(observations) / self.action_scale
        distance = mse_loss(actions, anchored)
        if anchor_weight is None:
            return distance
        values: Tensor = self._critics(states, actions, only=self.updates // ROUND % 2)
        return anchor_weight * distance - values.mean() / (float(values.detach().abs().mean()) + 1e-6)


def _trained(network: torch.nn.Module) -> list[torch.nn.Parameter]:
    return [weight for weight in network.parameters() if weight.requires_grad]
