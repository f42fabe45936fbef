"""The trainer: fine-tunes the incumbent in the background. This is the only package that imports torch."""

from spar.errors import require_extra

require_extra("torch", "train")
