"""Appending to the experience log."""

import fcntl
import logging
import os
import secrets
import subprocess
import sys
import threading
import time
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Unpack

import orjson

from spar.experience.segments import FORMAT, SEGMENT_BYTES, SEGMENT_SECONDS, Columns, frame
from spar.feature_types import Features
from spar.system import clocks
from spar.system.files import require_room

log = logging.getLogger(__name__)
_CLOSING_SECONDS = 10
_LOWEST_PRIORITY = 19
_CHECK_BYTES = 2**18


class ExperienceWriter:
    def __init__(self, folder: Path, features: Features = ()) -> None:
        self.problem: str | None = None
        """Why the last records could not be written."""
        self._folder = folder
        layout = [(own.name, own.dtype, own.shape, own.ragged) for own in features]
        self._layout = orjson.Fragment(orjson.dumps(layout)) if features else None
        self._file: FileIO | None = None
        self._path = folder
        self._closes_at, self._size = 0.0, 0
        self._lock = threading.Lock()
        self._compactor: subprocess.Popen[bytes] | None = None

    def append(self, **columns: Unpack[Columns]) -> bool:
        """Hand records to the operating system, where they outlive this process. Returns whether it took them."""
        with self._lock:
            columns["time"] = time.time()
            columns["steady"] = now = clocks.steady()
            if self._layout is not None:
                columns["features"] = self._layout
            content = frame(columns)
            try:
                if self._file is None or now >= self._closes_at or self._size >= SEGMENT_BYTES:
                    self._file = self._next_segment(now)
                if self._size // _CHECK_BYTES != (self._size + len(content)) // _CHECK_BYTES:
                    require_room(self._folder)
                if self._file.write(content) != len(content):
                    raise OSError("the disk is full")
            except OSError as error:
                if not self.problem:
                    log.error("Steps are not being logged: %s", error)
                self.problem = str(error)
                self._abandon()
                return False
            self._size += len(content)
            self.problem = None
            return True

    def close(self) -> None:
        """What is not Parquet after a few seconds is left for the next server."""
        if self._file is not None:
            self._file.close()
        self._stop_compacting()  # on a busy machine, one of the lowest priority would not finish
        if compactor := self._compact():
            with suppress(subprocess.TimeoutExpired):
                compactor.wait(_CLOSING_SECONDS)
        self._stop_compacting()

    def _next_segment(self, now: float) -> FileIO:
        if self._file is not None:
            self._file.close()
            self._file = None
        if not self.problem and (compactor := self._compact()):
            os.setpriority(os.PRIO_PROCESS, compactor.pid, _LOWEST_PRIORITY)
        self._folder.mkdir(parents=True, exist_ok=True)
        require_room(self._folder)
        # Locked before it has its name, so that no compaction takes it for an orphan.
        draft = self._folder / f".{secrets.token_hex(8)}.draft"
        file = FileIO(draft, "w")
        fcntl.flock(file, fcntl.LOCK_EX)
        name = f"{int(time.time() * 1e9)}-{clocks.boot()}_{int(now * 1e9)}_{os.getpid()}"
        self._path = draft.replace(self._folder / f"_{name}.{FORMAT}.log")
        self._closes_at, self._size = now + SEGMENT_SECONDS, 0
        return file

    def _abandon(self) -> None:
        """Closes the segment after a failed write, because nothing may follow a partial frame."""
        if self._file is not None:
            with suppress(OSError), self._file:
                if not self._size:
                    self._path.unlink()
            self._file = None

    def _compact(self) -> subprocess.Popen[bytes] | None:
        idle = self._compactor is None or self._compactor.poll() is not None
        if idle and any(self._folder.glob("_*.log")):
            with suppress(OSError):
                command = [sys.executable, "-P", "-m", "spar.experience.parquet", str(self._folder)]
                self._compactor = subprocess.Popen(command, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"})
                return self._compactor
        return None

    def _stop_compacting(self) -> None:
        """Killing the compactor is safe: a segment is deleted only after its Parquet file is complete."""
        if self._compactor:
            self._compactor.kill()
            self._compactor.wait()
