"""Learning single decisions among discrete actions or items, with no critics and no bootstrapping.

model:  E[r | x, a] = L(x) · π(a | x), with rewards scaled to [0, 1]
loss:   Σᵢ wᵢ BCE(L(xᵢ) π(aᵢ | xᵢ), rᵢ) / Σᵢ wᵢ + λ/n ‖θ − θ₀‖², with wᵢ = propensityᵢ^(−1/4)

π is the policy's own softmax, so it starts from what the policy knows, and its best action is the one that earns most.
For an item, π is the exponential of its score. The level L is log-linear in the position in a slate, and in what the
head sees. Where that fits badly, the error falls on actions that were rarely taken. The weights spread it more evenly,
at little cost in variance.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from spar.arrays import Array
from spar.episodes import Episodes
from spar.policy.spec import Spec
from spar.task import Task
from spar.training.config import Config
from spar.training.learner import Phase
from spar.training.networks.actor import Actor
from spar.training.networks.adam import Adam
from spar.training.networks.heads import DiscreteHead
from spar.training.plain import POSITION
from spar.training.replay import Replay

_PRIOR, _LEVEL_PRIOR, _BIAS_PRIOR, _WEIGHT_POWER, _NEARLY_SURE = 15, 10, 0.3, 0.25, 0.95
_HEAD_RATE = 5
"""In learning rates: how far one update may move a logit."""


def decides_once(task: Task, spec: Spec) -> bool:
    """Items and slates are learnt from each step's own reward, at any horizon."""
    spaces = spec.spaces
    return bool(spaces.items or spaces.slate_size or (task.horizon == 1 and spaces.n_actions))


class Decisions(Replay):
    """A row has the propensity in place of a discount, and its position in a slate in place of a next observation."""

    bootstraps, least, most = False, math.inf, -math.inf

    def _transitions(self, episodes: Episodes) -> Array:
        played = episodes.lengths > 0
        firsts, seen = episodes.starts[played], self._with_masks(self._rows_seen(episodes)[0], episodes.masks)
        log_probs = np.zeros(len(firsts)) if episodes.log_probs is None else np.nan_to_num(episodes.log_probs[firsts])
        actions, rewards = self._space.encode(episodes.actions[firsts]), episodes.rewards[firsts]
        positions = episodes.metrics.get(POSITION, np.zeros(len(episodes)))[played]
        with np.errstate(over="ignore"):
            rows = np.column_stack([seen[firsts], actions, rewards, np.exp(log_probs), positions]).astype(np.float32)
        sound = np.isfinite(rows).all(axis=1)
        if self._mask_size:
            sound &= (actions * seen[firsts, self.observation_size :]).any(axis=1)
        self.least, self.most = rewards[sound].min(initial=self.least), rewards[sound].max(initial=self.most)
        return np.asarray(rows[sound])


class DecisionLearner:
    """It stands in for a `Learner`."""

    critics = None

    def __init__(self, actor: Actor, replay: Decisions, config: Config) -> None:
        self.updates, self.action_scale, self._replay, self._config = 0, replay.action_scale(), replay, config
        self.restart(actor)

    @torch.no_grad()
    def restart(self, actor: Actor) -> None:
        """The weights as they are now become θ₀."""
        self.actor, head = actor, actor.layers[-1]
        rows, actions, rewards, *_ = self._replay.sample(2048, (0,))
        log_probs, features = self._log_probs(rows, actions)
        size = float(features.square().sum(dim=1).mean().sqrt()) or 1
        level = (self._scaled(rewards).mean() + 1e-3).log() - log_probs.logsumexp(dim=0) + math.log(len(rows))
        self._slopes = nn.Parameter(features.new_zeros(features.shape[1]))
        self._levels = nn.Parameter(level.repeat(actor.policy.spec.spaces.slate_size or 1))
        spread = size**2 / features.shape[1]
        # For each weight: its step size in learning rates, and the strength of its prior.
        plan = {own: (1.0, layer.fan_in / 4) for layer in actor.layers for own in layer.parameters()}
        plan |= {
            own: (_HEAD_RATE / size, spread) if own is head.weight else (1, _BIAS_PRIOR) for own in head.parameters()
        }
        # An item's score is free to take up the level, which must then not compete with it.
        plan[self._slopes] = _HEAD_RATE / size / 3 * isinstance(actor.head, DiscreteHead), _LEVEL_PRIOR * spread
        plan = {own: pair for own, pair in plan.items() if own.requires_grad} | {self._levels: (4, 0)}
        rates, priors = (torch.cat([torch.full_like(w, pair[at]).ravel() for w, pair in plan.items()]) for at in (0, 1))
        self._weights, self._priors = [*plan], _PRIOR * priors
        self._adam = Adam(self._weights, self._config.learning_rate, rates)
        self._start = self._adam.flat.clone()

    def train(self, phase: Phase) -> None:
        config = self._config
        recent = round(config.batch_size * (1 - config.offline_share)) * bool(self._replay.recent)
        for _ in range(config.round):
            rows, actions, rewards, propensities, positions = self._replay.sample(config.batch_size, (recent,))
            log_probs, features = self._log_probs(rows, actions)
            log_means = log_probs + features.detach() @ self._slopes + self._levels[positions[:, 0].long()]
            # Beyond nearly sure, the logarithm of the chance of no reward goes on as a straight line.
            within = log_means.clamp(max=math.log(_NEARLY_SURE))
            log_misses, rewards = torch.log1p(-within.exp()) + within - log_means, self._scaled(rewards)
            losses = -rewards * log_means.clamp(max=0) - (1 - rewards) * log_misses
            weights = propensities.clamp(min=1e-4) ** -_WEIGHT_POWER
            moved = torch.cat([own.ravel() for own in self._weights]) - self._start
            self._adam.descend(losses @ weights / weights.sum() + self._priors @ moved.square() / len(self._replay))
        self.updates += config.round

    def explorer(self) -> None:
        return None

    def diverged(self) -> bool:
        return not self._adam.flat.isfinite().all()

    def tensors(self) -> dict[str, Tensor]:
        tensors = {f"actor.{key}": value for key, value in self.actor.state_dict().items()}
        own = {"slopes": self._slopes.data, "levels": self._levels.data, "start": self._start}
        return tensors | own | {"decision_adam": self._adam.moments}

    def _scaled(self, rewards: Tensor) -> Tensor:
        return (rewards - self._replay.least) / ((self._replay.most - self._replay.least) or 1)

    def _log_probs(self, rows: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Of the actions that were taken, or for items their scores. Also returns what the head sees."""
        rows, masks = self.actor.split(rows)
        scores, features = self.actor.network.with_features(rows)
        if isinstance(head := self.actor.head, DiscreteHead):
            scores = head.logits(scores, masks).log_softmax(dim=1).gather(1, actions.argmax(dim=1, keepdim=True))
        return scores[:, 0], features.flatten(1)
