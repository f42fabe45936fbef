"""The joiner's files. A pack holds the parts that one checkpoint added, and is never changed."""

import os
from contextlib import suppress
from pathlib import Path
from typing import IO

import pyarrow as pa

from spar.columns import Table
from spar.joining.checkpoint import Part
from spar.system.files import require_room, write_durably
from spar.system.store import Store

FOLDER = "joining"
_CACHED_BYTES = 2**18
"""A larger part is mapped only while it is in use, so that memory does not grow with what is waiting."""


class Packs:
    def __init__(self, store: Store, folder: Path, shared: bool) -> None:
        """`folder` is on this machine. If the store is `shared`, it holds copies."""
        self._store, self._folder, self._shared = store, folder, shared
        self._cache: dict[Part, Table] = {}
        self._draft: IO[bytes] | None = None
        self.name = ""
        """The name of the pack that is being written."""

    def read(self, part: Part) -> Table:
        if (table := self._cache.get(part)) is None:
            path = self._folder / part.pack
            if self._shared and not path.exists():
                write_durably(path, self._store.get(f"{FOLDER}/{part.pack}"))
            with pa.memory_map(str(path)) as file:
                file.seek(part.offset)
                content = file.read(part.size) if part.size <= _CACHED_BYTES else file.read_buffer(part.size)
            table = pa.ipc.open_stream(content).read_all()
            if part.size <= _CACHED_BYTES:
                self._cache[part] = table
        return table

    def write(self, table: Table, mark: int) -> Part:
        if self._draft is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            require_room(self._folder)
            self._draft = (self._folder / self.name).open("wb")
        offset, keys = self._draft.tell(), table.column(0)
        with pa.ipc.new_stream(self._draft, table.schema) as writer:
            writer.write_table(table.combine_chunks())
        self._draft.flush()
        return Part(self.name, offset, self._draft.tell() - offset, len(table), keys[0].as_py(), keys[-1].as_py(), mark)

    def publish(self) -> None:
        """Makes the pack durable, before a checkpoint names it."""
        if self._draft is not None:
            os.fsync(self._draft.fileno())
            self.close()
            if self._shared:
                with pa.memory_map(str(self._folder / self.name)) as file:
                    self._store.put(f"{FOLDER}/{self.name}", file.read_buffer())

    def close(self) -> None:
        if self._draft is not None:
            with suppress(OSError):
                self._draft.close()
        self._draft = None

    def delete(self, names: set[str]) -> None:
        self._cache = {part: table for part, table in self._cache.items() if part.pack not in names}
        for name in names:
            (self._folder / name).unlink(missing_ok=True)
            if self._shared:
                self._store.delete(f"{FOLDER}/{name}")

    def stored(self) -> set[str]:
        return set(self._store.names(FOLDER))

    def copies(self) -> set[str]:
        return {path.name for path in self._folder.glob("[!.]*")}


def fetch(store: Store, part: Part, shared: bool) -> Table:
    """For a reader, which needs one part and not its whole pack. Another machine could delete a mapped file."""
    with store.opened(f"{FOLDER}/{part.pack}", mapped=not shared) as file:
        file.seek(part.offset)
        return pa.ipc.open_stream(file.read_buffer(part.size)).read_all()
