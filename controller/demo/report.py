"""The end of the demo: a table of versions and a plot."""

import json
from datetime import datetime
from pathlib import Path

from matplotlib.figure import Figure

from spar.controller import terminal
from spar.controller.demo.script import MEASURED_EPISODES, Story
from spar.controller.operator import status
from spar.controller.terminal import Report, number


def summary(story: Story, picture: Path, kept: bool) -> tuple[Report, list[str]]:
    state = (ledger := story.workspace.ledger).state()
    start, final = story.measured[1], story.final_return
    _plot(story, picture)
    versions = [status.describe(v) | {"measured": story.measured.get(v.number)} for v in state.versions.values()]
    report = {"deployed": state.head.incumbent, "start_return": start, "final_return": final}
    numbers = "floor", "lower_bound", "measured"
    rows = [(v["version"], v["state"], *(number(v[name]) for name in numbers), v["origin"]) for v in versions]
    keep = f"`spar status --dir {story.workspace.folder}` shows" if kept else "--dir keeps"
    return report | {"versions": versions, "plot": str(picture)}, [
        *("", *terminal.table(["Version", "State", "Floor", "Lower bound", "Measured", "Origin"], rows), ""),
        f"Version {state.head.incumbent} is deployed. It averages {number(final)} on {MEASURED_EPISODES} fresh "
        f"episodes: {final / start:.1f} times the {number(start)} at the start.",
        f"All {ledger.verify()['id']} audit events verify. The plot is {picture}. {keep} the workspace.",
    ]


def _plot(story: Story, path: Path) -> None:
    workspace = story.workspace
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.subplots()
    times, episodes = zip(*((at - story.began, played.total) for at, played in story.live), strict=True)
    axes.plot(times, episodes, ".", color="tab:blue", alpha=0.25, label="Live episodes")

    events = list(workspace.ledger.events())
    moments = [max(datetime.fromisoformat(event["time"]).timestamp() - story.began, 0) for event in events]
    deployed = [story.measured[event["deployed"]] for event in events]
    axes.step([*moments, times[-1]], deployed + deployed[-1:], where="post", color="tab:blue", lw=2.5, label="Deployed")

    lines = workspace.metrics.read_text().splitlines() if workspace.metrics.exists() else []
    rows = [row for row in map(json.loads, lines) if row["learner_return"] is not None]
    learner = [row["time"] - story.began for row in rows], [row["learner_return"] for row in rows]
    axes.plot(*learner, color="tab:orange", lw=1.2, label="Learner (never served)")
    if floor := workspace.ledger.state().floor:
        axes.axhline(floor.value, color="tab:red", ls="--", lw=1.2, label="Floor")
    for event, moment in zip(events, moments, strict=True):
        if event["kind"] == "rolled_back" and event["reason"] == "A drill.":
            point = moment, story.measured[event["deployed"]]
            axes.annotate(
                "rollback drill", point, (-70, -35), textcoords="offset points", arrowprops={"arrowstyle": "->"}
            )
    axes.set(xlabel="Seconds", ylabel="Return on Hopper-v5", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=110)
