"""Writing an experience log by hand, and reading the tables that are joined from it."""

import time
from dataclasses import replace

import numpy as np

from spar.columns import concatenated, conformed
from spar.experience import ExperienceWriter
from spar.joining.checkpoint import EPISODES, STRAY_REWARDS
from spar.joining.joined import Cursor, Joined
from spar.joining.outcomes import Outcomes
from spar.joining.runs import by_key
from spar.joining.tables import SCHEMAS
from spar.ledger import Ledger
from spar.settings import Settings
from spar.system import clocks
from spar.system.store import Store


class Clock:
    """`passes` moves both clocks on. `steps` moves only the wall clock, as an operator or NTP does."""

    def __init__(self, monkeypatch):
        self._passed = self._stepped = 0
        wall = time.time
        monkeypatch.setattr(clocks, "steady", lambda: time.monotonic() + self._passed)
        monkeypatch.setattr(time, "time", lambda: wall() + self._passed + self._stepped)

    def passes(self, seconds):
        self._passed += seconds

    def steps(self, seconds):
        self._stepped += seconds


def rows_of(joined, table=EPISODES):
    """The whole table, with the episodes in the order that they began."""
    rows = concatenated(Cursor(joined.catch_up(), table).read())
    if len(rows) and table == EPISODES:
        rows = by_key(rows.select(["started", *(name for name in rows.schema.names if name != "started")]))
    return rows


def episodes_of(joined, settings):
    rows = rows_of(joined)
    episodes = Outcomes(rows, settings.task).episodes(settings.requirements)
    contexts = np.array(conformed(rows, SCHEMAS[EPISODES])["context"].to_pylist(), object)
    fragments = Outcomes(rows, settings.task).fragment
    return list(replace(episodes, contexts=contexts).take(np.flatnonzero(~fragments)))


class Site:
    """A log and its joiner, with no policy and no server."""

    def __init__(self, folder, clock, horizon=None, window=60, **sections):
        base = {"task": {"horizon": horizon}, "server": {"reward_window": window}}
        self.folder, self.clock, self.settings = folder, clock, Settings.layered(base, sections)
        folder.mkdir()
        self.ledger, self.writer = Ledger(folder / "ledger.db"), ExperienceWriter(folder / "experience")
        self.restart()

    def restart(self):
        self.joined = Joined(self.ledger, Store(self.folder), self.folder, self.settings)

    def step(self, name, number, reward=None, version=1, action=0.5, observation=None, **more):
        arrays = {
            "observation": np.array([[number if observation is None else observation]], float),
            "action": None if more.get("end") else np.array([[action]]),
        }
        return self.writer.append(
            episode_id=[name], step=number, version=version, previous_reward=reward, **arrays | more
        )

    def late(self, name, number, value, event=None, **more):
        self.writer.append(episode_id=[name], step=number, late_reward=value, event_id=event, **more)

    def episodes(self, after=0):
        self.clock.passes(after)
        return episodes_of(self.joined, self.settings)

    def table(self, *columns, after=0, name=EPISODES):
        self.clock.passes(after)
        rows = rows_of(self.joined, name)
        cells = [conformed(rows, SCHEMAS[name])[column].to_pylist() if len(rows) else [] for column in columns]
        return cells[0] if len(columns) == 1 else list(zip(*cells, strict=True))

    def strays(self, *columns):
        return self.table(*columns, name=STRAY_REWARDS)
