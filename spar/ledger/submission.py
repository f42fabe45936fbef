"""The rule for taking in a candidate, which the trainer and the controller share."""

from spar.errors import Refused
from spar.ledger.records import Change, Stage, State, Version

TRAINER = "trainer"
"""The origin of the trainer's candidates."""


def submit(
    state: State, now: float, *, digest: str, origin: str, parent: int | None = None, margin: str | None = None
) -> Change | None:
    """A new candidate, unless this policy already is one. `parent` is the version that it was trained from."""
    if digest in state.revoked:
        number = state.revoked[digest]
        raise Refused(f"This policy is version {number}, which is revoked. `spar clear {number}` lifts that.")
    if parent is not None and not state.may_serve(state.version(parent).number):
        raise Refused(f"This policy was trained from version {parent}, which is revoked or was never deployed.")
    if digest == state.incumbent.digest:
        raise Refused(f"This policy is already deployed, as version {state.head.incumbent}.")
    for candidate in (candidate for candidate in state.candidates if candidate.digest == digest):
        if margin not in (None, candidate.asked_margin):
            raise Refused(f"This policy is version {candidate.number}, with another margin. Reject that one first.")
        return None
    number = len(state.versions) + 1
    version = Version(
        number=number,
        digest=digest,
        state=Stage.SCREENING,
        origin=origin,
        created_at=now,
        asked_margin=margin,
        parent=parent,
    )
    return Change("submitted", number, origin if margin is None else f"{origin}, with a margin of {margin}", (version,))
