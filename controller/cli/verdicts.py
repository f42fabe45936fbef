"""Certificates and plans, as a person reads them."""

from typing import TYPE_CHECKING

from spar.controller.terminal import duration, number

if TYPE_CHECKING:
    from spar.certification.plan import Plan
    from spar.claims import Certificate


def of_certificate(certificate: "Certificate") -> list[str]:
    claim = certificate.claim
    low, high = claim.terms.task.declared_range
    lines = [
        f"{certificate.verdict.upper()}. {certificate.reason}",
        f"Bound     the mean return is at least {number(certificate.lower_bound)}, at a risk of {claim.delta:.3g}",
        f"Floor     {number(certificate.floor)}" + (" (recovery: the incumbent's return)" * (claim.rule == "recovery")),
        f"Evidence  {certificate.episodes:,} episodes, averaging {number(certificate.mean)}",
        f"Returns   from {low:g} to {high:g}. {certificate.range_reasoning}",
    ]
    if claim.estimator:
        size = number(certificate.effective_sample_size)
        lines.append(f"Weights   {claim.estimator.replace('_', ' ')}, with an effective sample size of {size}")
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
    lines = [
        f"To clear {number(plan.floor)} at a risk of {plan.delta:.3g}: {cost}"
        + (f", in about {duration(plan.seconds)}." if plan.seconds else "."),
        f"Pilot     {plan.pilot_episodes:,} episodes averaging {number(plan.pilot_mean)}, "
        f"with an effective sample size of {number(plan.effective_sample_size)}",
        f"Spread    from {lucky} to {unlucky}, allowing for the pilot's luck (10th to 90th percentile)",
    ]
    if plan.max_episodes:
        lines.append(f"Budget    {plan.max_episodes:,} episodes, enough in {plan.chance_within_budget:.0%} of samples")
    return [*lines, *filter(None, [plan.obstacle])]
