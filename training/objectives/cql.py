"""GCQL: REDQ's ensemble with CQL's penalty, for a stochastic actor. Equations 3 to 7 of the APL paper.

    target:   r + γ min over a random pair of Q'ᵢ(s', a'),   a' ~ π(s')
    critics:  Σᵢ (Qᵢ(s, a) − target)² + w (log Σ_{a' ~ π(s)} exp Qᵢ(s, a') − Qᵢ(s, a))
    actor:    α log π(a | s) − meanᵢ Qᵢ(s, a),   a ~ π(s)

The temperature α is tuned towards an entropy of minus the number of actions. What is served is π's mean.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from spar.arrays import Array
from spar.errors import BadInput
from spar.policy.actions.base import Distribution
from spar.policy.actions.continuous import Gaussian
from spar.policy.noise import Noise
from spar.simulation.playing import Player
from spar.training.config import Config
from spar.training.networks.actor import Actor
from spar.training.objectives.base import Networks, Objective, bellman_error

_LOG_SIGMA_LIMITS = -20, 2


class CQL(Objective):
    def __init__(self, actor: Actor, config: Config) -> None:
        super().__init__(actor, config)
        if actor.policy.spec.spaces.components or not actor.space.n_features:
            raise BadInput("The presets gcql and rlpd need continuous actions.")
        if actor.policy.spec.stateful or not actor.network.ends_in_its_head:
            raise BadInput(
                "The presets gcql and rlpd need a graph with no state, whose action follows from its last layer."
            )
        actions, features = actor.layers[-1].weight.shape
        self.log_sigma = nn.Linear(features, actions, device=actor.device)
        nn.init.zeros_(self.log_sigma.weight)
        nn.init.constant_(self.log_sigma.bias, -1)
        self.log_temperature = nn.Parameter(torch.zeros((), device=actor.device))

    def sample(self, actor: Actor, observations: Tensor, count: int = 1) -> tuple[Tensor, Tensor]:
        """Actions [count × rows, size], with Gaussian noise before the output mapping, and their log densities."""
        features = actor.network.features(observations)
        log_sigma = self.log_sigma(features).clamp(*_LOG_SIGMA_LIMITS)
        noise = torch.randn(count, *log_sigma.shape, device=actor.device)
        outputs = actor.layers[-1](features) + log_sigma.exp() * noise
        log_probs = -0.5 * noise.square() - log_sigma - 0.5 * math.log(2 * math.pi)
        if actor.network.squashes:  # log(1 − tanh²u), in a form that does not underflow
            log_probs = log_probs - 2 * (math.log(2) - outputs - nn.functional.softplus(-2 * outputs))
        return actor.head.action(actor.network.mapped(outputs.flatten(0, 1))), log_probs.sum(dim=2).flatten()

    def next_values(self, networks: Networks, observations: Tensor) -> Tensor:
        actions, _ = self.sample(networks.actor, observations)
        pair = torch.rand(self.config.critics, device=observations.device).topk(2).indices
        values: Tensor = networks.target_critics(observations, actions, only=pair)
        return values.amin(dim=0)

    def critic_loss(
        self, networks: Networks, observations: Tensor, actions: Tensor, targets: Tensor, weight: float
    ) -> Tensor:
        if not weight:
            return bellman_error(networks.critics(observations, actions), targets)
        count = self.config.sampled_actions
        with torch.no_grad():
            sampled, _ = self.sample(networks.actor, observations, count)
        every: Tensor = networks.critics(observations.repeat(1 + count, 1), torch.cat([actions, sampled]))
        values, others = every.view(len(every), 1 + count, -1).split_with_sizes([1, count], dim=1)
        penalty = (others.logsumexp(dim=1) - values[:, 0]).mean(dim=1).sum()
        return bellman_error(values[:, 0], targets) + weight * penalty

    def actor_loss(self, networks: Networks, observations: Tensor, anchors: Tensor, weight: float) -> Tensor:
        actions, log_probs = self.sample(networks.actor, observations)
        values: Tensor = networks.critics(observations, actions, only=slice(None))
        log_prob = log_probs.mean()
        tuning = -self.log_temperature * (log_prob.detach() - actions.shape[1])
        return self.log_temperature.detach().exp() * log_prob - values.mean() + tuning

    def explorer(self, actor: Actor) -> Player:
        return _Sampler(self, actor)


class _Sampler:
    def __init__(self, objective: CQL, actor: Actor) -> None:
        self._objective, self._actor, self.spec, self.actions = objective, actor, actor.policy.spec, actor.space

    @torch.no_grad()
    def advance(
        self, observations: Array, masks: Array | None, states: Array | None, noise: Noise | None
    ) -> tuple[Distribution, Array, Array]:
        rows = self._actor.rows_for(observations)
        actions = self._objective.sample(self._actor, rows)[0].numpy(force=True)
        shaped = actions.reshape(-1, *self._actor.policy.spec.spaces.action_shape)
        faults = np.asarray(~np.isfinite(actions).all(axis=1))
        return Gaussian(shaped, 0, np.array(-np.inf), np.array(np.inf)), faults, np.zeros((len(actions), 0))
