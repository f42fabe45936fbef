"""The joiner: reads the log, matches its records, closes the episodes that are due, and commits a checkpoint.

A step writes new packs, and then swaps the checkpoint in the ledger if no other joiner has. So a crash at any
point loses only that step, which is then done again, and two joiners at once cannot both count a record.
"""

import logging
import secrets
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa

from spar.arrays import Array
from spar.columns import Table, concatenated, present
from spar.joining.checkpoint import CHECKPOINT, EPISODES, GENERATION, STRAY_REWARDS, Checkpoint
from spar.joining.clock import SECOND, Clock, nanoseconds
from spar.joining.closing import Closing
from spar.joining.hashing import hash_texts
from spar.joining.late_rewards import Fate
from spar.joining.log_reader import LogReader
from spar.joining.matching import match
from spar.joining.outcomes import Outcomes, with_scores
from spar.joining.packs import FOLDER, Packs
from spar.joining.requests import Limits
from spar.joining.runs import LEAST, MOST, Runs, by_key, keys_of
from spar.joining.tables import SCHEMAS, TableWriter
from spar.joining.waiting import Waiting
from spar.ledger import Ledger
from spar.ledger.database import Notes
from spar.ledger.notes import HEARTBEAT_SECONDS, JOIN_TOPIC, JoinNote
from spar.settings import Settings
from spar.system.store import Store

log = logging.getLogger(__name__)
_TAIL_RUN_BYTES = 2**21


class Superseded(Exception):
    """Another joiner has committed a checkpoint."""


