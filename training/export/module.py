"""Making ONNX policies of models in the user's own process. Each is written only if it acts as its original."""

import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from spar.arrays import Array
from spar.errors import BadInput, first_line
from spar.policy.adapting import Shown, record
from spar.policy.loading import make_policy
from spar.policy.runner import Runner
from spar.policy.spec import Spaces
from spar.settings import PolicySettings
from spar.system.files import write_durably
from spar.training.networks.actor import ExportMismatch

Observations = Array | Mapping[str, Array]
Output = Literal["action", "logits"]


def export_module(
    module: nn.Module, observations: Any, path: str | PathLike[str], *, output: Output = "action"
) -> Path:
    """`observations` is a batch of real ones, or a dictionary of batches if that is what the module takes.

    The module gives actions, or with `output="logits"` a score for each discrete action.
    """
    named = isinstance(observations, Mapping)
    parts = {
        name: _examples(part)
        for name, part in sorted((observations if named else {"observation": observations}).items())
    }
    batch = parts if named else parts["observation"]

    def original(batch: Observations) -> Array:
        result = module(_tensors(batch, module))
        if not isinstance(result, Tensor):
            raise BadInput(f"The module must return one tensor, and returns a {type(result).__name__}. Wrap it.")
        return result.numpy(force=True)

    return export(module, batch, Path(path), output, lambda steps: list(map(original, steps)))


def export(
    module: nn.Module,
    batch: Observations,
    path: Path,
    output: Output,
    original: Callable[[list[Observations]], list[Array]],
    *,
    actions: Spaces | None = None,
    state_size: int = 0,
) -> Path:
    """`original` gives the actions to compare with, or their scores, for each step of a batch of episodes.

    `actions` is recorded in the graph. A module with a state takes it after the observation, and returns the next.
    """
    parts = dict(batch) if isinstance(batch, Mapping) else {"observation": batch}
    steps = [{name: np.roll(part, step, 0) for name, part in parts.items()} for step in range(4 if state_size else 1)]
    with _evaluating(module):
        expected = original([own if isinstance(batch, Mapping) else own["observation"] for own in steps])
        model = _graph(module, batch, list(parts), output, state_size)
    if actions:
        record(model, Shown(actions=actions))
    policy = make_policy(graph := model.SerializeToString(), PolicySettings(inputs=tuple(parts), output=output))
    runner = Runner(policy)
    for count in (len(expected[0]), 1):  # tracing can freeze the batch's size
        states = None
        for own, wanted in zip(steps, expected, strict=True):
            rows = np.concatenate([part[:count].reshape(count, -1) for part in own.values()], axis=1)
            distribution, faults, states = runner.advance(
                rows.reshape(count, *policy.spec.spaces.observation_shape), None, states
            )
            served, tolerance, wanted = distribution.mode(), 1e-4 * max(np.abs(wanted).max(), 1), wanted[:count]
            if output == "logits" and wanted.ndim == 2 and not actions:  # a tie may break either way
                served, wanted = wanted[np.arange(count), served], wanted.max(axis=1)
            if faults.any() or not np.allclose(served.reshape(wanted.shape), wanted, 1e-3, tolerance):
                raise ExportMismatch(
                    "The export does not act as the original does, so it was not written. "
                    "Does the model sample, keep state, or mix the rows of a batch?"
                )
    write_durably(path, graph)
    return path


def _examples(part: Any) -> Array:
    """The observations, plus scaled-up copies that saturate the network."""
    array = part.numpy(force=True) if isinstance(part, Tensor) else np.asarray(part)
    if not array.ndim or not len(array):
        raise BadInput("Give a batch of observations, with one in each row.")
    return np.concatenate([array, 10 * array if array.dtype.kind == "f" else array])


def _tensors(batch: Observations, module: nn.Module) -> Any:
    if isinstance(batch, Mapping):
        return {name: _tensors(part, module) for name, part in batch.items()}
    weight = next(module.parameters(), torch.zeros(0))
    return torch.tensor(batch, dtype=weight.dtype if batch.dtype.kind == "f" else None, device=weight.device)


def _graph(
    module: nn.Module, batch: Observations, inputs: list[str], output: Output, state_size: int
) -> onnx.ModelProto:
    rows = {0: torch.export.Dim.AUTO}
    shapes = dict.fromkeys(batch, rows) if isinstance(batch, Mapping) else rows
    count = len(next(iter(batch.values())) if isinstance(batch, Mapping) else batch)
    state = [_tensors(np.zeros((count, state_size)), module)] * bool(state_size)
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.onnx.export(
                module,
                (_tensors(batch, module), *state, {}),  # it takes a dictionary in the last place for keywords
                path := Path(folder, "policy.onnx"),
                input_names=inputs + ["state_in"] * len(state),
                output_names=[output, *["state_out"] * len(state)],
                dynamic_shapes=(shapes, *[rows] * len(state)),
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise BadInput(f"torch cannot export this model: {first_line(error.__cause__ or error)}") from error
        model = onnx.load(path)
    for node in model.graph.node:
        node.ClearField("metadata_props")  # stack traces, with this machine's paths
    return model


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """Puts the module in eval mode, without gradients, and silences the exporter's warnings."""
    modes, logger = {part: part.training for part in module.modules()}, logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            module.eval()
            yield
    finally:
        logger.setLevel(level)
        for part, mode in modes.items():
            part.training = mode
