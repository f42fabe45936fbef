"""Sending operator alerts to a webhook, in order and at least once."""

import hmac
import json
import time
from collections.abc import Callable

from spar.controller.background import Cursor
from spar.controller.operator.remote import request
from spar.errors import Unavailable
from spar.ledger import Stage
from spar.ledger.audit import written
from spar.ledger.records import Event
from spar.workspace import Workspace

_SENT_KINDS = (
    "returns_dropped",
    "world_changed",
    "promoted",
    "rolled_back",
    "halted",
    "rewards_missing",
    "rewards_too_late",
    "registry_drift",
    "range_breached",
)
_FIELDS = ("id", "time", "version", "deployed", "actor", "reason")


def start(workspace: Workspace) -> Callable[[], None] | None:
    url, secret = workspace.settings.operator.webhook, workspace.settings.operator.webhook_secret
    if url is None or secret is None:
        return None
    cursor, identity = Cursor(workspace.ledger, "webhook"), workspace.ledger.state().head.workspace

    def send() -> None:
        for event in cursor.unsent():
            if kind := _kind(event, workspace):
                facts = {name: value for name, value in event.items() if name in _FIELDS}
                for row in (row for row in written(event) if row.number == event["version"]):
                    facts |= row.model_dump(include={"lift", "lift_lower_bound", "margin", "per_unit"})
                body = json.dumps({"type": kind, "workspace": identity} | facts)
                now = int(time.time())
                signature = hmac.new(secret.get_secret_value().encode(), f"{now}.{body}".encode(), "sha256")
                headers = {"content-type": "application/json", "spar-signature": f"t={now},v1={signature.hexdigest()}"}
                response = request("POST", url.get_secret_value(), headers, body.encode(), seconds=10)
                if not response.is_success:
                    raise Unavailable(f"it answered {response.status_code}")

    return send


def _kind(event: Event, workspace: Workspace) -> str | None:
    if event["kind"] in _SENT_KINDS:
        return str(event["kind"])
    waits = any(row.state is Stage.AWAITING_APPROVAL and not row.rung_of for row in written(event))
    return "awaiting_approval" if waits and workspace.settings.promotion.approval == "operator" else None
