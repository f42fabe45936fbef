"""The memory that a server's workers share."""

import fcntl
import mmap
import os
import tempfile
from itertools import count
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import Any

from spar.policy_server.engine.episode_table import TABLE_BYTES

MAX_WORKERS, COUNTS = 256, 64
"""Each worker has room for this many counters."""
_BYTES = TABLE_BYTES + 2 * MAX_WORKERS * 8 * COUNTS
_RAM = Path("/dev/shm")


class SharedFile:
    """A file with no name, so that nothing is left behind. A worker gets its descriptor as it is spawned."""

    def __init__(self, handle: Any = None) -> None:
        self.descriptor: int = handle.detach() if handle else _allocate()

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedFile, (DupFd(self.descriptor),)


def _allocate() -> int:
    """Writes the full file now, because touching a sparse page on a full disk would kill the process."""
    with tempfile.TemporaryFile(dir=_RAM if os.access(_RAM, os.W_OK) else None) as file:
        file.write(bytes(_BYTES))
        return os.dup(file.fileno())


class Shared:
    """The table of episodes, and a row of counts for each worker."""

    def __init__(self, file: SharedFile | None) -> None:
        """With no file, this is the only worker."""
        memory = memoryview(mmap.mmap(file.descriptor if file else -1, _BYTES))
        self.table, self.all_counts = memory[:TABLE_BYTES], memory[TABLE_BYTES:].cast("d")
        # A lock ends with its process, so a worker that replaces a dead one goes on with its counts.
        self.row = row = next(row for row in count() if not file or _claim(file.descriptor, row))
        self.own_counts = self.all_counts[row * COUNTS : (row + 1) * COUNTS]


def _claim(descriptor: int, row: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, row)
    except (BlockingIOError, PermissionError):
        return False
    return True
