"""An example of a source of evidence: shadow rollouts, with a tenth taken off each return for the floor."""

from spar.certification.evidence.shadow import Shadow


class Cautious(Shadow):
    def evidence(self, policy, claim, start):
        for batch in super().evidence(policy, claim, start):
            batch = batch.copy()
            batch["return"] = batch["low"] = batch["high"] = 0.9 * batch["return"]
            yield batch


def create(workspace, pool, interrupt):
    return Cautious(pool, workspace.settings.gate.screening_steps)
