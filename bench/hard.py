"""Hard inputs on the CPU: grids in many columns, steep weights, far queries, repeated rows, and threads."""

import os
from functools import partial
from unittest.mock import patch

import numpy as np
from threadpoolctl import threadpool_limits

from bench.exact import density_error, log_error
from bench.shapes import survey, towns
from bench.sums import cube, normal
from bench.table import Row, timed
from gpukde import KernelDensity, KernelRegression, KNeighborsRegressor

RTOL = 1e-5


def plain_product(X, y, axis, h):
    """The grid as one matrix product, with no care for underflow."""
    total, d = 0, X.shape[1]
    for start in range(0, len(X), 512):
        factors = np.exp(-0.5 * ((X[start : start + 512].T[:, None] - axis[:, None]) / h) ** 2)
        sides = [np.stack([np.ones(factors.shape[2]), y[start : start + 512]]), np.ones((1, factors.shape[2]))]
        for k, factor in enumerate(factors):
            sides[k >= d // 2] = (sides[k >= d // 2][:, None] * factor).reshape(-1, factor.shape[1])
        total = total + sides[0] @ sides[1].T
    return np.divide(*total.reshape(2, -1))


def grid_row(n, d, count):
    case = normal("numpy", d, n, axes=cube(count, d), regression=True)
    plain, _ = timed(lambda: plain_product(case.points, case.y, case.axes[0], case.h))
    return case.row(f"Regression, n = {n:,}, {count}^{d} nodes over ±4", "a plain product", plain, 0.5)


def hard_rows(n):
    rng = np.random.default_rng(0)
    for d in (1, 2):
        X, h = rng.normal(size=(n, d)), n ** (-1 / (d + 4))
        model = KernelDensity(h, backend="numpy")
        usual, found = timed(lambda X=X, model=model: model.fit(X).pdf(X))
        assert density_error("numpy", found, X, X, h) <= RTOL
        far = X.max() + h * rng.uniform(20, 40, (n, 1)) if d == 1 else rng.uniform(-20, 20, (n, d))
        cases = {
            "weights e^(10x)": (X, np.exp(10 * X[:, 0])),
            ["queries 20 to 40 h away", "queries over ±20"][d - 1]: (far, None),
        }
        for name, (queries, weights) in cases.items():
            seconds, found = timed(lambda X=X, q=queries, w=weights, m=model: m.fit(X, None, w).score_samples(q))
            error, target = log_error("numpy", found, queries, X, h, weights), None if weights is None else 0.1
            assert error <= RTOL
            yield Row(f"Log density, n = m = {n:,}, d = {d}, {name}", seconds, "plain", usual, target, error)
    for size in (n // 4, n):
        X = rng.integers(0, 2, (size, 5)).astype(float)
        y = X.sum(axis=1) + rng.normal(size=size)
        seconds = timed(lambda X=X, y=y: KNeighborsRegressor("cv", backend="numpy").fit(X, y), warm=False)[0]
        yield Row(f"Choosing k, n = {size:,}, 5 binary columns", seconds)


def plane_rows():
    for shape, n, d in [(towns, 10**5, 2), (survey, 5000, 6)]:
        X = shape(n, d, rng := np.random.default_rng(0))
        y = np.sin(X[:, 0] / X[:, 0].std()) + rng.normal(size=n)
        plane, mean = (timed(partial(KernelRegression(degree=k, backend="numpy").fit, X, y))[0] for k in (1, 0))
        yield Row(f"Default `degree=1` fit, n = {n:,}, {shape.__name__}, d = {d}", plane, "`degree=0`", mean, 0.25)


def thread_rows():
    """The target leaves a twentieth for noise."""
    rng = np.random.default_rng(0)
    X, wide, many = rng.normal(size=(2000, 2)), survey(2000, 5, rng), rng.normal(size=(10**5, 2))
    y = np.sin(2 * X[:, 0]) + rng.normal(size=2000) / 3
    calls = {
        '`"cv"`, n = 2,000, d = 2': lambda: KernelRegression("cv", backend="numpy").fit(X, y),
        'Regression `"auto"`, n = 2,000, d = 5': lambda: KernelRegression(backend="numpy").fit(wide, y),
        'Density `"auto"`, n = 2,000, d = 5': lambda: KernelDensity(backend="numpy").fit(wide),
        "Density, n = m = 100,000, d = 2": lambda: KernelDensity(0.15, backend="numpy").fit(many).pdf(many),
        "The same, Epanechnikov": lambda: (
            KernelDensity(0.3, kernel="epanechnikov", backend="numpy").fit(many).pdf(many)
        ),
    }
    for case, call in calls.items():
        with patch.dict(os.environ, OMP_NUM_THREADS="1"), threadpool_limits(1):
            alone, _ = timed(call, budget=2)
        yield Row(case, timed(call, budget=2)[0], "one thread", alone, 0.95)


def rows(backend):
    if backend == "numpy":
        yield from (grid_row(2**15, d, count) for d, count in [(4, 16), (5, 10), (6, 7)])
        yield from hard_rows(10**5)
        yield from plane_rows()
        yield from thread_rows()
