"""Limits and clean-up for this process and its children."""

import os
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

stopping = threading.Event()
"""Set by the first signal. Its exception is lost if it lands in a destructor, so each endless loop checks this too."""
_WANTED_FILES = (2**16, 10_240)
"""macOS refuses the first, even where it reports no hard limit."""


def kill_descendants(pid: int, *, and_group: bool = False) -> None:
    """With `and_group`, also the process group that `pid` leads, which still holds any orphans, and `pid` itself."""
    import psutil

    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
    if and_group:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def raise_file_limit() -> int:
    """Returns how many files and sockets this process may now hold open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _WANTED_FILES:
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if soft == resource.RLIM_INFINITY or soft >= wanted:
            return wanted
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return wanted
    return soft


def spawn(module: str, *arguments: str) -> tuple[subprocess.Popen[bytes], Connection]:
    """Runs a module whose first argument is its end of a pipe. Its prints go to standard error, and not into JSON."""
    ours, theirs = Pipe()
    command = [sys.executable, "-P", "-m", module, str(theirs.fileno()), *arguments]
    env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with theirs:  # in a session of its own, as Ctrl-C is the parent's to handle
        options: Any = {"pass_fds": [theirs.fileno()], "env": env, "start_new_session": True}
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, **options), ours
