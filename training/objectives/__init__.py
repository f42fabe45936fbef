"""Objectives: the losses that differ between algorithms. The learner's one loop runs them all."""

from spar.training.objectives.base import Networks, Objective, advantage_weighted_loss
from spar.training.objectives.cql import CQL
from spar.training.objectives.td3 import TD3

OBJECTIVES: dict[str, type[Objective]] = {"td3": TD3, "cql": CQL}

__all__ = ["OBJECTIVES", "Networks", "Objective", "advantage_weighted_loss"]
