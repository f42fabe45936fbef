"""Proposes candidates: fine-tunes the incumbent in the background. The only package that imports torch."""

from spar.errors import require_extra

require_extra("torch", "train")

from training.pretraining import pretrain  # noqa: E402
from training.recipes import Recipe  # noqa: E402
from training.trainer import Trainer, train  # noqa: E402

__all__ = ["Recipe", "Trainer", "pretrain", "train"]
