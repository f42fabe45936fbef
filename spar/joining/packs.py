"""The joiner's files. A pack holds parts that one checkpoint added, and is never changed."""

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
_ALONE_BYTES = 2**21
_CACHED_BYTES = 2**18
"""A larger part is mapped only while it is in use, so that memory does not grow with what is waiting."""


class Packs:
    def __init__(self, store: Store, folder: Path, shared: bool) -> None:
        """`folder` is on this machine. If the store is `shared`, it holds copies."""
        self._store, self._folder, self._shared = store, folder, shared
        self._cache: dict[Part, Table] = {}
        self._drafts: dict[str, IO[bytes]] = {}
        self.name = ""
        """How the names of the packs that are being written begin."""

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
        """A large part gets a pack of its own, so that its room is freed as soon as it is no longer needed."""
        name = f"{self.name}-{len(self._drafts) if table.nbytes > _ALONE_BYTES else 'small'}.v1.pack"
        if name not in self._drafts:
            self._folder.mkdir(parents=True, exist_ok=True)
            require_room(self._folder)
            self._drafts[name] = (self._folder / name).open("wb")
        offset, keys = (draft := self._drafts[name]).tell(), table.column(0)
        with pa.ipc.new_stream(draft, table.schema) as writer:
            writer.write_table(table.combine_chunks())
        draft.flush()
        return Part(name, offset, draft.tell() - offset, len(table), keys[0].as_py(), keys[-1].as_py(), mark)

    def publish(self) -> None:
        """Makes the new packs durable, before a checkpoint names them."""
        for name, draft in self._drafts.items():
            os.fsync(draft.fileno())
            if self._shared:
                self._store.put(f"{FOLDER}/{name}", (self._folder / name).read_bytes())

    def close(self) -> set[str]:
        """Returns the names of the new packs."""
        drafts, self._drafts = self._drafts, {}
        for draft in drafts.values():
            with suppress(OSError):
                draft.close()
        return set(drafts)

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
