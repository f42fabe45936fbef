"""A data set, whatever its file was."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from spar.data.parts import Layout, column_order
from spar.episodes import Episodes
from spar.errors import BadInput
from spar.policy.actions import action_space
from spar.policy.spec import Spaces
from spar.rounding import without_rounding
from spar.task import Task


@dataclass(frozen=True)
class Dataset:
    episodes: Episodes
    format: str = "episodes"
    notes: tuple[str, ...] = ()
    """What was assumed or passed over in reading it."""
    layout: Layout = ()
    """The columns that the observation was joined from, if they have names."""

    @property
    def steps(self) -> int:
        return len(self.episodes.rewards)

    @property
    def dropped(self) -> int:
        """Last steps that make no transition, because the file lacks the observation after them."""
        return int((~self.episodes.terminated & ~self.episodes.has_final).sum())

    @property
    def remarks(self) -> list[str]:
        """All that a user should know of what was left out, and why."""
        partial = int((~self.episodes.complete).sum())
        counted = {
            "Last steps that do not train, because the file lacks the observation after them": self.dropped,
            "Episodes that train but are not in the mean return, because the file lacks their start or end": partial,
        }
        return [*self.notes, *(f"{why}: {count:,}." for why, count in counted.items() if count)]

    def mean_return(self, task: Task) -> float | None:
        """The mean return of the complete episodes, or None if there are none."""
        returns = self.episodes.totals(task)[self.episodes.complete]
        return float(returns.mean()) if len(returns) else None

    def noting(self, *notes: str) -> Self:
        return replace(self, notes=(*self.notes, *notes))

    def without_cut_offs(self, horizon: int | None, limit: int | None = None, *, only_last: bool = False) -> Self:
        """Marks timed-out episodes shorter than the time limit as incomplete: their collector cut them off.

        If that limit is not given, it is the length that the longest timed-out episodes share.
        """
        episodes = self.episodes
        lengths = episodes.lengths[episodes.complete & ~episodes.terminated]
        longest = int(lengths.max(initial=0))
        limit = limit or (longest if (lengths == longest).sum() > 1 else None)
        if limit is None:  # then only the last episode is in doubt
            limit, only_last = horizon or (0 if only_last else longest), True
        cut_off = (episodes.lengths < min(limit, horizon or limit)) & ~episodes.terminated
        cut_off[: -1 if only_last else 0] = False
        return replace(self, episodes=replace(episodes, complete=episodes.complete & ~cut_off))

    def require_in_range(self, task: Task) -> None:
        worst = self.episodes.totals(task)[self.episodes.complete].min(initial=np.inf)
        if task.return_range and without_rounding(worst, task.return_range) < task.return_range[0]:
            raise BadInput(
                f"An episode of the data set returned {worst:.9g}, under the declared minimum of "
                f"{task.return_range[0]:.9g}. The guarantee rests on that minimum, so declare one that holds."
            )

    def fitted(self, spaces: Spaces, *, ordered: bool = False) -> Self:
        """The data set with its observations' parts in the policy's order. Refuses if it does not fit the task."""
        dataset = self
        if (order := column_order(self.layout, spaces.parts, ordered, spaces.ignored)) is not None:
            observations, finals = self.episodes.observations[:, order], self.episodes.final_observations[:, order]
            episodes = replace(self.episodes, observations=observations, final_observations=finals)
            dataset = replace(self, episodes=episodes, layout=())
        dataset._require_fit(spaces)
        actions = action_space(spaces).validated(dataset.episodes.actions)
        return replace(dataset, episodes=replace(dataset.episodes, actions=actions)) if spaces.labels else dataset

    def _require_fit(self, spaces: Spaces) -> None:
        if self.episodes.observations.dtype.names and not spaces.features:
            raise BadInput("The data set's observations have text or lists of several lengths, and the task's do not.")
        for name, found, wanted in (
            ("observations", self.episodes.observations.shape[1:], spaces.observation_shape),
            ("actions", self.episodes.actions.shape[1:], spaces.action_shape),
        )[bool(spaces.features) :]:  # features only give a mean return, and do not train
            if np.prod(found) != np.prod(wanted):
                raise BadInput(f"The data set's {name} have shape {list(found)}, and the task's {list(wanted)}.")
