"""A first policy from a data set alone."""

from collections.abc import Callable

import numpy as np

from spar.datasets import Dataset
from spar.errors import BadInput, SparError
from spar.graphs import make_policy
from spar.policy import Policy, Spaces
from spar.settings import Settings
from training import checkpoints
from training.actor import Actor
from training.blank import blank_graph
from training.devices import configure_torch
from training.learner import Learner, Phase
from training.recipes import Recipe
from training.replay import Replay


def pretrain(
    dataset: Dataset, spaces: Spaces | None, settings: Settings, progress: Callable[[int], None]
) -> tuple[Policy, bytes]:
    """The policy, and a checkpoint that hands its critics on to the trainer.

    With no simulator to give `spaces`, the data's own extremes are the action limits.
    """
    training, spaces = settings.training, spaces or _spaces_of(dataset)
    recipe, device = Recipe.of(training), configure_torch(training)
    replay = Replay(spaces, recipe, training.replay_megabytes, device)
    if not sum(replay.add(episode, recent=False) for episode in dataset.episodes):
        raise BadInput("The data set has no transition to learn from.")
    graph = blank_graph(spaces, *replay.observation_moments(), recipe.hidden_size, np.random.default_rng(training.seed))
    learner = Learner(Actor(make_policy(graph, settings.policy, spaces), device), replay, recipe, training.seed)
    while learner.updates < recipe.pretraining_updates:
        learner.train(Phase.PRETRAIN)
        progress(learner.updates)
    if learner.diverged():
        raise SparError("Pretraining diverged. Try a lower training.learning_rate.")
    policy = learner.actor.export(replay.observations(256))
    return policy, checkpoints.encode(
        learner, checkpoints.Progress(parent=1, base=policy.digest, earned=learner.updates)
    )


def _spaces_of(dataset: Dataset) -> Spaces:
    shape = dataset.episodes[0].observations.shape[1:]
    actions = np.concatenate([episode.actions.reshape(len(episode), -1) for episode in dataset.episodes])
    if actions.dtype.kind in "iu" and actions.shape[1] == 1:
        return Spaces(observation_shape=shape, choices=int(actions.max()) + 1)
    low, high = actions.min(axis=0).tolist(), actions.max(axis=0).tolist()
    return Spaces(observation_shape=shape, action_shape=actions.shape[1:], low=low, high=high)
