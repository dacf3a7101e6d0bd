"""The public API, written out as a promise. A change here is a change for users, and for docs/api.md."""

import argparse
import dataclasses
import inspect

import pytest

import poolalgo as pa
from poolalgo import cli, distributed
from poolalgo.diagnostics.prometheus import PoolCollector
from tests.support import ROOT, run_python

FUNCTIONS = """
arange(start, stop=None, step=1, dtype=None, *, stream=None)
argmax(values, *, axis=-1, dtype=None, out=None, stream=None)
argmin(values, *, axis=-1, dtype=None, out=None, stream=None)
argsort(keys, *, axis=-1, descending=False, segments=None, bits=None, dtype=None, out=None, stream=None)
asarray(x, dtype=None, *, stream=None)
audit(*, strict=False)
bincount(values, length, *, weights=None, dtype=None, out=None, stream=None)
capture(fn, *args, carry=None, stream=None)
cond(flag, then, otherwise=None, *, stream=None)
configure(size=None, *, max_size=None, kind="pool", bins=None, upstream=None, staging="64MiB", device=None, share=("cupy",))
copy(x, *, out=None, stream=None)
current_pool()
current_stream()
empty(shape, dtype=float64, *, stream=None)
expand(counts, capacity, *, dtype=None, out=None, stream=None)
fetch(x, *, stream=None)
fill(out, value, *, stream=None)
for_range(start, stop, body, init)
from_pointer(ptr, length, dtype, *, owner=None)
full(shape, fill_value, dtype=None, *, stream=None)
gather(table, indices, *, out=None, stream=None)
get_include()
group_reduce(keys, values, op="sum", *, dtype=None, out=None, stream=None)
histogram(values, bins, range=None, *, weights=None, dtype=None, out=None, stream=None)
isin(values, test, *, out=None, stream=None)
join(left, right, capacity, *, how="inner", dtype=None, out=None, stream=None)
kth_value(keys, k, *, out=None, stream=None)
mapped(fn, *columns)
merge(a, b, *, descending=False, out=None, stream=None)
merge_by_key(a, a_values, b, b_values, *, descending=False, out=None, stream=None)
nonzero(mask, *, dtype=None, out=None, stream=None)
offsets(counts, *, dtype=None, out=None, stream=None)
partition(values, where, *, out=None, stream=None)
pointer(x)
prepare(algorithm, *args, **options)
put_along_axis(x, indices, values, axis=-1, *, out=None, stream=None)
reduce(values, op="sum", *, axis=-1, init=None, segments=None, dtype=None, out=None, stream=None)
reduce_by_key(keys, values, op="sum", *, dtype=None, out=None, stream=None)
repeat(body, times, *, while_nonzero=None, stream=None)
require(flag, message, *, stream=None)
run_length_encode(values, *, dtype=None, out=None, stream=None)
sample(weights, random, n=1, *, dtype=None, out=None, stream=None)
scan(values, op="sum", *, axis=-1, exclusive=False, init=None, segments=None, dtype=None, out=None, stream=None)
scan_by_key(keys, values, op="sum", *, exclusive=False, init=None, dtype=None, out=None, stream=None)
scatter(values, indices, *, out, op=None, stream=None)
searchsorted(sorted, queries, *, side="left", descending=False, dtype=None, out=None, stream=None)
select(values, where, *, out=None, stream=None)
sort(keys, *, axis=-1, descending=False, segments=None, bits=None, out=None, stream=None)
sort_by_key(keys, values, *, axis=-1, descending=False, segments=None, bits=None, out=None, stream=None)
tag(name)
take_along_axis(x, indices, axis=-1, *, out=None, stream=None)
to_host(x, *, stream=None)
top_k(keys, k, *, axis=-1, largest=True, dtype=None, out=None, stream=None)
top_p(weights, p, *, out=None, stream=None)
transform(fn, *columns, out=None, stream=None)
unique(values, *, return_index=False, return_inverse=False, return_counts=False, dtype=None, out=None, stream=None)
zeros(shape, dtype=float64, *, stream=None)
"""  # noqa: E501

