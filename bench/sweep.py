"""Every public method at many sizes and settings, each beside the CPU peer a user would otherwise pick.

Where there is no peer, the bare sum stands in, with an allowance for the extra sums that the method needs. Each method
runs at every size and dimension: once with the default kernel and norm, and once with a seeded draw of the others.
The table lists the worst gaps. ``SWEEP_SECONDS`` limits the run, which then covers a random share of the cases, and
``SWEEP_ONLY`` is a regular expression that their labels must match.
"""

import contextlib
import functools
import io
import itertools
import os
import re
import tempfile
import time
import warnings
from dataclasses import dataclass

import numpy as np
from scipy import stats
from sklearn import neighbors

import gpukde
from bench.table import Row, timed
from gpukde.backends import get_backend
from gpukde.cli import main
from gpukde.kernels import KERNELS, equivalent_width
from gpukde.metrics import NAMED_EXPONENTS

SIZES, DIMENSIONS, SHAPES = (100, 10**4, 10**6), (1, 2, 3, 6, 50), ("skewed", "clustered", "rounded")
# The pairs that a quadratic case may meet, and the queries on which a peer is timed before scaling up.
MOST_PAIRS = {"numpy": 3e8, "cuda": 3e10}
PEER_PAIRS = 2e7
OVERHEAD = 1e-3
WORST = 30


@functools.lru_cache(maxsize=2)
def table(shape, n, d):
    rng = np.random.default_rng(n + d)
    x = rng.normal(size=(n, d))
    if shape == "clustered":
        cluster = rng.integers(12, size=n)
        x = x * rng.uniform(0.05, 0.5, (12, 1))[cluster] + rng.normal(size=(12, d))[cluster]
    x = {"skewed": np.exp(0.8 * x), "rounded": x.round(1)}.get(shape, x)
    return x, np.sin(2 * x[:, 0]) + rng.normal(0, 0.5, n), rng.exponential(size=n)


@dataclass
class Case:
    backend: str
    n: int
    d: int
    shape: str
    kernel: str = "gaussian"
    metric: str = "euclidean"
    weighted: bool = False

    def __str__(self):
        return f"n = {self.n:,}, d = {self.d}, {self.shape}, {self.kernel}, {self.metric}" + ", weights" * self.weighted

    @property
    def m(self):
        linear = self.d == 1 or (self.d == 2 and (self.kernel, self.metric) == ("gaussian", "euclidean"))
        return self.n if linear else int(min(self.n, MOST_PAIRS[self.backend] / self.n / (1 + self.d / 10)))

    def load(self):
        self.X, self.y, weights = table(self.shape, self.n, self.d)
        self.w, self.labels = weights if self.weighted else None, np.digitize(self.y, [-0.3, 0.5])
        self.Q = self.X[: self.m] + 0.01
        self.h = self.n ** (-1 / (self.d + 4)) * equivalent_width(
            KERNELS[self.kernel], self.d, NAMED_EXPONENTS[self.metric]
        )
        self.settings = {"bandwidth": self.h, "kernel": self.kernel, "metric": self.metric, "backend": self.backend}
        self.axes = [
            np.linspace(low, high, max(2, int(self.m ** (1 / self.d))))
            for low, high in zip(*get_backend("numpy").extent(self.X), strict=True)
        ]

    def density(self, **settings):
        return gpukde.KernelDensity(**self.settings | settings).fit(self.X, sample_weight=self.w)

    def regression(self, kind=gpukde.KernelRegression, y=None, **settings):
        return kind(**self.settings | settings).fit(self.X, self.y if y is None else y, self.w)

    def neighbours(self, kind, y, k=10):
        return kind(k, metric=self.metric, backend=self.backend).fit(self.X, y, self.w)

    def simple(self, kind, *settings):
        return kind(*settings, backend=self.backend).fit(self.X, sample_weight=self.w)

    def scaled(self, fit, query, pairs=PEER_PAIRS):
        """Return a peer's time to fit, plus its time on some of the queries scaled up to all."""
        share = int(min(self.m, max(20, pairs / self.n / (1 + self.d / 10))))
        fitting, model = timed(fit, budget=0.01, warm=self.n <= 100)
        return (
            fitting + timed(lambda: query(model, self.Q[:share]), budget=0.01, warm=self.n <= 100)[0] * self.m / share
        )


