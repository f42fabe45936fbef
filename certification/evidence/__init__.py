"""The sources of evidence. A workspace, `spar certify` and `spar plan` all use them through `EvidenceSource`."""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spar.certification.evidence.base import EvidenceSource
    from spar.certification.simulator.pool import RolloutPool
    from spar.workspace import Workspace


def source_for(
    name: str, workspace: "Workspace", pool: "RolloutPool", interrupt: Callable[[], None] = lambda: None
) -> "EvidenceSource":
    """`name` is a key of `spar.settings.SOURCES`. `interrupt` is called during long work, and may raise to end it."""
    source: EvidenceSource = import_module(f"{__name__}.{name}").create(workspace, pool, interrupt)
    return source