DISTRIBUTED_FUNCTIONS = """
cluster_stats(client)
group_reduce(keys, values, op="sum")
histogram(values, bins, range=None)
select(values, where)
sort(keys, *, descending=False)
sort_by_key(keys, values, *, descending=False)
top_k(keys, k, *, largest=True)
unique(values, *, return_counts=False)
"""

# Users make these themselves; the library makes the other classes.
CONSTRUCTORS = {
    pa.Kernel: "(source, name, *, options=())",
    pa.Random: "(seed, *, stream=None)",
    pa.Stream: "(name=None, *, priority=0)",
    pa.Vector: '(capacity, dtype, *, on_overflow="raise", stream=None)',
    PoolCollector: "()",
    distributed.PoolPlugin: (
        '(size=None, *, max_size=None, kind="pool", bins=None, upstream=None, staging="64MiB", device=None, '
        'share=("cupy",))'
    ),
}

MEMBERS = {
    pa.Audit: "driver_allocations; sees_all_libraries; waits",
    pa.Event: "done(); synchronize()",
    pa.Future: "__await__(); done(); result(timeout=None)",
    pa.Graph: (
        "__enter__(); cancel(); close(); progress; replay(times=None, *, while_nonzero=None, stream=None); result; "
        "rounds; run(times, *, while_nonzero=None, grow=(), progress=False, stream=None)"
    ),
    pa.Kernel: (
        "__call__(grid, block, args, *, shared_mem=0, stream=None); from_numba(kernel); name; "
        "over(rows, args, *, stream=None)"
    ),
    pa.Pool: (
        "__enter__(); check(); close(); device; record(*, lines=False); reset_peak(); resource; stats(); trim(); xp"
    ),
    pa.Random: (
        "exponential(scale=1.0, size=None, *, dtype=None, out=None, stream=None); "
        "integers(low, high=None, size=None, dtype=None, endpoint=False, *, out=None, stream=None); "
        "normal(loc=0.0, scale=1.0, size=None, *, dtype=None, out=None, stream=None); state; "
        "uniform(low=0.0, high=1.0, size=None, *, dtype=None, out=None, stream=None)"
    ),
    pa.Stats: (
        "allocations; by_stream; by_tag; cache_hits; cached; device; driver_allocations; in_use; largest_free; "
        "limit; peak; reserved; to_dict()"
    ),
    pa.Stream: (
        "__cuda_stream__(); __enter__(); done(); keep(x); name; record(); synchronize(); unordered(); "
        "wait(stream_or_event)"
    ),
    pa.Vector: (
        "__getitem__(column); __iter__(); append(row, *, stream=None); assign(x, *, stream=None); capacity; "
        "clear(*, stream=None); count; data; "
        "dropped; dtype; extend(x, *, stream=None); reserve(n, *, stream=None); trim(*, stream=None); "
        'wrap(data, count, *, on_overflow="raise", stream=None)'
    ),
    PoolCollector: "collect()",
    distributed.ClusterStats: "to_dict(); total; workers",
    distributed.PoolPlugin: "name; setup(worker); teardown(worker)",
}
PROTOCOLS = {"__await__", "__call__", "__cuda_stream__", "__enter__", "__getitem__", "__iter__"}

ERRORS = {
    pa.ArgumentError: ValueError,
    pa.ArgumentTypeError: TypeError,
    pa.CapacityError: pa.DeviceFault,
    pa.CompileError: pa.CudaError,
    pa.CudaError: RuntimeError,
    pa.DeviceFault: RuntimeError,
    pa.OutOfMemory: MemoryError,
    pa.PoolalgoError: Exception,
    pa.StateError: RuntimeError,
    pa.Timeout: TimeoutError,
}

COMMANDS = {
    "demo": "--points --steps --device",
    "run": "--size --report --trace --device script",
    "report": "trace -o --output",
    "doctor": "--device",
}


def signature_of(function):
    """As the manual writes it: no annotations and no `self`."""
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"])
    return str(bare).replace("<class 'numpy.float64'>", "float64").replace("'", '"')


def members_of(kind):
    names = {name for name in [*vars(kind), *inspect.get_annotations(kind)] if name[0] != "_" or name in PROTOCOLS}
    found = {name: getattr(kind, name, None) for name in sorted(names)}
    return "; ".join(name + (signature_of(member) if callable(member) else "") for name, member in found.items())


