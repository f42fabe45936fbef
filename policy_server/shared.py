"""The memory that a server's workers share. It belongs to no file system, so a full disk cannot fail it."""

import fcntl
import mmap
import os
from itertools import count

from policy_server.metrics import COUNTS
from policy_server.places import TABLE_BYTES

MAX_WORKERS = 256
_ROW_BYTES = 8 * COUNTS


def allocate() -> int:
    """Returns its file descriptor. Only the pages that are used take memory."""
    descriptor = os.memfd_create("spar")
    os.ftruncate(descriptor, TABLE_BYTES + 2 * MAX_WORKERS * _ROW_BYTES)
    return descriptor


class Shared:
    """The table of episodes, and a row of counts for each worker."""

    def __init__(self, descriptor: int) -> None:
        memory = memoryview(mmap.mmap(descriptor, 0))
        self.table, self.all_counts = memory[:TABLE_BYTES], memory[TABLE_BYTES:].cast("d")
        # A lock ends with its process, so a worker that replaces a dead one goes on with its counts.
        self.row = row = next(row for row in count() if _claim(descriptor, row))
        self.own_counts = self.all_counts[row * COUNTS : (row + 1) * COUNTS]


def _claim(descriptor: int, row: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, row)
    except (BlockingIOError, PermissionError):
        return False
    return True
