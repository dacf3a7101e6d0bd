"""The scripts in docs/examples, each against an answer worked out here, and warm under a strict audit."""

import collections
import gc
import importlib.util
import runpy
import types

import numpy as np
import pytest

import poolalgo as pa
from tests.support import ROOT, assert_same, run_python

EXAMPLES = ROOT / "docs" / "examples"


def example(name):
    return types.SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


def warm(run, *args):
    """What the second of two runs returns. It must neither wait nor reach the driver for memory."""
    run(*args)
    gc.collect()  # What earlier tests left behind must not be freed under the audit.
    pa.current_stream().synchronize()
    with pa.audit(strict=True):
        return run(*args)


@pytest.fixture
def fixed_pool():
    return pa.configure("64MiB", staging="8MiB")


def test_the_index_lists_every_script():
    index = (EXAMPLES / "README.md").read_text()
    assert [path.name for path in EXAMPLES.glob("*.py") if f"({path.name})" not in index] == []


@pytest.mark.gpu
def test_simulation_loop(fixed_pool):
    script = example("simulation_loop")
    position, force = np.random.default_rng(0).integers(0, 2**32, 150, dtype="u4"), np.zeros(150, "i8")
    frames = warm(script.build(position.copy(), frames=2, steps=3))
    expected = []
    for _ in range(4 * 3):
        position = (position + (force << 20)).astype("u4")
        gap = (position[:, None] - position).astype("i4").astype("i8")
        force = (np.sign(gap) * (abs(gap) < script.RADIUS)).sum(axis=1)
        expected.append((np.sort(position), np.argsort(position, kind="stable").astype("u4")))
    assert_same(tuple(frame.result() for frame in frames), (expected[8], expected[11]))


@pytest.mark.gpu
def test_raw_pointers(fixed_pool):
    keys = np.arange(50_000, dtype="u8") * np.uint64(0x9E3779B97F4A7C15)
    order = np.argsort(keys)
    run = example("raw_pointers").build(len(keys))
    assert_same(warm(run).result(), (keys[order], order.astype("u4"), np.argsort(order).astype("u4")))


def test_own_buffer():
    script, rng = example("own_buffer"), np.random.default_rng(0)
    columns = depth, mass, _ = (
        rng.integers(0, 99, 3000).astype("f4"),
        rng.random(3000, "f4"),
        np.arange(3000, dtype="i4"),
    )
    order = sorted(np.flatnonzero(mass > 0.5), key=depth.__getitem__)
    buffer, another = script.allocate(4 << 20), script.allocate(4 << 20)
    pool = pa.configure(upstream=buffer, staging="1MiB")
    rows = warm(script.build(*columns))
    assert_same(pa.to_host(rows), tuple(column[order] for column in columns))
    assert script.all_came_from(buffer, rows, pool) and not script.all_came_from(another, rows, pool)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["thread", "warp"])
def test_row_sorts(fixed_pool, form):
    table = np.random.default_rng(0).integers(0, 50, (130, 123)).astype("f8")
    result = warm(example("row_sorts").build(table, form))
    assert_same(pa.to_host(result), (np.sort(table), np.argsort(table, kind="stable").astype("i4")))


@pytest.mark.parametrize("way", ["by_select", pytest.param("by_push", marks=pytest.mark.gpu)])
def test_push_or_select(fixed_pool, way):
    kept = [(i, i * i % 101) for i in range(256) if i * i % 101 < 30]
    assert_same(pa.to_host(warm(getattr(example("push_or_select"), way), 30)), tuple(np.array(kept, "i4").T))


@pytest.mark.gpu
def test_torch_side_stream():
    """In a process of its own, since PyTorch shares a pool for good."""
    code = """
        import numpy as np
        import poolalgo as pa
        from tests.test_examples import example, warm

        script = example("torch_side_stream")
        script.main()
        logits = np.random.default_rng(0).integers(-50, 50, 20_000).astype("f4")
        (scores, ids), total = warm(script.build(logits, 10.0)).result()
        expected = sorted(np.flatnonzero(logits > 5), key=lambda i: -logits[i])
        assert list(ids) == expected and list(scores) == list(2 * logits[expected])
        assert total == 2 * logits[expected].sum()
    """
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    assert "together used" in run_python(code).stdout


