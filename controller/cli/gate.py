"""Commands of the gate: certifying, planning, calibrating, and certificates that others can check."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from spar.controller import terminal
from spar.controller.cli import options, verdicts
from spar.controller.cli.call import Call, commands, stop_on_signals

if TYPE_CHECKING:
    from spar.certification.inquiry import Inquiry
    from spar.certification.plan import Plan as Cost
    from spar.claims import Certificate
    from spar.settings import Settings

app = typer.Typer()
command = commands(app, "folder", "as_json")


@dataclass
class Question(options.TaskOptions):
    """The options that `certify` and `plan` share."""

    policy: Annotated[Path | None, Argument(metavar="[POLICY]", help="An ONNX file.")] = None
    logs: Annotated[Path | None, Option(help="A table of steps that another policy took.")] = None
    returns: Annotated[Path | None, Option(help="A table with a column `return`, in start order.")] = None
    split: Annotated[Path | None, Option(help="A table of a split: `candidate`, `share`, `return`, `unit`.")] = None
    against: Annotated[str | None, Option(metavar="FILE|logged", help="The policy that it must be no worse than.")] = (
        None
    )
    margin: options.Margin = None
    unit_episodes: Annotated[int | None, Option(help="How many of a unit's episodes count. [default: all]")] = None
    max_episodes: Annotated[int | None, Option(help="[default: 2,000 in a simulator, and all of a table]")] = None
    bound: Annotated[Literal["betting", "hoeffding"] | None, Option(help="[default: betting]")] = None
    cvar: Annotated[options.Pair, Option(metavar="SHARE FLOOR", help="A floor for the worst episodes.")] = None
    bad_event: Annotated[tuple[str, float] | None, Option(metavar="NAME RATE", help="A limit on its rate.")] = None
    context: Annotated[list[str] | None, Option(metavar="NAME=FLOOR", help="A context's floor. Repeatable.")] = None
    metric: Annotated[
        list[str] | None,
        Option(metavar="NAME={…}", help="As in spar.toml, such as 'collision={max_rate=0.01}'. Repeatable."),
    ] = None
    settings_file: Annotated[Path | None, Option("--settings", help="A spar.toml, for its [policy] section.")] = None
    logging_policy: Annotated[Path | None, Option(help="The policy behind --logs, for doubly robust estimates.")] = None
    logging_exploration: options.Exploration = None
    fit_logs: Annotated[Path | None, Option(help="Other logs, for its value model. [default: the first fifth]")] = None
    workers: Annotated[int | None, Option(help="Simulator processes. [default: one for each core, up to 8]")] = None
    ray_address: Annotated[str | None, Option("--ray", metavar="ADDRESS", help="Run them on a Ray cluster.")] = None
    episode_seconds: Annotated[float | None, Option(help="When a simulator counts as hung. [default: 60]")] = None

    def settings(self, stored: "Settings | None" = None) -> "Settings":
        from spar.settings import Settings, from_file

        contexts = dict(text.rpartition("=")[::2] for text in self.context or ()) or None
        flags = vars(self) | {"context_floors": contexts, "metrics": options.metric_settings(self.metric)}
        flags["epsilon"] = options.margin_setting(self.margin)
        flags |= zip(("cvar_share", "cvar_floor"), self.cvar or (None, None), strict=True)
        flags |= zip(("bad_event", "bad_event_rate"), self.bad_event or (None, None), strict=True)
        mapping = {"policy": from_file(self.settings_file).get("policy", {})} if self.settings_file else {}
        settings = Settings.layered(stored.model_dump() if stored else {}, mapping, options.as_settings(flags))
        return settings.with_preset()

    def inquiry(self) -> "AbstractContextManager[Inquiry]":
        from spar.certification.inquiry import Files, inquiry
        from spar.settings import PolicySettings

        paths = self.policy, self.logs, self.returns, self.logging_policy, self.fit_logs
        logging = PolicySettings.checked(**options.exploration_settings(self.logging_exploration))
        comparison = self.against, self.split, self.margin is not None
        return inquiry(self.settings(), Files(*paths, logging, options.column_mapping(self.column), *comparison))


@app.command("certify")
@dataclass
class Certify(Question):
    """Run the gate alone, with no workspace, and exit with its verdict."""

    seed: Annotated[int | None, Option(min=0, help="Fixes the simulator's seeds. [default: fresh ones]")] = None
    out: Annotated[Path | None, Option(help="Write the certificate and its evidence to this folder.")] = None

    def __post_init__(self) -> None:
        stop_on_signals()
        with self.inquiry() as inquiry:
            from spar.certification import folder

            if self.out:
                folder.require_empty(self.out)
            certificate, evidence = terminal.follow(inquiry.certify(self.seed), "Certifying", "episodes")
        if self.out:
            folder.export(self.out, certificate, evidence, inquiry.policy)
        _exit_with(certificate, Call(as_json=self.as_json))


@app.command("plan")
@dataclass
class Plan(Question):
    """Say what a verdict is likely to cost, without spending risk.

    With no --env, --logs, --returns or --split, it plans the workspace's next certification, from each source
    that is open to it: of POLICY, or of a candidate like the incumbent.
    """

    folder: options.Dir = options.HERE

    def __post_init__(self) -> None:
        stop_on_signals()
        with terminal.progress("Drawing a pilot sample", None):
            cost = self._plan()
        Call(as_json=self.as_json).tell(cost.model_dump(mode="json"), *verdicts.of_plan(cost))

    def _plan(self) -> "Cost":
        if self.env or self.logs or self.returns or self.split:
            with self.inquiry() as inquiry:
                pilot = inquiry.pilot()
            from spar.certification.plan import plan

            return plan(pilot)

        from spar.controller.candidates import planning, submitting

        workspace = Call(self.folder).workspace
        workspace = workspace.with_settings(self.settings(workspace.settings))
        policy = submitting.read(workspace, str(self.policy)) if self.policy else None
        return planning.plan_for(workspace, policy, self.floor)


@command
def calibrate(
    call: Call,
    floor: Annotated[float | None, Option(help="Declare this floor, and measure nothing.")] = None,
    seconds: Annotated[float | None, Option(min=0.1, help="[default: gate.calibration_seconds, 30]")] = None,
    reason: options.Reason = "",
) -> None:
    """Set a new floor from the incumbent's return. This spends risk, and voids open certificates."""
    from spar.controller.candidates.calibration import recalibrate
    from spar.controller.operator import status
    from spar.controller.rules import floors

    if floor is not None:
        call.commit(floors.DeclareFloor(floor, reason))
    else:
        terminal.follow(recalibrate(call.workspace, reason, seconds), "Calibrating the floor", "episodes")
    report = status.status(call.workspace)
    call.tell(report, *status.lines_of(report))


