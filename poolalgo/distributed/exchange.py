"""Bringing each part's rows together from all sorted runs.

One task for each run and part would make the graph quadratic. So past FAN_OUT parts the rows travel in rounds, each of
which narrows the range of parts that a task holds.

What travels is a bundle: columns, and then a host table with a column for each run that it has rows of. The table's
first row numbers those runs, and each later row counts their rows in one part. Rows lie in order of part, then of run.
"""

import itertools
import random
from collections.abc import Sequence

import numpy as np

from poolalgo.distributed import splitters
from poolalgo.distributed.chunks import Chunk, concatenate
from poolalgo.distributed.graph import Ref, TaskGraph
from poolalgo.distributed.splitters import Order

FAN_OUT = 32


def exchange(graph: TaskGraph, order: Order, runs: Sequence[Ref]) -> list[list[Ref]]:
    """As many parts as runs, in order, each as the bundles to pass to `rows_of`."""
    parts = len(runs)
    samples = [graph.add(splitters.sample, order, parts, source, run) for source, run in enumerate(runs)]
    chosen = graph.add(splitters.choose, parts, *samples)
    return _route(graph, [graph.add(_bundle, order, parts, source, run, chosen) for source, run in enumerate(runs)])


def rows_of(bundles: Sequence[Chunk]) -> Chunk:
    """One part's rows, run after run, so that a stable sort of them is stable as a whole."""
    return _join(*bundles)[:-1]


def _route(graph: TaskGraph, bundles: list[Ref]) -> list[list[Ref]]:
    """`bundles` cover a range of as many parts as there are bundles."""
    parts = len(bundles)
    rounds = next(rounds for rounds in itertools.count(1) if FAN_OUT**rounds >= parts)
    ranges = next(ranges for ranges in itertools.count(1) if ranges**rounds >= parts)
    routed = []
    for start, stop in itertools.pairwise(parts * index // ranges for index in range(ranges + 1)):
        pieces = [graph.add(_piece, start, stop, bundle) for bundle in bundles]
        if stop - start == 1:
            routed.append(pieces)
        else:
            routed += _route(graph, [graph.add(_join, *hand) for hand in _deal(pieces, stop - start)])
    return routed


def _deal(pieces: list[Ref], count: int) -> list[list[Ref]]:
    """Neighbours go to different hands, since in ordered data they hold the same range. Each lap starts at a random
    hand, since data can be periodic too. The seed is fixed, because a task's key must always mean the same rows."""
    hands: list[list[Ref]] = [[] for _ in range(count)]
    starts = random.Random(0)
    for lap in range(0, len(pieces), count):
        for at, piece in enumerate(pieces[lap : lap + count], starts.randrange(count)):
            hands[at % count].append(piece)
    return hands


def _bundle(order: Order, parts: int, source: int, run: Chunk, chosen: Chunk) -> Chunk:
    return *run, np.append(source, splitters.count_parts(order, parts, source, run, chosen))[:, None]


def _piece(start: int, stop: int, bundle: Chunk) -> Chunk:
    """The rows of a range of parts. A copy, since a view would keep the whole bundle in memory."""
    *columns, table = bundle
    counts = table[1:]
    first, last = int(counts[:start].sum()), int(counts[:stop].sum())
    return *(column[first:last].copy() for column in columns), np.vstack([table[:1], counts[start:stop]])


def _join(*bundles: Chunk) -> Chunk:
    """Bundles of one range of parts, as one."""
    tables = [bundle[-1] for bundle in bundles]
    table = np.hstack(tables)
    by_run = np.argsort(table[0])
    table = table[:, by_run]
    owners = np.repeat(np.arange(len(tables)), [each.shape[1] for each in tables])[by_run]
    ends = np.hstack([each[1:].cumsum().reshape(len(each) - 1, -1) for each in tables])[:, by_run]
    starts = ends - table[1:]
    spans = [(owners[run], int(starts[part, run]), int(ends[part, run])) for part, run in np.argwhere(table[1:])]
    slices = [tuple(column[start:end] for column in bundles[owner][:-1]) for owner, start, end in spans or [(0, 0, 0)]]
    return *concatenate(slices), table
