"""GCQL: REDQ's ensemble with CQL's penalty, for a stochastic actor. Equations 3 to 7 of the APL paper.

target:   r + γ min over a random pair of Q'ᵢ(s', a'),   a' ~ π(s')
critics:  Σᵢ (Qᵢ(s, a) − target)² + w (log Σ_{a' ~ π(s)} exp Qᵢ(s, a') − Qᵢ(s, a))
"""

import torch
from torch import Tensor

from training.objectives.base import Networks, bellman_error
from training.objectives.stochastic import Stochastic
from training.replay import Batch


class CQL(Stochastic):
    def targets(self, networks: Networks, batch: Batch) -> Tensor:
        observations = batch.next_observations
        actions, _ = self.sample(networks.actor, observations)
        pair = torch.rand(self.recipe.critics, device=observations.device).topk(2).indices
        values: Tensor = networks.target_critics(observations, actions, only=pair)
        return batch.rewards.addcmul(batch.discounts, values.amin(dim=0))

    def critic_loss(
        self, networks: Networks, observations: Tensor, actions: Tensor, targets: Tensor, weight: float
    ) -> Tensor:
        if not weight:
            return bellman_error(networks.critics(observations, actions), targets)
        count = self.recipe.sampled_actions
        with torch.no_grad():
            sampled, _ = self.sample(networks.actor, observations, count)
        every: Tensor = networks.critics(observations.repeat(1 + count, 1), torch.cat([actions, sampled]))
        values, others = every.view(len(every), 1 + count, -1).split_with_sizes([1, count], dim=1)
        penalty = (others.logsumexp(dim=1) - values[:, 0]).mean(dim=1).sum()
        return bellman_error(values[:, 0], targets) + weight * penalty