@command
def export(
    call: Call,
    version: Annotated[int | None, Argument(metavar="[VERSION]", help="[default: the incumbent]")] = None,
    out: Annotated[Path | None, Option(help="A new folder. [default: version-N]")] = None,
) -> None:
    """Write a version's policy, certificate and evidence to a folder, for `spar verify`."""
    from spar.controller.candidates.exporting import export_version

    chosen, out, exploration = export_version(call.workspace, version, out)
    message = f"Wrote version {chosen.number} ({chosen.state}) to {out}. `spar verify {out}` checks it."
    if exploration != "none":
        message += f" It was certified with the exploration {exploration}, which policy.onnx leaves to you to add."
    facts = {"version": chosen.number, "state": chosen.state, "verdict": chosen.verdict, "exploration": exploration}
    call.tell(facts | {"folder": str(out)}, message)


@commands(app, "as_json")
def verify(call: Call, folder: Annotated[Path, Argument(help="From `spar export` or `spar certify --out`.")]) -> None:
    """Recompute a certificate from its folder alone, and exit with the verdict. One that does not match exits 1."""
    from spar.certification.folder import verify

    certificate = verify(folder)
    terminal.note("The policy and the evidence match the certificate, and give the same verdict again.")
    _exit_with(certificate, call)


def _exit_with(certificate: "Certificate", call: Call) -> None:
    call.tell(certificate.model_dump(mode="json"), *verdicts.of_certificate(certificate))
    raise typer.Exit(options.EXIT_CODES[certificate.verdict])
