"""Offline data sets, in the formats that other tools write. Nothing in them is unpickled."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from zipfile import BadZipFile

import h5py

from spar.data import archives, hdf5, minari, rllib, rllib_episodes, tabular
from spar.data.dataset import Dataset
from spar.data.hdf5 import write_d4rl
from spar.data.tables import parquet_files
from spar.errors import BadInput, first_line

__all__ = ["Dataset", "format_of", "read_dataset", "write_d4rl"]

_READERS = {
    "minari": minari.read,
    "rllib": rllib.read,
    "rllib episodes": rllib_episodes.read,
    "hdf5": hdf5.read,
    "npz": archives.read,
}
_PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".zip", ".joblib")


def format_of(path: Path) -> str:
    if not path.exists():
        raise BadInput(f"There is no file {path}.")
    if path.is_dir():
        if minari.data_folder(path):
            return "minari"
        return format_of(files[0]) if (files := parquet_files(path)) else "rllib"
    if rllib_episodes.is_episodes(path):
        return "rllib episodes"
    if path.suffix.lower() in _PICKLES:
        raise BadInput(
            f"{path} is pickled, and spar unpickles nothing. Load it in a program of your own, and save data with "
            "numpy.savez, or a policy with spar.export_sb3 or spar.export_module."
        )
    if path.suffix.lower() in (".h5", ".hdf5", ".hdf") or h5py.is_hdf5(path):
        return "hdf5"
    return "npz" if path.suffix.lower() in (".npz", ".npy") else "rllib" if rllib.is_batches(path) else "table"


def read_dataset(
    path: Path, horizon: int | None = None, columns: Mapping[str, str] | None = None, parts: Sequence[str] = ()
) -> Dataset:
    """`horizon` finds the time-outs that a file marks in no other way. `columns` gives a table's own names.

    `parts` names those of the observation, which a table may have as columns.
    """
    kind = format_of(path)
    if kind == "table":
        return tabular.read(path, horizon, columns or {}, parts)
    if columns:
        raise BadInput(f"A column mapping is for tables, and {path} is not one.")
    try:
        dataset = _READERS[kind](path, horizon)
        if not dataset.episodes:
            raise BadInput("it holds no steps.")
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    except KeyError as error:
        raise BadInput(f"{path} lacks something that its format has: {first_line(error)}") from None
    except (OSError, ValueError, TypeError, EOFError, BadZipFile) as error:
        raise BadInput(f"{path} is not a readable data set: {first_line(error)}") from None
    return dataset
