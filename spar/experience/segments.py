"""The files of the experience log.

A server appends frames to a segment, `_<start in ns>-<process>.v1.log`, and holds a lock on it. A frame is some
records as columns: two little-endian 32-bit lengths, a JSON object, and the bytes of the arrays that the object
describes. A segment that nobody holds is rewritten as Parquet, with the same records in the same order. The
underscore makes pandas pass over the others.
"""

import re
import struct
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import repeat
from typing import IO, Any, NamedTuple

import numpy as np
import orjson

from spar.arrays import Array

FORMAT = "v1"
SEGMENT_SECONDS = 300
"""No record is later than this after its segment's start."""
SEGMENT_BYTES = 64 * 2**20
_LENGTHS = struct.Struct("<II")
_FILE = re.compile(r"_?(\d+-\w+\.v\d+)\.\w+")

Columns = dict[str, Any]
"""By the names of `Entry`: a list, an array with a row for each record, or one value for them all."""


class Entry(NamedTuple):
    """A step, the end of an episode, or a late reward."""

    time: float
    episode_id: str | None = None
    step: int = 0
    """None for a late reward that named no step, unless the server knew that there was only one."""
    version: int | None = None
    observation: Array | None = None
    action: Array | None = None
    action_mask: Array | None = None
    log_prob: float | None = None
    previous_reward: float | None = None
    context: str | None = None
    anonymous: bool | None = None
    """The client gave no episode id, so this step may be all that there is."""
    end: str | None = None
    late_reward: float | None = None
    event_id: str | None = None
    retry: bool | None = None
    """False on a step that cannot be a retry. True on a late reward for a decision that was asked for again."""


def frame(columns: Columns) -> bytes:
    head: Columns = {"arrays": (described := {})}
    arrays = []
    for name, column in columns.items():
        if type(column) is np.ndarray:
            described[name] = _type_name(column.dtype), column.nbytes
            arrays.append(column.tobytes())
        elif column is not None:
            head[name] = column
    text = orjson.dumps(head)
    return b"".join((_LENGTHS.pack(len(text), sum(map(len, arrays))), text, *arrays))


@cache
def _type_name(dtype: np.dtype[Any]) -> str:
    return dtype.str


def frames(file: IO[bytes]) -> Iterator[Columns]:
    """Up to the first that is not whole. A frame that a crash tore is the last in its segment."""
    while len(lengths := file.read(_LENGTHS.size)) == _LENGTHS.size:
        text, rest = _LENGTHS.unpack(lengths)
        content = memoryview(file.read(text + rest))
        if len(content) < text + rest:
            return
        try:
            columns: Columns = orjson.loads(content[:text])
        except orjson.JSONDecodeError:
            return
        for name, (dtype, size) in columns.pop("arrays").items():
            array = np.frombuffer(content[text : (text := text + size)], dtype)
            columns[name] = array.reshape(len(columns["episode_id"]), -1)
        yield columns


def entries(columns: Columns) -> Iterator[Entry]:
    cells = map(columns.get, Entry._fields)
    return map(Entry._make, zip(*(c if isinstance(c, list | np.ndarray) else repeat(c) for c in cells), strict=False))


def names_among(files: Iterable[str]) -> set[str]:
    """Of the segments, whether open or compacted."""
    return {match[1] for file in files if (match := _FILE.fullmatch(file))}


def start_of(name: str) -> float:
    return int(name.partition("-")[0]) / 1e9
