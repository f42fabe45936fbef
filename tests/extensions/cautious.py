"""An example of a source of evidence: shadow rollouts, with a tenth taken off each return."""

from spar.certification import outcomes
from spar.certification.evidence.shadow import Shadow


class Cautious(Shadow):
    def evidence(self, policy, claim, start):
        for batch in super().evidence(policy, claim, start):
            yield outcomes.of_returns(0.9 * batch["return"], claim.terms.task.declared_range)


def create(workspace, pool, interrupt):
    return Cautious(pool, workspace.settings.gate.screening_steps)
