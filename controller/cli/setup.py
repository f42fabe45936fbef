"""Commands that make a workspace, or look at what goes into one."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from spar.controller import terminal
from spar.controller.cli import options
from spar.controller.cli.call import Call, commands, stop_on_signals

app = typer.Typer()
command = commands(app, "as_json")


@command
def demo(
    call: Call,
    folder: Annotated[Path | None, Option("--dir", help="Keep the workspace in this folder.")] = None,
    seed: Annotated[int, Option(min=0, help="Varies the run.")] = 0,
    seconds: Annotated[int, Option(min=1, help="The longest that it may learn.")] = 200,
    promotions: Annotated[int | None, Option(min=1, help="Stop learning after this many.")] = None,
) -> None:
    """Watch a live Hopper policy get better, with every switch certified."""
    from spar.controller.demo import run_demo

    report, lines = run_demo(folder, seed, seconds, promotions)
    call.tell(report, *lines)


@app.command("init")
@dataclass
class Init(options.TaskOptions):
    """Make a workspace. Unless a floor is declared, calibrate one. A spar.toml that is already there is used."""

    policy: Annotated[Path | None, Option(help="An ONNX policy, to be version 1.")] = None
    dataset: Annotated[Path | None, Option(help="A data set. With no policy, one is pretrained on it.")] = None
    folder: options.Dir = options.HERE

    def __post_init__(self) -> None:
        from spar.controller.operator import status
        from spar.controller.workspace.init import create_workspace, first_settings

        stop_on_signals()
        folder, columns = self.folder.resolve(), options.column_mapping(self.column)
        settings = first_settings(folder, options.as_settings(vars(self)), self.dataset, columns)
        report = status.status(create_workspace(folder, settings, self.policy))
        lines = [f"Made a workspace in {folder}. Its settings are in spar.toml, and `spar up` starts it.", ""]
        if limits := settings.task.return_range:
            lines.append(f"Returns   from {limits[0]:g} to {limits[1]:g}. {settings.task.range_reasoning}")
        Call(as_json=self.as_json).tell(report, *lines, *status.lines_of(report))


@command
def inspect(
    call: Call,
    path: Annotated[Path, Argument(metavar="FILE", help="An ONNX policy, a data set, or a table of returns.")],
    env: options.Env = None,
    horizon: options.Horizon = None,
    column: options.Column = None,
    output: options.Output = None,
) -> None:
    """Show what spar makes of a policy or a data set, and what it leaves out. With --env, check that it fits."""
    from spar.controller import inspection
    from spar.settings import Settings

    settings = Settings.layered({"task": {"env": env, "horizon": horizon}, "policy": {"output": output}})
    report = inspection.inspect(path, settings, options.column_mapping(column))
    facts = [(name, value) for name, value in report.items() if name != "notes" and value not in (None, [], {})]
    facts += [("note", note) for note in report["notes"]]
    call.tell(report, *(f"{name.replace('_', ' ').capitalize():<20} {_text(value)}" for name, value in facts))


def _text(value: object) -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return terminal.number(value)
        case list():
            return ", ".join(map(str, value))
        case dict():
            return ", ".join(f"{source} from {target}" for source, target in value.items())
    return str(value)
