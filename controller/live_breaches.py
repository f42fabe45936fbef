"""Recording the live episodes, of any version, that lie outside a declared range."""

import threading
from datetime import UTC, datetime
from itertools import islice

import numpy as np
import pyarrow.compute as pc

from spar.certification.breaches import Outlier, outliers
from spar.columns import Table, numbers
from spar.controller import actions
from spar.controller.rules.breaches import Breached
from spar.joining.checkpoint import EPISODES
from spar.joining.joined import Cursor, Joined
from spar.joining.outcomes import SCORED, Outcomes
from spar.record import Record
from spar.workspace import Workspace

TOPIC = "breach scan"
_COLUMNS = (*SCORED, "return", "metrics", "episode_id", "time", "version", "closed")
_NAMED, _UNNOTED_ROWS = 10, 10_000
"""A flood is recorded by its first few episodes and its lowest, so that it delays no rollback."""
_recording = threading.Lock()


class Position(Record):
    seed: int = 0
    row: int = 0


class BreachScan:
    def __init__(self, workspace: Workspace, joined: Joined, actor: str) -> None:
        self._workspace, self._joined, self._actor = workspace, joined, actor
        self._noted = self._stored()
        self._cursor = Cursor(joined, EPISODES, self._noted, _COLUMNS)

    def advance(self) -> None:
        for rows in self._cursor.read():
            first, end = self._cursor.row - len(rows), self._cursor.row
            if self._outliers(rows, 1) or not self._noted <= end < self._noted + _UNNOTED_ROWS:
                with _recording:  # the gate scans too, before a trial begins or passes
                    if (done := self._stored()) < end:
                        self._record(rows.slice(max(done - first, 0)))
                        self._workspace.ledger.note(TOPIC, Position(seed=self._joined.checkpoint.seed, row=end))
                self._noted = end

    def _stored(self) -> int:
        position = self._workspace.ledger.read_note(TOPIC, Position) or Position()
        return position.row if position.seed == self._joined.checkpoint.seed else 0

    def _outliers(self, rows: Table, most: int | None = None) -> list[Outlier]:
        terms = self._workspace.settings.terms
        if terms.task.return_range is None:
            return []
        low, (worst, _) = terms.task.return_range[0], terms.task.reward_range or (-np.inf, 0)
        lowest = pc.min(pc.list_flatten(rows["rewards"])).as_py()
        plain = not terms.requirements.limited_metrics and (lowest is None or lowest >= worst)
        if plain and numbers(rows, "return", low).min() >= low:
            return []
        outcomes = Outcomes(rows, terms.task)
        counted = ~outcomes.fragment & (numbers(rows, "closed") >= self._joined.watched_from)
        scores, limited = outcomes.observed, terms.requirements.limited_metrics
        metrics = [np.where(counted, outcomes.metric(name, metric), np.nan) for name, metric in limited.items()]
        returns = np.where(counted & scores.under_minimum, scores.observed, np.nan)
        return list(islice(outliers(returns, counted & scores.reward_under_minimum, metrics, terms), most))

    def _record(self, rows: Table) -> None:
        found = self._outliers(rows)
        if rest := found[_NAMED:]:
            lowest = min(rest, key=lambda own: np.inf if own.value is None or own.metric else own.value)
            more = f", as are {len(rest) - 1:,} other episodes of that time" * (len(rest) > 1)
            found[_NAMED:] = [lowest._replace(cause=lowest.cause + more)]
        for outlier in found:
            (row,) = rows.slice(outlier.row, 1).select(["episode_id", "time"]).to_pylist()
            when = datetime.fromtimestamp(row["time"], UTC).isoformat(timespec="seconds")
            name, version = f"the live episode {row['episode_id']!r}, at {when},", numbers(rows, "version")[outlier.row]
            actions.commit(self._workspace, Breached(int(version), name, outlier, row["episode_id"]), self._actor)
