"""Carrying experience between machines, so that a server needs only its own disk to answer.

In the store, `experience/NAME.parquet` is a finished segment, and `open/NAME~START~END` is a range of the bytes of
one that is still being written. `open/NAME~done` tells the joiner of a finished segment, so that it need not list
them all.
"""

import logging
import os
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from spar.errors import Unavailable
from spar.system.background import repeating
from spar.system.store import Store

log = logging.getLogger(__name__)
_SHIP_SECONDS, _LAST_SHIPMENT_SECONDS = 1, 10
_DONE = "~done"


class Shipper:
    def __init__(self, store: Store, outbox: Path) -> None:
        self._store, self._outbox = store, outbox
        self._shipped: dict[str, int] = {}

    def ship(self) -> None:
        """Uploads finished segments and deletes them locally, then uploads the new bytes of open segments."""
        for path in sorted(self._outbox.glob("*.parquet")):
            with suppress(FileNotFoundError):
                self._store.put(f"experience/{path.name}", path.read_bytes())
                self._store.put(f"open/{path.stem}{_DONE}", b"")
                for part in self._store.names("open"):
                    if part.startswith(f"{path.stem}~") and not part.endswith(_DONE):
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
    """Copies of the store's open segments, laid out as a server's own. Several processes may fill one folder."""

    def __init__(self, store: Store, folder: Path) -> None:
        self._store, self._folder = store, folder

    def fetch(self) -> set[str]:
        """Brings the copies up to date. Returns the names of the segments that are open, or newly finished."""
        self._folder.mkdir(exist_ok=True)
        parts = self._store.names("open")
        finished = {part.removesuffix(_DONE) for part in parts if part.endswith(_DONE)}
        for part in parts:
            if part.partition("~")[0] not in finished:
                self._append(part)
        for path in self._folder.glob("_*.log"):
            if not any(part.startswith(f"{path.stem[1:]}~") for part in parts) or path.stem[1:] in finished:
                path.unlink(missing_ok=True)
        return {part.partition("~")[0] for part in parts}

    def forget(self, name: str) -> None:
        """For a segment that has been joined to its end."""
        self._store.delete(f"open/{name}{_DONE}")

    def _append(self, part: str) -> None:
        name, start, end = part.split("~")
        path = self._folder / f"_{name}.log"
        if int(start) <= (path.stat().st_size if path.exists() else 0) < int(end):
            with suppress(FileNotFoundError):  # the segment has been finished meanwhile
                content = self._store.get(f"open/{part}")
                with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                    file.seek(int(start))
                    file.write(content)
