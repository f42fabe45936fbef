"""TD3, with the actor held near an anchor: the incumbent's action, or for TD3+BC the data's.

target:   r + γ min_i Q'ᵢ(s', π'(s') + noise)
critics:  Σᵢ (Qᵢ(s, a) − target)²
actor:    −Q₁(s, π(s)) / mean|Q₁| + w (π(s) − anchor)²
"""

from torch import Tensor
from torch.nn.functional import mse_loss

from spar.training.objectives.base import Networks, Objective, bellman_error


class TD3(Objective):
    def next_values(self, networks: Networks, observations: Tensor) -> Tensor:
        actor = networks.target_actor
        actions = actor.head.smoothed(actor(observations), self.config.target_smoothing_sigma * actor.scale)
        values: Tensor = networks.target_critics(observations, actions)
        return values.amin(dim=0)

    def critic_loss(
        self, networks: Networks, observations: Tensor, actions: Tensor, targets: Tensor, weight: float
    ) -> Tensor:
        return bellman_error(networks.critics(observations, actions), targets)

    def actor_loss(self, networks: Networks, observations: Tensor, anchors: Tensor, weight: float) -> Tensor:
        actions, scale = networks.actor(observations), networks.actor.scale
        values: Tensor = networks.critics(observations, actions, only=slice(1))
        loss = values.mean() / (-1e-6 - values.detach().abs().mean())
        return loss.add(mse_loss(actions / scale, anchors / scale), alpha=weight) if weight else loss
