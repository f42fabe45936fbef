"""The operator's page and its one-file report. The HTML is rendered here; the script fetches it and posts actions."""

from base64 import b64encode
from collections.abc import Sequence
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from spar.controller.operator.status import standing, watching
from spar.controller.terminal import number, plain
from spar.ledger import OPEN

_HERE = Path(__file__).parent


class Chart(NamedTuple):
    """A line chart. `line` and `level` are percentages of the plot's size, from its top left corner."""

    line: str
    level: float | None
    top: float
    bottom: float


def shell() -> str:
    return _render("page.html", style=_asset("page.css"), script=_asset("page.js"), overview=None)


def board(overview: dict[str, Any], may_act: bool) -> str:
    return _render("board.html", overview=overview, may_act=may_act)


def report(overview: dict[str, Any]) -> str:
    return _render("page.html", style=_asset("page.css"), script=None, overview=overview, may_act=False)


@cache
def policy() -> str:
    """For Content-Security-Policy: nothing runs or loads but the page's own script and style."""
    script, style = (b64encode(sha256(_asset(name).encode()).digest()).decode() for name in ("page.js", "page.css"))
    own = f"script-src 'sha256-{script}'; style-src 'sha256-{style}'"
    return f"default-src 'none'; {own}; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"


def _chart(points: Sequence[Sequence[float]], level: float | None) -> Chart:
    values = [value for _, value in points] + ([] if level is None else [level])
    margin = (max(values) - min(values)) / 10 or 1
    top, bottom, (first, _), (last, _) = max(values) + margin, min(values) - margin, points[0], points[-1]

    def down(value: float) -> float:
        return round(100 * (top - value) / (top - bottom), 2)

    line = " ".join(f"{100 * (at - first) / (last - first or 1):.2f},{down(value)}" for at, value in points)
    return Chart(line, None if level is None else down(level), top, bottom)


def _headline(overview: dict[str, Any]) -> tuple[str, str]:
    """Returns the banner's severity (good, wary or bad) and its text, which states the most urgent fact."""
    version, monitor = overview["deployed"]["version"], overview["monitor"]
    waiting = [c["version"] for c in overview["candidates"] if c["state"] == "awaiting_approval" and not c["rung_of"]]
    if overview["halt"]:
        return "bad", f"Version {version} raised an alarm, and is still serving."
    if "controller" not in overview["running"] or "monitor" in overview["troubles"]:
        return "bad", f"Nothing is watching version {version}."
    if overview.get("split"):
        return "bad", f"The returns of version {version} have dropped. It is being compared with its fallback."
    if monitor and (monitor["suspicion"] or 0) > 0.6:
        return "wary", f"The returns of version {version} are slipping."
    if waiting:
        return "wary", f"No alarm. Version {waiting[-1]} is waiting for your approval."
    if overview["warnings"]:
        return "wary", "No alarm, but there are warnings."
    return "good", "No alarm, and nothing needs you."


@cache
def _asset(name: str) -> str:
    return (_HERE / name).read_text(encoding="utf-8")


@cache
def _templates() -> Environment:
    loader = FileSystemLoader(_HERE)
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    templates.filters |= {"number": number, "plain": plain}
    templates.globals |= {
        "chart": _chart,
        "headline": _headline,
        "watching": watching,
        "standing": standing,
        "policy": policy,
    }
    templates.globals |= {"enumerate": enumerate, "OPEN": OPEN}
    return templates


def _render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)
