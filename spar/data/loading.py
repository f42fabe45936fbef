"""Offline data sets, in the formats that other tools write. Nothing in them is unpickled."""

from collections.abc import Mapping
from pathlib import Path
from zipfile import BadZipFile

import h5py
import numpy as np

from spar.data import hdf5, minari, rllib, steps, tabular
from spar.data.dataset import Dataset
from spar.data.hdf5 import write_d4rl
from spar.errors import BadInput, first_line

__all__ = ["Dataset", "format_of", "read_dataset", "write_d4rl"]

_PICKLES = (".pkl", ".pickle", ".pt", ".pth", ".zip", ".joblib")


def format_of(path: Path) -> str:
    if not path.exists():
        raise BadInput(f"There is no file {path}.")
    if path.is_dir():
        return "minari" if minari.data_folder(path) else "rllib"
    if path.suffix.lower() in _PICKLES:
        raise BadInput(
            f"{path} is pickled, and spar unpickles nothing. Load it in a program of your own, and save data with "
            "numpy.savez, or a policy with spar.export_sb3 or spar.export_module."
        )
    if path.suffix.lower() in (".h5", ".hdf5", ".hdf") or h5py.is_hdf5(path):
        return "hdf5"
    return "npz" if path.suffix.lower() in (".npz", ".npy") else "rllib" if rllib.is_batches(path) else "table"


def read_dataset(path: Path, horizon: int | None = None, columns: Mapping[str, str] | None = None) -> Dataset:
    """`horizon` finds the time-outs that a file marks in no other way. `columns` gives a table's own names."""
    kind = format_of(path)
    if kind == "table":
        return tabular.read(path, horizon, columns or {})
    if columns:
        raise BadInput(f"A column mapping is for tables, and {path} is not one.")
    try:
        dataset = {"minari": minari.read, "rllib": rllib.read, "hdf5": hdf5.read, "npz": _read_npz}[kind](path, horizon)
        if not dataset.episodes:
            raise BadInput("it holds no steps.")
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    except KeyError as error:
        raise BadInput(f"{path} lacks something that its format has: {first_line(error)}") from None
    except (OSError, ValueError, TypeError, EOFError, BadZipFile) as error:
        raise BadInput(f"{path} is not a readable data set: {first_line(error)}") from None
    return dataset


def _read_npz(path: Path, horizon: int | None) -> Dataset:
    if path.suffix.lower() == ".npy":
        raise BadInput("it is one array. Save observations, actions, rewards and terminals with numpy.savez.")
    with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True, allow_pickle=False) as archive:
        names = steps.roles_among(archive.files)
        columns = {role: archive[name] for role, name in names.items()}
        notes = steps.unread(name for name in archive.files if name not in names.values())
    return steps.as_dataset(columns, horizon, "NumPy archive").noting(*notes)
