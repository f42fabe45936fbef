"""Segments as Parquet. A server runs this as a process of its own."""

import fcntl
import signal
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spar.experience.segments import HEADERS, Columns, frames
from spar.system.files import write_durably

SCHEMA = pa.schema(
    {
        "time": pa.float64(),
        "episode_id": pa.string(),
        "step": pa.int64(),
        "version": pa.int64(),
        "observation": pa.list_(pa.float64()),
        "action": pa.list_(pa.float64()),
        "action_mask": pa.list_(pa.bool_()),
        "log_prob": pa.float64(),
        "previous_reward": pa.float64(),
        "context": pa.string(),
        "anonymous": pa.bool_(),
        "end": pa.string(),
        "late_reward": pa.float64(),
        "event_id": pa.string(),
        "retry": pa.bool_(),
    }
)
_GROUP_BYTES = 2**21
"""The bytes of frames in one row group. Groups are converted singly, which bounds the memory to write and read."""


def compact(folder: Path) -> None:
    for path in sorted(path for version in HEADERS for path in folder.glob(f"_*.{version}.log")):
        with suppress(BlockingIOError, FileNotFoundError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            sink, group, done = pa.BufferOutputStream(), [], 0
            with pq.ParquetWriter(sink, SCHEMA, compression="zstd", use_dictionary=False) as writer:
                for columns in frames(file):
                    group.append(columns)
                    if file.tell() > done + _GROUP_BYTES:
                        writer.write_table(_table(group))
                        group, done = [], file.tell()
                if group:
                    writer.write_table(_table(group))
            if group or done:
                write_durably(folder / f"{path.stem.removeprefix('_')}.parquet", sink.getvalue())
            path.unlink()


def groups(path: Path, skipped: Collection[str]) -> Iterator[Columns]:
    with pq.ParquetFile(path) as file:
        for index in range(file.num_row_groups):
            names = [name for name in file.schema_arrow.names if name not in skipped]
            table = file.read_row_group(index, names, use_threads=False)
            yield {name: _cells(table[name].combine_chunks()) for name in table.column_names}


def _table(group: list[Columns]) -> Any:
    counts, arrays = [len(columns["episode_id"]) for columns in group], []
    for field in SCHEMA:
        parts = [columns.get(field.name) for columns in group]
        if pa.types.is_list(field.type):
            widths = np.repeat([0 if part is None else part.shape[1] for part in parts], counts)
            dtype = field.type.value_type.to_pandas_dtype()
            values = np.concatenate([np.zeros(0, dtype), *(part.ravel() for part in parts if part is not None)])
            offsets = np.cumsum([0, *widths.tolist()], dtype=np.int32)
            arrays.append(pa.ListArray.from_arrays(offsets, values, mask=pa.array(widths == 0)))
        else:
            cells: list[Any] = []
            for part, count in zip(parts, counts, strict=True):
                cells += part if isinstance(part, list) else [part] * count
            arrays.append(pa.array(cells, field.type))
    return pa.Table.from_arrays(arrays, schema=SCHEMA)


def _cells(column: Any) -> list[Any] | None:
    if column.null_count == len(column):
        return None
    if not pa.types.is_list(column.type):
        return list(column.to_pylist())
    values, ends = column.values.to_numpy(zero_copy_only=False), column.offsets.to_pylist()
    return [values[start:end] if end > start else None for start, end in pairwise(ends)]


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        compact(Path(sys.argv[1]))
    except OSError as error:
        sys.exit(f"Experience could not be compacted to Parquet: {error}")
