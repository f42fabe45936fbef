"""Checkpoints: a NumPy archive of the learner's tensors, with its progress as JSON. Nothing is pickled."""

import io
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from spar.arrays import Array
from spar.record import Record
from spar.settings import Reset
from spar.training.decisions import DecisionLearner
from spar.training.learner import Learner


class Progress(Record):
    """Where the trainer stands, besides the learner's weights."""

    format: Literal[1] = 1
    parent: int
    """The incumbent that the learner is anchored to."""
    base: str
    """The digest of the policy whose graph the actor was converted from."""
    reset: Reset | None = None
    """The reset in force. None while the critics are warming up for the first."""
    updates: int = 0
    improve_at: int = 0
    """The update at which warming up ends."""
    stalled_since: int = 0
    """The latest version when the learner was last reset or promoted."""
    earned: float = 0
    """The number of updates that the experience so far allows, by the update-to-data ratio."""
    steps: int = 0
    """The steps of experience that `earned` already counts."""
    explored_before: int = 0
    """Simulator steps taken before `parent` was the incumbent."""
    alarms: int = 0
    """The number of monitor alarms that the trainer has handled."""


def encode(learner: Learner | DecisionLearner, progress: Progress) -> bytes:
    arrays: dict[str, Any] = {name: tensor.numpy(force=True) for name, tensor in learner.tensors().items()}
    text = progress.replace(updates=learner.updates).model_dump_json()
    np.savez(content := io.BytesIO(), progress=text, allow_pickle=False, **arrays)
    return content.getvalue()


def read(path: Path) -> tuple[Progress, dict[str, Array]]:
    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    return Progress.model_validate_json(str(arrays.pop("progress"))), arrays


def restore(learner: Learner | DecisionLearner, progress: Progress, arrays: dict[str, Array]) -> None:
    tensors = learner.tensors()
    if isinstance(learner, DecisionLearner) and "actor_adam" in arrays:  # it was saved with critics
        tensors = {name: own for name, own in tensors.items() if name.startswith("actor.")}
        arrays = {name: own for name, own in arrays.items() if name.startswith("actor.")}
    if {name: tuple(tensor.shape) for name, tensor in tensors.items()} != {n: a.shape for n, a in arrays.items()}:
        raise ValueError("it was made with other settings")
    for name, tensor in tensors.items():
        tensor.copy_(torch.from_numpy(arrays[name]))
    learner.updates = progress.updates
