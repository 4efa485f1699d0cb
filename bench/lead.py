"""Real shapes at the default tolerance, ``fit`` included: grids in many columns, log densities, and hard inputs."""

import math

import numpy as np

from bench import peers
from bench.exact import checked_rows, density_error, log_weights, regression_error
from bench.shapes import survey, towns
from bench.table import Row, timed
from gpukde import KernelDensity, KernelRegression, KNeighborsRegressor
from gpukde.backends import get_backend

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


def grid_row(backend, n, d, count, target):
    engine, rng, h, axis = (
        get_backend(backend),
        np.random.default_rng(0),
        n ** (-1 / (d + 4)),
        np.linspace(-4, 4, count),
    )
    X = rng.normal(size=(n, d))
    nodes = np.stack(np.meshgrid(*[axis] * d, indexing="ij"), axis=-1).reshape(-1, d)
    X, y, nodes = map(engine.asarray, (X, np.sin(3 * X[:, 0]) + rng.normal(size=n), nodes))
    seconds, grid = timed(lambda: KernelRegression(h, backend=backend).fit(X, y).predict_grid([axis] * d), backend)
    error = regression_error(backend, grid.values, nodes, X, y, h)
    assert error <= RTOL, f"a grid's error of {error:.1e}"
    case = f"Regression, n = {n:,}, {count}^{d} nodes over ±4"
    if backend == "cuda":
        return Row(case, seconds, "KeOps", peers.keops(nodes, X, h, y), target, error)
    return Row(case, seconds, "a plain product", timed(lambda: plain_product(X, y, axis, h))[0], target, error)


def log_density_row(n, d, h, target):
    X, queries = map(get_backend("cuda").asarray, np.random.default_rng(0).normal(size=(2, n, d)))
    seconds, found = timed(lambda: KernelDensity(h, backend="cuda").fit(X).score_samples(queries), "cuda")
    times = {"KeOps": peers.keops(queries, X, h)} | ({"PyTorch": peers.pytorch(queries, X, h)} if d > 7 else {})
    peer, error = min(times, key=times.get), log_error(get_backend("cuda").xp, found, queries, X, h)
    return Row(f"Log density, n = m = {n:,}, d = {d}", seconds, peer, times[peer], target, error)


def log_error(xp, found, queries, X, h, weights=None):
    error, shares = 0.0, xp.full(len(X), 1 / len(X)) if weights is None else weights / weights.sum()
    for row in checked_rows(queries, 48).tolist():
        logs = log_weights(xp, queries[row], X, h, "gaussian") + xp.log(shares)
        exact = float(logs.max() + xp.log(xp.exp(logs - logs.max()).sum()))
        exact -= X.shape[1] * math.log(h * math.sqrt(2 * math.pi))
        error = max(error, abs(float(found[row]) - exact) / max(1, abs(exact)))
    assert error <= RTOL, f"a log density's error of {error:.1e}"
    return error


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
            error, target = log_error(np, found, queries, X, h, weights), None if weights is None else 0.1
            yield Row(f"Log density, n = m = {n:,}, d = {d}, {name}", seconds, "plain", usual, target, error)
    for size in (n // 4, n):
        X = rng.integers(0, 2, (size, 5)).astype(float)
        y = X.sum(axis=1) + rng.normal(size=size)
        seconds = timed(lambda X=X, y=y: KNeighborsRegressor("cv", backend="numpy").fit(X, y), warm=False)[0]
        yield Row(f"Choosing k, n = {size:,}, 5 binary columns", seconds)


def default_fit_rows(n):
    for shape, d, limit in [(towns, 2, 0.4), (towns, 3, 1.5), (survey, 3, 1.5), (survey, 6, 2), (survey, 20, 4)]:
        X = shape(n, d, rng := np.random.default_rng(0))
        y = np.sin(X[:, 0] / X[:, 0].std()) + rng.normal(size=n)
        for estimator in (KernelDensity, KernelRegression):
            seconds = timed(lambda X=X, y=y, estimator=estimator: estimator(backend="cuda").fit(X, y), "cuda")[0]
            case = f"{estimator.__name__}().fit, n = {n:,}, {shape.__name__}, d = {d}, within {limit} s"
            yield Row(case, seconds, met=seconds <= limit)


def rows(backend):
    if backend == "numpy":
        yield from (grid_row(backend, 2**15, d, count, 0.5) for d, count in [(4, 16), (5, 10), (6, 7)])
        yield from hard_rows(10**5)
        return
    for d, count, target in [(2, 1024, 220), (3, 128, 90), (4, 32, 30), (5, 16, 15), (6, 10, 10), (7, 7, 8)]:
        yield grid_row(backend, 2**20, d, count, target)
    for d, target in {1: 220, 2: 220, 3: 70, 5: 5, 7: 2.2}.items():
        yield log_density_row(2**20, d, 2 ** (-20 / (d + 4)), target)
    for d, target in {16: 3, 32: 5, 128: 5}.items():
        yield log_density_row(2**18, d, math.sqrt(d) / 6, target)
    yield from default_fit_rows(2 * 10**6)
