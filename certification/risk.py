"""The risk budget: how much of delta the next certification may spend."""

from spar.errors import Refused
from spar.ledger import Head
from spar.settings import GateSettings


def budget(head: Head, gate: GateSettings) -> float:
    """Once risk has been spent, an edit of the settings can only lower the budget."""
    return min(gate.delta, head.risk_budget or gate.delta)


def left(head: Head, gate: GateSettings) -> float:
    if gate.certifications is not None and head.trials >= gate.certifications:
        return 0.0
    return max(budget(head, gate) - head.risk_spent, 0.0)


def next_share(head: Head, gate: GateSettings) -> float:
    """δ/M with a declared M, and otherwise δ/(k(k+1)) for the k-th.

    Both are written as a part of what is left, so the sum stays within δ however the settings change.
    """
    remaining = left(head, gate)
    if remaining <= 0:
        raise Refused("This workspace has spent all of its risk, so it can certify nothing more.")
    return remaining / (head.trials + 2 if gate.certifications is None else gate.certifications - head.trials)
