"""The files of the experience log.

A server appends JSON lines to a segment, `<start in ns>-<process>.v1.jsonl`, and holds a lock on it.
A segment that nobody holds is rewritten as Parquet with the same records in the same order.
"""

import fcntl
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from spar.files import write_durably

FORMAT = "v1"
SEGMENT_SECONDS = 300
"""No record is later than this after its segment's start."""
SEGMENT_BYTES = 16 * 2**20

Entry = dict[str, Any]


def parse(lines: Iterable[bytes]) -> Iterator[Entry]:
    """A line that a crash tore was never acknowledged, and is skipped."""
    for line in lines:
        if line.endswith(b"\n"):
            with suppress(orjson.JSONDecodeError):
                yield orjson.loads(line)


def compact(folder: Path) -> None:
    for path in sorted(folder.glob(f"*.{FORMAT}.jsonl")):
        with suppress(BlockingIOError, FileNotFoundError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if entries := list(parse(file)):
                write_durably(path.with_suffix(".parquet"), _as_parquet(entries))
            path.unlink()


def _as_parquet(entries: list[Entry]) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {
        "time": pa.float64(),
        "episode_id": pa.string(),
        "step": pa.int64(),
        "version": pa.int64(),
        "observation": pa.list_(pa.float64()),
        "action": pa.list_(pa.float64()),
        "log_prob": pa.float64(),
        "previous_reward": pa.float64(),
        "context": pa.string(),
        "end": pa.string(),
    }
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(entries, pa.schema(columns)), sink, compression="zstd")
    return bytes(sink.getvalue())
