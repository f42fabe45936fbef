"""Checks and state changes of candidates that several rules share."""

from spar.errors import Refused
from spar.ledger import OPEN, Stage, State, Version


def in_stage(state: State, number: int, *stages: Stage) -> Version:
    version = state.version(number)
    if version.state not in stages:
        wanted = "a candidate" if set(stages) == OPEN else " or ".join(stages).replace("_", " ")
        now = version.state.replace("_", " ")
        raise Refused(f"Version {number} is {now}, not {wanted}. {version.reason}".strip())
    return version


def closed(state: State, version: Version, stage: Stage, reason: str) -> list[Version]:
    """Close a candidate. A ladder ends with its candidate, and with any of its rungs."""
    top = version.rung_of or version.number
    ladder = [
        other for other in state.candidates if top in (other.number, other.rung_of) and other.number != version.number
    ]
    why = f"Its ladder stopped at version {version.number}. {reason}".strip()
    return [version.becomes(stage, reason), *(other.becomes(Stage.CANCELLED, why) for other in ladder)]


def ladder_under_way(state: State) -> Version | None:
    return next((version for version in state.candidates if version.state is Stage.SWITCHING), None)
