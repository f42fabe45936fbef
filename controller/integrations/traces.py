"""One trace for each candidate, from its submission to its switch, built from the audit log.

Span ids derive from the ledger, so a trace stays complete across processes and restarts.
"""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

from spar.controller.background import Cursor, moment
from spar.errors import Unavailable
from spar.ledger import OPEN, Ledger, Stage, Version
from spar.ledger.audit import written
from spar.ledger.records import Event
from spar.system import telemetry
from spar.workspace import Workspace


def start(workspace: Workspace) -> Callable[[], None] | None:
    if not (exporters := telemetry.exporters("traces")):
        return None
    from opentelemetry.sdk.trace.export import SpanExportResult

    cursor, resource = Cursor(workspace.ledger, "traces"), telemetry.resource("control")

    def send() -> None:
        for event in cursor.unsent():
            spans = list(_spans(event, workspace.ledger, resource))
            if spans and any(exporter.export(spans) is not SpanExportResult.SUCCESS for exporter in exporters):
                raise Unavailable("the exporter failed")

    return send


def _spans(event: Event, ledger: Ledger, resource: Any) -> Iterator[Any]:
    """Yields a span for each stage that this event ended, and the candidate's root span after its last stage."""
    from opentelemetry.sdk.trace import ReadableSpan
    from opentelemetry.sdk.util.instrumentation import InstrumentationScope
    from opentelemetry.trace import SpanContext, TraceFlags

    identity = ledger.state().head.workspace

    def context(candidate: int, *names: object) -> SpanContext:
        trace, span = (hashlib.sha256(repr((identity, candidate, *key)).encode()).digest() for key in ((), names))
        return SpanContext(int.from_bytes(trace[:16]), int.from_bytes(span[16:24]), False, TraceFlags(1))

    def span(name: str, row: Version, own: SpanContext, parent: SpanContext | None, began: Event) -> Any:
        facts = row.model_dump(include={"digest", "lower_bound", "floor"}) | {"version": row.number}
        facts |= {"outcome": row.state.value, "actor": event["actor"], "reason": event["reason"]}
        return ReadableSpan(
            name,
            own,
            parent,
            resource,
            {f"spar.{key}": value for key, value in facts.items() if value is not None},
            start_time=int(moment(began) * 1e9),
            end_time=int(moment(event) * 1e9),
            instrumentation_scope=InstrumentationScope("spar"),
        )

    for row in written(event):
        number, candidate = row.number, row.rung_of or row.number
        history = [
            (earlier, past.state)
            for earlier in ledger.events(version=number)
            for past in written(earlier)
            if past.number == number and earlier["id"] < event["id"]
        ]
        if not history or (stage := history[-1][1]) not in OPEN:
            continue
        root = context(candidate)
        yield span(stage.value, row, context(candidate, number, event["id"]), root, history[-1][0])
        if row.state == Stage.DEPLOYED:
            yield span("switch", row, context(candidate, "switch", event["id"]), root, event)
        if row.state not in OPEN and number == candidate and all(past in OPEN for _, past in history):
            yield span("candidate", row, root, None, history[0][0])
