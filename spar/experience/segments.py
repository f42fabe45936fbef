"""The files of the experience log.

A server appends frames to a segment, `_<start in ns>-<process>.v2.log`, and holds a lock on it. A frame is some
records as columns: three little-endian 32-bit numbers, a JSON object, and the bytes of the arrays that the object
describes. The numbers are the lengths of those two parts, and their CRC-32, which format 1 lacks. A segment that
nobody holds is rewritten as Parquet, with the same records in the same order. The underscore makes pandas skip the
segments that are not yet Parquet.
"""

import logging
import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import repeat
from typing import IO, Any, NamedTuple

import numpy as np
import orjson

from spar.arrays import Array

FORMAT = "v2"
HEADERS = {"v1": struct.Struct("<II"), FORMAT: struct.Struct("<III")}
SEGMENT_SECONDS = 300
"""No record is later than this after its segment's start."""
SEGMENT_BYTES = 64 * 2**20
log = logging.getLogger(__name__)
_FILE = re.compile(r"_?(\d+-\w+\.v\d+)\.\w+")

Columns = dict[str, Any]
"""Columns keyed by `Entry`'s fields. Each is a list, an array with a row per record, or one value for all records."""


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
    """False on a step that cannot be a retry. True on a reward for a decision that was asked for again."""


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
    content = b"".join((text, *arrays))
    return HEADERS[FORMAT].pack(len(text), len(content) - len(text), zlib.crc32(content)) + content


@cache
def _type_name(dtype: np.dtype[Any]) -> str:
    return dtype.str


def frames(file: IO[bytes]) -> Iterator[Columns]:
    """Yields frames until a truncated one, which a crash leaves last. A frame with a bad checksum is skipped."""
    header = HEADERS[file.name.split(".")[-2]]
    while len(numbers := file.read(header.size)) == header.size:
        text, rest, *checksum = header.unpack(numbers)
        content = memoryview(file.read(text + rest))
        if len(content) < text + rest:
            return
        if checksum and checksum[0] != zlib.crc32(content):
            log.warning(
                "%s is damaged before byte %d. Episodes that lost steps count as incomplete.", file.name, file.tell()
            )
            continue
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
    """The names of the segments among these files, whether open or compacted."""
    return {match[1] for file in files if (match := _FILE.fullmatch(file))}


def start_of(name: str) -> float:
    return int(name.partition("-")[0]) / 1e9
