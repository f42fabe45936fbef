"""The joiner's clock. It starts at the wall clock's time, and never steps."""

import time

from spar.joining.checkpoint import Checkpoint
from spar.system import clocks

SECOND = 10**9
_MOST_BOOTS = 1024


def nanoseconds(seconds: float) -> int:
    return int(min(seconds, 10**9) * SECOND)


class Clock:
    def __init__(self, checkpoint: Checkpoint, tolerance: float = 0) -> None:
        """`tolerance` is the seconds by which a record's wall time may be off, and its machine's clock still right."""
        self.offsets = dict(list(checkpoint.offsets.items())[-_MOST_BOOTS:])
        self._latest, self._tolerance = checkpoint.now, nanoseconds(tolerance)
        if clocks.boot() not in self.offsets:  # only the wall clock can say how long a reboot or a takeover took
            now = checkpoint.now + max(_wall() - checkpoint.wall, 0)
            self.offsets[clocks.boot()] = now - int(clocks.steady() * SECOND)

    def now(self) -> int:
        now = int(clocks.steady() * SECOND) + self.offsets[clocks.boot()]
        self.offsets[clocks.boot()] += max(self._latest - now, 0)
        self._latest = max(now, self._latest)
        return self._latest

    def at_wall(self, seconds: float) -> int:
        """A recent time of the wall clock, on this one."""
        return self.now() - max(_wall() - int(seconds * SECOND), 0)

    def offset(self, boot: str, wall: int, steady: int) -> int:
        """What turns that boot's steady times into this clock's, given both times of something that it has written.

        Its wall clock is believed at first, and again whenever it agrees with this machine's.
        """
        if boot == clocks.boot():
            return self.offsets[boot]
        now, age = self.now(), _wall() - wall
        if not boot:
            return now - _wall()
        if boot not in self.offsets or abs(age) <= self._tolerance:
            self.offsets[boot] = now - age - steady
        self.offsets[boot] = min(self.offsets[boot], now + self._tolerance - steady)
        return self.offsets[boot]


def _wall() -> int:
    return int(time.time() * SECOND)
