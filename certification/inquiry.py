"""A question to the gate with no workspace: about a simulator, a table of returns, or logged steps."""

import filecmp
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from spar.certification.simulator.pool import RolloutPool
from spar.claims import Claim
from spar.errors import BadInput
from spar.settings import PolicySettings, Settings

if TYPE_CHECKING:
    from spar.certification.evidence.base import Certifying, EvidenceSource
    from spar.certification.plan import Pilot


class Inquiry(NamedTuple):
    source: "EvidenceSource"
    policy: Any
    """A `Policy`. Only a table of returns may have none."""
    claim: Claim

    def pilot(self) -> "Pilot":
        return self.source.pilot(self.policy, self.claim)

    def certify(self, seed: int | None = None) -> "Certifying":
        import numpy as np

        from spar.certification.evidence.base import Start
        from spar.simulation.seeds import EVIDENCE

        draw = np.random.default_rng(secrets.randbits(64) if seed is None else seed)
        return self.source.certify(self.policy, self.claim, Start(int(draw.integers(EVIDENCE.start, EVIDENCE.stop))))


@dataclass(frozen=True)
class Files:
    policy: Path | None
    logs: Path | None
    returns: Path | None
    logging_policy: Path | None
    fit_logs: Path | None
    logging_settings: PolicySettings
    columns: Mapping[str, str]


@contextmanager
def inquiry(settings: Settings, files: Files) -> Iterator[Inquiry]:
    if sum(source is not None for source in (settings.task.env, files.logs, files.returns)) != 1:
        raise BadInput("Give one source of evidence: --env, --logs or --returns.")
    if settings.gate.floor is None:
        raise BadInput("Give the floor to clear, with --floor.")
    if files.policy is None and files.returns is None:
        raise BadInput("Give the policy to certify, as an ONNX file.")
    if (files.logging_policy and not files.logs) or (files.fit_logs and not files.logging_policy):
        raise BadInput("--fit-logs goes with --logging-policy, and that with --logs.")
    with RolloutPool(settings.terms, settings.gate, Path.cwd()) as pool:
        if settings.task.env:
            pool.start()  # the workers load while this process does its own imports
        yield _read(settings, files, pool)


def _read(settings: Settings, files: Files, pool: RolloutPool) -> Inquiry:
    from spar.certification.evidence.shadow import Shadow
    from spar.policy.loading import read_policy

    gate, terms = settings.gate, settings.terms
    spaces = pool.spaces().ordered_for(settings.policy) if terms.task.env else None
    policy = read_policy(files.policy, settings.policy, spaces) if files.policy else None

    def claim(source: str, budget: int | None) -> Claim:
        fixed = {"terms": terms, "floor": gate.floor, "delta": gate.delta, "bound": gate.bound}
        return Claim.checked(digest=policy and policy.digest, source=source, max_episodes=budget, **fixed)

    if terms.task.env:
        return Inquiry(Shadow(pool, gate.screening_steps), policy, claim("shadow", settings.episode_budget))

    from spar.certification.evidence import logged, returns, tables

    if files.returns:
        outcomes = tables.read_returns(files.returns, terms, files.columns)
        budget = gate.max_episodes or (len(outcomes) if gate.bound == "hoeffding" else None)
        return Inquiry(returns.Returns(outcomes), policy, claim("returns", budget))
    assert policy is not None
    assert files.logs is not None
    asked, theirs = claim("off_policy", gate.max_episodes), files.logging_policy
    logging = read_policy(theirs, files.logging_settings, policy.spec.spaces) if theirs else None
    reading = policy.spec, terms, files.columns, bool(settings.policy.inputs)
    log = tables.read_log(files.logs, *reading)
    earlier = tables.read_log(files.fit_logs, *reading) if files.fit_logs else None
    if files.fit_logs and filecmp.cmp(files.fit_logs, files.logs, shallow=False):
        raise BadInput("The value model must be fitted on other episodes than the evidence.")
    return Inquiry(logged.Logged(policy, asked, log, logging, earlier), policy, asked)
