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
from spar.policy.loading import make_policy
from spar.policy.runner import Runner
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

    return export(module, batch, Path(path), output, original)


def export(
    module: nn.Module, batch: Observations, path: Path, output: Output, original: Callable[[Observations], Array]
) -> Path:
    """`original` gives the actions to compare with, or their scores."""
    parts = dict(batch) if isinstance(batch, Mapping) else {"observation": batch}
    with _evaluating(module):
        expected = original(batch)
        graph = _graph(module, batch, list(parts), output)
    policy = make_policy(graph, PolicySettings(inputs=tuple(parts), output=output))
    rows = np.concatenate([part.reshape(len(part), -1) for part in parts.values()], axis=1)
    runner = Runner(policy)
    for count in (len(rows), 1):  # tracing can freeze the batch's size
        distribution, faults = runner.distribution(rows[:count].reshape(count, *policy.spec.spaces.observation_shape))
        served, wanted = distribution.mode(), expected[:count]
        if output == "logits" and wanted.ndim == 2:  # a tie may break either way
            served, wanted = wanted[np.arange(count), served], wanted.max(axis=1)
        tolerance = 1e-4 * max(np.abs(expected).max(), 1)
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


def _graph(module: nn.Module, batch: Observations, inputs: list[str], output: Output) -> bytes:
    rows = {0: torch.export.Dim.AUTO}
    shapes = dict.fromkeys(batch, rows) if isinstance(batch, Mapping) else rows
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.onnx.export(
                module,
                (_tensors(batch, module), {}),  # it takes a dictionary in the last place for keywords
                path := Path(folder, "policy.onnx"),
                input_names=inputs,
                output_names=[output],
                dynamic_shapes=(shapes,),
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise BadInput(f"torch cannot export this model: {first_line(error.__cause__ or error)}") from error
        model = onnx.load(path)
    for node in model.graph.node:
        node.ClearField("metadata_props")  # stack traces, with this machine's paths
    return bytes(model.SerializeToString())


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
