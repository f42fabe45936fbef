"""RLlib's sample batches, as JSON lines: one file, or a folder of them."""

import codecs
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from spar.data import steps
from spar.data.boundaries import Columns
from spar.data.dataset import Dataset
from spar.errors import BadInput

PICKLED = "is compressed with pickle, which spar does not load. Write it again with output_compress_columns=[]."
UNSCALED = "Its actions are taken as they stand. RLlib logs them from −1 to 1 if normalize_actions was on."


def is_batches(path: Path) -> bool:
    if path.suffix.lower() not in (".json", ".jsonl"):
        return False
    with path.open("rb") as file:
        line = file.readline(2**28)
    return b'"SampleBatch"' in line or b'"MultiAgentBatch"' in line


def read(path: Path, horizon: int | None) -> Dataset:
    files = sorted(path.glob("*.json")) if path.is_dir() else [path]
    batches = [batch for file in files for batch in _batches(file)]
    if not batches:
        raise BadInput("it is not a Minari data set, or a folder of Parquet or of RLlib's JSON files.")
    columns = {role: np.concatenate([batch[role] for batch in batches]) for role in batches[0]}
    numbers = columns.pop("t", None)
    dataset = steps.as_dataset(columns, horizon, "RLlib")
    episodes, notes = dataset.episodes, dataset.notes
    if numbers is not None and "episode_id" in columns:  # a file may begin in the middle of an episode
        _, firsts = np.unique(columns["episode_id"], return_index=True)
        if len(firsts) == len(episodes):
            episodes = replace(episodes, complete=episodes.complete & (numbers[np.sort(firsts)] == 0))
    if columns["action"].dtype.kind == "f":
        notes += (UNSCALED,)
    return Dataset(episodes, dataset.format, notes)


def _batches(path: Path) -> Iterator[Columns]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not (line := line.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            try:
                batch: dict[str, Any] = dict(orjson.loads(line))
            except orjson.JSONDecodeError as error:
                raise BadInput(f"line {number} of {path.name} is not JSON: {error.msg}.") from None
            batch, *others = batch["policy_batches"].values() if "policy_batches" in batch else [batch]
            if others or len(set(batch.get("agent_index", ()))) > 1:
                raise BadInput("it has several agents, and spar trains one policy on one agent's steps.")
            names = steps.roles_among(batch) | ({"t": "t"} if "t" in batch else {})
            if packed := [name for name in names.values() if isinstance(batch[name], str)]:
                raise BadInput(f"{packed[0]} {PICKLED}")
            yield {role: np.array(batch[name]) for role, name in names.items()}
