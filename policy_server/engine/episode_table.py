"""Where each episode stands: a hash table of fixed size, which all of a server's workers read and write.

It takes no locks, because an episode's requests come one after another. At worst two workers take one free slot
at once, and an episode is forgotten, as it would be by a restart.
"""

import struct
import time
from collections.abc import Callable, Iterable, Iterator
from random import getrandbits
from typing import NamedTuple

from spar.policy_server.engine.steps import MAX_STEP, Conflict, TooManyEpisodes

_SLOT = struct.Struct("qQiiIIII")
_SIZE, _WAYS = _SLOT.size, 8
_STEP_WORD, _FLAGS_WORD = 4, 6
"""Where those two fields lie in a slot, in words of 32 bits."""
TABLE_BYTES = 2**20 * _SIZE
_TICKS_PER_SECOND = 10
ENDED, OWED, REWARDED, RETRIED = 1, 2, 4, 8
"""Slot flags. `OWED`: a step's reward may come late. `REWARDED`, `RETRIED`: step 0 got a late reward, or a retry."""

Asked = tuple[str, int | None, float | None, int | None, int, int]
"""As the client sent it: episode id, step, reward and version. Then the hashes of the observation and of the mask."""
Admitted = tuple[int, int, int, bool]
"""The seed of the episode's randomness, its step, the version that answers, and whether this is a retry."""
Choice = Callable[[int | None, int | None, int, int], int]
"""Picks the version that answers, given the episode's pinned version, the one sent, the step and the row."""
Before = tuple[int, tuple[int, ...]]
"""Where a slot lies in the table, and what it held before a step was admitted."""


class Slot(NamedTuple):
    key: int
    """The hash of the episode's id. Zero marks a slot that was never used."""
    seed: int
    step: int
    version: int
    flags: int
    observation_hash: int
    mask_hash: int
    heard_at: int


class EpisodeTable:
    def __init__(self, table: memoryview, timeout: float) -> None:
        self._table, self._keys = table, table.cast("q")
        self._buckets, self._timeout = len(table) // (_WAYS * _SIZE), timeout * _TICKS_PER_SECOND

    def admit(self, steps: Iterable[Asked], incumbent: int, choose: Choice, before: list[Before]) -> list[Admitted]:
        """Move each episode on, and add to `before` what `undo` needs to take that back."""
        table, keys, buckets, read, write = self._table, self._keys, self._buckets, _SLOT.unpack_from, _SLOT.pack_into
        now, oldest = _now(), _now() - self._timeout
        admitted: list[Admitted] = []
        for name, step, reward, echo, observation, mask in steps:
            key, observation = hash(name) or 1, observation & 0xFFFFFFFF
            at = key % buckets * _WAYS * _SIZE
            if keys[at // 8] != key:
                at = self._find(key, at, oldest)
                if at < 0:
                    raise TooManyEpisodes("Too many episodes are open. End some, or add a server.", len(admitted))
            before.append((at, slot := read(table, at)))
            found, seed, last, version, flags, last_observation, last_mask, heard_at = slot
            known, retry = found == key and heard_at >= oldest, False
            if step is None:
                step = last + 1 if known and not flags & ENDED and last < MAX_STEP else 0
            elif step < 0:  # a new decision, whatever came before under its id
                step, known = 0, False
            if known and step == last and observation == last_observation and not flags & (ENDED | REWARDED):
                retry = version == (version := choose(version, echo, step, len(admitted))) and mask == last_mask
                flags |= 0 if step else RETRIED
            elif known and step:
                if step <= last or flags & ENDED:
                    where = "has ended" if flags & ENDED else f"is past step {step}: its next step is {last + 1}"
                    raise Conflict(f"This episode {where}.", len(admitted))
                flags = OWED if reward is None or step > last + 1 else flags & OWED
                if version != incumbent:
                    version = choose(version, echo, step, len(admitted))
            else:
                seed, version, flags = getrandbits(64), choose(None, echo, step, len(admitted)), OWED if step else 0
            write(table, at, key, seed, step, version, flags, observation, mask, now)
            admitted.append((seed, step, version, retry))
        return admitted

    def undo(self, before: Iterable[Before]) -> None:
        """Restores the slots. `before` must list the latest admission first."""
        for at, slot in before:
            _SLOT.pack_into(self._table, at, *slot)

    def holds(self, before: Before, admitted: Admitted) -> bool:
        """Whether nothing has moved this episode on since that step was admitted."""
        return _SLOT.unpack_from(self._table, before[0])[1:3] == admitted[:2]

    def get(self, name: str) -> Slot | None:
        (slot,) = self.get_many([name])
        return Slot(*slot) if slot else None

    def get_many(self, names: Iterable[str]) -> list[tuple[int, ...] | None]:
        """The fields of each episode's `Slot`, or None for one that is not known."""
        oldest = _now() - self._timeout
        slots = (None if at < 0 else _SLOT.unpack_from(self._table, at) for at in self._offsets(names))
        return [slot if slot and slot[-1] >= oldest else None for slot in slots]

    def mark_rewarded(self, names: Iterable[str]) -> None:
        """Only for those still at their first step: another worker may have moved one on."""
        words = self._table.cast("i")
        for at in self._offsets(names):
            if at >= 0 and words[at // 4 + _STEP_WORD] == 0:
                words[at // 4 + _FLAGS_WORD] |= REWARDED

    def tick_at(self, seconds: float) -> float:
        """What `heard_at` is this many seconds from now."""
        return _now() + seconds * _TICKS_PER_SECOND

    def end(self, name: str, slot: Slot, owed: bool) -> None:
        for at in self._offsets([name]):
            if at >= 0:
                _SLOT.pack_into(
                    self._table, at, *slot._replace(flags=slot.flags | ENDED | OWED * owed, heard_at=_now())
                )

    def _offsets(self, names: Iterable[str]) -> Iterator[int]:
        """Where each episode's slot lies, or -1. A set of slots fills from its start, and none is ever emptied."""
        keys, buckets, stride = self._keys, self._buckets, _SIZE // 8
        for name in names:
            key = hash(name) or 1
            first = key % buckets * _WAYS * stride
            for at in range(first, first + _WAYS * stride, stride):
                if (found := keys[at]) == key or not found:
                    break
            yield at * 8 if found == key else -1

    def _find(self, key: int, bucket: int, oldest: float) -> int:
        """The offset of the key's slot, or of one to reuse, or -1. An open episode past step 0 is never evicted."""
        keys = self._keys[bucket // 8 : (bucket + _WAYS * _SIZE) // 8 : _SIZE // 8].tolist()
        if key in keys or (key := 0) in keys:
            return bucket + keys.index(key) * _SIZE
        best, found = 2**32, -1
        slots = _SLOT.iter_unpack(self._table[bucket : bucket + _WAYS * _SIZE])
        for way, (_, _, step, _, flags, _, _, heard_at) in enumerate(slots):
            if heard_at < best and (step == 0 or flags & ENDED or heard_at < oldest):
                best, found = heard_at, bucket + way * _SIZE
        return found


def _now() -> int:
    return int(time.monotonic() * _TICKS_PER_SECOND)
