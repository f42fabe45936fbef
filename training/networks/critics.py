"""An ensemble of critics, computed as one batched network."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from spar.arrays import Array
from spar.training.config import Config
from spar.training.networks.dense import AVAILABLE, WIDE, perceptron


class Stacked(nn.Module):
    """One linear layer of every critic."""

    def __init__(self, count: int, fan_in: int, fan_out: int) -> None:
        super().__init__()
        self.weight = nn.Parameter((2 * torch.rand(count, fan_in, fan_out) - 1) / math.sqrt(fan_in))
        self.bias = nn.Parameter(torch.zeros(count, 1, fan_out))


class Critics(nn.Module):
    """Q(s, a) from each critic. A discrete action comes as probabilities, and gets its expected value."""

    shift: Tensor
    gain: Tensor

    def __init__(self, mean: Array, deviation: Array, action_scale: Tensor, discrete: bool, config: Config) -> None:
        super().__init__()
        self._discrete, self._layer_norm = discrete, config.layer_norm
        self._one_by_one = config.hidden_size >= WIDE and not config.layer_norm and AVAILABLE
        shift, gain = torch.tensor(-mean / deviation), torch.tensor(1 / deviation)
        if not discrete:
            shift, gain = torch.cat([shift, torch.zeros(len(action_scale))]), torch.cat([gain, 1 / action_scale.cpu()])
        self.register_buffer("shift", shift)
        self.register_buffer("gain", gain)
        sizes = [len(shift), config.hidden_size, config.hidden_size, len(action_scale) if discrete else 1]
        self.layers = [Stacked(config.critics, fan_in, fan_out) for fan_in, fan_out in pairwise(sizes)]
        self._registered = nn.ModuleList(self.layers)
        self.to(action_scale.device)

    def forward(self, observations: Tensor, actions: Tensor, only: Tensor | slice | None = None) -> Tensor:
        """[critics, rows]. With `only`, just those critics, and their weights take no gradient."""
        layers: list[tuple[Tensor, Tensor]] = [
            (layer.weight, layer.bias) if only is None else (layer.weight.data[only], layer.bias.data[only])
            for layer in self.layers
        ]
        x = observations if self._discrete else torch.cat([observations, actions], dim=1)
        x = torch.addcmul(self.shift, x, self.gain)
        if self._one_by_one and x.is_cpu:
            critics = zip(*(zip(weight, bias, strict=True) for weight, bias in layers), strict=True)
            values = torch.stack([perceptron(x, critic) for critic in critics])
            return (values * actions).sum(dim=2) if self._discrete else values[:, :, 0]
        x = x.expand(len(layers[0][0]), -1, -1)
        for weight, bias in layers[:-1]:
            x = torch.bmm(x, weight).add_(bias)
            x = (functional.layer_norm(x, weight.shape[-1:]) if self._layer_norm else x).relu_()
        weight, bias = layers[-1]
        if self._discrete:
            return (torch.baddbmm(bias, x, weight) * actions).sum(dim=2)
        return (x * weight.mT).sum(dim=2) + bias[:, 0]
