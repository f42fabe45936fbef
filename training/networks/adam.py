"""Adam over one flat buffer. For networks this small, torch's own spends longer on bookkeeping than on sums."""

import torch
from torch import Tensor, nn

_BETAS = 0.9, 0.999


def flatten(weights: list[nn.Parameter]) -> Tensor:
    """Make the weights views of one tensor, and return it."""
    flat = nn.utils.parameters_to_vector(weights).detach()
    nn.utils.vector_to_parameters(flat, weights)
    return flat


class Adam:
    def __init__(self, weights: list[nn.Parameter], learning_rate: float, factors: Tensor | None = None) -> None:
        """`factors` scales the learning rate of each number among the weights."""
        self._factors = factors
        self.flat = flatten(weights)
        self._weights, self._learning_rate = weights, learning_rate
        # One more entry averages a gradient that is always 1. That is Adam's correction for starting from zero,
        # with no count of steps on the host.
        self._one = self.flat.new_ones(1)
        self.moments = self.flat.new_zeros(2, len(self.flat) + 1)
        self._mean, self._square = self.moments

    def descend(self, loss: Tensor) -> None:
        parts = torch.autograd.grad(loss, self._weights, materialize_grads=True)
        gradient = torch.cat([*(part.reshape(-1) for part in parts), self._one])
        self._mean.lerp_(gradient, 1 - _BETAS[0])
        self._square.lerp_(gradient.square_(), 1 - _BETAS[1])
        step = self._mean / self._square.sqrt().add_(1e-8)
        if self._factors is not None:
            step[:-1] *= self._factors
        self.flat.addcdiv_(step[:-1], step[-1], value=-self._learning_rate)
