"""Limits and clean-up for this process and its children."""

import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe, get_context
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


def may_fork() -> bool:
    """Only Linux's own libraries survive a fork, and no lock may be held by another thread."""
    return sys.platform == "linux" and threading.active_count() == 1


class Forked:
    """As `spawn`, but the child starts with all that this process has imported, and calls a function."""

    def __init__(self, run: Callable[[Connection], None]) -> None:
        self.connection, theirs = Pipe()
        self._process = get_context("fork").Process(target=self._child, args=(run, theirs))
        with theirs:
            self._process.start()
        self.pid = self._process.pid or 0
        while self.poll() is None and os.getsid(self.pid) != self.pid:  # until then, its group cannot be ended
            time.sleep(0.0005)

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self) -> int | None:
        while self.poll() is None:  # joining would also wait for any process that it has forked
            time.sleep(0.001)
        return self.poll()

    def _child(self, run: Callable[[Connection], None], theirs: Connection) -> None:
        self.connection.close()
        os.setsid()
        os.dup2(2, 1)
        os.environ["OMP_NUM_THREADS"] = "1"
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        run(theirs)
