"""How long each reader takes on a usual file and on one ten times its size, beside its library alone."""

import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import h5py
import numpy as np
import orjson
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks import table
from spar.arrays import Array
from spar.data.loading import read_dataset


def columns_of(steps: int) -> dict[str, Array]:
    rng, ends = np.random.default_rng(0), np.arange(steps) % 1000 == 999
    observations = rng.normal(size=(steps + 1, 17)).astype(np.float32)
    return {
        "observations": observations[:-1],
        "next_observations": observations[1:] + ends[:, None],
        "actions": rng.random((steps, 6), np.float32),
        "rewards": rng.random(steps, np.float32),
        "terminals": np.zeros(steps, bool),
        "timeouts": ends,
    }


def d4rl(path: Path, columns: dict[str, Array]) -> Callable[[], object]:
    with h5py.File(path, "w") as file:
        file.update(columns)

    def bare() -> object:
        with h5py.File(path) as file:
            return [file[name][()] for name in file]

    return bare


def archive(path: Path, columns: dict[str, Array]) -> Callable[[], object]:
    np.savez(path, allow_pickle=False, **columns)
    return lambda: dict(np.load(path))


def parquet(path: Path, columns: dict[str, Array]) -> Callable[[], object]:
    lists = {
        n: pa.FixedSizeListArray.from_arrays(c.ravel(), c.shape[1]) if c.ndim > 1 else c for n, c in columns.items()
    }
    pq.write_table(pa.table(lists), path)
    return partial(pq.read_table, path)


def text(path: Path, columns: dict[str, Array]) -> Callable[[], object]:
    wide = {f"{n}_{at}": c[:, at] for n, c in columns.items() if c.ndim > 1 for at in range(c.shape[1])}
    pyarrow.csv.write_csv(pa.table(wide | {name: column for name, column in columns.items() if column.ndim == 1}), path)
    return partial(pyarrow.csv.read_csv, path)


def batches(path: Path, columns: dict[str, Array]) -> Callable[[], object]:
    with path.open("wb") as file:
        for at in range(0, len(columns["rewards"]), 1000):
            batch = {name: column[at : at + 1000].tolist() for name, column in columns.items()}
            file.write(orjson.dumps({"type": "SampleBatch"} | batch) + b"\n")
    return lambda: sum(len(orjson.loads(line)) for line in path.read_bytes().splitlines())


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def memory_ratio(path: Path) -> float:
    """How far reading raises a new process's peak memory, over the size of the arrays that it gives."""
    before = peak_bytes()
    own = read_dataset(path).episodes
    return (peak_bytes() - before) / (own.observations.nbytes + own.actions.nbytes + own.rewards.nbytes)


def peak_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def main() -> None:
    cases = {"a.hdf5": (d4rl, 10**5), "a.npz": (archive, 10**5), "a.parquet": (parquet, 10**5)}
    cases |= {"a.csv": (text, 30_000), "a.json": (batches, 30_000)}
    rows = []
    for name, (write, usual) in cases.items():
        for steps in (usual, 10 * usual):
            with tempfile.TemporaryDirectory() as folder:
                bare = write(path := Path(folder, name), columns_of(steps))
                turns = [
                    (seconds(partial(read_dataset, path)), seconds(bare))
                    for _ in range(1 if path.suffix == ".json" else 7)
                ]
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    memory = f"{pool.submit(memory_ratio, path).result():.1f}"
            ours, theirs = map(statistics.median, zip(*turns, strict=True))
            rows.append((path.suffix, f"{steps:,}", f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs:.2f}", memory))
    table(["File", "Steps", "spar, s", "Its library alone, s", "Ratio", "Memory"], rows)


if __name__ == "__main__":
    main()
