"""Reset operators: which of the actor's weights may change, and from what start."""

import math

import torch
from torch import nn

from training.actor import Actor, Layer


def reset_head(actor: Actor) -> None:
    """A fresh head on the frozen encoder."""
    head = _freeze_encoder(actor)
    nn.init.uniform_(head.weight, -1e-2, 1e-2)
    nn.init.zeros_(head.bias)


def add_lora(actor: Actor, rank: int) -> None:
    """Adapters beside the frozen encoder, zero at first. The head trains on from where it is."""
    _freeze_encoder(actor)
    for layer in actor.layers[:-1]:
        fan_out, fan_in = layer.weight.shape
        down = torch.randn(rank, fan_in) / math.sqrt(fan_in)
        layer.adapter = nn.ParameterList([torch.zeros(fan_out, rank), down])


def _freeze_encoder(actor: Actor) -> Layer:
    *encoder, head = actor.layers
    for layer in encoder:
        layer.requires_grad_(False)
    return head
