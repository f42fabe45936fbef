"""Wide layers on a CPU, through oneDNN. torch's own products use MKL, which runs at half speed on AMD processors."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

WIDE = 128
"""In narrower layers, the calls cost more than the products."""


def perceptron(x: Tensor, layers: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """ReLU between layers whose weights are [in, out], and biases [1, out]."""
    for weight, bias in layers[:-1]:
        x = _Rectified.apply(x, weight, bias)  # type: ignore[no-untyped-call]
    weight, bias = layers[-1]
    return torch.addmm(bias, x, weight)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None, then: str = "none") -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, bias, then, [], "")
    return result


class _Rectified(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        result = product(x, weight, bias[0], "relu")
        context.save_for_backward(x, weight, result)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, result = context.saved_tensors
        gradient = torch.ops.aten.threshold_backward(gradient, result, 0)
        for_input, for_weights, _ = context.needs_input_grad
        return (
            product(gradient, weight.T) if for_input else None,
            product(x.T, gradient) if for_weights else None,
            gradient.sum(dim=0, keepdim=True) if for_weights else None,
        )


def _works() -> bool:
    """These operators are private to torch, so they are used only if they still give the right values and gradients."""
    x = torch.tensor([[1.0, -2.0]], requires_grad=True)
    with suppress(Exception), torch.enable_grad():
        y = perceptron(x, [(torch.eye(2), torch.zeros(1, 2)), (torch.ones(2, 1), torch.zeros(1, 1))])
        return y.item() == 1 and torch.autograd.grad(y, x)[0].tolist() == [[1, 0]]
    return False


AVAILABLE = _works()
