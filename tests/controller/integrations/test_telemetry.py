import json
import re
import subprocess

import httpx
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from spar.controller import actions
from spar.system import telemetry
from tests import rig, services, tasks

SIGNALS = {
    "traces": (ExportTraceServiceRequest, "resource_spans", "scope_spans", "spans"),
    "metrics": (ExportMetricsServiceRequest, "resource_metrics", "scope_metrics", "metrics"),
    "logs": (ExportLogsServiceRequest, "resource_logs", "scope_logs", "log_records"),
}


def received(collector, signal):
    message, *levels = SIGNALS[signal]
    items = [message.FromString(body) for path, _, body in collector.taken if path == f"/v1/{signal}"]
    for level in levels:
        items = [inner for item in items for inner in getattr(item, level)]
    return items


def test_nothing_is_exported_unless_the_variables_ask(monkeypatch):
    assert [telemetry.exporters(signal) for signal in SIGNALS] == [[]] * 3
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv("OTEL_LOGS_EXPORTER", "none")
    assert [bool(telemetry.exporters(signal)) for signal in SIGNALS] == [True, True, False]
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    assert [telemetry.exporters(signal) for signal in SIGNALS] == [[]] * 3


def test_traces_metrics_and_logs_reach_a_collector(workspace, monkeypatch, tmp_path):
    with services.receiver() as collector, (tmp_path / "log").open("w") as log, httpx.Client(trust_env=False) as http:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        monkeypatch.setenv("OTEL_SERVICE_NAME", "hopper-fleet")
        monkeypatch.setenv("SPAR_LOG_FORMAT", "json")
        with rig.serving(workspace.folder) as (_, url), rig.controlling(workspace.folder, stderr=log) as (_, page):
            for trace, sampled in (("a" * 32, "01"), ("b" * 32, "00")):
                parent = {"traceparent": f"00-{trace}-{'c' * 16}-{sampled}"}
                http.post(f"{url}/v1/act", json={"observation": [0]}, headers=parent).raise_for_status()
            rig.offer(workspace, tasks.linear(0.9))
            rig.eventually(lambda: rig.version(workspace, 2).verdict)
            actions.approve(workspace, 2, None, "", "test")
            rig.eventually(lambda: "promoted" in (tmp_path / "log").read_text())
            scraped = http.get(f"{url}/metrics").text + http.get(f"{page}/metrics").text

    spans = {span.name: span for span in received(collector, "traces")}
    request, root = spans.pop("POST /v1/act"), spans.pop("candidate")
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == ("a" * 32, "c" * 16)
    assert list(spans) == ["screening", "certifying", "awaiting_approval", "switch"]
    assert {(span.trace_id, span.parent_span_id) for span in spans.values()} == {(root.trace_id, root.span_id)}
    assert spans["screening"].start_time_unix_nano == root.start_time_unix_nano < root.end_time_unix_nano

    metrics = {metric.name: metric for metric in received(collector, "metrics")}
    assert metrics["spar_actions"].sum.data_points[0].as_double == 2
    assert sum(metrics["spar_request_seconds"].histogram.data_points[0].bucket_counts) == 2
    assert metrics["spar_deployed_version"].gauge.data_points[0].as_double == 2
    assert "Version 2 promoted" in [record.body.string_value for record in received(collector, "logs")]
    assert all(b"hopper-fleet" in body for *_, body in collector.taken)
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert [line["version"] for line in lines if line.get("kind") == "promoted"] == [2]

    used = set(re.findall(r"spar_\w+", (rig.ROOT / "deploy" / "alerts.yml").read_text()))
    assert used <= set(re.findall(r"^spar_\w+", scraped, re.MULTILINE))


def test_promtool_accepts_the_alert_rules():
    subprocess.run([services.program("promtool"), "check", "rules", "deploy/alerts.yml"], check=True)
