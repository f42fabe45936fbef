"""Deploy reinforcement-learning policies behind a gate with a valid bound on their return."""

import importlib
import os
from typing import TYPE_CHECKING

from spar.errors import BadInput, Refused, SparError

if TYPE_CHECKING:
    from spar.certification.standalone import certify_returns
    from spar.client import AsyncClient, Client
    from spar.reading import read_episodes
    from spar.training.export.module import export_module
    from spar.training.export.stable_baselines import export_sb3

__all__ = ["AsyncClient", "Client", "certify_returns", "export_module", "export_sb3", "read_episodes"]
__all__ += ["BadInput", "Refused", "SparError"]
_MODULE_OF = {
    "AsyncClient": "spar.client",
    "Client": "spar.client",
    "certify_returns": "spar.certification.standalone",
    "export_module": "spar.training.export.module",
    "export_sb3": "spar.training.export.stable_baselines",
    "read_episodes": "spar.reading",
}
"""Each is imported when it is first used, so that a client never loads NumPy or torch."""

# These libraries send usage data unless told otherwise before they are imported.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'spar' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)
