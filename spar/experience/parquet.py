"""Segments as Parquet. A server runs this as a process of its own."""

import fcntl
import signal
import sys
from contextlib import suppress
from itertools import chain, compress
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spar.arrays import Array
from spar.columns import Table, conformed, nested
from spar.experience.segments import HEADERS, Frame, frames
from spar.feature_columns import Layout, arrow_column
from spar.feature_types import TEXT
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
        "unit": pa.string(),
        "metrics": pa.map_(pa.string(), pa.float64()),
        "split": pa.int64(),
        "share": pa.float64(),
        "window": pa.int64(),
        "drawn": pa.float64(),
        "steady": pa.float64(),
    }
)
_BYTES = pa.list_(pa.uint8())
_GROUP_BYTES = 2**21
"""The bytes of frames in one row group. Groups are converted singly, which bounds the memory to write and read."""


def compact(folder: Path) -> None:
    for path in sorted(path for version in HEADERS for path in folder.glob(f"_*.{version}.log")):
        with suppress(BlockingIOError, FileNotFoundError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            sink, rows, schema = pa.BufferOutputStream(), 0, _schema_of(file)
            with pq.ParquetWriter(sink, schema, compression="zstd", use_dictionary=False) as writer:
                while (records := next_group(file)) is not None:
                    writer.write_table(conformed(records, schema))
                    rows += len(records)
            if rows:
                write_durably(folder / f"{path.stem.removeprefix('_')}.parquet", sink.getvalue())
            path.unlink()


def _schema_of(file: IO[bytes]) -> Any:
    """Observations are doubles, unless they have features or are all bytes."""
    kind = None
    for frame in frames(file):
        if "features" in frame:
            kind = _features(frame["features"], [], []).type
            break
        if "observation" in frame and (kind := _list_type([frame["observation"]])) != _BYTES:
            break
    file.seek(0)
    return SCHEMA.set(at := SCHEMA.get_field_index("observation"), SCHEMA.field(at).with_type(kind)) if kind else SCHEMA


def next_group(file: IO[bytes]) -> Table | None:
    """The next records of an open segment, with the columns that they use. The file is left after a whole frame."""
    group, start, end = [], file.tell(), file.tell()
    for frame in frames(file):
        group.append(frame)
        if (end := file.tell()) > start + _GROUP_BYTES:
            break
    file.seek(end)
    if not group:
        return None
    counts, used = [len(frame["episode_id"]) for frame in group], set().union(*group)
    columns = {field.name: _column(field, group, counts) for field in SCHEMA if field.name in used}
    if "features" in used and f".{(layout := group[0]['features'])[0][0]}" in used:
        columns["observation"] = _features(layout, group, counts)
    return pa.table(columns)


def _features(layout: Layout, group: list[Frame], counts: list[int]) -> Any:
    has = [f".{layout[0][0]}" in frame for frame in group]
    given, children = list(compress(group, has)), {}
    for name, dtype, shape, ragged in layout:
        parts = [frame[f".{name}"] for frame in given]
        values = np.concatenate(parts) if parts and dtype != TEXT else list(chain.from_iterable(parts))
        lengths = np.fromiter(chain.from_iterable(frame[f"#{name}"] for frame in given), int) if ragged else None
        children[name] = arrow_column(dtype, shape, ragged, values, lengths)
    column, rows = pa.StructArray.from_arrays([*children.values()], [*children]), np.repeat(np.array(has, bool), counts)
    return column if rows.all() else column.take(pa.array(np.cumsum(rows) - 1, mask=~rows))


def _list_type(parts: list[Array]) -> Any:
    return _BYTES if all(part.dtype == np.uint8 for part in parts) else pa.list_(pa.float64())


def _column(field: Any, group: list[Frame], counts: list[int]) -> Any:
    parts = [frame.get(field.name) for frame in group]
    if pa.types.is_list(field.type):
        widths = np.repeat([0 if part is None else part.shape[1] for part in parts], counts)
        given = [part.ravel() for part in parts if part is not None]
        kind = _list_type(given) if field.name == "observation" else field.type
        values = np.concatenate(given, dtype=kind.value_type.to_pandas_dtype(), casting="unsafe")
        return nested(values, widths, widths == 0)
    if list not in set(map(type, parts)):
        return pa.array(parts, field.type).take(np.repeat(np.arange(len(parts)), counts))
    cells: list[Any] = []
    for part, count in zip(parts, counts, strict=True):
        cells += part if type(part) is list else [part] * count
    return pa.array(cells, field.type)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        compact(Path(sys.argv[1]))
    except OSError as error:
        sys.exit(f"Experience could not be compacted to Parquet: {error}")
