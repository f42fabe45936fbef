"""What the server counts, and its form for Prometheus. Each worker adds to its own row of shared memory."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate, count
from typing import Any

from spar.policy_server.engine.counters import MEANINGS

_SECONDS, _FIRST_STATUS = len(MEANINGS), len(MEANINGS) + 1
_STATUSES = (200, 400, 401, 403, 404, 409, 413, 415, 422, 429, 503)
_AT_STATUS = {status: at for at, status in enumerate(_STATUSES, _FIRST_STATUS)}
_BOUNDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, float("inf"))
_FIRST_BOUND = _FIRST_STATUS + len(_STATUSES)


class Metrics:
    def __init__(self, own: "memoryview[float]", everyone: "memoryview[float]") -> None:
        self.counts, self._everyone = own, everyone

    def answered(self, status: int, seconds: float) -> None:
        counts = self.counts
        counts[_AT_STATUS[status]] += 1
        counts[_FIRST_BOUND + bisect_left(_BOUNDS, seconds)] += 1
        counts[_SECONDS] += seconds

    def total(self, which: int) -> float:
        return sum(self._everyone[which :: len(self.counts)])

    def families(self, version: int, following: bool) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

        yield GaugeMetricFamily("spar_served_version", "The version that new episodes get.", version)
        yield GaugeMetricFamily("spar_following", "1 if it can read the ledger and load its version.", following)
        for which, (name, meaning) in enumerate(MEANINGS.items()):
            yield CounterMetricFamily(name, meaning, self.total(which))
        requests = CounterMetricFamily("spar_requests", "POST requests, by status.", labels=["status"])
        for status, at in _AT_STATUS.items():
            requests.add_metric([str(status)], self.total(at))
        yield requests
        labels = [*map(str, _BOUNDS[:-1]), "+Inf"]
        buckets = list(zip(labels, accumulate(map(self.total, count(_FIRST_BOUND))), strict=False))
        yield HistogramMetricFamily("spar_request_seconds", "Time to answer a POST.", buckets, self.total(_SECONDS))
