"""The weights of an ONNX graph that can train."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from spar.arrays import Array
from spar.training.onnx.operators import convolved


class Layer(nn.Module):
    """A `Gemm`, a `MatMul` with its `Add`, or a `Conv`. It may have a LoRA adapter: W + up · down."""

    def __init__(self, name: str, weight: Tensor, transposed: bool, convolution: dict[str, Any] | None = None) -> None:
        super().__init__()
        self._name, self._transposed, self._bias_name, self._convolution = name, transposed, "", convolution
        self.weight = nn.Parameter(weight if transposed else weight.T.contiguous())
        self.bias: nn.Parameter | None = None
        self.adapter: nn.ParameterList | None = None

    @property
    def fan_in(self) -> int:
        return self.weight[0].numel()

    def with_bias(self, name: str, bias: Tensor) -> "Layer":
        self._bias_name, self.bias = name, nn.Parameter(bias)
        return self

    def merged(self) -> Tensor:
        return (
            self.weight
            if self.adapter is None
            else torch.addmm(self.weight.flatten(1), *self.adapter).view_as(self.weight)
        )

    def forward(self, x: Tensor) -> Tensor:
        if self._convolution is None:
            return functional.linear(x, self.merged(), self.bias)
        return convolved(x, self.merged(), self.bias, **self._convolution)

    def initializers(self) -> dict[str, Array]:
        tensors = {self._name: self.merged() if self._transposed else self.merged().T, self._bias_name: self.bias}
        return {name: tensor.numpy(force=True) for name, tensor in tensors.items() if tensor is not None}
