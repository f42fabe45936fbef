"""Learning in a simulator from nothing, for as long as it takes to reach a return."""

from pathlib import Path

import numpy as np

from spar import seeds
from spar.graphs import make_policy
from spar.policy import Policy
from spar.settings import PolicySettings, TrainingSettings
from spar.simulator import Simulators, spaces_of
from spar.task import Task
from training.actor import Actor
from training.blank import blank_graph
from training.devices import configure_torch
from training.feed import noisy
from training.learner import Learner, Phase
from training.recipes import Recipe
from training.replay import Replay


def train_from_scratch(task: Task, folder: Path, stop_at: float) -> Policy:
    """The first policy whose noisy episodes average `stop_at` and do not just run out the clock."""
    settings, recipe = TrainingSettings(device="cpu"), Recipe(hidden_size=128, penalty_weight=0.001)
    configure_torch(settings)
    spaces, simulators, rng = spaces_of(task, folder), Simulators(task, folder), np.random.default_rng(settings.seed)
    replay = Replay(spaces, recipe, settings.replay_megabytes)
    size = replay.observation_size
    graph = blank_graph(spaces, np.zeros(size), np.ones(size), recipe.hidden_size, rng)
    policy = make_policy(graph, PolicySettings(), spaces)

    def explore(noise: float, count: int) -> float:
        episodes = simulators.run(noisy(policy, noise), rng.integers(len(seeds.TRAINING), size=count).tolist())
        for episode in episodes:
            replay.add(episode)
        return float(np.mean([episode.total(task) * episode.terminated for episode in episodes]))

    while len(replay) < 5000:
        explore(1.0, 8)
    learner = Learner(Actor(policy), replay, recipe)
    learner.anchor_to(Actor(policy))  # a blank policy's actions are near zero, so this keeps them off their limits
    while explore(0.2, 2) < 0.8 * stop_at or explore(0.1, 8) < stop_at:
        while learner.updates < len(replay):
            learner.train(Phase.IMPROVE)
        policy = learner.actor.export(replay.observations(64))
    return policy
