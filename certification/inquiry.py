"""A question to the gate with no workspace: about a simulator, a table of returns, logged steps or a split."""

import filecmp
import logging
import secrets
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from spar.certification.outcomes import FAULTY
from spar.certification.simulator.pool import RolloutPool
from spar.claims import Claim
from spar.errors import BadInput
from spar.settings import PolicySettings, Settings

if TYPE_CHECKING:
    from spar.certification.evidence.base import Certifying, EvidenceSource
    from spar.certification.plan import Pilot


log = logging.getLogger(__name__)
LOGGED = "logged"


class Inquiry(NamedTuple):
    source: "EvidenceSource"
    policy: Any
    """A `Policy`. Only a table of returns may have none."""
    claim: Claim
    incumbent: Any = None
    asked: Any = None
    """With an `incumbent` to play in the simulator: the comparison, which a pilot has yet to complete."""

    def pilot(self) -> "Pilot":
        return self.source.pilot(self.policy, self.claim, self.incumbent, self.asked)

    def certify(self, seed: int | None = None) -> "Certifying":
        import numpy as np

        from spar.certification.evidence.base import Start
        from spar.simulation.seeds import EVIDENCE

        draw = np.random.default_rng(secrets.randbits(64) if seed is None else seed)
        claim, start = self.claim, Start(int(draw.integers(EVIDENCE.start, EVIDENCE.stop)), incumbent=self.incumbent)
        if self.incumbent:
            with closing(screening := self.source.screen(self.policy, self.incumbent, claim, self.asked)):
                try:
                    while True:
                        yield next(screening) or 0
                except StopIteration as end:
                    claim, screened = end.value
            if screened.incumbent_faults > 0.5:  # it scores the worst there, so nearly anything would pass
                raise BadInput(f"The policy to compare with {FAULTY.format(screened.incumbent_faults)}")
            if screened.incumbent_faults:
                log.warning("The policy to compare with %s", FAULTY.format(screened.incumbent_faults))
        return (yield from self.source.certify(self.policy, claim, start))


@dataclass(frozen=True)
class Files:
    policy: Path | None
    logs: Path | None
    returns: Path | None
    logging_policy: Path | None
    fit_logs: Path | None
    logging_settings: PolicySettings
    columns: Mapping[str, str]
    against: str | None = None
    """The file of a policy to compare with, or `logged`."""
    split: Path | None = None
    margin_given: bool = False


@contextmanager
def inquiry(settings: Settings, files: Files) -> Iterator[Inquiry]:
    if sum(source is not None for source in (settings.task.env, files.logs, files.returns, files.split)) != 1:
        raise BadInput("Give one source of evidence: --env, --logs, --returns or --split.")
    if files.against and not (files.logs if files.against == LOGGED else settings.task.env):
        raise BadInput("Give --against FILE with --env, or --against logged with --logs.")
    if not (files.against or files.split):
        if files.margin_given or settings.requirements.held_metrics:
            raise BadInput("A margin, or a limit on a metric's change, needs a comparison: --against or --split.")
        if settings.gate.floor is None:
            raise BadInput("Give the floor to clear with --floor, or a policy to compare with by --against.")
    if files.policy is None and not (files.returns or files.split):
        raise BadInput("Give the policy to certify, as an ONNX file.")
    if (files.logging_policy or files.fit_logs) and not files.logs:
        raise BadInput("--logging-policy and --fit-logs go with --logs.")
    if files.fit_logs and not (files.logging_policy or files.against):
        raise BadInput("--fit-logs goes with --logging-policy or --against logged.")
    with RolloutPool(settings.terms, settings.gate, Path.cwd()) as pool:
        if settings.task.env:
            pool.start(fresh=True)  # the workers make the simulator while this process does its own imports
        yield _read(settings, files, pool)


def _read(settings: Settings, files: Files, pool: RolloutPool) -> Inquiry:
    from spar.certification.comparing import Asked
    from spar.certification.evidence.shadow import Shadow
    from spar.policy.loading import read_policy

    gate, terms = settings.gate, settings.terms
    spaces = pool.spaces().ordered_for(settings.policy) if terms.task.env else None
    policy = read_policy(files.policy, settings.policy, spaces) if files.policy else None

    def claim(source: str, budget: int | None) -> Claim:
        fixed = {"terms": terms, "floor": gate.floor, "delta": gate.delta, "bound": gate.bound}
        return Claim.checked(digest=policy and policy.digest, source=source, max_episodes=budget, **fixed)

    if terms.task.env:
        other = read_policy(Path(files.against), settings.policy, spaces) if files.against else None
        shadow, own = Shadow(pool, gate.screening_steps), claim("shadow", settings.episode_budget("shadow"))
        return Inquiry(shadow, policy, own, other, other and Asked(gate.epsilon, other.digest))

    from spar.certification.evidence import logged, returns, split_table, tables

    if files.split:
        own = claim("split", gate.max_episodes)
        table = split_table.SplitTable(files.split, own, Asked(gate.epsilon), files.columns, gate.unit_episodes)
        return Inquiry(table, policy, own)
    if files.returns:
        outcomes = tables.read_returns(files.returns, terms, files.columns)
        budget = gate.max_episodes or (len(outcomes) if gate.bound == "hoeffding" else None)
        return Inquiry(returns.Returns(outcomes), policy, claim("returns", budget))
    assert policy is not None
    assert files.logs is not None
    asked, theirs = claim("off_policy", gate.max_episodes), files.logging_policy
    logger = read_policy(theirs, files.logging_settings, policy.spec.spaces) if theirs else None
    reading = policy.spec, terms, files.columns, bool(settings.policy.inputs)
    steps = tables.read_log(files.logs, *reading)
    earlier = tables.read_log(files.fit_logs, *reading) if files.fit_logs else None
    if files.fit_logs and filecmp.cmp(files.fit_logs, files.logs, shallow=False):
        raise BadInput("The value model must be fitted on other episodes than the evidence.")
    compared = Asked(gate.epsilon, logger.digest if logger else None) if files.against else None
    return Inquiry(logged.Logged(policy, asked, steps, logger, earlier, compared), policy, asked)
