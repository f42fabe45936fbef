"""An ensemble of critics, computed as one batched network."""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from spar.arrays import Array
from spar.training.config import Config
from spar.training.networks.actor import Actor
from spar.training.networks.dense import AVAILABLE, WIDE, perceptron


class Stacked(nn.Module):
    """One linear layer of every critic."""

    def __init__(self, count: int, fan_in: int, fan_out: int) -> None:
        super().__init__()
        self.fan_in = fan_in
        self.weight = nn.Parameter((2 * torch.rand(count, fan_in, fan_out) - 1) / math.sqrt(fan_in))
        self.bias = nn.Parameter(torch.zeros(count, 1, fan_out))


class Critics(nn.Module):
    """Q(s, a) from each critic. A discrete action comes as probabilities, and gets its expected value."""

    shift: Tensor
    gain: Tensor

    def __init__(self, mean: Array, deviation: Array, actor: Actor, config: Config) -> None:
        super().__init__()
        self._head, self._layer_norm, self._width = actor.head, config.layer_norm, len(mean)
        self._one_by_one = config.hidden_size >= WIDE and not config.layer_norm and AVAILABLE
        shift = np.append(-mean / deviation, np.zeros(len(actor.head.features), np.float32))
        self.register_buffer("shift", torch.tensor(shift))
        self.register_buffer(
            "gain", 1 / torch.tensor(np.append(deviation, actor.scale.numpy(force=True)[actor.head.features]))
        )
        sizes = [len(self.shift), config.hidden_size, config.hidden_size, actor.head.n_values]
        self.layers = [Stacked(config.critics, fan_in, fan_out) for fan_in, fan_out in pairwise(sizes)]
        self._registered = nn.ModuleList(self.layers)
        self.to(actor.device)

    def forward(self, observations: Tensor, actions: Tensor, only: Tensor | slice | None = None) -> Tensor:
        """[critics, rows]. With `only`, just those critics, and their weights take no gradient."""
        layers: list[tuple[Tensor, Tensor]] = [
            (layer.weight, layer.bias) if only is None else (layer.weight.data[only], layer.bias.data[only])
            for layer in self.layers
        ]
        observations = observations if observations.shape[1] == self._width else observations[:, : self._width]
        x = torch.addcmul(self.shift, self._head.joined(observations, actions), self.gain)
        if self._one_by_one and x.is_cpu:
            critics = zip(*(zip(weight, bias, strict=True) for weight, bias in layers), strict=True)
            return self._head.value(torch.stack([perceptron(x, critic) for critic in critics]), actions)
        x = x.expand(len(layers[0][0]), -1, -1)
        for weight, bias in layers[:-1]:
            x = torch.bmm(x, weight).add_(bias)
            x = (functional.layer_norm(x, weight.shape[-1:]) if self._layer_norm else x).relu_()
        weight, bias = layers[-1]
        # For a single output, a product and a sum are quicker than a matrix product.
        outputs = (
            torch.baddbmm(bias, x, weight) if weight.shape[2] > 1 else (x * weight.mT).sum(dim=2, keepdim=True) + bias
        )
        return self._head.value(outputs, actions)