@pytest.mark.parametrize(
    ("module", "promised"), [(pa, FUNCTIONS), (distributed, DISTRIBUTED_FUNCTIONS)], ids=["poolalgo", "distributed"]
)
def test_functions(module, promised):
    public = {name: getattr(module, name) for name in sorted(module.__all__)}
    found = [name + signature_of(item) for name, item in public.items() if not inspect.isclass(item)]
    assert found == promised.strip().splitlines()


def test_nothing_else_is_public():
    classes = {PoolCollector}
    for module in (pa, distributed):
        public = {name: item for name, item in vars(module).items() if name[0] != "_" and not inspect.ismodule(item)}
        assert sorted(public) == sorted(module.__all__)
        classes |= set(filter(inspect.isclass, public.values()))
    assert classes == {*MEMBERS, *ERRORS}


def test_constructors():
    assert {kind: signature_of(kind) for kind in CONSTRUCTORS} == CONSTRUCTORS


def test_members():
    assert {kind: members_of(kind) for kind in MEMBERS} == MEMBERS


def test_instances_have_no_other_public_attributes(pool):
    stream, vector = pa.Stream(), pa.Vector(1, "i4")
    with pa.audit() as found:
        pass
    made = [found, pool, pool.stats(), stream, stream.record(), vector, pa.fetch(vector), pa.capture(vector.clear)]
    made += [pa.Kernel("", "f"), PoolCollector(), distributed.PoolPlugin(), distributed.ClusterStats({}, pool.stats())]
    made.append(pa.Random(0))
    assert set(map(type, made)) == set(MEMBERS)
    for item in made:
        promised = {member.partition("(")[0] for member in MEMBERS[type(item)].split("; ")}
        assert {name for name in getattr(item, "__dict__", ()) if name[0] != "_"} <= promised


def test_what_record_and_audit_give(pool):
    with pool.record() as recording, pa.audit() as found:
        pa.to_host(pa.zeros(1))
    assert members_of(type(recording)) == "advice(); save(path)"
    assert [field.name for field in dataclasses.fields(found.waits[0])] == ["call", "file", "line", "count", "seconds"]


@pytest.mark.parametrize(("error", "base"), ERRORS.items())
def test_errors(error, base):
    assert issubclass(error, pa.PoolalgoError) and issubclass(error, base)


def test_commands(monkeypatch):
    class Built(Exception):
        pass

    def stop(parser, arguments):
        raise Built(parser)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", stop)
    with pytest.raises(Built) as built:
        cli.main([])
    _help, commands = built.value.args[0]._actions
    found = {
        name: " ".join(flag for action in command._actions[1:] for flag in action.option_strings or [action.dest])
        for name, command in commands.choices.items()
    }
    assert found == COMMANDS


def test_the_manual_has_all_of_it():
    expected = [f"`{line}`" for line in (FUNCTIONS + DISTRIBUTED_FUNCTIONS).splitlines() if line]
    expected += [f"`{kind.__name__}{signature}`" for kind, signature in CONSTRUCTORS.items()]
    expected += [f"`{error.__name__}`" for error in ERRORS]
    expected += [flag for flags in COMMANDS.values() for flag in flags.split() if flag[0] == "-"]
    for kind, members in MEMBERS.items():
        if kind is not pa.Stats:  # Its fields are on the pool's page.
            expected += [f"`{kind.__name__}.{member}`" for member in members.split("; ") if member[0] != "_"]
    page = (ROOT / "docs" / "api.md").read_text()
    assert [text for text in expected if text not in page] == []


def test_importing_imports_no_cuda_package():
    code = """
        import sys
        before = set(sys.modules)  # An installed package's start-up hook may have imported some already.
        import poolalgo, poolalgo.cli
        print(*{name.partition(".")[0] for name in set(sys.modules) - before})
    """
    imported = set(run_python(code).stdout.split())
    assert "poolalgo" in imported
    assert imported & {"cuda", "cupti", "cupy", "dask", "matplotlib", "numba", "nvtx", "rmm", "torch"} == set()
