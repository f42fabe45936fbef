"""Makes the demo's mediocre Hopper policy again: `python -m benchmarks.demo_policy`.

Random search improves a linear policy until it manages a few hops, and spar pretrains a perceptron on its episodes.
"""

from pathlib import Path

import numpy as np

from spar.arrays import Array
from spar.controller.demo.robot import HOPPER, STARTER
from spar.data.loading import Dataset
from spar.episodes import Episode, Episodes
from spar.settings import Settings
from spar.simulation.environment import make_env, spaces_of

A_FEW_HOPS = 900


class _Search:
    """Augmented random search (Mania, Guy and Recht, 2018), with the paper's settings for Hopper."""

    def __init__(self, seed: int) -> None:
        self.weights = np.zeros((3, 11))
        self._env, self._rng = make_env(HOPPER, Path.cwd()), np.random.default_rng(seed)
        self._seen: list[Array] = []
        self._mean, self._deviation = np.zeros(11), np.ones(11)

    def improve(self) -> None:
        directions = self._rng.standard_normal((8, *self.weights.shape))
        episodes = [self.play(self.weights + sign * 0.025 * way) for way in directions for sign in (1, -1)]
        # Without the bonus for staying up, or it learns to stand still.
        scores = np.reshape([episode.rewards.sum() - len(episode) for episode in episodes], (-1, 2))
        best = np.argsort(-scores.max(axis=1))[:4]
        self.weights += 0.01 / 4 / scores[best].std() * np.tensordot(scores[best] @ [1, -1], directions[best], 1)
        self._seen += [episode.observations for episode in episodes]
        seen = np.concatenate(self._seen)
        self._mean, self._deviation = seen.mean(axis=0), seen.std(axis=0) + 1e-3

    def play(self, weights: Array, noise: float = 0) -> Episode:
        observation, _ = self._env.reset(seed=int(self._rng.integers(2**30)))
        steps, terminated, truncated = [], False, False
        while not (terminated or truncated):
            action = np.clip(self._rng.normal(weights @ ((observation - self._mean) / self._deviation), noise), -1, 1)
            following, reward, terminated, truncated, _ = self._env.step(action)
            steps.append((observation, action, reward))
            observation = following
        observations, actions, rewards = map(np.array, zip(*steps, strict=True))
        return Episode(observations, actions, rewards, observation, terminated)


def make_starter(seed: int = 0) -> bytes:
    from spar.training.pretraining import pretrain

    search = _Search(seed)
    while min(search.play(search.weights, 0.1).total(HOPPER) for _ in range(2)) < A_FEW_HOPS:
        search.improve()
    dataset = Dataset(Episodes.of([search.play(search.weights, 0.1) for _ in range(100)]))
    settings = Settings.layered({"training": {"pretraining_updates": 5000, "device": "cpu"}})
    return pretrain(dataset, spaces_of(HOPPER, Path.cwd()), settings, lambda _: None)[0].graph


if __name__ == "__main__":
    STARTER.write_bytes(make_starter())
