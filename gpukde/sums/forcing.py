"""Sending small inputs the way of large ones, for tests and benchmarks."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from gpukde.backends import get_backend


@contextmanager
def forced(backend: str, path: str | None = None, chunk_rows: int | None = None, **given: Any) -> Iterator[None]:
    """Make a backend take a path where it applies, and stream tables of more than ``chunk_rows``, in all threads.

    "tiles" orders and skips, and "flat" meets all pairs. "linear" takes intervals, or the lattice if it is small, and
    "lattice" does so, or takes a grid's product, at any cost. "no lattice" leaves all else to the usual costs.
    Fields of `Costs` may be ``given`` too.
    """
    engine = get_backend(backend)
    before = costs = engine.costs
    linear = replace(costs, call=0, pair=costs.pair * 300, ordered_point=costs.ordered_point * 10, direct_pairs=0)
    paths = {
        None: costs,
        "tiles": replace(costs, call=0, ordered_point=0, lattice_point=1, direct_pairs=0),
        "no lattice": replace(costs, lattice_point=1),
        "flat": replace(costs, call=1, direct_pairs=0),
        "linear": linear,
        "lattice": replace(linear, tiles_handicap=math.inf),
    }
    engine.costs = replace(paths[path], chunk_rows=chunk_rows or costs.chunk_rows, **given)
    try:
        yield
    finally:
        engine.costs = before
