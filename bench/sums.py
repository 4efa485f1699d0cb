"""Density and regression at a given bandwidth, ``fit`` included, beside the fastest peers.

Data are standard normal and h = n^(−1/(d+4)), 2.2 times that for the Epanechnikov kernel, unless a row says otherwise.
"""

import math
from dataclasses import dataclass

import numpy as np

from bench import peers
from bench.exact import density_error, regression_error
from bench.table import Row, timed
from gpukde import KernelDensity, KernelRegression
from gpukde.backends import get_backend

N = 2**20


@dataclass
class Case:
    """Points and queries on a backend. ``axes`` replaces the queries by a grid's nodes."""

    backend: str
    points: np.ndarray
    queries: np.ndarray | None = None
    axes: list | None = None
    h: float | None = None
    kernel: str = "gaussian"
    rtol: float = 1e-5
    regression: bool = False

    def __post_init__(self):
        n, d = self.points.shape
        self.h = self.h or n ** (-1 / (d + 4)) * (1 if self.kernel == "gaussian" else 2.2)
        if self.axes:
            self.queries = np.stack(np.meshgrid(*self.axes, indexing="ij"), axis=-1).reshape(-1, d)
        y = np.sin(self.points[:, 0]) + np.random.default_rng(1).normal(size=n)
        self.on_host = self.points, self.queries, y
        self.points, self.queries, self.y = map(get_backend(self.backend).asarray, self.on_host)

    def call(self, points, queries, y):
        settings = {"kernel": self.kernel, "rtol": self.rtol, "backend": self.backend}
        if self.regression:
            model = KernelRegression(self.h, **settings).fit(points, y)
            return model.predict_grid(self.axes).values if self.axes else model.predict(queries)
        model = KernelDensity(self.h, **settings).fit(points)
        return model.pdf_grid(self.axes).values if self.axes else model.pdf(queries)

    def error(self, found):
        if self.regression:
            return regression_error(self.backend, found, self.queries, self.points, self.y, self.h)
        return density_error(self.backend, found, self.queries, self.points, self.h, self.kernel)

    def row(self, label, peer="", peer_seconds=None, target=None):
        seconds, found = timed(lambda: self.call(self.points, self.queries, self.y), self.backend, budget=0.3)
        error = self.error(found)
        assert error <= self.rtol, f"{label}: an error of {error:.1e}"
        note = ""
        if self.backend == "cuda":
            from_host, _ = timed(lambda: self.call(*self.on_host), "cuda", budget=0.05, warm=False)
            note = f"{1e3 * from_host:,.1f} ms from NumPy"
        return Row(label, seconds, peer, peer_seconds, target, error, note)

    def beside_keops(self, label, target):
        y, double = self.y if self.regression else None, self.rtol < 1e-8
        best = "KeOps" + " float64" * double, peers.keops(self.queries, self.points, self.h, y, self.kernel, double)
        if self.points.shape[1] >= 8:
            best = min(best, ("PyTorch", peers.pytorch(self.queries, self.points, self.h)), key=lambda peer: peer[1])
        return self.row(label, *best, target)


def normal(backend, d, n=N, m=None, **settings):
    rng = np.random.default_rng(d)
    return Case(backend, rng.normal(size=(n, d)), rng.normal(size=(m or n, d)), **settings)


def cube(nodes, d):
    return [np.linspace(-4, 4, nodes)] * d


def gpu_cases():
    """Yield each row's label, case and target against the GPU peers."""
    for d, target in ((1, 100), (2, 100), (3, 30), (4, 1.5), (5, 1.5), (6, 1.5), (7, 1.5)):
        yield f"Gaussian density, d = {d}", normal("cuda", d), target
    for d in (2, 3):
        yield f"Gaussian regression, d = {d}", normal("cuda", d, regression=True), 6
    yield "Gaussian density, d = 2, rtol = 1e-12", normal("cuda", 2, rtol=1e-12), 100
    for d, target in ((1, 100), (3, 30)):
        yield f"Epanechnikov density, d = {d}", normal("cuda", d, kernel="epanechnikov"), target
    for d, target in ((8, 2), (32, 5), (128, 5)):
        case = normal("cuda", d, 2**18, h=math.sqrt(d) / 6, rtol=1e-4)
        yield f"Gaussian density, d = {d}, n = m = 2¹⁸, h = √d / 6, rtol = 1e-4", case, target
    yield "Gaussian density, d = 128, n = m = 2¹⁸, h = √d / 6", normal("cuda", 128, 2**18, h=math.sqrt(128) / 6), None


def gpu_rows():
    from gpukde.sums.forcing import forced

    for label, case, target in gpu_cases():
        yield case.beside_keops(label, target)
    with forced("cuda", "no lattice"):
        yield normal("cuda", 3, h=3.0).beside_keops("Tiles alone, d = 3, h = 3: nothing skipped", 1.35)
        for d in (2, 3):
            yield normal("cuda", d).beside_keops(f"Tiles alone, Gaussian density, d = {d}", 6)
            yield normal("cuda", d, regression=True).beside_keops(f"Tiles alone, Gaussian regression, d = {d}", 6)
    small = normal("cuda", 2, 1000).beside_keops("n = m = 1,000, d = 2; the target is within 1 ms", None)
    small.met = small.seconds < small.peer_seconds + 1e-3
    yield small
    case = normal("cuda", 2, regression=True)
    widths = np.geomspace(0.2, 10, 16) * case.h
    seconds, _ = timed(lambda: KernelRegression(1, backend="cuda").fit(case.points, case.y).cv_scores(widths), "cuda")
    label = "Regression CV scores at 16 bandwidths from h / 5 to 10 h, d = 2"
    yield Row(label, seconds, "KeOps, one pass", peers.keops_scan(case.points, case.y, widths), 50)


def cpu_rows():
    from KDEpy import FFTKDE
    from scipy.stats import gaussian_kde
    from statsmodels.nonparametric.kernel_regression import KernelReg

    for n, d, target in ((20_000, 2, 5), (20_000, 8, 5), (100_000, 2, 300)):
        case, share = normal("numpy", d, n), 2000
        seconds, _ = timed(
            lambda case=case, share=share: gaussian_kde(case.points.T, case.h)(case.queries[:share].T), warm=False
        )
        yield case.row(
            f"Gaussian density, n = m = {n:,}, d = {d}", "SciPy, scaled from 2,000 queries", seconds * n / share, target
        )
    case = normal("numpy", 2, 10_000, regression=True)
    seconds, _ = timed(lambda: KernelReg(case.y, case.points, "cc", "lc", [case.h] * 2).fit(case.queries), warm=False)
    yield case.row("Regression, n = m = 10,000, d = 2", "statsmodels", seconds, 20)
    for rtol, target in ((1e-5, 0.5), (1e-3, 1.3)):
        points = np.random.default_rng(2).normal(size=(10**6, 2))
        axes = [np.linspace(low - 0.1, high + 0.1, 512) for low, high in zip(points.min(0), points.max(0), strict=True)]
        case = Case("numpy", points, axes=axes, rtol=rtol)
        seconds, _ = timed(lambda case=case: FFTKDE(bw=case.h).fit(case.points).evaluate(512))
        yield case.row(f"10⁶ points to a 512² grid, rtol = {rtol:g}", "KDEpy FFTKDE (binned)", seconds, target)


def rows(backend):
    return gpu_rows() if backend == "cuda" else cpu_rows()
