"""The accuracy contract: every path against the dense formula, on awkward data."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

from gpukde import KernelDensity, KernelRegression, Minkowski, kernel_sum
from gpukde.bandwidth import Window
from gpukde.geometry import Geometry
from gpukde.kernels import KERNELS
from gpukde.rows import Sample
from gpukde.sums import Plan, Queries, Term
from tests import oracle
from tests.smoothers import hat_matrix

SHAPES = ["normal", "offset", "outlier", "cauchy", "far clusters", "rounded", "one spot"]


def awkward(rng, shape, n, d):
    x = rng.standard_cauchy((n, d)) if shape == "cauchy" else rng.normal(size=(n, d))
    x += 1.7e9 * (shape == "offset")
    x[0] += 1e6 * (shape == "outlier")
    x[::2] += 1e5 * (shape == "far clusters")
    return {"rounded": x.round(1), "one spot": np.full_like(x, 0.3)}.get(shape, x)


def assert_within_contract(backend, X, Q, y, weights, h, kernel, p, rtol):
    settings = {"kernel": kernel, "metric": Minkowski(p), "rtol": rtol, "backend": backend}
    expected = oracle.log_density(Q, X, h, kernel, p, weights)
    density = KernelDensity(h, **settings).fit(X, sample_weight=weights)
    occupied = np.isfinite(expected)
    found = density.score_samples(Q)
    assert_array_equal(np.isfinite(found), occupied)
    assert (abs(found[occupied] - expected[occupied]) <= rtol * np.maximum(1, abs(expected[occupied]))).all()
    assert_allclose(density.pdf(Q), np.exp(expected), rtol=rtol, atol=1e-300 * rtol)

    # The formula's own exponents carry a rounding error of their size times 1e-16.
    sharp = occupied & (abs(expected) < rtol * 1e14)
    found = KernelRegression(h, **settings).fit(X, y, weights).predict(Q[sharp])
    expected = oracle.regression(Q, X, y, h, kernel, p, weights)[sharp]
    assert_allclose(found, expected, rtol=1e-15, atol=rtol * np.ptp(y))


@pytest.mark.parametrize("path", ["tiles", "flat", "linear"])
@pytest.mark.parametrize(
    ("kernel", "p", "d"),
    [
        *((kernel, 2, d) for kernel in oracle.KERNELS for d in (1, 2)),
        *(("gaussian", p, 3) for p in (1, 2, 3, math.inf)),
        ("epanechnikov", 1, 3),
        ("triangular", 3, 3),
        ("rectangular", math.inf, 3),
    ],
)
@settings(max_examples=6)
@given(seed=st.integers(0, 2**32))
def test_results_keep_their_tolerance_in_few_dimensions(backend, take_path, path, kernel, p, d, seed):
    take_path(path)
    rng = np.random.default_rng(seed)
    n, m = rng.choice([1, 31, 33, 257, 1100]), rng.choice([1, 33, 130])
    X = awkward(rng, rng.choice(SHAPES), n, d)
    Q = X[rng.integers(n, size=m)] + rng.normal(size=(m, d)).round(1) * 0.5
    Q[: m // 4] += np.geomspace(1, 1e4, m // 4)[:, None]
    weights = [None, rng.random(n), 10.0 ** rng.uniform(-250, 0, n)][rng.integers(3)]
    h = rng.choice([0.3, 1.0, 5.0]) * (rng.uniform(0.5, 2, d) if rng.random() < 0.5 else 1)

    assert_within_contract(backend, X, Q, rng.normal(size=n), weights, h, kernel, p, 1e-5)


@pytest.mark.parametrize(
    ("kernel", "p", "d", "h"),
    [
        ("gaussian", 2, 6, 0.5),
        ("gaussian", 2, 9, 1.0),
        ("gaussian", 2, 40, 0.1),
        ("gaussian", 2, 40, 0.4),
        ("gaussian", 2, 40, 3.0),
        ("gaussian", 2, 150, 6.0),
        ("gaussian", 1, 20, 6.0),
        ("gaussian", 20, 20, 1.0),
        ("epanechnikov", 2, 20, 7.0),
        ("rectangular", 2, 20, 6.0),
        ("triangular", math.inf, 20, 3.0),
    ],
)
@pytest.mark.parametrize("shape", ["normal", "offset", "far clusters", "outlier"])
def test_results_keep_their_tolerance_in_many_dimensions(backend, take_path, rng, kernel, p, d, h, shape):
    take_path("tiles")
    X = awkward(rng, shape, 131, d)
    Q = X[rng.integers(131, size=40)] + rng.normal(size=(40, d)) * np.geomspace(0.01, 3, 40)[:, None]

    assert_within_contract(backend, X, Q, rng.normal(size=131), rng.random(131), h, kernel, p, 1e-5)


@pytest.mark.parametrize("rtol", [1e-3, 1e-5, 1e-7, 1e-9, 1e-12])
@pytest.mark.parametrize(
    ("path", "kernel", "d"),
    [
        ("linear", "gaussian", 1),
        ("linear", "gaussian", 2),
        ("linear", "biweight", 1),
        ("tiles", "gaussian", 2),
        ("tiles", "epanechnikov", 2),
        ("tiles", "gaussian", 20),
    ],
)
def test_the_error_follows_rtol(backend, take_path, rng, rtol, path, kernel, d):
    take_path(path)
    n = 1500 if d < 20 else 130
    X, Q = rng.normal(size=(n, d)), 1.5 * rng.normal(size=(260, d))

    assert_within_contract(backend, X, Q, rng.normal(size=n), None, 0.3 * d**0.7, kernel, 2, rtol)


@pytest.mark.parametrize("path", ["tiles", "flat", "linear"])
@pytest.mark.parametrize(("d", "h"), [(1, 3), (1, 0.3), (2, 13), (2, 0.5), (20, 9)])
def test_a_pair_on_the_edge_is_decided_on_the_users_numbers(backend, take_path, rng, path, d, h):
    take_path(path)
    X = rng.integers(0, 20 if d < 20 else 5, (500, d)) * (1 if h > 1 else 0.1)
    inside = np.sqrt(((X[:100, None] - X) ** 2).sum(axis=2)) < h

    assert_allclose(
        kernel_sum(X[:100], X, bandwidth=h, kernel="rectangular", backend=backend), inside.sum(axis=1), rtol=1e-6
    )


@pytest.mark.parametrize("path", ["tiles", "linear"])
@pytest.mark.parametrize(
    ("kernel", "p", "d"),
    [("gaussian", 2, 2), ("gaussian", 3, 2), ("biweight", 2, 1), ("triangular", 2, 1), ("epanechnikov", 1, 2)],
)
def test_moments_and_slopes_are_centred_on_the_query(engine, take_path, rng, path, kernel, p, d):
    take_path(path)
    X, Q, values, h = (
        rng.normal(size=(900, d)) + 1e4,
        rng.normal(size=(70, d)) / 2 + 1e4,
        rng.uniform(-1, 1, 900),
        np.full(d, 0.6),
    )
    sample = Sample(engine, engine.asarray(X), None, engine.asarray(values[None]))
    u, shares = oracle.offsets(Q, X, h), oracle.shares(oracle.log_weights(Q, X, h, kernel, p))
    step = np.eye(d)[0] * 2.0**-30
    above, below, level = (np.exp(oracle.log_weights(Q - 1e4 + s, X - 1e4, h, kernel, p)) for s in (step, -step, 0))
    expected = {
        Term(1, (0,)): (shares * u[..., 0]) @ values,
        Term(0, (0, d - 1)): (shares * u[..., 0] * u[..., -1]).sum(axis=1),
        Term(1, slope=0): (above - below) @ values * h[0] / (2 * step[0]) / level.sum(axis=1),
    }
    for terms in (list(expected)[:2], list(expected)[2:]):
        sums = Plan(sample).sums(Queries(engine.asarray(Q)), Window(KERNELS[kernel], h, p), 1e-5, [Term(), *terms])
        assert_allclose(engine.to_host(sums.means()), [expected[term] for term in terms], atol=1e-5)


@pytest.mark.parametrize("path", ["tiles", "linear"])
@pytest.mark.parametrize(("d", "h"), [(2, 0.3), (20, 2.0)])
def test_many_value_columns_share_one_call(backend, take_path, rng, path, d, h):
    take_path(path)
    X, Q, y = (
        rng.normal(size=(300, d)),
        rng.normal(size=(50, d)) * np.geomspace(1, 9, 50)[:, None],
        rng.random((300, 19)),
    )

    assert_allclose(KernelRegression(h, backend=backend).fit(X, y).predict(Q), oracle.regression(Q, X, y, h), atol=1e-5)


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
@pytest.mark.parametrize(("d", "h"), [(2, 1.0), (20, 9.0)])
def test_leaving_out_at_several_bandwidths_in_one_pass(backend, take_path, paths, rng, kernel, d, h):
    take_path("tiles")
    X, widths = rng.random((150, d)) * 3, h * np.array([1.2, 1.0, 1.1])
    expected = [oracle.log_density(X, X, width, kernel, leave_out=True).mean() for width in widths]

    assert_allclose(
        KernelDensity(1, kernel=kernel, backend=backend).fit(X).cv_scores(widths, "mlcv"), expected, rtol=1e-6
    )
    assert paths().count("tiles") == 1


@pytest.mark.parametrize("columns", [(), (3,)])
def test_the_bare_sum_is_relative_to_the_values_near_the_query(backend, take_path, rng, columns):
    take_path("linear")
    x = np.linspace(0, 40, 800)
    values = (rng.choice([-1, 1], (800, *columns)).T * np.exp(-x)).T
    weights = np.exp(oracle.log_weights(x[::9], x, 0.3))
    error = abs(kernel_sum(x[::9], x, values, bandwidth=0.3, backend=backend) - weights @ values)

    assert (error <= 1e-5 * weights @ abs(values)).all()
    assert_allclose(
        np.log(kernel_sum([45], x, bandwidth=0.3, backend=backend)), logsumexp(-0.5 * ((45 - x) / 0.3) ** 2), atol=1e-5
    )
    assert not kernel_sum([1], x, 0 * values, bandwidth=1, backend=backend).any()


@pytest.mark.parametrize(("d", "p"), [(1, 2), (2, 2), (3, math.inf), (6, 1), (20, 2), (20, 1)])
@pytest.mark.parametrize("shape", ["rounded", "far clusters"])
def test_neighbours_come_by_distance_and_then_by_row(engine, take_path, rng, d, p, shape):
    take_path("tiles")
    X = awkward(rng, shape, 1100, d)
    distances = oracle.distances(X[:20], X, 1.0, p)
    distances[np.arange(20), np.arange(20)] = np.inf
    rows = np.argsort(distances, axis=1, kind="stable")[:, :40]
    found = Plan(Sample(engine, engine.asarray(X)), Geometry(p)).searcher.nearest(
        Queries(engine.asarray(X[:20]), engine.xp.arange(20)), 40
    )

    assert_array_equal(engine.to_host(found.rows), rows)
    assert_array_equal(engine.to_host(found.distances), np.take_along_axis(distances, rows, axis=1))


@pytest.mark.parametrize("path", ["tiles", "linear"])
@pytest.mark.parametrize("kernel", ["gaussian", "triangular", "biweight"])
def test_a_row_can_be_left_out_at_any_query(engine, take_path, rng, path, kernel):
    take_path(path)
    x, values, rows = rng.normal(size=(700, 1)), rng.uniform(-1, 1, 700), np.arange(200)
    q = x[rows] + rng.choice([0, 0.1, -0.3, 2], (200, 1))
    sample = Sample(engine, engine.asarray(x), None, engine.asarray(values[None]))
    queries, terms = Queries(engine.asarray(q), engine.xp.asarray(rows)), [Term(), Term(1, (0,))]
    sums = Plan(sample).sums(queries, Window(KERNELS[kernel], np.array([0.4])), 1e-5, terms)
    logs = oracle.log_weights(q, x, 0.4, kernel, exclude=rows)

    assert_allclose(engine.to_host(sums.log_total(engine.xp)), logsumexp(logs, axis=1), atol=1e-5)
    assert_allclose(engine.to_host(sums.means()[0]), oracle.shares(logs) * (x.T - q) / 0.4 @ values, atol=1e-5)


def test_a_far_outlier_does_not_spoil_a_rectangular_kernels_planes(backend, take_path, rng):
    take_path("tiles")
    X, y = np.vstack([rng.normal(size=(99, 2)), [1e7, -1e7]]), rng.normal(size=100)
    model = KernelRegression(1.5, kernel="rectangular", degree=1, backend=backend).fit(X, y)

    assert_allclose(model.predict(X), hat_matrix(X, X, 1.5, "rectangular") @ y, atol=1e-4)
