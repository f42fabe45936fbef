"""A first policy from a data set alone."""

from collections.abc import Callable

import numpy as np
import torch

from spar.arrays import Array
from spar.data.loading import Dataset
from spar.errors import BadInput, SparError
from spar.policy.loading import make_policy
from spar.policy.spec import Policy, Spaces
from spar.settings import Settings
from spar.training import checkpoints
from spar.training.config import Config
from spar.training.devices import configure_torch
from spar.training.learner import Learner, Phase
from spar.training.networks.actor import Actor
from spar.training.onnx.initial_graph import initial_graph, within_the_data
from spar.training.replay import Replay

_UNTRIED_HANDICAP = 2


def pretrain(
    dataset: Dataset, spaces: Spaces | None, settings: Settings, progress: Callable[[int], None]
) -> tuple[Policy, bytes]:
    """The policy, and a checkpoint that hands its critics on to the trainer.

    With no simulator to give `spaces`, the data's own extremes are the action limits.
    """
    training, spaces = settings.training, (spaces or _spaces_of(dataset)).replace(gymnasium_order=())
    config, device = Config.of(training), configure_torch(training)
    replay = Replay(spaces, config, training.replay_megabytes, device)
    if not sum(replay.add(episode, recent=False) for episode in dataset.episodes):
        raise BadInput("The data set has no transition to learn from.")
    graph = initial_graph(
        spaces, *replay.observation_moments(), config.hidden_size, np.random.default_rng(training.seed)
    )
    learner = Learner(
        Actor(make_policy(graph, settings.policy.replace(parts=()), spaces), device), replay, config, training.seed
    )
    while learner.updates < config.pretraining_updates:
        learner.train(Phase.PRETRAIN)
        progress(learner.updates)
    if learner.diverged():
        raise SparError("Pretraining diverged. Try a lower training.learning_rate.")
    actions = _actions_of(dataset)
    if spaces.n_actions:
        _rule_out_untried(learner.actor, np.unique(actions).astype(int).tolist())
    policy = learner.actor.export(replay.observations(256))
    if spaces.low and spaces.high and ((actions.min(axis=0) > spaces.low) | (actions.max(axis=0) < spaces.high)).any():
        policy = within_the_data(policy, actions.min(axis=0), actions.max(axis=0))
    return policy, checkpoints.encode(
        learner, checkpoints.Progress(parent=1, base=policy.digest, earned=learner.updates)
    )


@torch.no_grad()
def _rule_out_untried(actor: Actor, tried: list[int]) -> None:
    """An action that the data never took always scores under one that it did. It can still be learnt later."""
    head = actor.layers[-1]
    assert head.bias is not None
    for action in set(range(len(head.bias))) - set(tried):
        head.weight[action], head.bias[action] = head.weight[tried[0]], head.bias[tried[0]] - _UNTRIED_HANDICAP


def _actions_of(dataset: Dataset) -> Array:
    return np.concatenate([episode.actions.reshape(len(episode), -1) for episode in dataset.episodes])


def _spaces_of(dataset: Dataset) -> Spaces:
    shape = dataset.episodes[0].observations.shape[1:]
    actions = _actions_of(dataset)
    if actions.dtype.kind in "iu" and actions.shape[1] == 1:
        if actions.min() < 0:
            raise BadInput("The data set's actions are whole numbers, some under 0. Count them from 0, or give --env.")
        return Spaces(observation_shape=shape, n_actions=int(actions.max()) + 1)
    low, high = actions.min(axis=0).tolist(), actions.max(axis=0).tolist()
    return Spaces(observation_shape=shape, action_shape=actions.shape[1:], low=low, high=high)
