"""`/metrics`, in Prometheus's format."""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from runrig import __version__
from runrig._internal.base.histogram import Histogram
from runrig._internal.net.http_server.messages import HttpRequest, HttpResponse
from runrig._internal.resources.use import UseSum
from runrig._internal.server.api.loop_lag import LoopLagMeter
from runrig._internal.store.committer import Committer

if TYPE_CHECKING:
    from prometheus_client.core import Metric

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Labels = dict[str, str]
Values = float | Iterable[tuple[Labels, float]]


class Family(NamedTuple):
    """One metric at one moment. Each sample is a suffix for the name, its labels and a value."""

    name: str
    kind: Literal["gauge", "counter", "histogram"]
    help: str
    samples: list[tuple[str, Labels, float]]


def gauge(name: str, help: str, values: Values) -> Family:
    return Family(name, "gauge", help, _samples("", values))


def counter(name: str, help: str, values: Values) -> Family:
    return Family(name, "counter", help, _samples("_total", values))


def histogram(name: str, help: str, observed: Histogram) -> Family:
    bounds = [*map(str, observed.bounds), "+Inf"]
    buckets = by("le", dict(zip(bounds, itertools.accumulate(observed.counts), strict=True)))
    totals = _samples("_sum", observed.seconds) + _samples("_count", sum(observed.counts))
    return Family(name, "histogram", help, _samples("_bucket", buckets) + totals)


def by(label: str, values: Mapping[str, float]) -> list[tuple[Labels, float]]:
    """Return one labelled value for each key."""
    return [({label: key}, value) for key, value in values.items()]


def _samples(suffix: str, values: Values) -> list[tuple[str, Labels, float]]:
    pairs = [({}, values)] if isinstance(values, int | float) else values
    return [(suffix, labels, value) for labels, value in pairs]


def use_families(prefix: str, sums: Sequence[tuple[Labels, UseSum]]) -> Iterator[Family]:
    """Yield what the tasks under each set of labels really use."""
    yield gauge(
        f"{prefix}use",
        "What tasks really use; gpus are busy ones, and mem and gpu_mem are in MiB.",
        [
            ({**labels, "resource": name}, amount)
            for labels, use in sums
            for name, amount in use.amounts.items()
        ],
    )
    yield gauge(
        f"{prefix}gpu_utilization_ratio",
        "The mean utilization of the GPUs that tasks hold, from 0 to 1.",
        [
            (labels, use.gpu_utilization / 100)
            for labels, use in sums
            if use.gpu_utilization is not None
        ],
    )


def store_families(committer: Committer) -> Iterator[Family]:
    yield histogram("store_commit_seconds", "Time to make a write durable.", committer.durations)
    yield counter("store_commit_failures", "Writes that the store refused.", committer.failures)


class Exporter:
    """The handler of `/metrics`. A server adds its own metrics to `sources`."""

    def __init__(self, meter: LoopLagMeter) -> None:
        self._meter = meter
        self.sources: list[Callable[[], Iterable[Family]]] = [self._own]

    async def __call__(self, request: HttpRequest) -> HttpResponse:
        request.caller.require("get_endpoints", "/metrics/snapshot")  # They show the same.
        families = [family for source in self.sources for family in source()]
        return HttpResponse(
            200, await asyncio.to_thread(_Collector(families).encode), _CONTENT_TYPE
        )

    def _own(self) -> Iterator[Family]:
        meter = self._meter
        yield gauge("build_info", "The release that is running.", by("version", {__version__: 1}))
        yield gauge(
            "event_loop_worst_pause_seconds", "The longest pause since the start.", meter.worst
        )
        yield histogram("event_loop_pause_seconds", "How late a frequent timer is.", meter.pauses)


class _Collector(NamedTuple):
    """Hands families to prometheus_client.

    That takes 80 ms to import, so the import waits for the first scrape, and is in a thread.
    """

    families: list[Family]

    def encode(self) -> bytes:
        from prometheus_client import generate_latest

        return generate_latest(self)

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client import PROCESS_COLLECTOR, Metric

        yield from PROCESS_COLLECTOR.collect()
        for family in self.families:
            metric = Metric(f"runrig_{family.name}", family.help, family.kind)
            for suffix, labels, value in family.samples:
                metric.add_sample(metric.name + suffix, labels, value)
            yield metric
