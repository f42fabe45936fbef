"""Commands of the gate: certifying, planning, calibrating, and certificates that others can check."""

from contextlib import ExitStack
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from spar.controller import terminal
from spar.controller.cli import options, verdicts
from spar.controller.cli.run import stop_on_signals
from spar.errors import BadInput, Refused

if TYPE_CHECKING:
    from spar.certification.evidence.inquiries import Inquiry
    from spar.certification.plan import Pilot
    from spar.policy.spec import Policy
    from spar.settings import Settings

app = typer.Typer()


class BoundName(StrEnum):
    betting = "betting"
    hoeffding = "hoeffding"


@dataclass
class Question:
    """The options that `certify` and `plan` share. Typer builds each from its options, and that runs it."""

    policy: Annotated[Path | None, Argument(metavar="[POLICY]", help="An ONNX file.")] = None
    env: options.Env = None
    logs: Annotated[Path | None, Option(help="A table of steps that another policy took.")] = None
    returns: Annotated[Path | None, Option(help="A table with a column `return`, in start order.")] = None
    column: options.Column = None
    floor: options.Floor = None
    return_range: options.ReturnRange = None
    reward_range: options.RewardRange = None
    horizon: options.Horizon = None
    gamma: options.Gamma = None
    delta: options.Delta = None
    max_episodes: Annotated[int | None, Option(help="[default: 2,000 in a simulator, and all of a table]")] = None
    bound: Annotated[BoundName | None, Option(help="[default: betting]")] = None
    cvar: Annotated[
        tuple[float, float] | None, Option(metavar="SHARE FLOOR", help="A floor for the worst episodes.")
    ] = None
    bad_event: Annotated[tuple[str, float] | None, Option(metavar="NAME RATE", help="A limit on its rate.")] = None
    context: Annotated[list[str] | None, Option(metavar="NAME=FLOOR", help="A context's floor. Repeatable.")] = None
    exploration: options.Exploration = None
    output: options.Output = None
    settings_file: Annotated[
        Path | None, Option("--settings", help="A spar.toml whose [policy] says how to read the graph.")
    ] = None
    logging_policy: Annotated[
        Path | None, Option(help="The policy behind --logs: allows the doubly robust estimator.")
    ] = None
    logging_exploration: options.Exploration = None
    fit_logs: Annotated[Path | None, Option(help="Other logs, for its value model. [default: the first fifth]")] = None
    workers: Annotated[int | None, Option(help="Simulator processes. [default: one for each core, up to 8]")] = None
    ray_address: Annotated[str | None, Option("--ray", metavar="ADDRESS", help="Run them on a Ray cluster.")] = None
    episode_seconds: Annotated[float | None, Option(help="When a simulator counts as hung. [default: 60]")] = None
    as_json: options.Json = False

    def settings(self, stored: "Settings | None" = None) -> "Settings":
        from spar.settings import Settings, from_file

        share, cvar_floor = self.cvar or (None, None)
        event, rate = self.bad_event or (None, None)
        contexts = self.context and dict(text.rpartition("=")[::2] for text in self.context)
        task = ("env", "return_range", "reward_range", "horizon", "gamma")
        gate = ("floor", "delta", "max_episodes", "bound", "workers", "ray_address", "episode_seconds")
        flags = {
            "task": {name: getattr(self, name) for name in task},
            "gate": {name: getattr(self, name) for name in gate},
            "policy": {"output": self.output} | options.exploration_settings(self.exploration),
            "requirements": {
                "cvar_share": share,
                "cvar_floor": cvar_floor,
                "bad_event": event,
                "bad_event_rate": rate,
                "context_floors": contexts or None,
            },
        }
        mapping = {"policy": from_file(self.settings_file).get("policy", {})} if self.settings_file else {}
        settings = Settings.layered(stored.model_dump() if stored else {}, mapping, flags)
        return settings.replace(task=settings.task.with_preset())

    def inquiry(self, stack: ExitStack, seed: int | None = None) -> "tuple[Inquiry, Policy | None]":
        from spar.certification.simulator.pool import RolloutPool

        if sum(source is not None for source in (self.env, self.logs, self.returns)) != 1:
            raise BadInput("Give one source of evidence: --env, --logs or --returns.")
        if self.floor is None:
            raise BadInput("Give the floor to clear, with --floor.")
        if self.policy is None and self.returns is None:
            raise BadInput("Give the policy to certify, as an ONNX file.")
        if (self.logging_policy and not self.logs) or (self.fit_logs and not self.logging_policy):
            raise BadInput("--fit-logs goes with --logging-policy, and that with --logs.")
        settings = self.settings()
        pool = stack.enter_context(RolloutPool(settings.terms, settings.gate, Path.cwd()))
        if self.env:
            pool.start()  # the workers load while this process does

        from spar.certification.evidence import inquiries, tables
        from spar.claims import Claim
        from spar.policy.loading import read_policy
        from spar.settings import PolicySettings

        spaces = pool.spaces().ordered_for(settings.policy) if self.env else None
        policy = read_policy(self.policy, settings.policy, spaces) if self.policy else None
        columns = options.column_mapping(self.column)
        returns = tables.read_returns(self.returns, settings.terms, columns) if self.returns else None
        budget = settings.gate.episode_budget("shadow") if self.env else self.max_episodes
        claim = Claim.checked(
            digest=policy and policy.digest,
            terms=settings.terms,
            floor=self.floor,
            delta=settings.gate.delta,
            source="shadow" if self.env else "off_policy" if self.logs else "returns",
            bound=settings.gate.bound,
            max_episodes=budget or (len(returns) if returns is not None and self.bound == "hoeffding" else None),
        )
        if returns is not None:
            return inquiries.OnReturns(claim, returns), policy
        assert policy is not None
        if self.logs is None:
            return inquiries.OnSimulator(claim, policy, pool, settings.gate, seed), policy
        theirs = PolicySettings.checked(**options.exploration_settings(self.logging_exploration))
        logging = read_policy(self.logging_policy, theirs, policy.spec.spaces) if self.logging_policy else None
        return inquiries.OnLogs(
            claim, policy, self.logs, logging, self.fit_logs, columns, bool(settings.policy.inputs)
        ), policy


