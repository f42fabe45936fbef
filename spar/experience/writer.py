"""Appending to the experience log."""

import fcntl
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from io import FileIO
from pathlib import Path

import orjson

from spar.experience.segments import FORMAT, SEGMENT_BYTES, SEGMENT_SECONDS, Entry, compact

log = logging.getLogger(__name__)


class ExperienceWriter:
    def __init__(self, folder: Path) -> None:
        self.lost = 0
        """Records that could not be written. Their episodes have a gap, and count as the worst."""
        self._folder = folder
        self._file: FileIO | None = None
        self._closes_at = self._room = 0.0
        self._failing = False
        self._compactor = ThreadPoolExecutor(1)

    def append(self, entry: Entry) -> None:
        """Hand a record to the operating system, where it outlives this process. A failure stops no action."""
        entry["time"] = now = time.time()
        line = orjson.dumps(entry, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)
        try:
            if self._file is None or now >= self._closes_at or self._room <= 0:
                self._file = self._next_segment(now)
            self._room -= len(line)
            # After a failed write the file may end in half a line, which must not swallow this one.
            line = b"\n" + line if self._failing else line
            if self._file.write(line) != len(line):
                raise OSError("the disk is full")
            self._failing = False
        except OSError as error:
            self.lost += 1
            if not self._failing:
                log.error("Steps are not being logged: %s", error)
            self._failing = True

    def close(self) -> None:
        self._seal()
        self._compactor.shutdown()

    def _next_segment(self, now: float) -> FileIO:
        self._folder.mkdir(parents=True, exist_ok=True)
        # Locked before it has its name, so that no compaction takes it for an orphan.
        draft = self._folder / f".{os.getpid()}.draft"
        file = FileIO(draft, "w")
        fcntl.flock(file, fcntl.LOCK_EX)
        draft.replace(self._folder / f"{int(now * 1e9)}-{os.getpid()}.{FORMAT}.jsonl")
        self._seal()
        self._closes_at, self._room = now + SEGMENT_SECONDS, SEGMENT_BYTES
        return file

    def _seal(self) -> None:
        if self._file is not None:
            self._file.close()
        self._compactor.submit(self._compact)

    def _compact(self) -> None:
        try:
            compact(self._folder)
        except OSError as error:
            log.warning("Experience stays as JSON lines for now: %s", error)
