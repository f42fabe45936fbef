"""OpenTelemetry, set up by the standard `OTEL_*` variables. With none, nothing is imported and nothing is sent."""

import logging
import os
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any, Literal

from spar.background import repeating
from spar.errors import BadInput

log = logging.getLogger(__name__)
Signal = Literal["traces", "metrics", "logs"]
Families = Callable[[], Iterable[Any]]
"""Gives metrics as `prometheus_client` holds them."""


def exporter(signal: Signal) -> Any:
    """None unless the variables ask for one."""

    def otlp(name: str) -> str | None:
        return os.getenv(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}") or os.getenv(f"OTEL_EXPORTER_OTLP_{name}")

    name = os.getenv(f"OTEL_{signal.upper()}_EXPORTER") or ("otlp" if otlp("ENDPOINT") else "none")
    if name == "none" or os.getenv("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    from importlib.metadata import entry_points

    if name == "otlp":
        name = "otlp_proto_grpc" if otlp("PROTOCOL") == "grpc" else "otlp_proto_http"
    for found in entry_points(group=f"opentelemetry_{signal}_exporter", name=name):
        return found.load()()
    raise BadInput(f"The OTEL_ variables ask for the {signal} exporter {name}, which is not installed.")


def resource(role: str) -> Any:
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource

    ours = {"service.name": "spar", "service.instance.id": f"{os.uname().nodename}-{os.getpid()}", "spar.role": role}
    return Resource.create(ours).merge(OTELResourceDetector().detect())


def log_handlers(role: str) -> list[logging.Handler]:
    if (target := exporter("logs")) is None:
        return []
    from opentelemetry._logs import SeverityNumber
    from opentelemetry.sdk._logs import LoggerProvider
    from opentelemetry.sdk._logs.export import BatchLogRecordProcessor

    provider = LoggerProvider(resource(role))
    provider.add_log_record_processor(BatchLogRecordProcessor(target))

    class Exporting(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            provider.get_logger(record.name).emit(
                timestamp=int(record.created * 1e9),
                severity_text=record.levelname,
                severity_number=SeverityNumber(min(max(4 * (record.levelno // 10) + 1, 1), 21)),
                body=record.getMessage(),
                attributes=getattr(record, "fields", None),
            )

    return [Exporting()]


def prometheus_text(families: Families) -> bytes:
    from types import SimpleNamespace

    from prometheus_client import generate_latest

    return generate_latest(SimpleNamespace(collect=families))


def exporting_metrics(role: str, families: Families) -> AbstractContextManager[None]:
    """Push what `/metrics` shows, at intervals and on leaving."""
    if (target := exporter("metrics")) is None:
        return nullcontext()
    from opentelemetry.sdk.metrics.export import MetricsData, ResourceMetrics, ScopeMetrics
    from opentelemetry.sdk.util.instrumentation import InstrumentationScope

    source, began = resource(role), time.time_ns()

    def push() -> None:
        try:
            metrics = [_as_otlp(family, began) for family in families() if family.samples]
            scoped = ScopeMetrics(InstrumentationScope("spar"), metrics, "")
            target.export(MetricsData([ResourceMetrics(source, [scoped], "")]))
        except Exception as error:
            log.warning("Metrics were not exported: %s", error)

    return repeating(push, float(os.getenv("OTEL_METRIC_EXPORT_INTERVAL") or 60_000) / 1000, patience=3)


def _as_otlp(family: Any, began: int) -> Any:
    from opentelemetry.sdk.metrics import export

    now, cumulative = time.time_ns(), export.AggregationTemporality.CUMULATIVE
    data: Any
    if family.type == "histogram":
        *buckets, count, total = family.samples
        counts = [int(upper - lower) for lower, upper in pairwise([0, *(bucket.value for bucket in buckets)])]
        bounds, unknown = [float(bucket.labels["le"]) for bucket in buckets[:-1]], [None, None]
        fields: list[Any] = [{}, began, now, int(count.value), total.value, counts, bounds, *unknown]
        data = export.Histogram([export.HistogramDataPoint(*fields)], cumulative)
    else:
        points = [export.NumberDataPoint(sample.labels, began, now, float(sample.value)) for sample in family.samples]
        data = export.Sum(points, cumulative, True) if family.type == "counter" else export.Gauge(points)
    return export.Metric(family.name, family.documentation, "", data)