@app.command("certify")
@dataclass
class Certify(Question):
    """Run the gate alone, with no workspace, and exit with its verdict."""

    seed: Annotated[int | None, Option(min=0, help="Fixes the simulator's seeds. [default: fresh ones]")] = None
    out: Annotated[Path | None, Option(help="Write the certificate and its evidence to this folder.")] = None

    def __post_init__(self) -> None:
        stop_on_signals()
        with ExitStack() as stack:
            inquiry, policy = self.inquiry(stack, self.seed)
            from spar.certification import folder

            if self.out:
                folder.require_empty(self.out)
            certificate, evidence = terminal.follow(inquiry.certify(), "Certifying", "episodes")
        if self.out:
            folder.export(self.out, certificate, evidence, policy)
        verdicts.show_certificate(certificate, self.as_json)
        raise typer.Exit(options.EXIT_CODES[certificate.verdict])


@app.command("plan")
@dataclass
class Plan(Question):
    """Say what a verdict is likely to cost, without spending risk.

    With no --env, --logs or --returns, it plans the workspace's next certification: of POLICY, or of a
    candidate like the incumbent.
    """

    folder: options.Dir = options.HERE

    def __post_init__(self) -> None:
        from spar.certification.plan import plan

        stop_on_signals()
        with ExitStack() as stack:
            stack.enter_context(terminal.progress("Drawing a pilot sample", None))
            pilot = self.inquiry(stack)[0].pilot() if self.env or self.logs or self.returns else self._in_workspace()
        verdicts.show_plan(plan(pilot), self.as_json)

    def _in_workspace(self) -> "Pilot":
        from spar.certification.plan import live_pilot, simulated_pilot
        from spar.certification.simulator.pool import RolloutPool
        from spar.controller.candidates import submitting
        from spar.controller.candidates.evaluation import claim_for
        from spar.controller.rules import floors

        workspace = options.workspace_in(self.folder)
        state, stored = workspace.ledger.state(), workspace.settings
        workspace.settings = settings = self.settings(stored)
        policy = workspace.policy(state.head.incumbent)
        if self.policy:
            policy = submitting.read(workspace, str(self.policy))
        floor = floors.current(state, stored).value if self.floor is None else self.floor
        claim = claim_for(state, settings, policy.digest, floor)
        if settings.source != "shadow":
            return live_pilot(claim, policy, workspace)
        with RolloutPool(settings.terms, settings.gate, workspace.folder) as pool:
            return simulated_pilot(claim, policy, pool, settings.gate.screening_steps)


