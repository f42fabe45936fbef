"""Something that can happen to a workspace, together with the rule for what it changes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import dataclass_transform

from spar.ledger import Change, State
from spar.settings import Settings


@dataclass_transform(frozen_default=True)
class Event(ABC):
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)

    @abstractmethod
    def rule(self, state: State, settings: Settings, now: float) -> Change | None:
        """What it changes, or None if nothing. Raises `Refused` if it is not allowed."""
