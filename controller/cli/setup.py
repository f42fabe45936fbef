"""Commands that make a workspace, or look at what goes into one."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from spar.controller import terminal
from spar.controller.cli import options
from spar.controller.cli.run import stop_on_signals

app = typer.Typer()
_OF_THIS_MACHINE = ("server", "operator", "registry", "storage")


@app.command()
def demo(
    folder: Annotated[Path | None, Option("--dir", help="Keep the workspace in this folder.")] = None,
    seed: Annotated[int, Option(min=0, help="Varies the run.")] = 0,
    seconds: Annotated[int, Option(min=1, help="The longest that it may learn.")] = 200,
    promotions: Annotated[int | None, Option(min=1, help="Stop learning after this many.")] = None,
    as_json: options.Json = False,
) -> None:
    """Watch a live Hopper policy get better, with every switch certified."""
    from spar.controller.demo import run_demo

    stop_on_signals()
    run_demo(folder, seed, seconds, promotions, as_json)


@app.command()
def init(
    policy: Annotated[Path | None, Option(help="An ONNX policy, to be version 1.")] = None,
    dataset: Annotated[Path | None, Option(help="A data set. With no policy, one is pretrained on it.")] = None,
    column: options.Column = None,
    env: options.Env = None,
    floor: options.Floor = None,
    return_range: options.ReturnRange = None,
    reward_range: options.RewardRange = None,
    horizon: options.Horizon = None,
    gamma: options.Gamma = None,
    delta: options.Delta = None,
    exploration: options.Exploration = None,
    output: options.Output = None,
    folder: options.Dir = options.HERE,
    as_json: options.Json = False,
) -> None:
    """Make a workspace. Unless a floor is declared, calibrate one. A spar.toml that is already there is used."""
    given = dict(locals())
    from spar.controller.operator import status
    from spar.controller.workspace.init import create_workspace
    from spar.settings import Settings, from_environment, from_file
    from spar.settings_file import SETTINGS_FILE

    stop_on_signals()
    folder, dataset = folder.resolve(), dataset and dataset.resolve()
    if dataset and dataset.is_relative_to(folder):
        dataset = dataset.relative_to(folder)
    flags = options.as_settings(given)
    flags["training"] = {"dataset": dataset, "columns": options.column_mapping(column) or None}
    # What shapes the floor is written down. Addresses and secrets stay in the environment.
    lasting = {name: section for name, section in from_environment().items() if name not in _OF_THIS_MACHINE}
    own = folder / SETTINGS_FILE
    settings = Settings.layered(from_file(own) if own.exists() else {}, lasting, flags)
    settings = settings.replace(task=settings.task.with_preset())
    report = status.status(create_workspace(folder, settings, policy))
    if as_json:
        return terminal.emit(report)
    terminal.say(f"Made a workspace in {folder}. Its settings are in spar.toml, and `spar up` starts it.", "")
    if limits := settings.task.return_range:
        terminal.say(f"Returns   from {limits[0]:g} to {limits[1]:g}. {settings.task.range_reasoning}")
    return status.show(report)


@app.command()
def inspect(
    path: Annotated[Path, Argument(metavar="FILE", help="An ONNX policy, a data set, or a table of returns.")],
    env: options.Env = None,
    horizon: options.Horizon = None,
    column: options.Column = None,
    output: options.Output = None,
    as_json: options.Json = False,
) -> None:
    """Show what spar makes of a policy or a data set, and what it leaves out. With --env, check that it fits."""
    from spar.controller.cli import inspection
    from spar.settings import Settings

    settings = Settings.layered({"task": {"env": env, "horizon": horizon}, "policy": {"output": output}})
    report = inspection.inspect(path, settings, options.column_mapping(column))
    terminal.emit(report) if as_json else inspection.show(report)
