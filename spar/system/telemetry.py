"""OpenTelemetry, set up by the standard `OTEL_*` variables. With none, nothing is imported and nothing is sent."""

import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import pairwise
from typing import Any, Literal

from spar.errors import BadInput, first_line
from spar.system.background import repeating

log = logging.getLogger(__name__)
Signal = Literal["traces", "metrics", "logs"]
Families = Callable[[], Iterable[Any]]
"""Gives metrics as `prometheus_client` holds them."""
_PLUGINS = {"OTEL_PROPAGATORS": "opentelemetry_propagator"} | {
    f"OTEL_PYTHON_{kind.upper()}_PROVIDER": f"opentelemetry_{kind}_provider" for kind in ("tracer", "meter", "logger")
}


@contextmanager
def optional(what: str) -> Iterator[None]:
    """Whatever is wrong with telemetry, spar's own work goes on."""
    try:
        yield
    except Exception as error:
        log.warning("%s is off, because of the OTEL_ variables: %s", what, first_line(error))


def drop_missing_plugins() -> None:
    """Importing OpenTelemetry, as FastAPI does, fails if a variable names a plug-in that is not installed."""
    for variable, group in _PLUGINS.items():
        if variable in os.environ:
            from importlib.metadata import entry_points

            asked = {name.strip().lower() for name in os.environ.pop(variable).split(",")}
            known = asked & (entry_points(group=group).names | ({"none"} if variable == "OTEL_PROPAGATORS" else set()))
            for name in asked - known - {""}:
                log.warning("%s names %s, which is not installed, so that is left out.", variable, name)
            if known:
                os.environ[variable] = ",".join(sorted(known))


def exporters(signal: Signal) -> list[Any]:
    """The exporters that the `OTEL_*` variables ask for. One that cannot be made is left out, with a warning."""

    def otlp(name: str) -> str:
        return os.getenv(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}") or os.getenv(f"OTEL_EXPORTER_OTLP_{name}", "")

    asked = os.getenv(f"OTEL_{signal.upper()}_EXPORTER", "").strip() or ("otlp" if otlp("ENDPOINT") else "")
    names = {name.strip() for name in asked.lower().split(",")} - {"", "none", "prometheus"}  # /metrics is always there
    if not names or os.getenv("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    from importlib.metadata import entry_points

    made = []
    for name in sorted(names):
        if name == "otlp":
            name = "otlp_proto_grpc" if otlp("PROTOCOL").strip().lower() == "grpc" else "otlp_proto_http"
        with optional(f"The {signal} exporter {name}"):
            if not (found := list(entry_points(group=f"opentelemetry_{signal}_exporter", name=name))):
                raise BadInput("it is not installed.")
            made.append(found[0].load()(**{"out": sys.stderr} if name == "console" else {}))
    return made


def resource(role: str) -> Any:
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource

    ours = {"service.name": "spar", "service.instance.id": f"{socket.gethostname()}-{os.getpid()}", "spar.role": role}
    return Resource.create(ours).merge(OTELResourceDetector().detect())


def log_handlers(role: str) -> list[logging.Handler]:
    with optional("The export of logs"):
        return [_log_handler(role, targets)] if (targets := exporters("logs")) else []
    return []


def _log_handler(role: str, targets: list[Any]) -> logging.Handler:
    from opentelemetry._logs import SeverityNumber
    from opentelemetry.sdk._logs import LoggerProvider
    from opentelemetry.sdk._logs.export import BatchLogRecordProcessor

    provider = LoggerProvider(resource(role))
    for target in targets:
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

    return Exporting()


def prometheus_text(families: Families) -> bytes:
    from types import SimpleNamespace

    from prometheus_client import generate_latest

    return generate_latest(SimpleNamespace(collect=families))


def exporting_metrics(role: str, families: Families) -> AbstractContextManager[None]:
    """Push what `/metrics` shows, at intervals and on leaving."""
    with optional("The export of metrics"):
        return _pushing(role, families, targets) if (targets := exporters("metrics")) else nullcontext()
    return nullcontext()


def _pushing(role: str, families: Families, targets: list[Any]) -> AbstractContextManager[None]:
    from opentelemetry.sdk.metrics.export import MetricsData, ResourceMetrics, ScopeMetrics
    from opentelemetry.sdk.util.instrumentation import InstrumentationScope

    source, began = resource(role), time.time_ns()

    def push() -> None:
        try:
            metrics = [_as_otlp(family, began) for family in families() if family.samples]
            scoped = ScopeMetrics(InstrumentationScope("spar"), metrics, "")
            for target in targets:
                target.export(MetricsData([ResourceMetrics(source, [scoped], "")]))
        except Exception as error:
            log.warning("Metrics were not exported: %s", error)

    seconds = float(os.getenv("OTEL_METRIC_EXPORT_INTERVAL") or 60_000) / 1000
    if not 0 < seconds < threading.TIMEOUT_MAX:
        raise BadInput("OTEL_METRIC_EXPORT_INTERVAL must be a positive number of milliseconds.")
    return repeating(push, seconds, patience=3)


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
