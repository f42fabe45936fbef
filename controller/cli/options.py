"""Options that several commands share."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from spar.errors import BadInput

HERE, _SECTIONS = Path(), ("task", "gate", "policy", "requirements")
EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 3}

Dir = Annotated[Path, Option("--dir", envvar="SPAR_DIR", help="The workspace.")]
Controller = Annotated[
    str | None,
    Option(metavar="URL", envvar="SPAR_CONTROLLER", help="Ask this controller, with the token in SPAR_TOKEN."),
]
Json = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]
Reason = Annotated[str, Option(help="Why, for the audit log.")]
VersionNumber = Annotated[int, Argument(metavar="VERSION")]
Port = Annotated[int | None, Option(min=1, max=65535, help="The server's port. [default: server.port, 8000]")]
Env = Annotated[str | None, Option(metavar="ID|module:factory", help="The simulator.")]
Horizon = Annotated[int | None, Option(help="Steps that count towards a return.")]
Pair = tuple[float, float] | None
Output = Annotated[str | None, Option(help="The graph's output that holds the action, if it has several.")]
Column = Annotated[
    list[str] | None,
    Option(metavar="ROLE=NAME", help="A table's own name for a column, such as observation=x,y,speed_*. Repeatable."),
]
Exploration = Annotated[str | None, Option(metavar="KIND:SCALE", help="gaussian:0.1, epsilon_greedy:0.05, softmax:1…")]
Margin = Annotated[str | None, Option(metavar="X|X%", help="How much worse it may be. [default: gate.epsilon, 5%]")]


@dataclass
class TaskOptions:
    """The options that describe a task. A command that has them is a subclass, which Typer runs by building it."""

    env: Env = None
    column: Column = None
    floor: Annotated[float | None, Option(help="The mean return that a candidate must be shown to reach.")] = None
    return_range: Annotated[
        Pair,
        Option(metavar="LO HI", help="The least and most that an episode can return. Well-known tasks have presets."),
    ] = None
    reward_range: Annotated[Pair, Option(metavar="LO HI", help="The least and most that a step can earn.")] = None
    horizon: Horizon = None
    gamma: Annotated[float | None, Option(help="The discount of a return. [default: 1]")] = None
    delta: Annotated[float | None, Option(help="The risk of a false pass. [default: 0.05]")] = None
    exploration: Exploration = None
    output: Output = None
    as_json: Json = False


def column_mapping(pairs: list[str] | None) -> dict[str, str]:
    if any("=" not in pair for pair in pairs or ()):
        raise BadInput("Give each --column as ROLE=NAME, such as reward=click.")
    return {role.strip(): name for role, _, name in (pair.partition("=") for pair in pairs or ())}


def exploration_settings(text: str | None) -> dict[str, Any]:
    if text is None:
        return {}
    kind, _, scale = text.replace("-", "_", text.startswith("epsilon-")).partition(":")
    if kind != "none" and not scale:
        raise BadInput("Give exploration as KIND:SCALE, such as gaussian:0.1.")
    return {"exploration": kind} | ({"exploration_scale": scale} if scale else {})


def margin_setting(text: str | None) -> float | str | None:
    from spar.settings import parsed_margin

    return None if text is None else parsed_margin(text)


def metric_settings(texts: list[str] | None) -> dict[str, Any] | None:
    try:
        return tomllib.loads("\n".join(texts)) if texts else None
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"Give each --metric as 'torque={{range=[0, 500], max_mean=120}}': {error}") from None


def as_settings(given: Mapping[str, Any]) -> dict[str, dict[str, object]]:
    """A command's options, each in the section that has a setting of its name."""
    from spar.settings import Settings

    given = {**given, **exploration_settings(given["exploration"])}
    sections = {name: type(section).model_fields for name, section in Settings().sections() if name in _SECTIONS}
    return {name: {key: given[key] for key in keys if key in given} for name, keys in sections.items()}