def test_breadth_first_search(fixed_pool):
    script, rng = example("breadth_first_search"), np.random.default_rng(0)
    triangles = np.concatenate([script.grid(8), rng.integers(60, 120, (20, 3)), [[130, 131, 132]]])
    distance, queue = {0: 0}, collections.deque([0])
    while queue:
        vertex = queue.popleft()
        for other in set(triangles[(triangles == vertex).any(axis=1)].flat) - distance.keys():
            distance[other] = distance[vertex] + 1
            queue.append(other)
    found, rounds = warm(script.build(triangles)).result()
    assert list(found) == [distance.get(vertex, -1) for vertex in range(133)]
    assert rounds == max(distance.values()) + 1


@pytest.mark.parametrize(
    "content", [b"", b"\x93NUMPY", np.zeros((4, 2), int), np.zeros((4, 3)), -np.ones((1, 3), int), np.array([None])]
)
def test_breadth_first_search_refuses_a_bad_file(tmp_path, capsys, content):
    path = tmp_path / "mesh.npy"
    path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    with pytest.raises(SystemExit, match="2"):
        example("breadth_first_search").main([str(path)])
    assert str(path) in capsys.readouterr().err


@pytest.mark.parametrize(("size", "chunk", "passes"), [(1_100_000, 5000, 1), (3000, 1000, 3)])
def test_frequent_sequences(size, chunk, passes):
    script = example("frequent_sequences")
    data = script.made_up_text(size)
    text = data.tobytes()
    counts = collections.Counter(text[i : i + 8] for i in range(size - 7))
    expected = sorted(counts.items(), key=lambda item: (-item[1], item[0][::-1]))[:20]
    pa.configure("1MiB", staging="16MiB")
    run = script.build(chunk, capacity=2000, k=20)
    assert script.best_of([warm(run, data, part, passes) for part in range(passes)], 20) == expected


def test_cell_lists(fixed_pool):
    script = example("cell_lists")
    start = script.random_particles(300)
    rows = np.column_stack(start).tolist()
    for _ in range(2 * 4):
        rows = [[x + vx, y + vy, vx, vy, age + 1] for x, y, vx, vy, age in rows]
        rows += [[x, y, age - vy, vx, 0] for x, y, vx, vy, age in rows if age in (5, 9)]
        rows = [row for row in rows if 0 <= row[0] < 4096 and 0 <= row[1] < 4096 and row[4] < 12]
    places = np.array(rows)[:, :2]
    near = (((places[:, None] - places) ** 2).sum(axis=2) < 128**2).sum(axis=1) - 1
    particles, neighbours = warm(script.build(start, capacity=1000), 4).result()
    assert sorted(np.column_stack([*particles, neighbours]).tolist()) == sorted(np.column_stack([rows, near]).tolist())
    assert near.any()


@pytest.mark.parametrize(
    ("name", "args", "printed"),
    [
        pytest.param("simulation_loop", ([],), "10 frames of 100 steps", marks=pytest.mark.gpu),
        pytest.param("raw_pointers", (), "sorted 1,000,000 pairs", marks=pytest.mark.gpu),
        pytest.param("row_sorts", (1000, 1), "one warp a row", marks=pytest.mark.gpu),
        pytest.param("other_libraries_scratch", (), "from the pool, and 0 from the driver", marks=pytest.mark.gpu),
        ("own_buffer", (), "from the buffer: True"),
        ("push_or_select", (), "by_select kept 83 of 256"),
        ("breadth_first_search", ([],), "10,000 of 10,000 vertices in 199 rounds"),
        ("frequent_sequences", ([],), "20,971,520 bytes went through a pool of 16,777,216"),
        ("cell_lists", (), "neighbours on average"),
        ("monte_carlo", (300,), "the last of 300 particles"),
        ("particle_in_cell", (2000, 50), "energy grew"),
    ],
)
def test_main(capsys, name, args, printed):
    example(name).main(*args)
    assert printed in capsys.readouterr().out