def density_peer(c):
    if gaussian(c):
        return "SciPy", c.scaled(lambda: stats.gaussian_kde(c.X.T, c.h, c.w), lambda model, Q: model(Q.T))
    kernel = {"triangular": "linear", "rectangular": "tophat", "biweight": "cosine"}.get(c.kernel, c.kernel)
    model = neighbors.KernelDensity(bandwidth=c.h, kernel=kernel, metric=c.metric, rtol=1e-5)
    if c.n * c.d > 3e6:
        return bare(2)(c)
    return "scikit-learn", c.scaled(
        lambda: model.fit(c.X, sample_weight=c.w), lambda model, Q: model.score_samples(Q), 5e6
    )


def regression_peer(kind):
    def peer(c):
        from statsmodels.nonparametric.kernel_regression import KernelReg

        if c.n * c.d > 3e6:
            return bare(3 if kind == "lc" else (c.d + 2) ** 2)(c)
        return "statsmodels", c.scaled(
            lambda: KernelReg(c.y, c.X, "c" * c.d, kind, [c.h] * c.d), lambda model, Q: model.fit(Q), 1e6
        )

    return peer


def neighbours_peer(c):
    model = neighbors.KNeighborsRegressor(10, metric=c.metric, n_jobs=-1 if c.n > 100 else None)
    return "scikit-learn", c.scaled(
        lambda: model.fit(c.X, c.y), lambda model, Q: model.predict(Q), 3e8 if c.d > 3 else 3e10
    )


def bare(allowance):
    def peer(c):
        seconds, _ = timed(
            lambda: gpukde.kernel_sum(c.Q, c.X, c.w, **c.settings), c.backend, budget=0.01, warm=c.backend == "cuda"
        )
        return f"{allowance} bare sums", allowance * seconds

    return peer


def plain(name, call):
    return lambda c: (name, timed(lambda: call(c), budget=0.01)[0])


def anywhere(c):
    return True


def on_a_line(c):
    return c.d == 1


def all_rows(c):
    return c.m == c.n


def on_a_grid(c):
    return c.d <= 3


def gaussian(c):
    return (c.kernel, c.metric) == ("gaussian", "euclidean")


def with_factor(c):
    X = np.column_stack([c.X, c.labels])
    settings = c.settings | {"bandwidth": [c.h] * c.d + [0.2], "scales": ["linear"] * c.d + ["nominal"]}
    return gpukde.KernelRegression(**settings).fit(X, c.y, c.w).predict(X[: c.m])


