"""Adam over one flat buffer. For networks this small, torch's own spends longer on bookkeeping than on sums."""

import math

import torch
from torch import Tensor, nn

_BETAS = 0.9, 0.999


def flatten(weights: list[nn.Parameter]) -> Tensor:
    """Make the weights views of one tensor, and return it."""
    flat = nn.utils.parameters_to_vector(weights).detach()
    nn.utils.vector_to_parameters(flat, weights)
    return flat


class Adam:
    def __init__(self, weights: list[nn.Parameter], learning_rate: float) -> None:
        self.flat = flatten(weights)
        self._weights, self._learning_rate, self._steps = weights, learning_rate, 0
        self._mean, self._square = torch.zeros_like(self.flat), torch.zeros_like(self.flat)

    def descend(self, loss: Tensor) -> None:
        gradient = torch.cat([part.reshape(-1) for part in torch.autograd.grad(loss, self._weights)])
        self._steps += 1
        self._mean.lerp_(gradient, 1 - _BETAS[0])
        self._square.lerp_(gradient.square_(), 1 - _BETAS[1])
        unbiased = math.sqrt(1 - _BETAS[1] ** self._steps) / (1 - _BETAS[0] ** self._steps)
        self.flat.addcdiv_(self._mean, self._square.sqrt().add_(1e-8), value=-self._learning_rate * unbiased)
