"""The words that every part of spar shares: policies, episodes, simulators, settings and the ledger."""

import os
from typing import TYPE_CHECKING

from spar.errors import BadInput, Refused, SparError

if TYPE_CHECKING:
    from spar.client import AsyncClient, Client

__all__ = ["AsyncClient", "BadInput", "Client", "Refused", "SparError"]

# These libraries send usage data unless told otherwise before they are imported.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")


def __getattr__(name: str) -> object:
    if name not in ("AsyncClient", "Client"):
        raise AttributeError(f"module 'spar' has no attribute {name!r}")
    from spar import client  # few commands need it

    return getattr(client, name)
