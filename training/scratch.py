"""Learning in a simulator from nothing, for as long as it takes to reach a return."""

from pathlib import Path

import numpy as np

from spar import seeds
from spar.graphs import make_policy
from spar.policy import Policy
from spar.runner import Runner
from spar.settings import PolicySettings, TrainingSettings
from spar.simulator import Simulators, spaces_of
from spar.task import Task
from training.actor import Actor
from training.blank import blank_graph
from training.learner import Learner, configure_torch
from training.replay import Replay


def train_from_scratch(task: Task, folder: Path, stop_at: float) -> Policy:
    """The first policy whose noisy episodes average `stop_at`, for a task with continuous actions."""
    settings, spaces = TrainingSettings(hidden_size=128), spaces_of(task, folder)
    configure_torch(settings)
    rng = np.random.default_rng(settings.seed)
    simulators = Simulators(task, folder)
    replay = Replay(spaces, settings.replay_steps, settings.discount, rng)
    size = replay.observation_size
    graph = blank_graph(spaces, np.zeros(size), np.ones(size), settings.hidden_size, rng)
    policy = make_policy(graph, PolicySettings(), spaces)

    def explore(noise: float, count: int) -> list[float]:
        runner = Runner(policy.exploring("gaussian", noise))
        episodes = simulators.run(runner, rng.integers(len(seeds.TRAINING), size=count).tolist())
        for episode in episodes:
            replay.add(episode)
        return [episode.total(task) for episode in episodes]

    while len(replay) < 5000:
        explore(1.0, 8)
    learner = Learner(Actor(policy), Actor(policy), replay, settings)
    while np.mean(explore(0.2, 2)) < 0.8 * stop_at or np.mean(explore(0.1, 8)) < stop_at:
        while learner.updates < len(replay):
            learner.train(anchor_weight=0.001)
        policy = learner.actor.export(replay.sample(64, 1).observations.numpy())
    return policy
