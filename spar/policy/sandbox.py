"""Running a graph in a child process, under limits on time and memory. Run as a module, this file is that child."""

import json
import signal
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from spar.arrays import Array
from spar.errors import BadInput, SparError
from spar.policy.sessions import LocalSession, PolicyFault, Port
from spar.system.processes import spawn

RUN_SECONDS, LOAD_SECONDS = 2, 20
"""Limits on CPU time and not wall time, so that a busy machine does not count against the policy."""
MEMORY_BYTES = 2**30
"""The memory limit, on top of the `_COPIES` times its own size that a graph takes to load."""
_COPIES = 4
_QUICK_SECONDS, _MOST_ROWS, _POLL_SECONDS = 0.05, 1024, 0.01
LIMITS = f"{RUN_SECONDS} s for an action, {LOAD_SECONDS} s to load, and 1 GiB of memory besides its weights"


class Overrun(PolicyFault):
    """The graph used too much time or memory, or crashed its process."""


class Sandbox:
    """A `Session` in a child process. A child that overruns is killed, and the next run starts another."""

    def __init__(self, content: bytes) -> None:
        self._content, self._lock = content, threading.Lock()
        self.max_rows, self._rows_that_fit = 16, _MOST_ROWS
        self._child = _Child(content)
        self.inputs, self.outputs = (
            {name: Port(kind, tuple(shape)) for name, (kind, shape) in self._child.ports[side].items()}
            for side in ("inputs", "outputs")
        )

    def run(self, outputs: list[str], feeds: dict[str, Array], rows: int) -> list[Array]:
        with self._lock:
            self._child = child = self._child if self._child.process.poll() is None else _Child(self._content)
            began = time.monotonic()
            try:
                reply, results = child.ask(_encode({"outputs": outputs, "inputs": list(feeds)}, [*feeds.values()]))
            except Overrun:
                self.max_rows = 1
                if child.out_of_memory and rows > 1:
                    self._rows_that_fit = rows // 2
                raise
        if "error" in reply:
            raise PolicyFault(reply["error"])
        if rows >= self.max_rows and time.monotonic() < began + _QUICK_SECONDS:
            self.max_rows = min(2 * self.max_rows, self._rows_that_fit)
        return results


class _Child:
    def __init__(self, content: bytes) -> None:
        self.process, self._connection = spawn(__name__)
        self._kill = weakref.finalize(self, _kill, self.process)
        self._memory, self.out_of_memory = MEMORY_BYTES + _COPIES * len(content), False
        self.ports, _ = self.ask(content)
        if "error" in self.ports:
            raise BadInput(self.ports["error"])

    def ask(self, message: bytes) -> tuple[dict[str, Any], list[Array]]:
        import psutil

        with suppress(EOFError, OSError, psutil.NoSuchProcess):
            self._connection.send_bytes(message)
            while not self._connection.poll(_POLL_SECONDS):
                # Not every system enforces a limit on a process's memory, so the parent watches it.
                if psutil.Process(self.process.pid).memory_info().rss > self._memory:
                    self.out_of_memory = True
                    break
            else:
                return _decode(self._connection.recv_bytes())
        self._kill()
        what = "took too long" if self.process.returncode == -signal.SIGPROF else "crashed its process"
        raise Overrun(f"the graph {'took too much memory' if self.out_of_memory else what}. Its limits are {LIMITS}.")


def _kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


def _encode(head: dict[str, Any], arrays: list[Array]) -> bytes:
    contents = [json.dumps(own.tolist()).encode() if own.dtype == object else own.tobytes() for own in arrays]
    layout = [(array.dtype.str, array.shape, len(own)) for array, own in zip(arrays, contents, strict=True)]
    return b"".join([json.dumps([head, layout]).encode(), b"\n", *contents])


def _decode(message: bytes) -> tuple[dict[str, Any], list[Array]]:
    at, arrays = message.index(b"\n") + 1, []
    head, layout = json.loads(message[:at])
    for dtype, shape, size in layout:
        content = memoryview(message)[at : (at := at + size)]
        array = np.array(json.loads(bytes(content)), object) if dtype == "|O" else np.frombuffer(content, dtype).copy()
        arrays.append(array.reshape(shape))
    return head, arrays


def _serve(connection: Connection) -> None:
    """The profiling timer's signal ends the process in the middle of any operator, even if the parent has died."""
    session = None
    while True:
        message = connection.recv_bytes()
        signal.setitimer(signal.ITIMER_PROF, RUN_SECONDS if session else LOAD_SECONDS)
        try:
            if session is None:
                session = LocalSession(message)
                reply = _encode({"inputs": session.inputs, "outputs": session.outputs}, [])
            else:
                request, arrays = _decode(message)
                results = session.run(request["outputs"], dict(zip(request["inputs"], arrays, strict=True)), 1)
                if not all(isinstance(result, np.ndarray) and result.dtype != object for result in results):
                    raise PolicyFault("it must give tensors of ordinary numbers.")
                reply = _encode({}, results)
        except SparError as error:
            reply = _encode({"error": str(error)}, [])
        connection.send_bytes(reply)
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with suppress(EOFError, OSError):
        _serve(Connection(int(sys.argv[1])))
