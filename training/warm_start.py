"""Making any policy trainable: by converting its graph to torch where possible, and otherwise by distilling it."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn.functional import mse_loss

from spar.errors import BadInput, first_line
from spar.policy.graph import open_session
from spar.policy.loading import make_policy
from spar.policy.probing import example_observations
from spar.policy.runner import Runner
from spar.policy.spec import Policy, Spec
from spar.settings import PolicySettings
from spar.training.networks.actor import Actor
from spar.training.networks.adam import Adam
from spar.training.networks.heads import ELSEWHERE
from spar.training.onnx.encoder import Encoder
from spar.training.onnx.initial_graph import beyond_the_data, initial_graph
from spar.training.onnx.to_torch import CannotConvert
from spar.training.plain import scores_items_apart
from spar.training.replay import Replay

DISTILLATION_UPDATES = 10_000
_DISTILLATION_CELLS = 2**22


def frozen_encoder(policy: Policy) -> Encoder | None:
    """The part of the graph whose output replay keeps, if it can be trained from there on."""
    try:
        plain = (actor := Actor(policy)).plain
        if policy.spec.spaces.items and not scores_items_apart(policy, plain):
            raise CannotConvert("an item's score depends on the other items")
        if actor.encoder:
            actor.check(policy, example_observations(open_session(plain.graph), plain.spec, plain.spec.spaces, 4))
        return actor.encoder
    except Exception as error:  # whatever another tool's graph holds, it may still be imitated
        _require_imitable(policy.spec, error)
        return None


def warm_start(
    policy: Policy, replay: Replay, hidden_size: int, worth: Callable[[Policy], float | None] = lambda _: None
) -> tuple[Policy, str]:
    """Returns a policy whose graph can be trained, and a phrase for the log that says how it was made."""
    try:
        (actor := Actor(unclipped := beyond_the_data(policy))).export(observations := replay.observations(256))
        actor.check(unclipped, observations)
        if actor.encoder and not replay.encoder:
            raise CannotConvert("its frozen part could not be checked")
        frozen = f", with {len(actor.layers)} of its layers after a frozen part" * bool(actor.encoder)
        return unclipped, f"converted from its ONNX graph{frozen}"
    except Exception as error:
        _require_imitable(policy.spec, error, encoded=bool(replay.encoder))
        student, distance = _distilled(policy, replay, hidden_size)
        how = f"distilled, because {first_line(error)}. On held-out states its error is {distance:.0%} of the spread"
        theirs, ours = worth(policy), worth(student)
        return student, how if theirs is None or ours is None else f"{how}, and it returns {ours:.4g} for {theirs:.4g}"


def _require_imitable(spec: Spec, error: Exception, *, encoded: bool = False) -> None:
    spaces = spec.spaces
    if encoded or spaces.features or spaces.components or spaces.slate_size or spec.chunk_steps:
        raise BadInput(f"The trainer cannot train this policy, because {first_line(error)}. {ELSEWHERE}") from None


def _distilled(teacher: Policy, replay: Replay, hidden_size: int) -> tuple[Policy, float]:
    """A perceptron that imitates the teacher on the observations in replay, and its root-mean-square error."""
    spec, spaces = teacher.spec, teacher.spec.spaces
    graph = initial_graph(spaces, *replay.observation_moments(), hidden_size, np.random.default_rng(0))
    student = make_policy(graph, PolicySettings(), spaces)
    actor = Actor(student.exploring(spec.exploration, spec.exploration_scale) if spec.exploration_scale else student)
    observations = replay.observations(max(1024, min(100_000, _DISTILLATION_CELLS // replay.observation_size)))
    observations = np.random.default_rng(0).permutation(np.unique(observations, axis=0))
    distribution, faults = Runner(teacher).distribution(observations.reshape(-1, *spaces.observation_shape))
    actions = actor.space.encode(distribution.mode())
    if faults.all():
        raise BadInput("The incumbent gives no finite action on any observation in replay.")
    inputs, targets = (torch.tensor(part[~faults], dtype=torch.float32) for part in (observations, actions))
    held_out = max(len(inputs) // 10, 1)
    adam = Adam(list(actor.parameters()), 1e-3)
    for _ in range(DISTILLATION_UPDATES):
        rows = torch.randint(min(held_out, len(inputs) - 1), len(inputs), (128,))
        adam.descend(mse_loss(actor(inputs[rows]) / actor.scale, targets[rows] / actor.scale))
    errors = actor(inputs[:held_out]).detach() - targets[:held_out]
    error = (errors.square().sum(dim=1).mean() / (targets.var(dim=0, correction=0).sum() + 1e-12)).sqrt()
    return actor.export(observations[:64]), float(error)
