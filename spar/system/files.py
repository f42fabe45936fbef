"""Writing files: atomically, so that each is either complete or absent, and never into the last of a disk."""

import os
import shutil
import uuid
from pathlib import Path

_RESERVE_BYTES = 2**26


def require_room(folder: Path) -> None:
    """Keeps 64 MiB free, or a tenth of a small disk, so that the ledger can still roll back."""
    total, _, free = shutil.disk_usage(folder)
    if free < min(_RESERVE_BYTES, total / 10):
        raise OSError("the disk is full")


def write_durably(path: Path, content: bytes, mode: int = 0o666) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        draft.touch(mode)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
