"""Judging a claim as its evidence arrives. The verdict does not depend on how the evidence is batched."""

from collections.abc import Iterable

import numpy as np

from spar.arrays import Array
from spar.certification.breaches import Outlier, OutOfRange, first_outlier
from spar.certification.outcomes import NOTHING, Ending, effective_sample_size, fingerprint, outcome_type, with_columns
from spar.certification.stats.checks import checks_of, mean_check
from spar.claims import Certificate, Claim, Verdict

_FIRST_STRIDE, _LONGEST_STRIDE = 64, 4096


class Judge:
    def __init__(self, claim: Claim) -> None:
        self.claim = claim
        self.episodes = 0
        self.decision: tuple[Verdict, str] | None = None
        self._checks = checks_of(claim)
        self._target = None if claim.target is None else mean_check(claim, "target", claim.target)
        self._batches = [np.zeros(0, outcome_type(claim.terms.requirements))]
        self._void = False

    @property
    def evidence(self) -> Array:
        return with_columns(*self._batches)

    @property
    def has_passed(self) -> bool:
        """Whether every check has passed. The judge may still draw episodes to reach the claim's target."""
        return self._passed_at() is not None

    def add(self, outcomes: Array) -> Array:
        """Adds outcomes until the verdict is known, and returns the outcomes that were used."""
        if self.decision or not len(outcomes):
            return NOTHING
        before = self.episodes
        if breach := self._first_breach(outcomes):
            # Any breach that spar has seen counts, even one after the point where it could have stopped.
            self.episodes, self.decision, self._void = (before + breach[0] + 1, ("inconclusive", breach[1]), True)
        while not self.decision and self.episodes < before + len(outcomes):
            stride = min(max(self.episodes // 2, _FIRST_STRIDE), _LONGEST_STRIDE)
            stride = min(stride, (self.claim.max_episodes or self.episodes + stride) - self.episodes)
            self._weigh(outcomes[self.episodes - before :][:stride])
        taken = outcomes[: self.episodes - before]
        if len(taken):
            self._batches.append(taken)
        return taken

    def certificate(self, interruption: str | None = None) -> Certificate:
        """The verdict so far. An `interruption`, such as a simulator's fault, makes it inconclusive."""
        claim, evidence = self.claim, self.evidence
        verdict, reason = self.decision or self._out_of_evidence("The evidence ran out")
        if interruption:
            verdict, reason = "inconclusive", interruption
        mean, *findings = (check.finding(evidence[:0] if self._void else evidence) for check in self._checks)
        estimates = evidence["low" if claim.traits.weighted else "return"]
        return Certificate(
            verdict=verdict,
            reason=reason,
            lower_bound=mean.bound,
            floor=claim.floor,
            delta=claim.delta,
            episodes=len(evidence),
            mean=float((estimates / len(evidence)).sum()) if len(evidence) else None,
            effective_sample_size=effective_sample_size(evidence),
            incomplete_episodes=int((evidence["ending"] == Ending.INCOMPLETE).sum()),
            policy_faults=int((evidence["ending"] == Ending.POLICY_FAULT).sum()),
            findings=tuple(findings),
            interruption=interruption,
            range_reasoning=claim.terms.task.range_reasoning,
            evidence_sha256=fingerprint(evidence),
            evidence_columns=evidence.dtype.descr,
            claim=claim,
        )

    def _weigh(self, outcomes: Array) -> None:
        for check in (*self._checks, *filter(None, [self._target])):
            check.add(outcomes)
        self.episodes += len(outcomes)
        stops: list[tuple[int, Verdict, str]] = [
            (at, "fail", f"The evidence is against it: the {check.name} misses {check.required:g}.")
            for check in self._checks
            if (at := check.opposite_test.shown_at)
        ]
        if at := self._passed_at():
            if self._target:
                at = max(at, min(self._target.test.shown_at or self.claim.patience, self.claim.patience))
            if at <= self.episodes:
                stops.append((at, *self._passing()))
        if stops:
            self.episodes, verdict, reason = min(stops)
            self.decision = verdict, reason
        elif self.episodes == self.claim.max_episodes:
            self.decision = self._out_of_evidence("The budget of episodes ran out")

    def _passed_at(self) -> int | None:
        """Every check runs at the full delta: to pass, a false claim must fool the very check that it fails."""
        times = [check.test.shown_at or 0 for check in self._checks]
        return max(times) if all(times) else None

    def _passing(self) -> tuple[Verdict, str]:
        more = ", and every requirement is met" if len(self._checks) > 1 else ""
        goal = "that of the incumbent" if self.claim.rule == "recovery" else "the floor"
        return "pass", f"The mean return is at or above {goal}{more}."

    def _out_of_evidence(self, why: str) -> tuple[Verdict, str]:
        if self._passed_at():
            return self._passing()
        undecided = next(check for check in self._checks if check.test.shown_at is None)
        return "inconclusive", f"{why} before it settled the {undecided.name}."

    def _first_breach(self, outcomes: Array) -> tuple[int, str] | None:
        low, high = self.claim.terms.task.declared_range
        margin = self.claim.margin
        sound = np.isfinite(outcomes["return"] + outcomes["low"] - outcomes["high"] + outcomes["weight"])
        sound &= (outcomes["low"] >= low - margin) & (outcomes["high"] <= high + margin) & (outcomes["weight"] >= 0)
        found = [Outlier(at, None, "has an estimate outside its known limits") for at in np.flatnonzero(~sound)[:1]]
        found[:0] = filter(None, [first_outlier(outcomes, self.claim.terms)])
        if not found:
            return None
        first = min(found, key=lambda outlier: outlier.row)
        return int(first.row), str(OutOfRange(f"episode {self.episodes + first.row + 1}", first))


def judge(claim: Claim, batches: Iterable[Array]) -> Judge:
    """Draw from `batches` only until the verdict is known."""
    result = Judge(claim)
    for batch in batches:
        result.add(batch)
        if result.decision:
            break
    return result
