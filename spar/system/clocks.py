"""A clock that never steps, and which all processes on one machine share."""

import socket
import time
import uuid
import zlib
from functools import cache
from pathlib import Path

steady = time.monotonic


@cache
def boot() -> str:
    """Names this boot of this machine. Steady times can be compared only within one."""
    try:
        name = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        import psutil

        name = f"{uuid.getnode()} {socket.gethostname()} {psutil.boot_time()}"
    return f"{zlib.crc32(name.encode()):08x}"
