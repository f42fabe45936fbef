"""What a candidate is held to, before its screening completes that."""

from spar.certification import risk
from spar.certification.comparing import Asked
from spar.claims import Claim
from spar.ledger import State
from spar.settings import SOURCES, Settings, parsed_margin


def claim_for(state: State, settings: Settings, source: str, digest: str, floor: float | None) -> Claim:
    gate, traits = settings.gate, SOURCES[source]
    return Claim.checked(
        digest=digest,
        terms=settings.terms,
        floor=floor,
        delta=risk.next_share(state.head, gate),
        source=source,
        bound=gate.bound,
        max_episodes=settings.episode_budget(source),
        estimator=gate.estimator if traits.weighted else None,
        canary_share=gate.shares[-1] if traits.serves else None,
        min_duration=0 if traits.simulated else gate.min_duration,
    )


def asked_of(settings: Settings, source: str, against: str, margin: str | None = None) -> Asked:
    """Gains in logs come in rare heavy weights, so there the estimate is too noisy to demand that it is positive.

    An operator who names a `margin` means to give something up.
    """
    if margin is not None:
        return Asked(parsed_margin(margin), against)
    return Asked(settings.gate.epsilon, against, no_slide=not SOURCES[source].weighted)
