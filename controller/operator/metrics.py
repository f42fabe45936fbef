"""The workspace's state as metrics. Every controller, active or not, gives the same."""

from collections.abc import Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from spar.controller.operator import sight
from spar.controller.operator.status import status
from spar.workspace import Workspace


def families(workspace: Workspace) -> Iterator[Any]:
    report = status(workspace.reloaded())
    monitor, states = report["monitor"] or {}, [candidate["state"] for candidate in report["candidates"]]
    gauges = {
        "deployed_version": ("The ledger's incumbent.", report["deployed"]["version"]),
        "floor": ("The mean return that a candidate must be shown to reach.", report["floor"]),
        "risk_left": ("What is left of delta.", report["risk"]["left"]),
        "paused": ("1 while promotion is paused.", report["paused"]),
        "fallback_share": ("The fallback's share of episodes after a drop.", (report["split"] or {}).get("share", 0)),
        "standing_alerts": ("A floor or requirements that the incumbent is missing.", len(monitor.get("notices", ()))),
        "halted": ("1 after an alarm that no rollback answered.", report["halt"] is not None),
        "controller_active": ("1 while some controller holds the lease.", "controller" in report["running"]),
        "awaiting_approval": ("Candidates that have passed.", states.count("awaiting_approval")),
        "troubles": ("Background tasks that are failing, such as keeping MLflow in step.", len(report["troubles"])),
        "breaches": ("Episodes outside a declared range, which stop every promotion.", len(report["breaches"])),
        "live_return": ("The incumbent's recent mean return.", monitor.get("mean")),
        "monitor_suspicion": ("How near an alarm is, from 0 to 1.", monitor.get("suspicion")),
        "missing_rewards": ("Live episodes that lack a reward or an end.", monitor.get("missing_rewards", 0)),
    }
    if join := report["join"]:
        gauges |= {
            "join_lag_seconds": ("How far the table of episodes is behind the log.", join["lag_seconds"]),
            "last_episode_age_seconds": ("The time since an episode became final.", join["last_episode_age_seconds"]),
            "rewards_missing_share": ("Recent steps whose reward is unknown.", join["missing_share"]),
            "rewards_too_late_share": ("Recent rewards that came after their window.", join["too_late_share"]),
            "rewards_unmatched_share": ("Recent rewards that fit no known episode or step.", join["unmatched_share"]),
            "episodes_abandoned_share": ("Recent episodes that were abandoned or cut short.", join["abandoned_share"]),
            "episodes_ambiguous_share": ("Recent episodes whose rewards could be another's.", join["ambiguous_share"]),
        }
        for name, meaning in sight.TOTALS.items():
            yield CounterMetricFamily(f"spar_join_{name}", meaning, join["totals"][name])
    for name, (meaning, value) in gauges.items():
        if value is not None:
            yield GaugeMetricFamily(f"spar_{name}", meaning, float(value))
    yield CounterMetricFamily("spar_alarms", "Alarms of the live monitor.", report["alarms"])
