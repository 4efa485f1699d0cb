"""Data that do not fit in memory: a memory map to a grid, and the gain from a second Dask worker."""

import importlib.util
import math
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

import gpukde
from bench.table import Row, timed
from gpukde.backends import get_backend
from gpukde.sums.forcing import forced

BLOCK = 10**7
RTOL = 1e-5
POOL_BYTES = 2 * 2**30


def normal_map(folder, n, backend):
    """Write n normal float32 points in 2-D, and return them as a read-only memory map."""
    engine, path = get_backend(backend), Path(folder) / "points.f32"
    rng = engine.xp.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, n, BLOCK):
            engine.to_host(rng.standard_normal((min(BLOCK, n - start), 2), dtype=np.float32)).tofile(file)
    return np.memmap(path, np.float32, "r", shape=(n, 2))


def grid_error(grid, X, h, backend):
    """Return the greatest error on a 9 x 9 subgrid, corners included, against the dense float64 formula.

    The Gaussian factors over the axes. A term that underflows is below 1e-308, and such densities may be zero.
    """
    engine = get_backend(backend)
    xp, picks = engine.xp, [np.linspace(0, len(axis) - 1, 9).astype(int) for axis in grid.axes]
    ticks = [xp.asarray(axis[pick])[:, None] for axis, pick in zip(grid.axes, picks, strict=True)]
    sums, step = xp.zeros((9, 9)), BLOCK if backend == "cuda" else 2**15
    for start in range(0, len(X), step):
        block = engine.fetch(np.asarray(X[start : start + step]))()
        first, second = (xp.exp(-0.5 * ((at - block[:, k]) / h) ** 2) for k, at in enumerate(ticks))
        sums += xp.stack([second @ row for row in first])
    expected = engine.to_host(sums) / (len(X) * 2 * math.pi * h * h)
    return float((abs(grid.values[np.ix_(*picks)] - expected) / np.maximum(expected, 1e-295)).max())


def map_to_grid(X, nodes, backend):
    """Return the seconds that ``fit`` and ``pdf_grid`` take at Scott's bandwidth, the grid, and that bandwidth."""
    h, start = len(X) ** (-1 / 6), time.perf_counter()
    model = gpukde.KernelDensity(h, backend=backend).fit(X)
    fitted = time.perf_counter()
    grid = model.pdf_grid(nodes)
    return fitted - start, time.perf_counter() - start, grid, h


def gpu_row(n=10**9):
    pool = get_backend("cuda").xp.get_default_memory_pool()
    with tempfile.TemporaryDirectory() as folder:
        X, limit = normal_map(folder, n, "cuda"), pool.get_limit()
        pool.free_all_blocks()
        pool.set_limit(POOL_BYTES)
        try:
            # This compiles the kernels.
            map_to_grid(X[: n // 30], 4096, "cuda")
            fitting, seconds, grid, h = map_to_grid(X, 4096, "cuda")
        finally:
            pool.set_limit(limit)
        error = grid_error(grid, X, h, "cuda")
    note = f"2 GiB pool limit; file in the page cache; fit takes {fitting:.1f} s; target 15 s"
    case = f"{n:.0e} float32 points, memory map to a 4096² grid"
    return Row(case, seconds, error=error, note=note, met=seconds <= 15 and error <= RTOL)


def memory_row(n=5 * 10**7):
    with tempfile.TemporaryDirectory() as folder:
        X = normal_map(folder, n, "numpy")
        tracemalloc.start()
        _, seconds, grid, h = map_to_grid(X, 512, "numpy")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        error = grid_error(grid, X, h, "numpy")
    note = f"{peak / 2**20:.0f} MiB allocated at the peak, by tracemalloc, which slows the run; target 1 GiB"
    case = f"{n:.0e} float32 points, memory map to a 512² grid"
    return Row(case, seconds, error=error, note=note, met=peak < 2**30 and error <= RTOL)


def dask_row(n=800_000, m=10_000, d=6):
    import dask.array as da
    from distributed import Client, LocalCluster

    from tests import oracle

    X = da.random.default_rng(0).standard_normal((n, d), chunks=(n // 16, d))
    queries, seconds = np.random.default_rng(1).normal(size=(m, d)), {}

    def job(at):
        return gpukde.KernelDensity(0.5, backend="numpy").fit(X).pdf(at)

    for workers in (1, 2):
        options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
        with LocalCluster(n_workers=workers, **options) as cluster, Client(cluster):
            job(queries[:10])
            seconds[workers], found = timed(lambda: job(queries), warm=False)
    error = abs(found[:5] / np.exp(oracle.log_density(queries[:5], X.compute(), 0.5)) - 1).max()
    case = f"density, n = {n:,}, m = {m:,}, d = {d}, on two one-thread Dask workers"
    met = seconds[1] >= max(10, 1.6 * seconds[2]) and error <= RTOL
    return Row(case, seconds[2], "one worker", seconds[1], 1.6, error, met=met)


def bounded_rows(backend, n=2 * 10**6):
    import dask.array as da

    X = np.random.default_rng(0).exponential(size=(n, 2))

    def seconds(rows, bounds):
        model = gpukde.KernelDensity(0.05, bounds=bounds, backend=backend)
        return timed(lambda: model.fit(rows).cv_scores([0.05], "mlcv"), backend, budget=3)[0]

    for name, rows in {"streamed": X, "on Dask's threads": da.from_array(X, (n // 8, 2))}.items():
        with forced(backend, chunk_rows=n // 8):
            bounded, plain = seconds(rows, [(0, None)] * 2), seconds(rows, None)
        yield Row(f"cross-validation under bounds, n = {n:,} in 8 chunks, {name}", bounded, "no bounds", plain, 1 / 2)


def rows(backend):
    yield from bounded_rows(backend)
    if backend == "cuda":
        yield gpu_row()
        return
    yield memory_row()
    if importlib.util.find_spec("distributed"):
        yield dask_row()
