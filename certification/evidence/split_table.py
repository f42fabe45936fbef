"""Evidence from a user's table of a split that has already been run."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from spar.arrays import Array
from spar.certification.comparing import Asked, baseline_of
from spar.certification.evidence.base import Certifying, Start
from spar.certification.evidence.returns import Returns
from spar.certification.evidence.tables import RETURN_NAMES, outcomes_in, requirement_columns
from spar.certification.outcomes import Ending
from spar.certification.plan import Pilot
from spar.certification.split import SplitRows, designed, enrolled_type, unit_totals
from spar.claims import Claim, SplitDesign
from spar.data.cells import Table
from spar.data.tables import read_table
from spar.errors import BadInput
from spar.policy.spec import Policy
from spar.settings import margin_of

_PILOT_CHANGES, _FEWEST_PILOT_ROWS, _SMALL_TABLE = 10, 30, 300


class SplitTable(Returns):
    def __init__(self, path: Path, claim: Claim, asked: Asked, mapping: Mapping[str, str], most: int | None) -> None:
        """`most` is how many of a unit's episodes count. By default they all do."""
        task, required = (
            claim.terms.task,
            ["candidate", "share", "return", *requirement_columns(claim.terms.requirements)],
        )
        table = read_table(path, required, ["unit", "prediction"], mapping, RETURN_NAMES)
        episodes = _episodes(table, claim)
        returns, control, by_unit = episodes["outcome"]["low"], ~episodes["chosen"], "unit" in table.columns
        design, values = SplitDesign(centre=sum(task.declared_range) / 2), returns
        baseline = baseline_of(episodes["outcome"][control], task.declared_range)
        self._hint = None
        if by_unit:
            counts = np.bincount(episodes["unit"])[1:]
            most, usual = most or int(counts.max()), int(np.quantile(counts, 0.99))
            if most > 2 * usual:
                self._hint = (
                    f"A few heavy units widen the range of totals. With --unit-episodes {usual}, which 99% of units "
                    "stay within, a verdict takes fewer."
                )
            values = unit_totals(returns, episodes["unit"], most)
            totals = unit_totals(returns[control], episodes["unit"][control], most)
            baseline = abs(float(totals.mean())) if len(totals) else 0
            design = design.replace(per_unit=True, unit_episodes=most, unit_centre=design.centre)
        pilot = values[: _pilot_rows(values)]
        if len(pilot):
            design = design.replace(**{"unit_centre" if by_unit else "centre": float(pilot.mean())})
        centres = pilot.mean() if len(pilot) else 0
        if "prediction" in table.columns and not by_unit:
            design, centres = design.replace(predicted=task.declared_range), episodes["prediction"][: len(pilot)]
        claim = designed(
            claim, asked, design, abs(float(pilot.mean())) if len(pilot) else 0, pilot - centres, len(pilot)
        )
        assert claim.comparison
        # The bound holds for every margin at once, so that may come from the evidence. The bets may not.
        self._claim = claim.replace(comparison=claim.comparison.replace(margin=margin_of(asked.margin, baseline)))
        rows = (split := SplitRows(claim)).add(episodes, np.zeros(len(episodes), int))
        staked = split.close(0) if by_unit else rows
        staked["stake"][: len(pilot)] = staked["counter_stake"][: len(pilot)] = 0
        if by_unit:  # each unit's total follows its episodes, and no window has to close
            order = np.argsort(np.append(episodes["unit"], np.arange(len(staked)) + 1.5), kind="stable")
            rows = np.concatenate([rows, staked])[order]
            rows["early"] = ~rows["unit_total"].astype(bool)
        super().__init__(rows)

    def pilot(self, policy: Policy | None, claim: Claim, incumbent: Policy | None, asked: Asked | None) -> Pilot:
        return Pilot(self._claim, self._outcomes, None, self._hint)

    def certify(self, policy: Policy | None, claim: Claim, start: Start) -> Certifying:
        certificate, evidence = yield from Returns(self._outcomes).certify(policy, self._claim, start)
        if certificate.verdict == "inconclusive" and self._hint:
            certificate = certificate.replace(reason=f"{certificate.reason} {self._hint}")
        return certificate, evidence


def _episodes(table: Table, claim: Claim) -> Array:
    """A blank return is unknown."""
    (low, high), path = claim.terms.task.declared_range, table.path
    returns, chosen, share = (
        table.numbers("return", may_be_missing=True),
        table.numbers("candidate"),
        table.numbers("share"),
    )
    for row in np.flatnonzero((chosen != 0) & (chosen != 1))[:1]:
        raise BadInput(f"{path}: candidate in row {row + 1} must be 0 or 1.")
    for row in np.flatnonzero((share <= 0) | (share >= 1))[:1]:
        raise BadInput(f"{path}: share in row {row + 1} must be between 0 and 1. It is the chance of the candidate.")
    episodes, unknown = np.zeros(len(table), enrolled_type(claim.terms.requirements)), np.isnan(returns)
    episodes["outcome"] = outcomes_in(table, np.where(unknown, low, returns), claim.terms)
    episodes["outcome"]["ending"][unknown] = Ending.INCOMPLETE
    episodes["most"], episodes["chosen"], episodes["share"] = (
        np.where(unknown, high, episodes["outcome"]["low"]),
        chosen,
        share,
    )
    if "prediction" in table.columns:
        episodes["prediction"] = table.numbers("prediction")
    if "unit" in table.columns:
        episodes["unit"] = (units := table.episodes("unit")) + 1
        firsts = np.unique(units, return_index=True)[1][units]
        for row in np.flatnonzero(chosen != chosen[firsts])[:1]:
            raise BadInput(
                f"{path}: the unit of row {row + 1} is on the other side in row {firsts[row] + 1}. If each episode had "
                "a coin of its own, leave the column out. If units were drawn afresh each day, add the day to the unit."
            )
    return episodes


def _pilot_rows(values: Array) -> int:
    """The first rows size the bets, and nothing is staked on them. They run until a few have differed."""
    if len(values) < _SMALL_TABLE:
        return 0
    changes = np.flatnonzero(np.diff(values[: len(values) // 5]))
    return (
        max(int(changes[_PILOT_CHANGES - 1]) + 2, _FEWEST_PILOT_ROWS)
        if len(changes) >= _PILOT_CHANGES
        else len(values) // 5
    )
