"""Certificates and plans, as a person reads them."""

from typing import TYPE_CHECKING

from spar.controller.terminal import duration, number, table

if TYPE_CHECKING:
    from spar.certification.plan import Plan
    from spar.claims import Certificate


def of_certificate(certificate: "Certificate") -> list[str]:
    claim = certificate.claim
    low, high = claim.terms.task.declared_range
    lines = [f"{certificate.verdict.upper()}. {certificate.reason}"]
    if claim.comparison:
        each = (
            f" for each unit's first {claim.split.unit_episodes:,} episodes"
            if certificate.per_unit and claim.split
            else ""
        )
        lines.append(
            f"Lift      {number(certificate.lift)}{' per unit' * certificate.per_unit}, and at least "
            f"{number(certificate.lift_lower_bound)}, against a margin of {number(certificate.margin)}{each}"
        )
    lines.append(
        f"Bound     the mean return is at least {number(certificate.lower_bound)}, at a risk of {claim.delta:.3g}"
    )
    if claim.rule == "recovery":
        lines.append(f"Floor     {'waived' if claim.floor is None else number(claim.floor)}, by the rule of recovery")
    elif claim.floor is not None:
        lines.append(f"Floor     {number(claim.floor)}")
    for name, limited in claim.split.scope if claim.split else ():
        lines += [f"Scope     only the {name} {', '.join(limited)[:200]}"] * bool(limited)
    lines.append(f"Evidence  {certificate.episodes:,} episodes, in which it averages {number(certificate.mean)}")
    lines.append(f"Returns   from {low:g} to {high:g}. {certificate.range_reasoning}")
    if claim.estimator:
        size = number(certificate.effective_sample_size)
        lines.append(f"Weights   {claim.estimator.replace('_', ' ')}, with an effective sample size of {size}")
    lines += [f"Assumed   {assumption}" for assumption in claim.assumptions]
    if certificate.incomplete_episodes or certificate.policy_faults:
        lines.append(
            f"Worst     {certificate.incomplete_episodes:,} episodes were incomplete and "
            f"{certificate.policy_faults:,} had a fault of the policy. They are scored as the worst."
        )
    for finding in certificate.findings:
        met = "Met      " if finding.met else "Not shown"
        lines.append(f"{met} {finding.name}: a bound of {number(finding.bound)}, against {number(finding.required)}")
    return lines


def of_plan(plan: "Plan") -> list[str]:
    lucky, unlucky = (f"{n:,}" if n else "never" for n in (plan.episodes_if_lucky, plan.episodes_if_unlucky))
    cost = f"about {plan.episodes:,} episodes" if plan.episodes else "no number of episodes is likely to do"
    goals = [] if plan.margin is None else [f"show a lift over {number(-plan.margin)}"]
    goals += [] if plan.floor is None else [f"clear {number(plan.floor)}"]
    lines = [
        f"To {' and '.join(goals)} at a risk of {plan.delta:.3g}: {cost}"
        + (f", in about {duration(plan.seconds)}." if plan.seconds else "."),
        f"Pilot     {plan.pilot_episodes:,} episodes averaging {number(plan.pilot_mean)}, "
        f"with an effective sample size of {number(plan.effective_sample_size)}",
        f"Spread    from {lucky} to {unlucky}, allowing for the pilot's luck (10th to 90th percentile)",
    ]
    if plan.max_episodes:
        lines.append(f"Budget    {plan.max_episodes:,} episodes, enough in {plan.chance_within_budget:.0%} of samples")
    lines += filter(None, [plan.obstacle])
    if not plan.sources:
        return lines
    rows = [
        (
            own.source,
            number(own.episodes),
            duration(own.seconds) if own.seconds else "-",
            number(own.exposure),
            own.note,
        )
        for own in plan.sources
    ]
    advice = f"Use {plan.recommended}." if plan.recommended else "No source is likely to give a pass within its budget."
    return [*lines, "", *table(["Source", "Episodes", "Time", "Exposure", ""], rows), advice]
