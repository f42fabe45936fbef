"""A first policy from a data set alone."""

from collections.abc import Callable

import numpy as np

from spar.datasets import Dataset
from spar.errors import BadInput
from spar.graphs import make_policy
from spar.policy import Policy, Spaces
from spar.settings import Settings
from training.actor import Actor
from training.blank import blank_graph
from training.learner import Learner, configure_torch
from training.replay import Replay

CLONING_WEIGHT = 0.4
"""TD3+BC's published balance, α = 2.5, as a weight on the cloning term."""


def pretrain(dataset: Dataset, spaces: Spaces | None, settings: Settings, progress: Callable[[int], None]) -> Policy:
    """TD3+BC. With no simulator to give `spaces`, the data's own extremes are the action limits."""
    training = settings.training
    configure_torch(training)
    rng = np.random.default_rng(training.seed)
    spaces = spaces or _spaces_of(dataset)
    replay = Replay(spaces, dataset.steps, training.discount, rng)
    if not sum(replay.add(episode, offline=True) for episode in dataset.episodes):
        raise BadInput("The data set has no transition to learn from.")
    graph = blank_graph(spaces, *replay.observation_moments(), training.hidden_size, rng)
    learner = Learner(Actor(make_policy(graph, settings.policy, spaces)), None, replay, training)
    while learner.updates < training.pretraining_updates:
        learner.train(CLONING_WEIGHT)
        progress(learner.updates)
    return learner.actor.export(replay.sample(256, 1).observations.numpy())


def _spaces_of(dataset: Dataset) -> Spaces:
    shape = dataset.episodes[0].observations.shape[1:]
    actions = np.concatenate([episode.actions.reshape(len(episode), -1) for episode in dataset.episodes])
    if actions.dtype.kind in "iu" and actions.shape[1] == 1:
        return Spaces(observation_shape=shape, choices=int(actions.max()) + 1)
    low, high = actions.min(axis=0).tolist(), actions.max(axis=0).tolist()
    return Spaces(observation_shape=shape, action_shape=actions.shape[1:], low=low, high=high)
