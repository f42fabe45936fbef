"""Judges: turns fresh evidence about one frozen policy into a certificate."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from certification.standalone import certify_returns

__all__ = ["certify_returns"]


def __getattr__(name: str) -> object:
    if name != "certify_returns":
        raise AttributeError(f"module 'certification' has no attribute {name!r}")
    from certification.standalone import certify_returns  # keeps NumPy out of an operator's commands

    return certify_returns
