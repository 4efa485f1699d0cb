"""Quantiles, the classifier and the counting estimators, ``fit`` included.

Data are standard normal with y = sin(2x) + noise, and h = n^(−1/(d+4)), 2.2 times that for the Epanechnikov kernel.
"""

import warnings

import numpy as np

from bench.exact import checked_rows, log_weights
from bench.table import Row, timed
from gpukde import ECDF, EmptyWindowWarning, Histogram, KernelClassifier, KernelQuantileRegression, KernelRegression
from gpukde.backends import get_backend
from gpukde.sums.forcing import forced

RTOL = 1e-5


def data(backend, n):
    rng = np.random.default_rng(0)
    points, queries = rng.normal(size=(2, n, 2))
    y = np.sin(2 * points[:, 0]) + 0.5 * rng.normal(size=n)
    return map(get_backend(backend).asarray, (points, queries, y))


def exact_shares(backend, queries, points, h, kernel):
    """Yield some rows, each with the points' shares of its weight, or None if its window is empty."""
    xp = get_backend(backend).xp
    for row in checked_rows(queries, 48).tolist():
        logs = log_weights(xp, queries[row], points, h, kernel)
        weights = xp.exp(logs - logs.max()) if logs.max() > -np.inf else None
        yield row, None if weights is None else weights / weights.sum()


def median_row(backend, n, kernel="gaussian", narrowing=1, target=None):
    """The error is how far one half lies from the answer's step of the cumulative weight."""
    points, queries, y = data(backend, n)
    h = n ** (-1 / 6) * (1 if kernel == "gaussian" else 2.2) / narrowing

    def predict(estimator):
        with warnings.catch_warnings(action="ignore", category=EmptyWindowWarning):
            return estimator(h, kernel=kernel, backend=backend).fit(points, y).predict(queries)

    warm = backend == "cuda"
    seconds, found = timed(lambda: predict(KernelQuantileRegression), backend, warm=warm)
    error = 0.0
    for row, shares in exact_shares(backend, queries, points, h, kernel):
        assert (shares is None) == np.isnan(float(found[row]))
        if shares is not None:
            error = max(error, float(shares[y < found[row]].sum()) - 0.5, 0.5 - float(shares[y <= found[row]].sum()))
    assert error <= RTOL, f"median: an error of {error:.1e}"
    case = f"Conditional median, n = m = {n:,}, d = 2, {kernel}" + (f", h / {narrowing}" if narrowing > 1 else "")
    if target is None:
        return Row(case, seconds, error=error)
    with forced(backend, "no lattice"):
        mean, _ = timed(lambda: predict(KernelRegression), backend, warm=warm)
    return Row(case, seconds, "gpukde's mean, tiled", mean, target, error)


def classifier_row(backend, n):
    points, queries, y = data(backend, n)
    labels, h = 1 * (y > -0.5) + 1 * (y > 0.5), n ** (-1 / 6)
    model = KernelClassifier(h, backend=backend)
    seconds, found = timed(lambda: model.fit(points, labels).predict_proba(queries), backend)
    error = max(
        abs(float(found[row, k] - shares[labels == k].sum()))
        for row, shares in exact_shares(backend, queries, points, h, "gaussian")
        for k in range(3)
    )
    assert error <= RTOL, f"classifier: an error of {error:.1e}"
    return Row(f"Probabilities of 3 classes, n = m = {n:,}, d = 2", seconds, error=error)


def counting_rows(backend, n):
    from scipy.stats import ecdf

    engine = get_backend(backend)
    on_host, queries_on_host = np.random.default_rng(0).normal(size=(2, n))
    x, queries = engine.asarray(on_host), engine.asarray(queries_on_host)

    seconds, found = timed(lambda: ECDF(backend=backend).fit(x).cdf(queries), backend)
    peer, expected = timed(lambda: ecdf(on_host).cdf.evaluate(queries_on_host), warm=False)
    np.testing.assert_allclose(engine.to_host(found), expected, rtol=1e-12)
    yield Row(f"ECDF, n = m = {n:,}", seconds, "SciPy, CPU", peer)

    seconds, model = timed(lambda: Histogram(backend=backend).fit(x), backend)
    peer, (expected, _) = timed(lambda: np.histogram(on_host, "fd", density=True), warm=False)
    np.testing.assert_allclose(model.density_, expected, rtol=1e-12)
    yield Row(f"Histogram, Freedman-Diaconis, n = {n:,}", seconds, "NumPy, CPU", peer)


def rows(backend):
    yield median_row(backend, 10**5, target=0.1)
    yield median_row(backend, 10**5, narrowing=10, target=0.1)
    yield median_row(backend, 10**5, "epanechnikov", target=0.1)
    yield median_row(backend, 10**6)
    yield classifier_row(backend, 10**6)
    yield from counting_rows(backend, 10**6)
