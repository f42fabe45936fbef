"""Proposes candidates: fine-tunes the incumbent in the background. The only package that imports torch."""

from spar.errors import require_extra

require_extra("torch", "train")

from training.exporting import export_module  # noqa: E402
from training.pretraining import pretrain  # noqa: E402
from training.recipes import Recipe  # noqa: E402
from training.stable_baselines import export_sb3  # noqa: E402
from training.trainer import Trainer, train  # noqa: E402

__all__ = ["Recipe", "Trainer", "export_module", "export_sb3", "pretrain", "train"]
