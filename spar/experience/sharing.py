"""Carrying experience between machines, so that a server needs only its own disk to answer.

In the store, `experience/NAME.parquet` is a finished segment, and `open/NAME~START~END` is a range of the bytes of
one that is still being written.
"""

import logging
import os
import time
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from spar.errors import Unavailable
from spar.experience.segments import SEGMENT_SECONDS, names_among, start_of
from spar.system.background import repeating
from spar.system.files import write_durably
from spar.system.store import Store

log = logging.getLogger(__name__)
_SHIP_SECONDS, _LAST_SHIPMENT_SECONDS, _FETCH_SECONDS, _SURVEY_SECONDS = 1, 10, 0.5, 5


class Shipper:
    def __init__(self, store: Store, outbox: Path) -> None:
        self._store, self._outbox = store, outbox
        self._shipped: dict[str, int] = {}

    def ship(self) -> None:
        """Uploads finished segments and deletes them locally, then uploads the new bytes of open segments."""
        for path in sorted(self._outbox.glob("*.parquet")):
            with suppress(FileNotFoundError):
                self._store.put(f"experience/{path.name}", path.read_bytes())
                for part in self._store.names("open"):
                    if part.startswith(f"{path.stem}~"):
                        self._store.delete(f"open/{part}")
                path.unlink()
            self._shipped.pop(path.stem, None)
        for path in sorted(self._outbox.glob("_*.log")):
            name = path.stem.removeprefix("_")
            with suppress(FileNotFoundError), path.open("rb") as file:
                start = file.seek(self._shipped.get(name, 0))
                if content := file.read():
                    self._store.put(f"open/{name}~{start:012d}~{file.tell():012d}", content)
                    self._shipped[name] = file.tell()


def shipping(store: Store, outbox: Path) -> AbstractContextManager[None]:
    """Ship in the background, and once more on leaving."""
    shipper, failing = Shipper(store, outbox), False

    def ship() -> None:
        nonlocal failing
        try:
            shipper.ship()
            failing = False
        except (Unavailable, OSError) as error:
            if not failing:
                log.warning("Experience cannot be uploaded, and is kept here: %s", error)
            failing = True

    return repeating(ship, _SHIP_SECONDS, _LAST_SHIPMENT_SECONDS)


class Mirror:
    """A copy of the store's segments, laid out as a server's own. Several processes may fill one folder."""

    def __init__(self, store: Store, folder: Path, lag: float, since: float) -> None:
        self._store, self._folder, self._lag, self._since = store, folder, lag, since
        self._fetched_at = self._surveyed_at = 0.0
        self._open: set[str] = set()

    def fetch(self) -> float:
        """Returns the time up to which no record should be missing."""
        if (now := time.time()) > self._fetched_at + _FETCH_SECONDS:
            self._folder.mkdir(exist_ok=True)
            parts = self._store.names("open")
            missed = [part for part in parts if not self._append(part)]
            if missed or self._open - set(parts) or now > self._surveyed_at + min(_SURVEY_SECONDS, self._lag / 2):
                self._survey()
                self._surveyed_at = now
            self._open, self._fetched_at = set(parts), now
        return self._fetched_at - self._lag

    def _append(self, part: str) -> bool:
        """False if the part has gone, because its segment is finished."""
        name, start, end = part.split("~")
        path = self._folder / f"_{name}.log"
        size = path.stat().st_size if path.exists() else 0
        if int(start) <= size < int(end) and self._wanted(name) and not (self._folder / f"{name}.parquet").exists():
            try:
                content = self._store.get(f"open/{part}")
            except FileNotFoundError:
                return False
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                file.seek(int(start))
                file.write(content)
        return True

    def _survey(self) -> None:
        held = names_among(path.name for path in self._folder.glob("*.parquet"))
        finished = names_among(self._store.names("experience"))
        for name in filter(self._wanted, finished - held):
            with suppress(FileNotFoundError):
                write_durably(self._folder / f"{name}.parquet", self._store.get(f"experience/{name}.parquet"))
        for name in finished & names_among(path.name for path in self._folder.glob("_*.log")):
            if (self._folder / f"{name}.parquet").exists():
                (self._folder / f"_{name}.log").unlink(missing_ok=True)
        for name in held - finished:
            (self._folder / f"{name}.parquet").unlink(missing_ok=True)

    def _wanted(self, name: str) -> bool:
        return start_of(name) + SEGMENT_SECONDS >= self._since
