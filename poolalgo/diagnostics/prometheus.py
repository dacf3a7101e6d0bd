"""The stats of every open pool, for prometheus-client."""

from collections.abc import Iterator
from typing import Any

from poolalgo import context
from poolalgo.extras import require

_GAUGES = {
    "in_use": "Bytes in use",
    "peak": "The most bytes that were in use at once",
    "cached": "Idle bytes in the per-stream cache",
    "reserved": "Bytes taken from the driver",
    "largest_free": "The largest request that fits with no growth",
    "limit": "The most bytes that the pool may reserve",
}
_COUNTERS = {
    "allocations": "Requests served",
    "cache_hits": "Requests served by the per-stream cache",
    "driver_allocations": "Allocations from the driver",
}


class PoolCollector:
    """Register one with a prometheus-client registry. A scrape never waits for the GPU, and opens no pool."""

    def __init__(self) -> None:
        self._metrics = require("prometheus_client.core", "prometheus")

    def collect(self) -> Iterator[Any]:
        gauge, counter = self._metrics.GaugeMetricFamily, self._metrics.CounterMetricFamily
        pools = {str(device): core.public.stats() for device, core in context.pools.copy().items()}
        for kind, suffix, fields in ((gauge, "_bytes", _GAUGES), (counter, "_total", _COUNTERS)):
            for field, meaning in fields.items():
                family = kind(f"poolalgo_{field}{suffix}", meaning, labels=["device"])
                for device, stats in pools.items():
                    if (value := getattr(stats, field)) is not None:
                        family.add_metric([device], value)
                yield family
        for label in ("tag", "stream"):
            family = gauge(f"poolalgo_{label}_bytes", f"Bytes in use, by {label}", labels=["device", label])
            for device, stats in pools.items():
                for name, size in getattr(stats, f"by_{label}").items():
                    family.add_metric([device, name.encode(errors="backslashreplace").decode()], size)
            yield family
