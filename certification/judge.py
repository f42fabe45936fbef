"""Judging a claim as its evidence arrives. The verdict does not depend on how the evidence is batched."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from spar.arrays import Array
from spar.certification.breaches import Outlier, OutOfRange, first_outlier
from spar.certification.outcomes import (
    NOTHING,
    Ending,
    candidates_own,
    comparison_columns,
    effective_sample_size,
    fingerprint,
    flag,
    outcome_type,
    with_columns,
)
from spar.certification.stats.arms import Balance, Costs
from spar.certification.stats.checks import LIFT, MEAN, bound_on_the_mean, checks_of, mean_check
from spar.certification.stats.lifts import estimate
from spar.claims import Certificate, Claim, Verdict

_FIRST_STRIDE, _LONGEST_STRIDE = 64, 4096
MOST_SPLIT_ROWS = 4_000_000
"""A split's budget counts the candidate's episodes. This bounds the incumbent's too, whatever the share."""


class Judge:
    def __init__(self, claim: Claim) -> None:
        self.claim = claim
        self.episodes = 0
        """The rows of evidence so far."""
        self.played = 0
        """Those that count towards the budget."""
        self.early = False
        """Whether the trial's least duration is still running."""
        self.decision: tuple[Verdict, str] | None = None
        self.checks = checks_of(claim)
        self._target = None if claim.target is None else mean_check(claim, "target", claim.target)
        self._batches = [np.zeros(0, outcome_type(claim.terms.requirements, claim.comparison is not None))]
        self._met = np.zeros(len(self.checks), bool)
        self._balance, self._gain, self._void = Balance(), 0.0, False
        self._costs, self._costlier = Costs(), False

    @property
    def evidence(self) -> Array:
        return with_columns(*self._batches)

    @property
    def has_passed(self) -> bool:
        """Whether all holds now. The judge may still draw episodes to reach the claim's target."""
        return bool(self._met.all()) and not self.early and not self._slides(self._gain) and not self._costlier

    def add(self, outcomes: Array) -> Array:
        """Adds outcomes until the verdict is known, and returns the outcomes that were used."""
        if self.decision or not len(outcomes):
            return NOTHING
        before = self.episodes
        if breach := self._first_breach(outcomes):
            # Any breach that spar has seen counts, even one after the point where it could have stopped.
            self.episodes, self.decision, self._void = (before + breach[0] + 1, ("inconclusive", breach[1]), True)
            self._met[:] = False
        while not self.decision and self.episodes < before + len(outcomes):
            stride = min(max(self.episodes // 2, _FIRST_STRIDE), _LONGEST_STRIDE)
            self._weigh(outcomes[self.episodes - before :][:stride])
        taken = outcomes[: self.episodes - before]
        if len(taken):
            self._batches.append(taken)
        return taken

    def certificate(self, interruption: str | None = None, verdict: Verdict = "inconclusive") -> Certificate:
        """The verdict so far. An `interruption`, such as a simulator's fault, overrules it, and is never a pass."""
        claim, evidence = self.claim, self.evidence
        verdict, reason = ("fail" if verdict == "fail" else "inconclusive"), interruption or ""
        if not interruption:
            verdict, reason = self.decision or self._out_of_evidence("The evidence ran out")
        sound = evidence[:0] if self._void else evidence
        findings = {own.name: own.finding(sound, bool(met)) for own, met in zip(self.checks, self._met, strict=True)}
        mean, lift = findings.pop(MEAN, None), findings.pop(LIFT, None)
        own, episodes = evidence[candidates_own(evidence)], evidence[~flag(evidence, "unit_total")]
        estimates = own["low" if claim.traits.weighted else "return"]
        return Certificate(
            verdict=verdict,
            reason=reason,
            lower_bound=mean.bound if mean else bound_on_the_mean(claim, sound),
            floor=claim.floor,
            delta=claim.delta,
            episodes=len(episodes),
            mean=float((estimates / len(own)).sum()) if len(own) else None,
            lift=estimate(sound["lift"], sound["stake"]) if lift else None,
            lift_lower_bound=lift.bound if lift else None,
            margin=claim.comparison.margin if claim.comparison else None,
            per_unit=len(episodes) < len(evidence),
            effective_sample_size=effective_sample_size(own),
            incomplete_episodes=int((episodes["ending"] == Ending.INCOMPLETE).sum()),
            policy_faults=int((own["ending"] == Ending.POLICY_FAULT).sum()),
            findings=tuple(findings.values()),
            interruption=interruption,
            range_reasoning=claim.terms.task.range_reasoning,
            evidence_sha256=fingerprint(evidence),
            evidence_columns=evidence.dtype.descr,
            claim=claim,
        )

    def _weigh(self, outcomes: Array) -> None:
        """Takes these rows up to the first at which there is a verdict."""
        claim, rows = self.claim, self.episodes + 1 + np.arange(len(outcomes))
        met = np.array([check.add(outcomes) for check in self.checks])
        early, played = flag(outcomes, "early"), self.played + np.cumsum(candidates_own(outcomes))
        terms = outcomes["lift"] * outcomes["stake"] if claim.comparison else np.zeros(len(outcomes))
        gains = np.cumsum(np.append(self._gain, terms))[1:]
        costlier = np.zeros(len(outcomes), bool)
        if claim.split and claim.comparison:
            sides = ~flag(outcomes, "in_control"), flag(outcomes, "unit_total")
            costlier = self._costs.higher(outcomes["low"], *sides, claim.comparison.margin)
        passes = met.all(axis=0) & ~early & ~self._slides(gains) & ~costlier
        if self._target:
            passes &= self._target.add(outcomes) | (rows >= claim.patience)
        stops: list[tuple[int, Verdict, str]] = [
            (at - self.episodes - 1, "fail", self._failing(check.name, check.required))
            for check in self.checks
            if (at := check.opposite_test.shown_at)
        ]
        if claim.split and (imbalance := self._balance.add(~flag(outcomes, "in_control"), outcomes["share"])):
            stops.append((imbalance[0], "inconclusive", imbalance[1]))
        if passes.any():
            stops.append((int(passes.argmax()), *self._passing()))
        spent = ((played >= (claim.max_episodes or np.inf)) & ~early) | (bool(claim.split) & (rows >= MOST_SPLIT_ROWS))
        last = min([len(outcomes) - 1, *np.flatnonzero(spent)[:1].tolist(), *(stop[0] for stop in stops)])
        self.episodes, self.played, self.early = int(rows[last]), int(played[last]), bool(early[last])
        self._met, self._gain, self._costlier = met[:, last], float(gains[last]), bool(costlier[last])
        if stops and min(stops)[0] == last:
            self.decision = min(stops)[1:]
        elif spent[last]:
            self.decision = self._out_of_evidence("The budget of episodes ran out")

    def _slides(self, gain: Any) -> Any:
        """Whether an estimated lift under zero stands in the way."""
        return (gain < -1e-9) & bool(self.claim.comparison and self.claim.comparison.no_slide)

    def _failing(self, name: str, required: float) -> str:
        if name == LIFT and self.claim.comparison:
            by = "" if self.claim.comparison.no_slide else f" by more than the margin of {-required:.4g}"
            return f"The evidence is against it: it is worse than the incumbent{by}."
        return f"The evidence is against it: the {name} misses {required:g}."

    def _passing(self) -> tuple[Verdict, str]:
        claim = self.claim
        goals = ["the incumbent's less the margin"] if claim.comparison else []
        if claim.floor is not None:
            goals.append("that of the incumbent" if claim.rule == "recovery" else "the floor")
        more = ", and every requirement is met" if len(self.checks) > len(goals) else ""
        what = "total return of a unit" if claim.split and claim.split.per_unit else "return"
        return "pass", f"The mean {what} is at or above {' and '.join(goals)}{more}."

    def _out_of_evidence(self, why: str) -> tuple[Verdict, str]:
        if self.has_passed:
            return self._passing()
        if self._met.all() and self._costlier:
            return "inconclusive", f"{why}. Its units cost no more in total, but each of their episodes does."
        if self._met.all():
            return "inconclusive", f"{why} {'before its least duration' if self.early else 'with its lift under zero'}."
        return "inconclusive", f"{why} before it settled the {self.checks[int(self._met.argmin())].name}."

    def _first_breach(self, outcomes: Array) -> tuple[int, str] | None:
        claim = self.claim
        (low, high), margin = claim.terms.task.declared_range, claim.margin
        sound = np.isfinite(outcomes["return"] + outcomes["low"] - outcomes["high"] + outcomes["weight"])
        sound &= (outcomes["low"] >= low - margin) & (outcomes["high"] <= high + margin) & (outcomes["weight"] >= 0)
        for lift, stake in map(
            comparison_columns, (None, *claim.terms.requirements.held_metrics) if claim.comparison else ()
        ):
            sound &= (
                np.isfinite(outcomes[lift]) & (outcomes[stake] >= 0) & (outcomes[lift] * outcomes[stake] > -1 - 1e-9)
            )
        found = [Outlier(at, None, "has an estimate outside its known limits") for at in np.flatnonzero(~sound)[:1]]
        found[:0] = filter(None, [first_outlier(outcomes, claim.terms)])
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
