"""Awkward data beside normal data, and ten times the rows, all in 2-D with the Gaussian kernel."""

import numpy as np

from bench.sums import Case, N
from gpukde.backends import get_backend


def samples(n, rng):
    normal = rng.normal(size=(n, 2))
    centres = np.random.default_rng(3).normal(size=(8, 2))
    return {
        "normal": normal,
        "Cauchy": rng.standard_cauchy((n, 2)),
        "8 tight clusters": 0.01 * normal + centres[rng.integers(8, size=n)],
        "8 clusters 1,000 apart": 0.3 * normal + 1000 * centres[rng.integers(8, size=n)],
        "one far outlier": np.vstack([normal[1:], [1e6, -1e6]]),
        "correlated": normal @ np.linalg.cholesky([[1, 0.9], [0.9, 1]]).T,
    }


def cases(backend):
    n, nodes = (N, 1024) if backend == "cuda" else (10**5, 512)
    points, queries = (samples(n, np.random.default_rng(seed)) for seed in (0, 1))
    yield [(name, Case(backend, points[name], queries[name])) for name in points if name != "correlated"]
    for regression in (False, True):
        grids = []
        for name in ("normal", "correlated", "8 tight clusters"):
            axes = [np.linspace(column.min(), column.max(), nodes) for column in points[name].T]
            label = f"{name}, {'regression' if regression else 'density'} on a {nodes}² grid over the bounding box"
            grids.append((label, Case(backend, points[name], axes=axes, regression=regression)))
        yield grids


def peak_bytes(case):
    """Return the most memory that one call allocates."""
    if case.backend == "cuda":
        pool = get_backend("cuda").xp.cuda.MemoryPool()
        with get_backend("cuda").xp.cuda.using_allocator(pool.malloc):
            case.call(case.points, case.queries, case.y)
        return pool.total_bytes()
    import tracemalloc

    tracemalloc.start()
    case.call(case.points, case.queries, case.y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def rows(backend):
    for (name, case), *others in cases(backend):
        usual = case.row(name)
        yield usual
        for name, case in others:
            yield case.row(name, "normal data", usual.seconds, 0.2)
    n = N if backend == "cuda" else 10**5
    for d in (1, 2, 3):
        rng = np.random.default_rng(d)
        small, large = (Case(backend, rng.normal(size=(size, d)), rng.normal(size=(size, d))) for size in (n, 10 * n))
        row = large.row(f"normal, d = {d}, n = m = {10 * n:,}", "a tenth of the rows", small.row("").seconds)
        row.note = f"{peak_bytes(large) / 2**20:,.0f} MiB against {peak_bytes(small) / 2**20:,.0f} MiB"
        yield row
