"""Making any policy trainable: by converting its graph to torch where possible, and otherwise by distilling it."""

import numpy as np
import torch
from torch.nn.functional import mse_loss

from spar.errors import BadInput, first_line
from spar.policy.loading import make_policy
from spar.policy.runner import Runner
from spar.policy.spec import Policy
from spar.settings import PolicySettings
from spar.training.networks.actor import Actor
from spar.training.networks.adam import Adam
from spar.training.onnx.initial_graph import beyond_the_data, initial_graph
from spar.training.replay import Replay

DISTILLATION_UPDATES = 10_000
_DISTILLATION_CELLS = 2**22


def warm_start(policy: Policy, replay: Replay, hidden_size: int) -> tuple[Policy, str]:
    """Returns a policy whose graph can be trained, and a phrase for the log that says how it was made."""
    try:
        (actor := Actor(unclipped := beyond_the_data(policy))).export(observations := replay.observations(256))
        actor.check(unclipped, observations)
        return unclipped, "converted from its ONNX graph"
    except Exception as error:  # whatever another tool's graph holds, it can still be imitated
        student, distance = _distilled(policy, replay, hidden_size)
        return student, f"distilled to within {distance:.2g} of the action range, because {first_line(error)}"


def _distilled(teacher: Policy, replay: Replay, hidden_size: int) -> tuple[Policy, float]:
    """A perceptron that imitates the teacher on the observations in replay, and its root-mean-square error."""
    spec, spaces = teacher.spec, teacher.spec.spaces
    graph = initial_graph(spaces, *replay.observation_moments(), hidden_size, np.random.default_rng(0))
    student = make_policy(graph, PolicySettings(), spaces)
    actor = Actor(student.exploring(spec.exploration, spec.exploration_scale) if spec.exploration_scale else student)
    observations = replay.observations(max(1024, min(100_000, _DISTILLATION_CELLS // replay.observation_size)))
    distribution, faults = Runner(teacher).distribution(observations.reshape(-1, *spaces.observation_shape))
    actions = actor.space.encode(distribution.mode())
    if faults.all():
        raise BadInput("The incumbent gives no finite action on any observation in replay.")
    inputs, targets = (torch.tensor(part[~faults], dtype=torch.float32) for part in (observations, actions))
    adam = Adam(list(actor.parameters()), 1e-3)
    for _ in range(DISTILLATION_UPDATES):
        rows = torch.randint(len(inputs), (128,))
        adam.descend(mse_loss(actor(inputs[rows]) / actor.scale, targets[rows] / actor.scale))
    error = ((actor(inputs).detach() - targets) / (2 * actor.scale)).square().mean().sqrt()
    return actor.export(observations[:64]), float(error)
