"""A Minari data set's folder, in any of its three kinds of storage."""

import json
from pathlib import Path
from typing import Any

from spar.arrays import Array
from spar.data import hdf5, steps
from spar.data.cells import as_array
from spar.data.dataset import Dataset
from spar.data.parts import Layout
from spar.episodes import Episodes


def data_folder(path: Path) -> Path | None:
    names = "metadata.json", "main_data.hdf5"
    return next((folder for folder in (path / "data", path) for name in names if (folder / name).exists()), None)


def read(path: Path, horizon: int | None) -> Dataset:
    folder = data_folder(path) or path
    metadata = json.loads(file.read_bytes()) if (file := folder / "metadata.json").exists() else {}
    limit = json.loads(metadata.get("env_spec") or "{}").get("max_episode_steps")
    if (folder / "main_data.hdf5").exists():
        return hdf5.read(folder / "main_data.hdf5", horizon, limit)
    import pyarrow.dataset

    episodes, layout = [], Layout()
    for number in sorted(int(entry.name) for entry in folder.iterdir() if entry.name.isdigit()):
        files = sorted(map(str, (folder / str(number)).glob("part-*")))
        table = pyarrow.dataset.dataset(files, format="parquet" if files[0].endswith("parquet") else "arrow").to_table()
        taken = table.slice(0, len(table) - 1)  # the last row holds only the final observation
        columns = {"observation": _array(seen := table["observations"].combine_chunks())}
        if pyarrow.types.is_struct(seen.type):
            layout = tuple((name, _array(seen.field(name))[0].size) for name in sorted(seen.type.names))
        columns |= {role: _array(taken[f"{role}s"].combine_chunks()) for role in ("action", "reward")}
        terminated, truncated = (any(taken[flags].to_pylist()[-1:]) for flags in ("terminations", "truncations"))
        episodes.append(steps.one_episode(columns, terminated, terminated or truncated, f"episode {number}"))
    return Dataset(Episodes.of(episodes), "Minari", layout=layout).without_cut_offs(horizon, limit)


def _array(column: Any) -> Array:
    import pyarrow

    if pyarrow.types.is_struct(column.type):
        return steps.joined([_array(column.field(name)) for name in sorted(column.type.names)])
    return as_array(column)
