"""A data set, whatever its file was."""

from dataclasses import dataclass

import numpy as np

from spar.episodes import Episode
from spar.errors import BadInput
from spar.policy import Spaces
from spar.task import Task


@dataclass(frozen=True)
class Dataset:
    episodes: list[Episode]
    format: str = "episodes"
    notes: tuple[str, ...] = ()
    """What was assumed or passed over in reading it."""

    @property
    def steps(self) -> int:
        return sum(map(len, self.episodes))

    @property
    def dropped(self) -> int:
        """Last steps that make no transition, because the file lacks the observation after them."""
        return sum(not episode.terminated and episode.final_observation is None for episode in self.episodes)

    @property
    def remarks(self) -> list[str]:
        """All that a user should know of what was left out, and why."""
        partial = sum(not episode.whole for episode in self.episodes)
        counted = {
            "Last steps that do not train, because the file lacks the observation after them": self.dropped,
            "Episodes that train but are not in the mean return, because the file lacks their start or end": partial,
        }
        return [*self.notes, *(f"{why}: {count:,}." for why, count in counted.items() if count)]

    def mean_return(self, task: Task) -> float | None:
        """Over whole episodes only."""
        returns = [episode.total(task) for episode in self.episodes if episode.whole]
        return float(np.mean(returns)) if returns else None

    def check_fit(self, spaces: Spaces) -> None:
        first = self.episodes[0]
        for name, found, wanted in (
            ("observations", first.observations.shape[1:], spaces.observation_shape),
            ("actions", first.actions.shape[1:], spaces.action_shape),
        ):
            if np.prod(found) != np.prod(wanted):
                raise BadInput(f"The data set's {name} have shape {list(found)}, and the task's {list(wanted)}.")
        if (
            spaces.choices
            and not np.isin(np.concatenate([e.actions for e in self.episodes]), range(spaces.choices)).all()
        ):
            raise BadInput(f"The data set's actions must be whole numbers from 0 to {spaces.choices - 1}.")
