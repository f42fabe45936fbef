"""A data set, whatever its file was."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from spar.arrays import Array
from spar.data.parts import Layout, column_order
from spar.episodes import Episode
from spar.errors import BadInput
from spar.policy.actions import action_space
from spar.policy.spec import Spaces
from spar.rounding import without_rounding
from spar.task import Task


@dataclass(frozen=True)
class Dataset:
    episodes: list[Episode]
    format: str = "episodes"
    notes: tuple[str, ...] = ()
    """What was assumed or passed over in reading it."""
    layout: Layout = ()
    """The columns that the observation was joined from, if they have names."""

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
        partial = sum(not episode.complete for episode in self.episodes)
        counted = {
            "Last steps that do not train, because the file lacks the observation after them": self.dropped,
            "Episodes that train but are not in the mean return, because the file lacks their start or end": partial,
        }
        return [*self.notes, *(f"{why}: {count:,}." for why, count in counted.items() if count)]

    def mean_return(self, task: Task) -> float | None:
        """The mean return of the complete episodes, or None if there are none."""
        returns = [episode.total(task) for episode in self.episodes if episode.complete]
        return float(np.mean(returns)) if returns else None

    def noting(self, *notes: str) -> Self:
        return replace(self, notes=(*self.notes, *notes))

    def without_cut_offs(self, horizon: int | None, limit: int | None = None, *, only_last: bool = False) -> Self:
        """Marks timed-out episodes shorter than the time limit as incomplete: their collector cut them off.

        If that limit is not given, it is the length that the longest timed-out episodes share.
        """
        lengths = sorted(len(episode) for episode in self.episodes if episode.complete and not episode.terminated)
        limit = limit or (lengths[-1] if lengths[-1:] == lengths[-2:-1] != [] else None)
        if limit is None:  # then only the last episode is in doubt
            limit, only_last = horizon or (0 if only_last else max(lengths, default=0)), True
        limit, episodes = min(limit, horizon or limit), list(self.episodes)
        for at in range(len(episodes))[-only_last:]:
            if len(episodes[at]) < limit and not episodes[at].terminated:
                episodes[at] = replace(episodes[at], complete=False)
        return replace(self, episodes=episodes)

    def require_in_range(self, task: Task) -> None:
        returns = (episode.total(task) for episode in self.episodes if episode.complete)
        worst = min(returns, default=np.inf)
        if task.return_range and without_rounding(worst, task.return_range) < task.return_range[0]:
            raise BadInput(
                f"An episode of the data set returned {worst:.9g}, under the declared minimum of "
                f"{task.return_range[0]:.9g}. The guarantee rests on that minimum, so declare one that holds."
            )

    def fitted(self, spaces: Spaces, *, ordered: bool = False) -> Self:
        """The data set with its observations' parts in the policy's order. Refuses if it does not fit the task."""
        dataset = self
        if (order := column_order(self.layout, spaces.parts, ordered)) is not None:
            dataset = replace(self, episodes=[_reordered(episode, order) for episode in self.episodes], layout=())
        dataset._require_fit(spaces)
        return dataset

    def _require_fit(self, spaces: Spaces) -> None:
        first = self.episodes[0]
        for name, found, wanted in (
            ("observations", first.observations.shape[1:], spaces.observation_shape),
            ("actions", first.actions.shape[1:], spaces.action_shape),
        ):
            if np.prod(found) != np.prod(wanted):
                raise BadInput(f"The data set's {name} have shape {list(found)}, and the task's {list(wanted)}.")
        action_space(spaces).validated(np.concatenate([episode.actions for episode in self.episodes]))


def _reordered(episode: Episode, order: Array) -> Episode:
    final = None if episode.final_observation is None else episode.final_observation[order]
    return replace(episode, observations=episode.observations[:, order], final_observation=final)