class Joiner:
    """After any error it must be thrown away, as what it holds is then ahead of the checkpoint."""

    def __init__(self, ledger: Ledger, store: Store, folder: Path, settings: Settings, checkpoint: Checkpoint) -> None:
        """`folder` is the workspace's."""
        self._ledger, self._store, self._terms, self._limits = ledger, store, settings.terms, Limits.of(settings)
        shared = settings.storage.files is not None
        self._lag = nanoseconds(settings.storage.lag_seconds * shared)
        self._packs = packs = Packs(store, folder / "mirror" / FOLDER if shared else folder / FOLDER, shared)
        self.committed = checkpoint
        self._state = state = self._resumed(checkpoint)
        self._clock = Clock(state, 2 * settings.storage.lag_seconds * shared)
        state.born = state.born or self._clock.now()
        self._waiting = Waiting(packs, state.runs)
        self._runs = dict(self._waiting.all)
        for name in (*SCHEMAS, "early"):
            self._runs[name] = Runs(packs, state.runs.get(name, []), _TAIL_RUN_BYTES)
        self._tables = {name: TableWriter(name, store, state.extents[name], self._runs[name]) for name in SCHEMAS}
        segments = folder / ("mirror" if shared else "experience")
        self._log = LogReader(store, segments, shared, self._clock, state.bookmarks, self._unjoined)
        self._noted_at = -np.inf
        # Arrow and NumPy then share one heap, which glibc keeps between batches once it has freed a block this large.
        pa.set_memory_pool(pa.system_memory_pool())
        np.empty(2**25 - 2**16, np.uint8)

    @property
    def health(self) -> JoinNote:
        return self._state.health

    def step(self, seal: bool = False) -> bool:
        """Returns whether it is behind, and should be called again at once. With `seal`, all rows go to Parquet."""
        state, counts, now = self._state, Counter[str](), self._clock.now()
        changed = sum(table.seal() for table in self._tables.values()) > 0
        records, times, read_until = self._log.read(now - self._lag)
        if len(records) or not self._runs["early"].empty:
            changed = True
            self._match(records, times, read_until, counts)
        state.joined = max(state.joined, read_until)
        if done := self._log.take_done():
            self._waiting.segments.add(pa.table({"key": np.unique(hash_texts(pa.array(done), state.seed))}))
        episodes, due, state.closed = self._waiting.due(state.closed, state.joined)
        if len(episodes):
            self._close(episodes, due, counts)
        planned = sum(table.plan_file(now, seal) for table in self._tables.values()) > 0
        behind = read_until < now - self._lag or state.closed < state.joined
        lag = max(self._clock.now() - state.closed, 0) / SECOND
        last = time.time() - (self._clock.now() - int(due.max())) / SECOND if counts["episodes"] else None
        state.health = state.health.after(counts, lag, state.closed / SECOND, last)
        if changed or done or len(episodes) or planned or self._clock.offsets.keys() != state.offsets.keys():
            self._commit()
            self._log.forget(done)
        elif time.monotonic() > self._noted_at + HEARTBEAT_SECONDS:
            self._ledger.swap_notes(GENERATION, self.committed.name or None, {JOIN_TOPIC: state.health})
            self._noted_at = time.monotonic()
        return behind or (planned and seal)

    def close(self) -> None:
        self._packs.close()

    def _resumed(self, checkpoint: Checkpoint) -> Checkpoint:
        """The tables are made from the log, so if the joiner's own files are lost, it joins the log again."""
        stored = self._packs.stored()
        lost = checkpoint.packs - stored
        if Checkpoint.latest(self._ledger, checkpoint) is not checkpoint:
            raise Superseded
        if lost:
            log.error("Some files in %s/ are missing, so the tables are made again from the experience log.", FOLDER)
        state = checkpoint.copied()
        if lost or not checkpoint.seed:
            clock = checkpoint.model_dump(include={"generation", "offsets", "now", "wall"})
            state = Checkpoint(seed=1 + secrets.randbits(62), **clock)
        # A later generation may be that of another joiner, which is about to commit it.
        left_over = (stored | self._packs.copies()) - checkpoint.packs
        self._packs.delete({name for name in left_over if int(name.partition("-")[0]) <= checkpoint.generation})
        return state

    def _unjoined(self, names: list[str]) -> list[str]:
        keys, order = np.unique(hash_texts(pa.array(names), self._state.seed), return_index=True)
        return [names[at] for at in np.sort(np.delete(order, self._waiting.segments.latest(keys)[0])).tolist()]

    def _match(self, records: Table, times: Array, until: int, counts: Counter[str]) -> None:
        state, early = self._state, self._runs["early"]
        counts["rewards"] = int((present(records, "late_reward") | present(records, "previous_reward")).sum())
        first_seen, held = times, early.between(LEAST, MOST)
        if len(held):
            early.clear()
            records, first_seen = concatenated([records, held.remove_column(0)]), np.append(times, keys_of(held))
            times = np.append(times, np.full(len(held), until))
        # Each record gets a time of its own, after all that has been matched.
        ramp = np.arange(len(times))
        times = np.maximum.accumulate(np.maximum(times - ramp, state.joined + 1)) + ramp
        state.joined = int(times[-1])
        rewards = match(records, times, self._waiting, state, self._limits)
        stray = rewards.fates != Fate.JOINED
        if self._lag:  # by another machine's clock, a reward can come before its own step
            again = (rewards.fates == Fate.UNMATCHED) & present(records, "late_reward")[rewards.sources]
            again &= first_seen[rewards.sources] > until - self._lag
            if len(rows := np.sort(rewards.sources[again])):
                early.add(by_key(records.take(rows).add_column(0, "first_seen", [first_seen[rows]])))
            stray &= ~again
        self._add_strays(rewards.strays(stray), counts)

    def _close(self, episodes: Array, due: Array, counts: Counter[str]) -> None:
        closing = Closing(self._waiting, episodes, due, self._terms)
        outcomes = Outcomes(closing.rows(), self._terms.task)
        self._tables[EPISODES].add(with_scores(outcomes), self._clock.now())
        self._add_strays(closing.strays(), counts)
        waited = outcomes.ended | outcomes.decision
        counts["episodes"], counts["abandoned"] = int((~outcomes.fragment).sum()), int(outcomes.abandoned.sum())
        counts["steps"] = int(np.minimum(outcomes.lengths, self._limits.horizon or MOST)[waited].sum())
        counts["missing"], counts["ambiguous"] = (
            int(outcomes.observed.unknown[waited].sum()),
            int(outcomes.ambiguous.sum()),
        )

    def _add_strays(self, strays: Table, counts: Counter[str]) -> None:
        self._tables[STRAY_REWARDS].add(strays, self._clock.now())
        for row in strays["fate"].value_counts().to_pylist() if len(strays) else ():
            counts[row["values"]] += row["counts"]

    def _commit(self) -> None:
        state, packs, before = self._state, self._packs, self.committed
        state.generation += 1
        state.name = packs.name = f"{state.generation:012d}-{secrets.token_hex(4)}"
        try:
            self._waiting.flush(state.closed)
            for name in SCHEMAS:
                self._runs[name].flush(state.extents[name].sealed)
            self._runs["early"].flush()
            packs.publish()
        except OSError:
            packs.delete(packs.close())
            raise
        state.runs, state.bookmarks = {name: list(own.runs) for name, own in self._runs.items()}, self._log.bookmarks
        state.offsets, state.now, state.wall = dict(self._clock.offsets), self._clock.now(), int(time.time() * SECOND)
        notes: Notes = {GENERATION: state.name, CHECKPOINT: state, JOIN_TOPIC: state.health}
        if not self._ledger.swap_notes(GENERATION, before.name or None, notes):
            packs.delete(packs.close())
            raise Superseded
        self.committed, self._noted_at = state.copied(), time.monotonic()
        packs.delete(before.packs - state.packs)
        if before.seed != state.seed:
            for name in (f"{table}/{file}" for table in SCHEMAS for file in self._store.names(table)):
                self._store.delete(name)
