"""Calls with no settings at all, on NumPy rows that are shaped like real ones."""

import os
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np

from bench.exact import log_error, regression_error
from bench.shapes import survey, towns
from bench.table import Row, timed
from gpukde import KernelDensity, KernelQuantileRegression, KernelRegression, Nearest

PEER_QUERIES = 200
README_EXAMPLE = """
import time, numpy
from gpukde import KernelDensity
X, start = numpy.random.default_rng(0).normal(size=(1_000_000, 2)), time.perf_counter()
KernelDensity(backend={!r}).fit(X).pdf_grid(512).values.max()
print(time.perf_counter() - start)
"""


def table(shape, n, d):
    X = shape(n, d, rng := np.random.default_rng(0))
    return X, np.sin(X[:, 0] / X[:, 0].std()) + rng.normal(size=n)


def fits(backend, n):
    """Yield each case, its call, and the seconds that it may take on a GPU."""
    for shape, d, limit in [(towns, 2, 0.4), (towns, 3, 1.5), (survey, 3, 1.5), (survey, 6, 2), (survey, 20, 4)]:
        X, y = table(shape, n, d)
        for kind in (KernelDensity, KernelRegression):
            case = f"`{kind.__name__}().fit`, n = {n:,}, {shape.__name__}, d = {d}"
            yield case, partial(kind(backend=backend).fit, X, y), limit
    X, y = table(towns, n, 2)
    case = f"`KernelQuantileRegression().fit`, n = {n:,}, towns, d = 2"
    yield case, partial(KernelQuantileRegression(backend=backend).fit, X, y), 4
    if backend == "cuda":
        model = KernelRegression(Nearest(200), backend=backend)
        yield f"`Nearest(200)` to a 1024² grid, n = {n:,}, towns", lambda: model.fit(X, y).predict_grid(1024), 1.5
    small = np.random.default_rng(0).normal(size=(1000, 2))
    yield "`KernelDensity().fit`, n = 1,000, normal, d = 2", partial(KernelDensity(backend=backend).fit, small), 0.01


def first_calls(backend):
    """Yield the same for the README's example in a new process. The second finds its kernels compiled."""
    with tempfile.TemporaryDirectory() as folder:
        settings = os.environ | {"CUPY_CACHE_DIR": folder, "CUDA_CACHE_PATH": folder}
        for cache, limit in {", empty cache": 3, ", warm cache": 0.4}.items() if backend == "cuda" else [("", None)]:
            printed = subprocess.check_output([sys.executable, "-c", README_EXAMPLE.format(backend)], env=settings)
            yield f"The README's example, after import{cache}", float(printed), limit


def beside_cpu_peers(backend):
    """We choose a bandwidth too, and the peers do not. They are timed on a few queries, and scaled up."""
    from scipy.stats import gaussian_kde
    from statsmodels.nonparametric.kernel_regression import KernelReg

    for shape, n, d in [(towns, 10**6, 2), (survey, 10**5, 6)]:
        (X, y), name = table(shape, n, d), f"at all {n:,} rows, {shape.__name__}, d = {d}"
        density, regression, few = KernelDensity(backend=backend), KernelRegression(backend=backend), X[:PEER_QUERIES]
        seconds, found = timed(
            lambda X=X, model=density: model.fit(X).score_samples(X), backend, warm=backend == "cuda"
        )
        peer, _ = timed(partial(gaussian_kde(X.T), few.T), warm=False)
        error = log_error("numpy", found, X, X, density.bandwidth_)
        assert error <= 1e-5
        yield Row(f"Log density {name}", seconds, "SciPy, scaled", peer * n / len(few), error=error)
        seconds, found = timed(lambda X=X, y=y, model=regression: model.fit(X, y).predict(X), backend, warm=False)
        peer, _ = timed(partial(KernelReg(y, X, "c" * d, "lc", regression.bandwidth_).fit, few), warm=False)
        error = regression_error("numpy", found, X, X, y, regression.bandwidth_)
        assert error <= 1e-5
        yield Row(f"Regression {name}", seconds, "statsmodels, scaled", peer * n / len(few), error=error)


def rows(backend):
    yield from beside_cpu_peers(backend)
    on_gpu = backend == "cuda"
    times = ((case, timed(call, backend, warm=on_gpu)[0], limit) for case, call, limit in fits(backend, 2 * 10**6))
    for case, seconds, limit in (*times, *first_calls(backend)):
        yield Row(case, seconds, note=f"within {limit} s" * on_gpu, met=seconds <= limit if on_gpu else None)
