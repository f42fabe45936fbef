"""The files of the experience log.

A server appends frames to a segment, `_<start>-<boot>_<steady start>_<process>.v2.log`, and holds a lock on it. The
starts are in nanoseconds, by the wall clock and by the steady clock of that boot of the machine. A frame is some
records as columns: three little-endian 32-bit numbers, a JSON object, and the bytes of the arrays that the object
describes. The numbers are the lengths of those two parts, and their CRC-32, which format 1 lacks. A segment that
nobody holds is rewritten as Parquet, with the same records in the same order. The underscore makes pandas skip the
segments that are not yet Parquet.
"""

import logging
import re
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import IO, Any, NamedTuple, Required, TypeAlias, TypedDict, TypeVar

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

T = TypeVar("T")
Column: TypeAlias = Sequence[T | None] | T | None
"""A value for each record, or one for all of them."""


class Columns(TypedDict, total=False):
    """Some records. Each is a step, the end of an episode, or a late reward."""

    episode_id: Required[Sequence[str]]
    step: Column[int]
    """None for a late reward that named no step, unless the server knew that there was only one."""
    version: Column[int]
    observation: Array | None
    features: Any
    """Where observations have features, their `Layout`. The writer adds it."""
    action: Array | None
    action_mask: Array | None
    log_prob: Column[float]
    previous_reward: Column[float]
    metrics: Sequence[Mapping[str, float] | None] | None
    context: Column[str]
    unit: Column[str]
    anonymous: Column[bool]
    """The client gave no episode id, so this step may be all that there is."""
    end: Column[str]
    """How an episode ended, or `refused` on a late reward that was answered with a conflict."""
    late_reward: Column[float]
    event_id: Column[str]
    retry: Column[bool]
    """False on a step that cannot be a retry. True on a reward for a decision that was asked for again."""
    split: Column[int]
    """On the first step of an episode that a coin assigned: the split, the coin's bias, and the unit's window."""
    share: Column[float]
    window: Column[int]
    drawn: Column[float]
    """When that coin was drawn."""
    time: float
    steady: float
    """The seconds on a clock that never steps. The writer adds both times."""


Frame = dict[str, Any]
"""`Columns`, as they are read back."""


class Start(NamedTuple):
    """When a segment began, in nanoseconds. Format 1 has no boot, and only the wall clock."""

    wall: int
    boot: str
    steady: int

    @classmethod
    def of(cls, name: str) -> "Start":
        wall, _, rest = name.partition("-")
        boot, steady, _ = rest.split("_") if rest.count("_") == 2 else ("", wall, "")
        return cls(int(wall), boot, int(steady))


def frame(columns: Columns) -> bytes:
    head: Frame = {"arrays": (described := {})}
    arrays = []
    for name, column in (_by_feature(columns) if "features" in columns else columns).items():
        if type(column) is np.ndarray:
            described[name] = _type_name(column.dtype), column.nbytes
            arrays.append(column.tobytes())
        elif column is not None:
            head[name] = column
    text = orjson.dumps(head)
    content = b"".join((text, *arrays))
    return HEADERS[FORMAT].pack(len(text), len(content) - len(text), zlib.crc32(content)) + content


def _by_feature(columns: Columns) -> Frame:
    """`.NAME` has a feature's values for all rows in turn, and `#NAME` how many entries each row has."""
    spread: Frame = dict(columns)
    batch = spread.pop("observation", None)
    for name in () if batch is None else batch.dtype.names:
        values = batch[name]
        if values.dtype == object and type(values[0]) is np.ndarray:
            spread[f"#{name}"], values = list(map(len, values)), np.concatenate(values.tolist(), axis=None)
        spread[f".{name}"] = values.tolist() if values.dtype == object else values
    return spread


@cache
def _type_name(dtype: np.dtype[Any]) -> str:
    return dtype.str


def frames(file: IO[bytes]) -> Iterator[Frame]:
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
            columns: Frame = orjson.loads(content[:text])
        except orjson.JSONDecodeError:
            return
        for name, (dtype, size) in columns.pop("arrays").items():
            array = np.frombuffer(content[text : (text := text + size)], dtype)
            columns[name] = array if name.startswith(".") else array.reshape(len(columns["episode_id"]), -1)
        yield columns


def names_among(files: Iterable[str]) -> set[str]:
    """The names of the segments among these files, whether open or compacted."""
    return {match[1] for file in files if (match := _FILE.fullmatch(file))}
