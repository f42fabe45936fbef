"""Spans for a sample of requests."""

import os
import random
import time
from typing import Any

from spar.ledger.access import Headers
from spar.system import telemetry

DEFAULT_SHARE = 0.001


class Tracing:
    def __init__(self, exporters: list[Any]) -> None:
        from opentelemetry import propagate, trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        self._provider = TracerProvider(resource=telemetry.resource("serve"))
        for exporter in exporters:
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer, self._trace, self._extract = self._provider.get_tracer("spar"), trace, propagate.extract
        # Asking the SDK's sampler takes a third as long as a request, so by default few requests get that far.
        self._share = 1 if os.getenv("OTEL_TRACES_SAMPLER") else DEFAULT_SHARE

    def answered(self, route: str, headers: Headers, status: int, seconds: float) -> None:
        if b"traceparent" in headers or random.random() < self._share:
            carrier = {name.decode("latin-1"): value.decode("latin-1") for name, value in headers.items()}
            now, context, kind = time.time_ns(), self._extract(carrier), self._trace.SpanKind.SERVER
            span = self._tracer.start_span(f"POST {route}".strip(), context, kind, start_time=now - int(seconds * 1e9))
            span.set_attributes({"http.request.method": "POST", "http.route": route})
            span.set_attribute("http.response.status_code", status)
            if status >= 500:
                span.set_status(self._trace.StatusCode.ERROR)
            span.end(now)

    def close(self) -> None:
        self._provider.shutdown()
