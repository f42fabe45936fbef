"""Clients for the policy server. They import no machine-learning library."""

from spar.client.calls import Reply
from spar.client.transports import AsyncClient, Client

__all__ = ["AsyncClient", "Client", "Reply"]
