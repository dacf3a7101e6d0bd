import sys

import nvtx
import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families

import poolalgo as pa
from poolalgo import context
from poolalgo.backends import observers
from poolalgo.diagnostics import ranges
from poolalgo.diagnostics.prometheus import PoolCollector
from tests.support import held, run_python


def scrape():
    registry = prometheus_client.CollectorRegistry()
    registry.register(PoolCollector())
    families = text_string_to_metric_families(prometheus_client.generate_latest(registry).decode())
    return {(s.name, *(s.labels[key] for key in sorted(s.labels))): s.value for f in families for s in f.samples}


def test_a_scrape_gives_the_stats_and_does_not_wait():
    device = str(pa.configure("8MiB", staging="1MiB").device)
    with pa.Stream("side"), pa.tag('a "b"\n'):
        pa.empty(4096, "u1")
        kept = pa.empty(4096, "u1")
    with held():
        samples = scrape()
    assert samples == {
        ("poolalgo_in_use_bytes", device): kept.nbytes,
        ("poolalgo_peak_bytes", device): 4096,
        ("poolalgo_cached_bytes", device): 0,
        ("poolalgo_reserved_bytes", device): 8 << 20,
        ("poolalgo_largest_free_bytes", device): (8 << 20) - 4096,
        ("poolalgo_limit_bytes", device): 8 << 20,
        ("poolalgo_allocations_total", device): 2,
        ("poolalgo_cache_hits_total", device): 1,
        ("poolalgo_driver_allocations_total", device): 1,
        ("poolalgo_tag_bytes", device, 'a "b"\n'): 4096,
        ("poolalgo_stream_bytes", device, "side"): 4096,
    }


def test_a_lone_surrogate_in_a_name_is_escaped(pool):
    with pa.Stream("\udc80"), pa.tag("a\ud800"):
        kept = pa.empty(4096, "u1")
    samples, device = scrape(), str(pool.device)
    assert samples["poolalgo_tag_bytes", device, "a\\ud800"] == kept.nbytes
    assert samples["poolalgo_stream_bytes", device, "\\udc80"] == kept.nbytes


def test_a_scrape_opens_no_pool_and_leaves_out_what_is_unknown():
    assert (scrape(), context.pools) == ({}, {})
    device = str(pa.configure(staging="1MiB").device)
    assert ("poolalgo_in_use_bytes", device) in scrape()
    assert ("poolalgo_limit_bytes", device) not in scrape()


def test_without_prometheus_client_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client.core", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[prometheus\]"'):
        PoolCollector()


@pytest.mark.parametrize(
    ("asked", "profiler", "on"), [("", "", False), ("1", "", True), ("", "tool.so", True), ("0", "tool.so", False)]
)
def test_nvtx_ranges_nest_and_are_on_only_when_wanted(pool, monkeypatch, asked, profiler, on):
    x, seen = pa.arange(10), []
    push, pop = nvtx.push_range, nvtx.pop_range
    monkeypatch.setattr(observers, "active", ())
    with monkeypatch.context() as environment:
        environment.setenv("POOLALGO_NVTX", asked)
        environment.setenv("NVTX_INJECTION64_PATH", profiler)
        ranges.start_if_wanted()
    monkeypatch.setattr(nvtx, "push_range", lambda name, domain: (push(name, domain=domain), seen.append(name)))
    monkeypatch.setattr(nvtx, "pop_range", lambda domain: (pop(domain=domain), seen.append("end")))
    with pytest.raises(pa.ArgumentError), pa.tag("step"):
        pa.transform(lambda x: x + 1, x)
        pa.transform(lambda x, y: x + y, x, x[1:])
    assert seen == (["step", "transform", "end", "transform", "end", "end"] if on else [])


def test_importing_loads_no_extra_and_listens_to_nothing():
    code = """
        import sys, poolalgo.cli
        heavy = {"cuda.bindings", "cupti", "cupy", "matplotlib", "nvtx", "prometheus_client", "rich", "rmm"}
        print(sorted(heavy.intersection(sys.modules)), len(poolalgo.backends.observers.active))
    """
    assert run_python(code, POOLALGO_NVTX="0").stdout == "[] 0\n"
    assert run_python(code, POOLALGO_NVTX="1").stdout == "['nvtx'] 1\n"
