"""What a workspace's next certification is likely to cost, from each source that is open to it."""

from spar.certification.evidence import source_for
from spar.certification.plan import Option, Plan, plan
from spar.certification.simulator.pool import RolloutPool
from spar.controller.candidates.claiming import asked_of, claim_for
from spar.controller.rules import floors
from spar.errors import Refused
from spar.policy.spec import Policy
from spar.settings import SOURCES
from spar.workspace import Workspace


def plan_for(workspace: Workspace, policy: Policy | None, floor: float | None) -> Plan:
    """The plan of the first stage. `policy` defaults to the incumbent, and `floor` to the workspace's."""
    state, settings = workspace.ledger.state(), workspace.settings
    incumbent, plans, options = workspace.policy(state.head.incumbent), {}, []
    policy, stored = policy or incumbent, workspace.reloaded().settings
    with RolloutPool(settings.terms, settings.gate, workspace.folder) as pool:
        for name in (name for name, traits in SOURCES.items() if settings.task.env or not traits.simulated):
            own = floors.for_source(state, stored, name) if floor is None else floor
            claim, asked = (
                claim_for(state, settings, name, policy.digest, own),
                asked_of(settings, name, incumbent.digest),
            )
            try:
                plans[name] = cost = plan(source_for(name, workspace, pool).pilot(policy, claim, incumbent, asked))
            except Refused as error:
                if name == settings.stages[0]:
                    raise
                options.append(Option(source=name, note=str(error)))
            else:
                facts = cost.model_dump(include={"episodes", "seconds", "exposure", "chance_within_budget"})
                options.append(Option(source=name, note=cost.obstacle or "", **facts))
    # A source that exposes nobody comes first, and then the quickest.
    likely = [own for own in options if own.episodes and own.chance_within_budget >= 0.5]
    best = min(likely, key=lambda own: (bool(own.exposure), own.seconds or 0), default=None)
    return plans[settings.stages[0]].replace(sources=tuple(options), recommended=best and best.source)