def with_groups(c):
    return gpukde.KernelRegression(**c.settings).fit(c.X, c.y, c.w, np.arange(c.n) // 8).loo_predict()


def conditional(c):
    return gpukde.ConditionalDensity(c.h, backend=c.backend).fit(c.X, c.y, c.w)


def on_the_sphere(c):
    degrees, settings = c.X.clip(-80, 80), c.settings | {"bandwidth": 111 * c.h, "metric": gpukde.Sphere()}
    return gpukde.KernelDensity(**settings).fit(degrees, sample_weight=c.w).pdf(degrees[: c.m])


@functools.lru_cache(maxsize=1)
def saved(shape, n, d):
    folder = tempfile.TemporaryDirectory()
    header = ",".join(f"x{k}" for k in range(d))
    np.savetxt(f"{folder.name}/X.csv", table(shape, n, d)[0], "%.6f", ",", header=header, comments="")
    return folder


def from_a_file(c):
    folder, columns = saved(c.shape, c.n, c.d).name, [f"-xx{k}" for k in range(c.d)]
    with contextlib.redirect_stderr(io.StringIO()) as summary:
        options = "--backend", c.backend, "--out", f"{folder}/out.csv"
        assert main(["density", f"{folder}/X.csv", *columns, *options]) == 0, summary.getvalue()


def command_parts(c):
    path, model = f"{saved(c.shape, c.n, c.d).name}/X.csv", gpukde.KernelDensity(backend=c.backend)
    seconds, _ = timed(
        lambda: model.fit(np.loadtxt(path, delimiter=",", skiprows=1)).pdf_grid(), c.backend, 0.01, False
    )
    return "NumPy's read, the estimator and 0.3 s", seconds + 0.3


# name: (where it applies, our call, the peer)
METHODS = {
    "pdf": (anywhere, lambda c: c.density().pdf(c.Q), density_peer),
    "score_samples": (anywhere, lambda c: c.density().score_samples(c.Q), density_peer),
    "pdf_grid": (on_a_grid, lambda c: c.density().pdf_grid(c.axes), bare(3)),
    "pdf with bounds": (on_a_grid, lambda c: c.density(bounds=[(axis[0], None) for axis in c.axes]).pdf(c.Q), bare(3)),
    "density cv_scores": (all_rows, lambda c: c.density().cv_scores([c.h, 1.2 * c.h], "mlcv"), bare(4)),
    "density auto": (
        anywhere,
        lambda c: c.density(bandwidth="auto"),
        lambda c: ("two seconds", 2.0 if c.n > 100 else 0.1),
    ),
    "cdf": (
        lambda c: c.d == 1 or gaussian(c),
        lambda c: c.density().cdf(c.Q),
        bare(20),
    ),
    "ppf": (on_a_line, lambda c: c.density().ppf(np.linspace(0.01, 0.99, 99)), bare(20)),
    "sample": (
        anywhere,
        lambda c: c.density().sample(c.n, 0),
        plain("SciPy", lambda c: stats.gaussian_kde(c.X.T, c.h, c.w).resample(c.n)),
    ),
    "level": (on_a_grid, lambda c: c.density().level([0.5, 0.9]), lambda c: ("two seconds", 2.0 if c.n > 100 else 0.1)),
    "predict": (anywhere, lambda c: c.regression().predict(c.Q), regression_peer("lc")),
    "predict_grid": (on_a_grid, lambda c: c.regression().predict_grid(c.axes), bare(4)),
    "local linear": (
        lambda c: c.d <= 32,
        lambda c: c.regression(degree=1).predict(c.Q),
        regression_peer("ll"),
    ),
    "gradient": (anywhere, lambda c: c.regression().gradient(c.Q), regression_peer("lc")),
    "loo_predict": (all_rows, lambda c: c.regression().loo_predict(), bare(3)),
    "return_std": (all_rows, lambda c: c.regression().predict(c.Q, return_std=True), bare(10)),
    "confidence_band": (lambda c: all_rows(c) and c.d <= 6, lambda c: c.regression().confidence_band(c.Q), bare(40)),
    "regression auto": (
        anywhere,
        lambda c: c.regression(bandwidth="auto"),
        lambda c: ("five seconds", 5.0 if c.n > 100 else 0.1),
    ),
    "Nearest(30)": (
        anywhere,
        lambda c: c.regression(bandwidth=gpukde.Nearest(30)).predict(c.Q),
        lambda c: ("3 neighbour searches", 3 * neighbours_peer(c)[1]),
    ),
    "median": (anywhere, lambda c: c.regression(gpukde.KernelQuantileRegression).predict(c.Q), bare(100)),
    "predict_proba": (anywhere, lambda c: c.regression(gpukde.KernelClassifier, c.labels).predict_proba(c.Q), bare(5)),
    "k-NN regression": (
        anywhere,
        lambda c: c.neighbours(gpukde.KNeighborsRegressor, c.y).predict(c.Q),
        neighbours_peer,
    ),
    "k-NN classes": (
        anywhere,
        lambda c: c.neighbours(gpukde.KNeighborsClassifier, c.labels).predict(c.Q),
        neighbours_peer,
    ),
    "density gradient": (anywhere, lambda c: c.density().gradient(c.Q), lambda c: bare(3 + c.d // 10)(c)),
    "loo_score_samples": (all_rows, lambda c: c.density().loo_score_samples(), bare(3)),
    "asinh scale": (anywhere, lambda c: c.density(scales="asinh").pdf(c.Q), bare(4)),
    "factor": (anywhere, with_factor, bare(6)),
    "groups": (all_rows, with_groups, bare(6)),
    "conditional pdf": (gaussian, lambda c: conditional(c).pdf(c.Q[:10_000], c.y[: min(c.m, 10_000)]), bare(30)),
    "conditional ppf": (gaussian, lambda c: conditional(c).ppf(c.Q[:10_000], [0.5]), bare(100)),
    "adaptive": (all_rows, lambda c: c.density(adaptive=0.5).pdf(c.Q), bare(20)),
    "sphere": (lambda c: c.d == 2 and c.metric == "euclidean", on_the_sphere, bare(20)),
    "region": (lambda c: c.d == 2, lambda c: c.density().region().__geo_interface__, lambda c: ("five seconds", 5.0)),
    "command line": (lambda c: c.d <= 3 and gaussian(c), from_a_file, command_parts),
    "ECDF": (
        on_a_line,
        lambda c: c.simple(gpukde.ECDF).cdf(c.Q),
        plain("SciPy", lambda c: stats.ecdf(c.X[:, 0]).cdf.evaluate(c.Q[:, 0])),
    ),
    "Histogram": (
        on_a_line,
        lambda c: c.simple(gpukde.Histogram),
        plain(
            "NumPy",
            lambda c: np.histogram(
                c.X, np.histogram_bin_edges(c.X, "fd"), weights=None if c.w is None else c.w[:, None]
            ),
        ),
    ),
    "NaiveDensity": (on_a_line, lambda c: c.simple(gpukde.NaiveDensity, c.h).pdf(c.Q), bare(3)),
}


def cases(backend):
    rng, found = np.random.default_rng(0), []
    for n, d, name in itertools.product(SIZES, DIMENSIONS, METHODS):
        shape, other = rng.choice(SHAPES, 2).tolist()
        drawn = str(rng.choice(list(KERNELS))), str(rng.choice(list(NAMED_EXPONENTS))), bool(rng.integers(2))
        found += [(name, Case(backend, n, d, shape)), (name, Case(backend, n, d, other, *drawn))]
    found = [found[index] for index in rng.permutation(len(found))]
    only = os.environ.get("SWEEP_ONLY", "")
    return [(name, case) for name, case in found if METHODS[name][0](case) and re.search(only, f"{name}; {case}")]


def measure(name, case):
    _, ours, peer = METHODS[name]
    case.load()
    if ours is from_a_file:
        saved(case.shape, case.n, case.d)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        seconds, _ = timed(lambda: ours(case), case.backend, budget=0.01, warm=case.backend == "cuda" or case.n <= 100)
        peer_name, peer_seconds = peer(case)
    return Row(
        f"{name}; {case}",
        seconds,
        peer_name,
        peer_seconds,
        met=seconds <= peer_seconds + OVERHEAD,
        note=f"{case.m:,} queries",
    )


def rows(backend):
    queue, measured = cases(backend), []
    total, deadline = len(queue), time.monotonic() + float(os.environ.get("SWEEP_SECONDS", "inf"))
    while queue and time.monotonic() < deadline:
        measured.append(measure(*queue.pop()))
    yield from sorted(measured, key=lambda row: (row.peer_seconds + OVERHEAD) / row.seconds)[:WORST]
    yield Row(
        f"{len(measured)} of {total} cases run", note=f"{sum(not row.met for row in measured)} slower than their peer"
    )
