"""Twin critics, computed as one batched network."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from spar.arrays import Array


class Critics(nn.Module):
    """Q(s, a) from each of two networks. Layer normalisation keeps values tame far from the data.

    A discrete action comes as probabilities, and its value is the expectation under them.
    """

    def __init__(self, mean: Array, deviation: Array, action_size: int, hidden_size: int, discrete: bool) -> None:
        super().__init__()
        self._mean, self._scale = torch.from_numpy(mean), torch.from_numpy(1 / deviation)
        self._discrete = discrete
        inputs, outputs = (len(mean), action_size) if discrete else (len(mean) + action_size, 1)
        self._layers = [
            (
                nn.Parameter((2 * torch.rand(2, fan_in, fan_out) - 1) / math.sqrt(fan_in)),
                nn.Parameter(torch.zeros(2, 1, fan_out)),
            )
            for fan_in, fan_out in pairwise([inputs, hidden_size, hidden_size, outputs])
        ]
        self._registered = nn.ParameterList([tensor for layer in self._layers for tensor in layer])

    def normalised(self, observations: Tensor) -> Tensor:
        return (observations - self._mean) * self._scale

    def forward(self, normalised: Tensor, actions: Tensor, only: int | None = None) -> Tensor:
        """[critics, rows]. With `only`, that critic alone, and its weights take no gradient."""
        layers: list[tuple[Tensor, Tensor]] = [
            (weight, bias) if only is None else (weight.data[only : only + 1], bias.data[only : only + 1])
            for weight, bias in self._layers
        ]
        x = normalised if self._discrete else torch.cat([normalised, actions], dim=1)
        x = x.expand(2 if only is None else 1, -1, -1)
        for weight, bias in layers[:-1]:
            x = functional.layer_norm(torch.baddbmm(bias, x, weight), weight.shape[-1:]).relu()
        weight, bias = layers[-1]
        if self._discrete:
            return (torch.baddbmm(bias, x, weight) * actions).sum(dim=2)
        return (x * weight.mT).sum(dim=2) + bias[:, 0]
