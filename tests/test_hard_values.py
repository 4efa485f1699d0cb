"""Values of very different sizes, far clusters and tight tolerances."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from gpukde import KernelDensity, KernelRegression, Minkowski
from gpukde.backends.values import Sums
from tests import oracle, smoothers
from tests.chunks import shrink_memory
from tests.fuzz.run import failure

PATHS = ["tiles", "flat", "linear"]


def mean(Q, X, y, h, kernel="gaussian", **options):
    return oracle.shares(oracle.log_weights(Q, X, h, kernel, **options)) @ y


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
@pytest.mark.parametrize("path", PATHS)
def test_small_responses_keep_their_digits_beside_large_ones(backend, take_path, rng, path, kernel):
    take_path(path)
    x, q = rng.uniform(0, 60, 900), np.linspace(1, 59, 200)
    y = np.exp(x) * rng.choice([-1, 1], 900)
    model = KernelRegression(0.5, kernel=kernel, backend=backend).fit(x, y)

    assert (abs(model.predict(q) - mean(q, x, y, 0.5, kernel)) < 1e-5 * mean(q, x, abs(y), 0.5, kernel)).all()


@pytest.mark.parametrize("degree", [0, 1])
@pytest.mark.parametrize("offset", [0, 1e7])
@pytest.mark.parametrize("path", PATHS)
def test_a_far_missing_value_code_changes_nothing_else(backend, take_path, rng, path, offset, degree):
    take_path(path)
    X, Q = rng.random((400, 2)), rng.random((40, 2))
    y, model = np.sin(6 * X[:, 0]) + offset, KernelRegression(0.1, degree=degree, backend=backend)
    clean = model.fit(X, y).predict(Q), model.gradient(Q), model.predict(Q, return_std=True)[1]
    model.fit(np.vstack([X, [9, 9]]), np.r_[y, -1e9])

    for found, expected in zip((model.predict(Q), model.gradient(Q), model.predict(Q, True)[1]), clean, strict=True):
        assert_allclose(found, expected, rtol=0, atol=1e-4 * np.ptp(expected))


def test_a_code_among_the_rows_is_predicted_from_the_others(backend, take_path, rng):
    take_path("linear")
    x = rng.random(500)
    y = np.r_[1e9, np.sin(6 * x[1:])]

    found = KernelRegression(0.1, backend=backend).fit(x, y).loo_predict()[0]
    assert found == pytest.approx(mean(x[:1], x[1:], y[1:], 0.1)[0], abs=1e-5)


def test_small_responses_outside_a_streams_share_keep_their_digits(engine, take_path, monkeypatch, rng):
    take_path("linear")
    shrink_memory(monkeypatch, engine, 100, 2)
    x, y = rng.normal(0, 0.1, 400), rng.normal(size=400)
    x[2], y[2] = 12, 1e-25

    found = KernelRegression(1.0, backend=engine.name).fit(x, y).predict([12])
    assert_allclose(found, mean([12], x, y, 1.0), rtol=1e-5)


@pytest.mark.parametrize("tiny", [1e-160, 1e-300])
@pytest.mark.parametrize("degree", [0, 1])
def test_errors_where_all_nearby_weights_are_tiny(backend, rng, tiny, degree):
    x, y, model = np.arange(600.0), rng.normal(size=600), KernelRegression(3, degree=degree, backend=backend)
    plain = model.fit(x, y).predict([50], return_std=True)

    assert_allclose(model.fit(x, y, np.where(x < 300, tiny, 1)).predict([50], return_std=True), plain, rtol=1e-3)


def test_a_small_far_cluster_in_many_dimensions(backend, take_path, rng):
    take_path("flat")
    X = rng.normal(0, 0.1, (600, 13))
    X[-40:] += rng.normal(0, 7000, 13)

    assert_allclose(KernelDensity(1.0, backend=backend).fit(X).pdf(X), np.exp(oracle.log_density(X, X, 1.0)), 1e-5)


def test_no_sum_that_is_not_finite_is_settled():
    totals = np.array([[1, math.inf, math.inf, math.nan, 1]])
    sums = Sums(np.zeros(5), totals, np.array([0, 0, math.inf, 0, math.nan]))

    assert sums.missed(np, 1e-5).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("domain", [{"periods": [None, 24]}, {"bounds": [None, (-9, None)]}])
def test_fading_weights_on_stray_rows_under_a_domain(rng, domain):
    X, weights = rng.normal(size=(30_000, 2)), np.exp(np.linspace(-100, 0, 30_000))
    X[:20, 0] *= 1e5
    model = KernelDensity(0.2, **domain, backend="numpy").fit(X, sample_weight=weights)

    assert_allclose(model.pdf(X)[-5:], model.pdf(X[-5:]), rtol=2e-5)


@pytest.mark.parametrize("p", [math.inf, 4])
@pytest.mark.parametrize("domain", [{"periods": [None, 3, 5]}, {"bounds": [None, (0, 1.5), (0, None)]}])
def test_all_the_images_count_at_a_distant_query(backend, rng, domain, p):
    X, Q = rng.random((6, 3)) * [0.05, 1.5, 1.5], rng.random((4, 3)) + np.outer([60, -90, 70, 0], [1, 0, 0])
    every, _ = smoothers.images(X, **domain, copies=35)
    expected = logsumexp(oracle.log_weights(Q, every, 1.0, p=p), axis=1) - np.log(6) - oracle.log_mass("gaussian", 3, p)
    model = KernelDensity(1.0, metric=Minkowski(p), rtol=1e-9, **domain, backend=backend).fit(X)

    assert_allclose(model.score_samples(Q), expected, rtol=0, atol=1e-8)


def test_a_chebyshev_grid_with_two_periods_reaches_far_outliers(rng):
    X, y = rng.random((40, 3)), rng.normal(size=40)
    X[0, 0], axes = 1e6, [np.array([0.5, 90, 7e5]), np.linspace(0, 0.9, 8), np.linspace(0, 0.9, 8)]
    model = KernelRegression(1.0, metric="chebyshev", periods=[None, 1, 1], backend="numpy").fit(X, y)
    values, (every, rows) = model.predict_grid(axes).values, smoothers.images(X, periods=[None, 1, 1], copies=95)

    assert_allclose(values[2], y[0], rtol=1e-5)
    assert_allclose(values[1, 0, :1], mean([[90, 0, 0]], every, y[rows], 1.0, p=math.inf), atol=1e-5)


def test_too_many_images_are_refused_at_once(rng):
    model = KernelDensity(1.0, metric=Minkowski(20), periods=[None, 1, 1]).fit(rng.random((10, 3)))

    with pytest.raises(ValueError, match="images of it count"):
        model.score_samples([[1e5, 0, 0]])


@pytest.mark.parametrize("in_chunks", [False, True])
def test_a_matrix_bandwidth_keeps_the_tightest_tolerance_far_from_the_median(engine, monkeypatch, rng, in_chunks):
    if in_chunks:
        shrink_memory(monkeypatch, engine, 100, 2)
    X, H = rng.normal(size=(300, 2)) + rng.choice([0, 0, 1e7, -3e6], (300, 1)), np.array([[1, 0.6], [0.6, 1]])
    model, Q = KernelDensity(H, rtol=1e-12, backend=engine.name).fit(X), X[:40] + rng.normal(0, 3, (40, 2))

    assert_allclose(model.pdf(Q), np.exp(oracle.log_density(Q, X, H)), rtol=1e-12)
    assert_allclose(model.cv_scores([H], "mlcv"), oracle.log_density(X, X, H, leave_out=True).mean(), rtol=1e-12)


def test_a_streams_score_is_exact_where_one_row_holds_the_weight(engine, monkeypatch, rng):
    shrink_memory(monkeypatch, engine, 30, 2)
    x, weights = rng.normal(size=100), np.r_[np.full(99, 1e-15), 1]
    found = KernelDensity(0.5, rtol=1e-12, backend=engine.name).fit(x, None, weights).cv_scores([0.5], "mlcv")

    expected = np.average(oracle.log_density(x, x, 0.5, weights=weights, leave_out=True), weights=weights)
    assert_allclose(found, expected, rtol=1e-12)


@pytest.mark.parametrize("name", ["numpy", "cuda"])
def test_a_few_random_cases(name):
    assert not [report for seed in range(30) if (report := failure(seed, name))]
