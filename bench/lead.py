"""The lead on a GPU at the default tolerance, ``fit`` included. `bench.workstation` runs the same jobs."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from bench import peers
from bench.exact import log_error
from bench.shapes import survey
from bench.sums import Case, cube, normal
from bench.table import Row, timed
from gpukde import KernelDensity, KNeighborsRegressor

RTOL = 1e-5


class Job(NamedTuple):
    """``peers`` gives each peer's seconds, and ``error`` that of the call's result."""

    case: str
    call: Callable
    target: float
    peers: Callable[[], dict]
    error: Callable


def sums_job(label, case, target, logs=False):
    queries, X, h, y = case.queries, case.points, case.h, case.y if case.regression else None

    def times():
        pytorch = {"PyTorch": peers.pytorch(queries, X, h, y)} if X.shape[1] > 7 else {}
        return {"KeOps": peers.keops(queries, X, h, y, case.kernel), **pytorch}

    if not logs:
        return Job(label, partial(case.call, X, queries, y), target, times, case.error)
    model = KernelDensity(h, backend="cuda")
    return Job(
        label,
        lambda: model.fit(X).score_samples(queries),
        target,
        times,
        lambda logs: log_error("cuda", logs, queries, X, h),
    )


def nearest_job(n):
    case = normal("cuda", 3, n)
    X, queries = case.points, case.queries

    def times():
        from cupyx.scipy.spatial import KDTree

        return {"CuPy KDTree": timed(lambda: KDTree(X).query(queries, 10), "cuda", budget=0.2)[0]}

    def error(found):
        exact = (((X - queries[row]) ** 2).sum(axis=1) ** 0.5 for row in range(32))
        return max(
            float(abs(own / every[every.argsort()[:10]] - 1).max())
            for own, every in zip(found[0][:32], exact, strict=True)
        )

    model = KNeighborsRegressor(10, backend="cuda")
    return Job("10 nearest, d = 3", lambda: model.fit(X, case.y).kneighbors(queries), 6, times, error)


def jobs(n=2**20):
    for d, count, target in [(2, 1024, 220), (3, 128, 90), (4, 32, 30), (5, 16, 15), (6, 10, 10), (7, 7, 8)]:
        count = max(2, round(count * (n / 2**20) ** (1 / d)))
        case = normal("cuda", d, n, axes=cube(count, d), regression=True)
        yield sums_job(f"Regression on {count}^{d} nodes over ±4", case, target)
    for d, target in {1: 220, 2: 220, 3: 70, 5: 5, 7: 2.2}.items():
        yield sums_job(f"Log density, d = {d}", normal("cuda", d, n), target, logs=True)
    for d, target in {16: 3, 32: 5, 128: 5}.items():
        case = normal("cuda", d, n // 4, h=math.sqrt(d) / 6)
        yield sums_job(f"Log density, d = {d}, a quarter of the rows, h = √d / 6", case, target, logs=True)
    X = survey(n // 2, 20, np.random.default_rng(0))
    case = Case("cuda", *np.split((X - X.mean(axis=0)) / X.std(axis=0), 2), h=0.3, regression=True)
    yield sums_job("Regression, survey in 20 standardised columns, a quarter of the rows, h = 0.3", case, 2)
    yield sums_job("Epanechnikov density, d = 2", normal("cuda", 2, n, kernel="epanechnikov"), 45)
    yield nearest_job(n)
    yield sums_job("1,024 queries on four times the rows, d = 3", normal("cuda", 3, 4 * n, 1024), 2)


def rows(backend):
    for job in jobs() if backend == "cuda" else ():
        seconds, found = timed(job.call, backend)
        error = job.error(found)
        assert error <= RTOL, f"{job.case}: an error of {error:.1e}"
        yield Row(job.case, seconds, *min(job.peers().items(), key=lambda peer: peer[1]), job.target, error)
