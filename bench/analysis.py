"""What local linear fits, standard errors, bounds and periods cost beside the plain estimators."""

import itertools
from functools import partial

import numpy as np
from scipy.special import ndtr

from bench.table import Row, timed
from gpukde import KernelDensity, KernelRegression
from gpukde.backends import get_backend

SIZES = {"cuda": 2**20, "numpy": 10**5}
CHECKED = 8


def gaussian_weights(queries, X, h):
    return np.exp(-0.5 * sum(((X[:, k] - queries[:, k, None]) / h) ** 2 for k in range(X.shape[1])))


def local_linear(queries, X, y, h):
    fits = []
    for query, weights in zip(queries, gaussian_weights(queries, X, h), strict=True):
        design = np.column_stack([np.ones(len(X)), (X - query) / h])
        fits.append(np.linalg.solve(design.T * weights @ design, design.T * weights @ y)[0])
    return np.array(fits)


def folded_density(queries, X, h, maps):
    images = (np.column_stack([f(queries[:, 0]), g(queries[:, 1])]) for f, g in itertools.product(maps, repeat=2))
    return sum(gaussian_weights(image, X, h).mean(axis=1) for image in images) / (2 * np.pi * h * h)


class Bench:
    def __init__(self, backend):
        self.backend, self.engine, self.n = backend, get_backend(backend), SIZES[backend]
        self.rng = np.random.default_rng(0)

    def data(self, draw, d=2):
        """Return points and queries on the host, the same on the backend, and Scott's bandwidth."""
        host = draw((self.n, d)), draw((self.n, d))
        return *host, *map(self.engine.asarray, host), host[0].std() * self.n ** (-1 / (d + 4))

    def time(self, call):
        return timed(call, self.backend, budget=0.2 if self.backend == "cuda" else 1.0)

    def error(self, result, expected, scale):
        error = float((abs(self.engine.to_host(result[:CHECKED]) - expected) / scale).max())
        assert error <= 1e-5, error
        return error

    def regression(self, name, draw):
        X, Q, points, queries, h = self.data(draw)
        y = (X**2).sum(axis=1) + self.rng.normal(0, 0.5, self.n)
        responses, case = self.engine.asarray(y), f"{name}, d = 2, n = m = {self.n:,}"

        def fit(degree):
            return KernelRegression(h, degree=degree, backend=self.backend).fit(points, responses)

        plain, _ = self.time(lambda: fit(0).predict(queries))
        seconds, result = self.time(lambda: fit(1).predict(queries))
        error = self.error(result, local_linear(Q[:CHECKED], X, y, h), np.ptp(y))
        yield Row(f"local linear, {case}", seconds, "Nadaraya-Watson", plain, 1 / 6, error)
        seconds, (_, result) = self.time(lambda: fit(0).predict(queries, return_std=True))
        weights, residuals = gaussian_weights(Q[:CHECKED], X, h), y - self.engine.to_host(fit(0).loo_predict())
        expected = np.sqrt(weights**2 @ residuals**2) / weights.sum(axis=1)
        error = self.error(result, expected, expected)
        yield Row(f"standard errors, {case}", seconds, "Nadaraya-Watson", plain, 1 / 5, error)

    def density(self, name, draw, maps, **domain):
        X, Q, points, queries, h = self.data(draw)

        def fit(**settings):
            return KernelDensity(h, backend=self.backend, **settings).fit(points)

        plain, _ = self.time(lambda: fit().pdf(queries))
        seconds, result = self.time(lambda: fit(**domain).pdf(queries))
        expected = folded_density(Q[:CHECKED], X, h, maps)
        error = self.error(result, expected, expected)
        yield Row(f"{name}, d = 2, n = m = {self.n:,}", seconds, "plain density", plain, 1 / 2, error)
        axes = [np.linspace(0, np.quantile(X, 0.999), 512)] * 2
        plain, _ = self.time(lambda: fit().pdf_grid(axes))
        seconds, grid = self.time(lambda: fit(**domain).pdf_grid(axes))
        expected = folded_density(np.column_stack([np.zeros(CHECKED), axes[1][:CHECKED]]), X, h, maps)
        error = self.error(grid.values[0], expected, expected)
        yield Row(f"{name}, 512² grid, n = {self.n:,}", seconds, "plain density", plain, 1 / 2, error)

    def matrix_grids(self):
        shape = np.array([[1, 0.8], [0.8, 1]])
        X, _, points, _, h = self.data(lambda size: self.rng.standard_normal(size) @ np.linalg.cholesky(shape).T)
        y = self.engine.asarray(np.sin(X[:, 0]) + self.rng.normal(0, 0.3, self.n))
        grids = {
            "density": lambda h: KernelDensity(h, backend=self.backend).fit(points).pdf_grid(512),
            "regression": lambda h: KernelRegression(h, backend=self.backend).fit(points, y).predict_grid(512),
        }
        for name, grid in grids.items():
            plain, seconds = (self.time(partial(grid, bandwidth))[0] for bandwidth in (h, h * h * shape))
            yield Row(f"matrix bandwidth, {name}, 512² grid, n = {self.n:,}", seconds, "a diagonal one", plain, 1 / 3)

    def cdf(self, d):
        X, Q, points, queries, h = self.data(self.rng.standard_normal, d)
        plain, _ = self.time(lambda: KernelDensity(h, backend=self.backend).fit(points).pdf(queries))
        seconds, result = self.time(lambda: KernelDensity(h, backend=self.backend).fit(points).cdf(queries))
        error = self.error(result, [ndtr((q - X) / h).prod(axis=1).mean() for q in Q[:CHECKED]], 1.0)
        return Row(f"cdf, normal, d = {d}, n = m = {self.n:,}", seconds, "pdf", plain, error=error)


def rows(backend):
    bench = Bench(backend)
    rng = bench.rng
    yield from bench.regression("uniform", rng.random)
    yield from bench.regression("normal", rng.standard_normal)
    yield from bench.density(
        "bounds, exponential", rng.standard_exponential, [np.positive, np.negative], bounds=[(0, None)] * 2
    )
    yield from bench.density(
        "bounds, uniform", rng.random, [np.positive, np.negative, lambda x: 2 - x], bounds=[(0, 1)] * 2
    )
    yield from bench.density(
        "periods, uniform", rng.random, [np.positive, lambda x: x - 1, lambda x: x + 1], periods=[1, 1]
    )
    yield from bench.matrix_grids()
    for d in (1, 2, 3):
        yield bench.cdf(d)
