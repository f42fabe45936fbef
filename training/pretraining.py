"""A first policy from a data set alone."""

from collections.abc import Callable

import numpy as np

from spar.data.loading import Dataset
from spar.errors import BadInput, SparError
from spar.policy.actions import KINDS
from spar.policy.loading import make_policy
from spar.policy.spec import Policy, Spaces
from spar.settings import Settings
from spar.training import checkpoints
from spar.training.config import Config
from spar.training.devices import configure_torch
from spar.training.learner import Learner, Phase
from spar.training.networks.actor import Actor
from spar.training.onnx.initial_graph import initial_graph
from spar.training.replay import Replay


def pretrain(
    dataset: Dataset, spaces: Spaces | None, settings: Settings, progress: Callable[[int], None]
) -> tuple[Policy, bytes]:
    """The policy, and a checkpoint that hands its critics on to the trainer.

    With no simulator to give `spaces`, the data's own extremes are the action limits.
    """
    actions = dataset.episodes.actions.reshape(dataset.steps, -1)
    if dataset.episodes.observations.dtype.names or actions.dtype == object:
        raise BadInput("spar cannot pretrain on text or on lists of several lengths. Give a policy with --policy.")
    base = Spaces(observation_shape=dataset.episodes.observations.shape[1:])
    spaces = spaces or next(filter(None, (kind.of_data(base, actions) for kind in KINDS)))
    if spaces.components or spaces.slate_size or spaces.items:
        raise BadInput(
            f"spar cannot pretrain a policy whose action is {spaces.describe_actions()}. Give one with --policy."
        )
    training, spaces = settings.training, spaces.replace(gymnasium_order=(), negotiable=False)
    config, device = Config.of(training), configure_torch(training)
    replay = Replay(spaces, config, training.replay_megabytes, device)
    if not replay.add(dataset.episodes, recent=False):
        raise BadInput("The data set has no transition to learn from.")
    rng = np.random.default_rng(training.seed)
    graph = initial_graph(spaces, *replay.observation_moments(), config.hidden_size, rng)
    actor = Actor(make_policy(graph, settings.policy.replace(parts=()), spaces), device)
    learner = Learner(actor, replay, config, training.seed)
    while learner.updates < config.pretraining_updates:
        learner.train(Phase.PRETRAIN)
        progress(learner.updates)
    if learner.diverged():
        raise SparError("Pretraining diverged. Try a lower training.learning_rate.")
    policy = actor.head.within_data(actor.layers[-1], lambda: actor.export(replay.observations(256)), actions)
    reached = checkpoints.Progress(parent=1, base=policy.digest, earned=learner.updates)
    return policy, checkpoints.encode(learner, reached)
