"""Reading named columns from a table: CSV, JSON lines, Parquet or a folder of Parquet files."""

import csv
import re
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from spar.data.cells import Table
from spar.data.csv_files import read_csv
from spar.data.roles import Synonyms, Wanted
from spar.errors import BadInput, first_line

MAX_TABLE_BYTES = 2**31
_LABELS = ("episode_id", "environment", "unit", "context")


def read_table(
    path: Path,
    required: Collection[str],
    optional: Collection[str] = (),
    mapping: Mapping[str, str] | None = None,
    synonyms: Synonyms | None = None,
    *,
    parts: Sequence[str] = (),
    texts: Collection[str] = (),
) -> Table:
    """The columns with these roles, in any letter case, or else numbered ones such as `action_0`, `action_1`.

    `mapping` gives a role the file's own names instead: several with commas between them, and `*` for any text.
    `parts` names those of the observation, and `texts` the roles in which `007` is not a number.
    """
    wanted = Wanted(path, required, optional, mapping or {}, synonyms or {}, parts)
    for role in wanted.mapping.keys() - {*required, *optional}:
        raise BadInput(f"No column has the role {role}. The roles are: {', '.join([*required, *optional])}.")
    if not (files := parquet_files(path) if path.is_dir() else [path] * path.is_file()):
        raise BadInput(f"There is no table {path}.")
    if sum(file.stat().st_size for file in files) > MAX_TABLE_BYTES:
        raise BadInput(f"{path} is over the limit of 2 GiB for a table.")
    try:
        typed = files[0].suffix.lower() in (".parquet", ".pq", ".jsonl", ".ndjson", ".json")
        table = _by_role(path, read_typed(files), wanted) if typed else read_csv(path, wanted, {*_LABELS, *texts})
    except BadInput:
        raise
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text. Save it as CSV in UTF-8, or as .parquet.") from None
    except (OSError, ValueError, csv.Error, pa.ArrowException) as error:
        raise BadInput(f"{path} cannot be read as a table: {first_line(error)}") from None
    if not len(table):
        raise BadInput(f"{path} has no rows.")
    return table


def parquet_files(folder: Path) -> list[Path]:
    """In the order of their names, with `part-2` before `part-10`. LeRobot keeps other tables beside `data`."""
    root = folder / "data" if (folder / "meta").is_dir() else folder
    shown = (
        file
        for file in root.rglob("*.parquet")
        if file.is_file() and not any(part[0] in "._" for part in file.relative_to(root).parts)
    )
    files = sorted(shown)
    if len({len(str(file)) for file in files}) <= 1:
        return files
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def read_typed(files: list[Path]) -> Any:
    """An Arrow table of plain types, with a column `name.key` for each key of a struct."""
    import pyarrow.json
    import pyarrow.parquet

    own = (
        pyarrow.json.read_json(file) if "json" in file.suffix.lower() else pyarrow.parquet.ParquetFile(file).read()
        for file in files
    )
    table = pa.concat_tables(own, promote_options="permissive").flatten()
    return pa.Table.from_arrays(list(map(_plain, table.columns)), table.column_names)


def _plain(column: Any) -> Any:
    if isinstance(column.type, pa.BaseExtensionType):
        return pa.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type)
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def _by_role(path: Path, typed: Any, wanted: Wanted) -> Table:
    places = wanted.places(header := typed.column_names)
    columns = {role: {header[at]: typed.column(at) for at in own} for role, own in places.items()}
    read = {at for own in places.values() for at in own}
    unread = {
        name.strip(): partial(typed.column, at) for at, name in enumerate(header) if at not in read and name.strip()
    }
    return Table(path, columns, unread=unread)
