"""ONNX's operators in torch. Each takes the node's inputs, with None for one that is left out, and its attributes."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)


class _Clip(torch.autograd.Function):
    """Beyond a limit, only a gradient that leads back passes.

    With none, an action at its limit could never leave it. With all, the weights behind it would grow without end.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
        clipped = x.clamp(low, high)
        context.excess = x - clipped
        return clipped

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * (gradient * context.excess >= 0), None, None


def clip(x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    return _Clip.apply(x, low, high) if x.requires_grad else x.clamp(low, high)  # type: ignore[no-untyped-call]


def convolved(x: Tensor, weight: Tensor, bias: Tensor | None = None, **given: Any) -> Tensor:
    convolve: Any = (functional.conv1d, functional.conv2d, functional.conv3d)[x.ndim - 3]
    result: Tensor = convolve(
        _padded(x, given), weight, bias, given.get("strides", 1), 0, given.get("dilations", 1), given.get("group", 1)
    )
    return result


def _padded(x: Tensor, given: dict[str, Any], value: float = 0) -> Tensor:
    if not any(pads := given.get("pads", ())):
        return x
    half = len(pads) // 2
    return functional.pad(x, [pads[at + end] for at in reversed(range(half)) for end in (0, half)], value=value)


def _gemm(
    a: Tensor, b: Tensor, c: Any = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    product = alpha * ((a.T if transA else a) @ (b.T if transB else b))
    return product if c is None else product + beta * c


def _reshape(x: Tensor, shape: Tensor, **_: Any) -> Tensor:
    """A batch size that was frozen at 1 is opened again."""
    sizes = [size or x.shape[at] for at, size in enumerate(shape.tolist())]
    if sizes[:1] == [1] and x.ndim and len(x) > 1:
        sizes[0] = len(x) if -1 in sizes else -1
    return x.reshape(sizes)


def _slice(x: Tensor, *operands: Tensor | None, **given: Any) -> Tensor:
    own = given | {
        name: value.tolist()
        for name, value in zip(("starts", "ends", "axes", "steps"), operands, strict=False)
        if value is not None
    }
    count, index = len(own["starts"]), [slice(None)] * x.ndim
    for axis, *cut in zip(
        own.get("axes", range(count)), own["starts"], own["ends"], own.get("steps", [1] * count), strict=True
    ):
        index[axis] = slice(*(max(min(own, 2**31), -(2**31)) for own in cut))
    return x[tuple(index)]


def _split(x: Tensor, sizes: Tensor | None = None, axis: int = 0, split: Any = None, *, outputs: int, **_: Any) -> Any:
    stated = split if sizes is None else sizes.tolist()
    return torch.split(x, stated, axis) if stated else x.chunk(outputs, axis)


def _axes(operand: Tensor | None, attribute: Any) -> list[int]:
    return list(attribute or ()) if operand is None else operand.ravel().tolist()


def _reducing(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduced(x: Tensor, operand: Tensor | None = None, axes: Any = None, keepdims: int = 1, **_: Any) -> Tensor:
        return function(x, dim=_axes(operand, axes) or list(range(x.ndim)), keepdim=bool(keepdims))

    return reduced


def _limiting(upper: bool) -> Callable[..., Tensor]:
    """Against a constant it is a clip, with that gradient."""

    def limited(x: Tensor, other: Tensor) -> Tensor:
        if x.requires_grad and other.requires_grad:
            return x.minimum(other) if upper else x.maximum(other)
        x, limit = (other, x) if other.requires_grad else (x, other)
        return clip(x, None, limit) if upper else clip(x, limit, None)

    return lambda *operands: reduce(limited, operands)


def _clip(x: Tensor, low: Any = None, high: Any = None, **given: Any) -> Tensor:
    low, high = given.get("min", low), given.get("max", high)
    return x if low is None and high is None else clip(x, low, high)


def _layer_norm(x: Tensor, scale: Tensor, bias: Any = None, axis: int = -1, epsilon: float = 1e-5, **_: Any) -> Tensor:
    return functional.layer_norm(x, x.shape[axis:], scale, bias, epsilon)


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    index: Any = (*[slice(None)] * (axis % x.ndim), indices)
    return x[index]


def _pool(pool: Callable[..., Tensor], padding: float) -> Callable[..., Tensor]:
    return lambda x, kernel_shape, **given: pool(
        _padded(x, given, padding), kernel_shape, given.get("strides", 1), ceil_mode=bool(given.get("ceil_mode"))
    )


_SAME_NAME = (
    "Abs Add Ceil Cos Erf Exp Floor Log MatMul Mul Neg Pow Reciprocal Relu Sigmoid Sign Sin Sqrt Sub Tanh Where"
)
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME.split()},
    "AveragePool": _pool(functional.avg_pool2d, 0),
    "BatchNormalization": lambda x, scale, bias, mean, var, epsilon=1e-5, **_: functional.batch_norm(
        x, mean, var, scale, bias, eps=epsilon
    ),
    "Cast": lambda x, to, **_: x.float() if to in _FLOATS else x.bool() if to == TensorProto.BOOL else x.long(),
    "Celu": functional.celu,
    "Clip": _clip,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": convolved,
    "Div": lambda a, b: a / b if a.is_floating_point() else a.div(b, rounding_mode="trunc"),
    "Dropout": lambda x, *_, **__: x,
    "Elu": functional.elu,
    "Equal": torch.eq,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),  # type: ignore[no-untyped-call]
    "Flatten": lambda x, axis=1: x.reshape(x.shape[:axis].numel(), -1),
    "Gather": _gather,
    "Gelu": lambda x, approximate=b"none": functional.gelu(x, approximate=approximate.decode()),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "Greater": torch.gt,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "Less": torch.lt,
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "Max": _limiting(upper=False),
    "MaxPool": _pool(functional.max_pool2d, -torch.inf),
    "Min": _limiting(upper=True),
    "Mish": functional.mish,
    "PRelu": lambda x, slope: torch.where(x < 0, slope * x, x),
    "ReduceL2": _reducing(torch.linalg.vector_norm),
    "ReduceMax": _reducing(torch.amax),
    "ReduceMean": _reducing(torch.mean),
    "ReduceSum": _reducing(torch.sum),
    "Reshape": _reshape,
    "Selu": lambda x, **_: functional.selu(x),
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end]),
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
    "Split": _split,
    "Squeeze": lambda x, operand=None, axes=None: x.squeeze(own) if (own := _axes(operand, axes)) else x.squeeze(),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": lambda x, operand=None, axes=None: reduce(torch.unsqueeze, sorted(_axes(operand, axes)), x),
}
"""Rare variants of some are not covered. The check against onnxruntime finds those."""