def test_molecular_dynamics(fixed_pool):
    script = example("molecular_dynamics")
    position, velocity, size = script.lattice(9)
    discs = script.Discs(position.copy(), velocity.copy(), size, max_steps=200)
    warm(discs.loop.replay, 100)
    energies = []
    for _ in range(200):  # Every pair, with no list.
        position = position + velocity * script.DT
        gap = (position[:, :, None] - position[:, None] + size / 2) % size - size / 2
        distance = np.sqrt((gap**2).sum(axis=0)) + np.eye(81) * size
        push = script.STIFFNESS * np.clip(script.RADIUS / distance - 1, 0, None)
        velocity = velocity + (gap * push).sum(axis=2) * script.DT
        energies.append((velocity**2).sum() / 2)
    np.testing.assert_allclose(pa.to_host(discs.position + discs.velocity), [*position, *velocity], atol=1e-7)
    assert_same(pa.to_host(discs.log), (np.array([100, 200]), np.array(energies[99::100])), "close")
    assert 5 < pa.to_host(discs.rebuilds) < 40


def test_conjugate_gradients(fixed_pool):
    script, side, rate = example("conjugate_gradients"), 12, 3.0
    line = 2 * np.eye(side) - np.eye(side, k=1) - np.eye(side, k=-1)
    matrix = np.eye(side**2) + rate * (np.kron(line, np.eye(side)) + np.kron(np.eye(side), line))
    start = np.random.default_rng(0).random(side**2)
    heat, iterations = warm(script.build(script.diffusion(side, rate), start, steps=3)).result()
    np.testing.assert_allclose(heat, np.linalg.solve(np.linalg.matrix_power(matrix, 6), start), atol=1e-8)
    assert len(iterations) == 3 and all(10 < count < 60 for count in iterations)
    script.solve.__globals__["MAX_ITERATIONS"] = 5
    with pytest.raises(pa.DeviceFault, match="did not converge.*round 1"):
        script.build(script.diffusion(side, rate), start, steps=3)().result()


def test_branching_population(fixed_pool):
    script, expected = example("branching_population"), list(range(16))
    population, generations = script.simulate(np.array(expected, "u8"), 19)
    for _ in range(19):
        born = [x + child for x in expected for child in range(1, 1 + (0, 1, 1, 2, 2, 2, 2, 2)[x % 8])]
        mixed = [(x ^ x >> 31) * 0x9E3779B97F4A7C15 % 2**64 for x in born]
        expected = [x ^ x >> 29 for x in mixed]
    assert_same(pa.to_host(population), np.array(expected, "u8"))
    assert generations == 19 and len(expected) > 1000 * 32
    assert script.simulate(np.zeros(1, "u8"), 19)[1] == 1


def test_monte_carlo(fixed_pool):
    script, n = example("monte_carlo"), 5000
    slab, twin = script.Slab(n, seed=5), pa.Random(5)
    warm(slab.loop.replay, 40)
    (x, direction, energy), tally = script.source(n), np.zeros(script.CELLS, "i8")
    for _ in range(80):
        draws = twin.exponential(size=len(x)), *(twin.uniform(size=len(x)) for _ in range(3))
        paths, turns, losses, fates = pa.to_host(draws)
        x = x + direction * paths / np.interp(energy, script.ENERGIES, script.CROSS_SECTIONS)
        direction, energy = 2 * turns - 1, energy * (0.9 + (1 - 0.9) * losses)
        x, direction, energy = (column[(x >= 0) & (x < 64) & (fates >= 0.01)] for column in (x, direction, energy))
        tally += np.bincount(x.astype(int), minlength=64)
    assert_same(pa.to_host((slab.bank, slab.tally)), ((x, direction, energy), tally), "close")
    assert 0.3 * n < len(x) < 0.5 * n and len(str(slab.loop).splitlines()[1:]) == 3


def test_particle_in_cell(fixed_pool):
    script, n, cells = example("particle_in_cell"), 4000, 64
    x, v = script.two_beams(n)
    loop, log = script.build(x.copy(), v.copy(), 100)
    warm(loop.replay, 50)
    energies = []
    for _ in range(100):
        gaps = abs((x[:, None] - np.arange(cells) + cells / 2) % cells - cells / 2)
        shares = np.clip(1 - gaps, 0, None)
        charge = 1 - shares.sum(axis=0) * cells / n
        field = np.cumsum(charge) - charge / 2
        field -= field.mean()
        energies.append(field @ field / 2)
        v = v - script.DT * shares @ field
        x = (x + script.DT * v) % cells
    np.testing.assert_allclose(pa.to_host(loop.result), (x, v), atol=1e-8)
    np.testing.assert_allclose(pa.to_host(log), energies, rtol=1e-6)
    assert energies[-1] > 20 * energies[0]
