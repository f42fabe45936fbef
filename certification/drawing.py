"""Drawing a trial's evidence until there is a verdict, or no point in going on."""

from collections.abc import Callable, Generator
from contextlib import closing

from spar.arrays import Array
from spar.certification.judge import Judge
from spar.certification.outcomes import NOTHING, Batches, with_columns
from spar.certification.stats.independence import doubt
from spar.certification.stats.projection import chance_to_pass
from spar.claims import Certificate
from spar.errors import SimulatorFault

_FEWEST_TO_GIVE_UP, _HOPELESS = 64, 0.05


class Harm(Exception):
    """Raised by a source that sees harm in episodes that are not yet evidence."""


def draw(judge: Judge, batches: Batches, record: Callable[[int, Array], None]) -> Generator[int, None, Certificate]:
    """Yields the count of episodes. `record` gets each judged batch's first index and its outcomes.

    A candidate right at the floor neither passes nor fails, and would use the whole budget. Giving up on one
    early is a guess, which is safe: it never leads to a pass.
    """
    budget = judge.claim.max_episodes or 0
    look_at = max(budget // 16, _FEWEST_TO_GIVE_UP)
    try:
        with closing(batches):
            while not judge.decision and (batch := next(batches, None)) is not None:
                if len(taken := judge.add(batch)):
                    record(judge.episodes - len(taken), taken)
                yield judge.episodes
                if not judge.decision and not judge.has_passed and judge.played >= look_at:
                    look_at = int(1.5 * judge.played)
                    if not judge.early and chance_to_pass(judge.claim, judge.evidence) < _HOPELESS:
                        return judge.certificate(f"It is too close to call within the budget of {budget:,} episodes.")
    except Harm as harm:
        return judge.certificate(str(harm), "fail")
    except SimulatorFault as fault:
        return judge.certificate(str(fault))
    return concluded(judge)


def concluded(judge: Judge, unread: Array = NOTHING) -> Certificate:
    """The verdict, unless a pass is put in doubt by its evidence, or by episodes that it did not need."""
    certificate = judge.certificate()
    if certificate.verdict == "pass" and (why := doubt(judge.claim, with_columns(judge.evidence, unread))):
        return judge.certificate(why)
    return certificate
