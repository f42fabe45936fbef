"""Reset operators: which weights start afresh, and which stay frozen."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from spar.settings import Reset, TrainingSettings
from spar.training.networks.actor import Actor
from spar.training.networks.critics import Critics, Stacked
from spar.training.onnx.layers import Layer

ESCALATION: tuple[Reset, ...] = ("lora", "none", "full")
"""What `auto` goes through, from the fewest weights that can change to the most."""
KEEPS_ITS_VALUES: tuple[Reset, ...] = ("lora", "none")


def apply_reset(kind: Reset, actor: Actor, critics: Critics | None, settings: TrainingSettings) -> None:
    head, everything, nothing = slice(-1, None), slice(None), slice(0)
    last, encoder = slice(-settings.reset_layers, None), slice(-1)
    # For the actor and for the critics: the layers that start afresh, and the layers that train.
    plans = {
        "none": ((nothing, everything), (nothing, everything)),
        "actor_head": ((head, head), (nothing, everything)),
        "critic_head": ((nothing, head), (head, head)),
        "heads": ((head, head), (head, head)),
        "last_layers": ((last, last), (last, last)),
        "lora": ((nothing, head), (nothing, everything)),
        "encoder": ((encoder, everything), (encoder, everything)),
        "full": ((everything, everything), (everything, everything)),
    }
    networks: tuple[Sequence[Layer | Stacked], ...] = actor.layers, critics.layers if critics else []
    for layers, (fresh, trained) in zip(networks, plans[kind], strict=True):
        for layer in layers:
            layer.requires_grad_(layer in layers[trained])
        for layer in layers[fresh]:
            limit = 1 / math.sqrt(layer.fan_in)
            nn.init.uniform_(layer.weight, -limit, limit)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    if kind == "lora":
        for adapted in actor.layers[encoder]:
            fan_out, fan_in = len(adapted.weight), adapted.fan_in
            up, down = torch.zeros(fan_out, settings.lora_rank), torch.randn(settings.lora_rank, fan_in)
            adapted.adapter = nn.ParameterList([up, down / math.sqrt(fan_in)]).to(actor.device)
