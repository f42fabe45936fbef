"""The two tables on disk. New rows lie in the joiner's packs, until they are sealed into numbered Parquet files."""

from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from spar.columns import Table, conformed, numbers
from spar.joining.checkpoint import EPISODES, STRAY_REWARDS, Extent
from spar.joining.clock import SECOND
from spar.joining.runs import Runs
from spar.system.store import Store

_TEXT, _COUNT, _NUMBER, _FLAG = pa.string(), pa.int64(), pa.float64(), pa.bool_()
_METRICS, _NUMBERS = pa.map_(_TEXT, _NUMBER), pa.list_(_NUMBER)
SCHEMAS = {
    EPISODES: pa.schema(
        dict.fromkeys(["episode_id", "unit", "context"], _TEXT)
        | {"time": _NUMBER, "version": _COUNT, "steps": _COUNT, "ending": _TEXT}
        | dict.fromkeys(["return", "least", "most"], _NUMBER)
        | {"missing_rewards": _COUNT, "ambiguous": _FLAG, "metrics": _METRICS, "rewards": _NUMBERS}
        | dict.fromkeys(["observations", "actions"], pa.list_(_NUMBERS))
        | {"action_masks": pa.list_(pa.list_(_FLAG)), "log_probs": _NUMBERS, "final_observation": _NUMBERS}
        | {"split": _COUNT, "share": _NUMBER, "window": _COUNT, "drawn": _NUMBER}
        | {"fragment": _FLAG, "first_step": _COUNT, "repeated_rewards": _NUMBERS, "repeated_fault": _FLAG}
        | dict.fromkeys(["combined_by", "number", "previous_start", "started", "closed"], _COUNT)
    ),
    STRAY_REWARDS: pa.schema(
        {"episode_id": _TEXT, "step": _COUNT, "value": _NUMBER, "event_id": _TEXT, "metrics": _METRICS}
        | {"time": _NUMBER, "fate": _TEXT, "started": _COUNT, "closed": _COUNT}
    ),
}
_FILE_BYTES, _GROUP_BYTES, _WIDE_BYTES = 2**25, 2**23, 1024
_FIRST_AGE, _MOST_AGE = 5 * SECOND, 300 * SECOND
"""A new table's first files come soon, and later ones every five minutes."""


class Footer(NamedTuple):
    """What comes before a file, and when its last row was closed."""

    rows: int
    steps: int
    closed: int

    @classmethod
    def of(cls, file: Any) -> "Footer":
        return cls(*orjson.loads(file.metadata.metadata[b"spar"]))


def file_name(table: str, number: int) -> str:
    return f"{table}/{number:010d}.v1.parquet"


def _options(schema: Any, wide: bool) -> dict[str, Any]:
    """Ids and a few numbers barely compress, and trying would take a third of the time to write them."""
    counts = [own.name for own in schema if own.type == _COUNT]
    narrow = ["unit", "context", "time", "ending", "fate", "return", "least", "most", "rewards.list.element"]
    return {
        "compression": "lz4" if wide else dict.fromkeys(narrow, "lz4"),
        "column_encoding": dict.fromkeys(counts, "DELTA_BINARY_PACKED"),
        "use_dictionary": False,
        "write_statistics": ["time", "version"],
        "write_batch_size": 2**14,
    }


class TableWriter:
    def __init__(self, name: str, store: Store, extent: Extent, tail: Runs) -> None:
        self._name, self._store, self._extent, self.tail = name, store, extent, tail

    def add(self, rows: Table, now: int) -> None:
        extent = self._extent
        if len(rows):
            self.tail.add(rows.add_column(0, "row", [np.arange(extent.rows, extent.rows + len(rows))]))
            extent.unsealed_since = now if extent.rows == extent.sealed else extent.unsealed_since
            extent.rows += len(rows)

    def plan_file(self, now: int, at_once: bool) -> bool:
        """Decides on the next file if it is time for one. A checkpoint must record that before `seal` writes it."""
        extent = self._extent
        old = now >= extent.unsealed_since + min(_FIRST_AGE * (extent.files + 1), _MOST_AGE)
        if extent.rows > extent.sealed and (at_once or old or self.tail.size >= _FILE_BYTES):
            extent.sealing = extent.rows
        return extent.sealing > extent.sealed

    def _with_observations(self, schema: Any, rows: Table) -> Any:
        """All files have the same type for them, also one that has none."""
        types = dict(zip(rows.schema.names, rows.schema.types, strict=True))
        kinds = [types["observations"].value_type] if "observations" in types else []
        kinds += [types["final_observation"]] if "final_observation" in types else []
        if kinds:
            self._extent.observed = "" if _NUMBERS in kinds else pa.schema({"": kinds[0]}).serialize().hex().decode()
        if not self._extent.observed:
            return schema
        (kind,) = pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(self._extent.observed))).types
        changed = {"observations": pa.list_(kind), "final_observation": kind}
        return pa.schema({own.name: changed.get(own.name, own.type) for own in schema})

    def seal(self) -> bool:
        """Writes the planned file, if there is one."""
        extent, schema = self._extent, SCHEMAS[self._name]
        if extent.sealing <= extent.sealed:
            return False
        rows, sink = self.tail.between(extent.sealed, extent.sealing - 1), pa.BufferOutputStream()
        schema = self._with_observations(schema, rows) if self._name == EPISODES else schema
        size = max(len(rows) * _GROUP_BYTES // rows.nbytes, 1)
        for own in schema:  # so that users see a zero or a false, where the joiner leaves such a column out
            if own.type in (_COUNT, _FLAG) and own.name not in ("step", "split", "window"):
                column = numbers(rows, own.name, False if own.type == _FLAG else 0)
                rows = rows.drop_columns([own.name] * (own.name in rows.schema.names)).append_column(own.name, [column])
        with pq.ParquetWriter(sink, schema, **_options(schema, wide=rows.nbytes > _WIDE_BYTES * len(rows))) as writer:
            writer.write_table(conformed(rows, schema), size)
            footer = Footer(extent.sealed, extent.sealed_steps, int(numbers(rows, "closed").max()))
            writer.add_key_value_metadata({"spar": orjson.dumps(tuple(footer))})
        self._store.put(file_name(self._name, extent.files), sink.getvalue())
        extent.files, extent.sealed = extent.files + 1, extent.sealing
        extent.sealed_steps += int(numbers(rows, "steps").sum())
        return True
