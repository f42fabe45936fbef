"""RLlib's episodes, as its current stack writes them: Parquet with one episode in each row, in MessagePack."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spar.arrays import Array
from spar.data import steps
from spar.data.dataset import Dataset
from spar.data.rllib import UNSCALED
from spar.data.tables import parquet_files, read_typed
from spar.episodes import Episode, Episodes
from spar.errors import BadInput


def is_episodes(path: Path) -> bool:
    with suppress(pa.ArrowException, OSError):
        return path.suffix == ".parquet" and pq.read_schema(path).names == ["item"]
    return False


def read(path: Path, horizon: int | None) -> Dataset:
    """An episode that was sampled in several chunks is put together again."""
    chunks: dict[str, list[dict[str, Any]]] = {}
    for cell in read_typed(parquet_files(path) if path.is_dir() else [path])["item"]:
        state = msgpack.unpackb(cell.as_py(), object_hook=_array, strict_map_key=False)
        if state.get("agent_id") is not None or "observations" not in state:
            raise BadInput("it has several agents, and spar trains one policy on one agent's steps.")
        chunks.setdefault(state["id_"], []).append(state)
    runs = (run for own in chunks.values() for run in _unbroken(sorted(own, key=lambda state: state["t_started"])))
    episodes = Episodes.of(list(filter(len, map(_episode, runs))))
    return Dataset(episodes, "RLlib", (UNSCALED,) * (episodes.actions.dtype.kind == "f"))


def _array(fields: dict[Any, Any]) -> Any:
    if b"nd" not in fields:
        return fields
    if fields.get(b"kind"):  # objects, which are pickled
        return None
    return np.frombuffer(fields[b"data"], fields[b"type"]).reshape(fields.get(b"shape", ()))


def _unbroken(chunks: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    runs = [chunks[:1]]
    for chunk in chunks[1:]:
        runs += [] if chunk["t_started"] == runs[-1][-1]["t"] else [[]]
        runs[-1].append(chunk)
    return runs


def _episode(chunks: list[dict[str, Any]]) -> Episode:
    last = chunks[-1]
    columns = {role: np.concatenate([_rows(own[f"{role}s"]) for own in chunks]) for role in ("action", "reward")}
    seen = [_rows(own["observations"]) for own in chunks]
    columns["observation"] = np.concatenate([own[:-1] for own in seen] + [seen[-1][-1:]])
    terminated = bool(last["is_terminated"])
    whole = chunks[0]["t_started"] == 0 and (terminated or bool(last["is_truncated"]))
    episode = steps.one_episode(columns, terminated, whole, f"episode {last['id_']}")
    if not all("action_logp" in (own["extra_model_outputs"] or ()) for own in chunks):
        return episode
    log_probs = np.concatenate([_rows(own["extra_model_outputs"]["action_logp"]) for own in chunks])
    return replace(episode, log_probs=log_probs.astype(float).reshape(len(episode)))


def _rows(buffer: dict[str, Any]) -> Array:
    """A buffer begins with some steps of the chunk before. Parts are joined in the order of their names."""
    data = buffer["data"]
    if isinstance(data, list) and data and isinstance(data[0], dict):
        data = {name: [row[name] for row in data] for name in data[0]}
    rows = (
        steps.joined([np.asarray(data[name]) for name in sorted(data)]) if isinstance(data, dict) else np.asarray(data)
    )
    return rows[buffer["lookback"] :]
