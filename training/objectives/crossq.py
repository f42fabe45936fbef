"""CrossQ: no target networks. Critics with batch normalisation see both ends of each transition in one pass.

target:   r + γ (minᵢ Qᵢ(s', a') − α log π(a' | s')),   a' ~ π(s')
critics:  Σᵢ (Qᵢ(s, a) − target)²

It has no penalty to weigh, so with any weight, as in pretraining, the actor only copies its anchor.
"""

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from training.objectives.base import Networks, bellman_error
from training.objectives.stochastic import Stochastic
from training.replay import Batch


class CrossQ(Stochastic):
    def targets(self, networks: Networks, batch: Batch) -> Tensor:
        """The parts of each target, as columns: the values come later, with the critics' own pass."""
        actions, log_probs = self.sample(networks.actor, batch.next_observations)
        rewards = batch.rewards - batch.discounts * self.log_temperature.exp() * log_probs
        return torch.column_stack([rewards, batch.discounts, batch.next_observations, actions])

    def critic_loss(
        self, networks: Networks, observations: Tensor, actions: Tensor, targets: Tensor, weight: float
    ) -> Tensor:
        rewards, discounts, following, chosen = targets.tensor_split([1, 2, 2 + observations.shape[1]], dim=1)
        both: Tensor = networks.critics(torch.cat([observations, following]), torch.cat([actions, chosen]))
        values, next_values = both.chunk(2, dim=1)
        return bellman_error(values, rewards[:, 0] + discounts[:, 0] * next_values.detach().amin(dim=0))

    def actor_loss(self, networks: Networks, observations: Tensor, anchors: Tensor, weight: float) -> Tensor:
        if weight:
            return mse_loss(networks.actor(observations), anchors)
        return super().actor_loss(networks, observations, anchors, weight)
