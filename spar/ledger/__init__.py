"""The one source of truth: versions, certificates, spent risk and the audit log."""

from spar.ledger.database import Ledger
from spar.ledger.records import OPEN, Breach, Change, Floor, Head, Stage, State, Token, Trial, Version

__all__ = ["OPEN", "Breach", "Change", "Floor", "Head", "Ledger", "Stage", "State", "Token", "Trial", "Version"]
