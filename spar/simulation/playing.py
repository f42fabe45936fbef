"""What plain and vector simulators have in common: their observations, masks, metrics and faults."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from spar.arrays import Array
from spar.episodes import Episode
from spar.errors import BadInput, SimulatorFault, first_line
from spar.metrics import aggregated
from spar.policy.actions.base import ActionSpace, Distribution
from spar.policy.noise import Noise
from spar.policy.observations import observations_of
from spar.policy.spec import Spaces, Spec
from spar.simulation.environment import Env, make_env
from spar.task import Requirements, Task

Reports = Mapping[str, Sequence[float]]
"""What an episode's steps reported of each metric."""


class Player(Protocol):
    """A `Runner`, or a learner that explores in its own way."""

    spec: Spec
    actions: ActionSpace

    def advance(
        self, observations: Array, masks: Array | None, states: Array | None, noise: Noise | None
    ) -> tuple[Distribution, Array, Array]: ...


class Playing:
    copies = 0
    """How many episodes one seed gives, in a vector environment."""
    seeded_apart = False
    """Whether each of those is a plain environment, which gets a seed of its own."""

    def __init__(
        self, task: Task, folder: Path, requirements: Requirements | None = None, first: Env | None = None
    ) -> None:
        self._task, self._folder, self._requirements = task, folder, requirements or Requirements()
        self._metrics = self._requirements.needed_metrics
        self.envs: list[Env] = [] if first is None else [first]
        self.unreported = {name for name, metric in self._metrics.items() if metric.default is None}
        """The needed metrics that no step's `info` has had yet."""

    def close(self, keep: int = 0) -> None:
        while len(self.envs) > keep:
            self.envs.pop().close()

    def _episode(self, rewards: Array, reports: Reports, faulted: bool, **fields: Any) -> Episode:
        self.unreported -= reports.keys()
        values = {}
        for name, metric in self._requirements.limited_metrics.items() if self._metrics else ():
            if not np.isfinite(steps := np.array(reports.get(name, ()), float)).all():
                raise SimulatorFault(f"The simulator's info has a value of {name} that is not finite.")
            values[name] = float(aggregated(steps, np.zeros(len(steps), int), 1, metric)[0])
        flagged = any(reports.get(self._requirements.bad_event or "", ()))
        return Episode(
            rewards=rewards, complete=not faulted, faulted=faulted, flagged=flagged, metrics=values, **fields
        )


def fresh_env(task: Task, folder: Path, **options: Any) -> Env:
    env = make_env(task, folder, **options)
    # A simulator that seeds a global generator as it is made would give every process the same stream.
    random.seed()
    np.random.seed()
    return env


@contextmanager
def as_faults() -> Iterator[None]:
    try:
        yield
    except SimulatorFault:
        raise
    except Exception as error:
        raise SimulatorFault(f"The simulator raised {type(error).__name__}: {first_line(error)}") from error


def observations_from(given: Sequence[Any], spaces: Spaces) -> Array:
    """A `Dict` becomes one vector or a batch of features, with the parts that the policy has."""
    if isinstance(given[0], Mapping):
        names = [name for name in spaces.names if name in given[0]] if spaces.features else parts_in(given[0], spaces)
        given = [{name: own[name] for name in names} for own in given]
        if not spaces.features:
            return np.array([np.concatenate([np.ravel(part) for part in own.values()]) for own in given])
    if not spaces.features:
        return np.array(given)
    try:
        return observations_of(given, spaces)
    except BadInput as error:
        raise SimulatorFault(f"The simulator gave what the policy cannot take: {error}") from None


def parts_in(observation: Mapping[str, Any], spaces: Spaces) -> Sequence[str]:
    if not observation.keys() >= {*(names := spaces.names or sorted(observation))}:
        raise SimulatorFault(
            f"The simulator observes {', '.join(observation)}, and the policy takes {', '.join(names)}."
        )
    return names


def require_finite(values: Array, what: str) -> None:
    if not values.dtype.names and not np.isfinite(values).all():
        raise SimulatorFault(f"The simulator returned {what} that is not finite.")


def masks_from(given: Sequence[Any], space: ActionSpace) -> Array | None:
    if (example := next((mask for mask in given if mask is not None), None)) is None:
        return None
    masks = np.array([np.ones_like(example) if mask is None else mask for mask in given], bool).reshape(len(given), -1)
    if masks.shape[1] != (space.mask_size or masks.shape[1]) or not space.leaves_a_choice(masks).all():
        raise SimulatorFault("The simulator's action mask must have an entry for each action, and allow at least one.")
    return masks


def is_plain(spaces: Spaces) -> bool:
    """Whether a simulator takes actions as spar holds them."""
    return spaces.container == "array" and not spaces.slate_size


Watcher = Callable[[], None]