@app.command()
def calibrate(
    floor: Annotated[float | None, Option(help="Declare this floor, and measure nothing.")] = None,
    seconds: Annotated[float | None, Option(min=0.1, help="[default: gate.calibration_seconds, 30]")] = None,
    reason: options.Reason = "",
    folder: options.Dir = options.HERE,
    as_json: options.Json = False,
) -> None:
    """Set a new floor from the incumbent's return. This spends risk, and voids open certificates."""
    from spar.certification.simulator.pool import RolloutPool
    from spar.controller import actions
    from spar.controller.candidates.calibration import calibrate_incumbent
    from spar.controller.operator import status
    from spar.controller.rules import events

    stop_on_signals()
    workspace = options.workspace_in(folder)
    settings, task = workspace.settings, workspace.settings.task
    if floor is not None:
        actions.commit(workspace, events.DeclareFloor(floor, reason), actions.operator())
    else:
        workspace.settings = (
            settings.replace(gate=settings.gate.replace(calibration_seconds=seconds)) if seconds else settings
        )
        mean = dataset.mean_return(task) if (dataset := workspace.dataset()) else None
        with RolloutPool(settings.terms, settings.gate, workspace.folder) as pool:
            counts = calibrate_incumbent(
                workspace, pool, actions.operator(), set_floor=True, dataset_mean=mean, reason=reason
            )
            terminal.follow(counts, "Calibrating the floor", "episodes")
    (terminal.emit if as_json else status.show)(status.status(workspace))


@app.command()
def export(
    version: Annotated[int | None, Argument(metavar="[VERSION]", help="[default: the incumbent]")] = None,
    out: Annotated[Path | None, Option(help="A new folder. [default: version-N]")] = None,
    folder: options.Dir = options.HERE,
    as_json: options.Json = False,
) -> None:
    """Write a version's policy, certificate and evidence to a folder, for `spar verify`."""
    import numpy as np

    from spar.certification.folder import export
    from spar.certification.outcomes import OUTCOME
    from spar.claims import Certificate
    from spar.policy.exported import exploration_of

    workspace = options.workspace_in(folder)
    ledger, state = workspace.ledger, workspace.ledger.state()
    chosen = state.incumbent if version is None else state.version(version)
    if chosen.trial is None or (result := ledger.trial(chosen.trial).result) is None:
        raise Refused(f"Version {chosen.number} has no certificate.")
    out = out or Path(f"version-{chosen.number}")
    policy = workspace.policy(chosen.number)
    export(out, Certificate(**result), np.frombuffer(ledger.evidence(chosen.trial), OUTCOME), policy)
    exploration = exploration_of(policy.spec)
    message = f"Wrote version {chosen.number} ({chosen.state}) to {out}. `spar verify {out}` checks it."
    if exploration != "none":
        message += f" It was certified with the exploration {exploration}, which policy.onnx leaves to you to add."
    facts = {"version": chosen.number, "state": chosen.state, "verdict": chosen.verdict, "exploration": exploration}
    terminal.tell(facts | {"folder": str(out)}, message, as_json)


@app.command()
def verify(
    folder: Annotated[Path, Argument(help="From `spar export` or `spar certify --out`.")], as_json: options.Json = False
) -> None:
    """Recompute a certificate from its folder alone, and exit with the verdict. One that does not match exits 1."""
    from spar.certification.folder import verify

    certificate = verify(folder)
    terminal.note("The policy and the evidence match the certificate, and give the same verdict again.")
    verdicts.show_certificate(certificate, as_json)
    raise typer.Exit(options.EXIT_CODES[certificate.verdict])
