import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from gpukde import EmptyWindowWarning, KernelRegression, Nearest
from tests import oracle
from tests.smoothers import hat_matrix, images


def dense_errors(Q, X, y, h, **settings):
    residuals = y - hat_matrix(X[: len(y)], X, h, leave_out=True, **settings) @ y
    return np.sqrt(hat_matrix(Q, X, h, **settings) ** 2 @ residuals**2)


@pytest.mark.parametrize("degree", [0, 1])
@pytest.mark.parametrize("kernel", oracle.KERNELS)
@pytest.mark.parametrize("h", [[0.5, 0.6], [[0.3, 0.1], [0.1, 0.4]]], ids=["columns", "matrix"])
def test_standard_errors_are_the_dense_formula(backend, rng, degree, kernel, h):
    X, y, Q, weights = rng.random((60, 2)), rng.normal(size=(60, 2)) * [1, 1e4], rng.random((6, 2)), rng.random(60)
    model = KernelRegression(h, kernel=kernel, degree=degree, backend=backend).fit(X, y, weights)
    predicted, errors = model.predict(Q, return_std=True)

    assert_allclose(predicted, model.predict(Q), rtol=1e-4)
    assert_allclose(errors, dense_errors(Q, X, y, h, kernel=kernel, weights=weights, degree=degree), rtol=1e-4)


@pytest.mark.parametrize("degree", [0, 1])
@pytest.mark.parametrize("path", ["tiles", "linear"])
@pytest.mark.parametrize("d", [1, 2])
def test_errors_on_a_grid_stay_relative_under_uneven_noise(backend, take_path, rng, degree, path, d):
    take_path(path)
    X, axes = rng.random((400, d)), [np.linspace(-0.4, 1.4, 10)] * d
    y = rng.normal(size=400) * np.where(X[:, 0] > 0.8, 100, 1)
    nodes = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, d)
    model = KernelRegression(0.08, degree=degree, backend=backend).fit(X, y)
    _, errors = model.predict_grid(axes, return_std=True)

    assert_allclose(errors.values.ravel(), dense_errors(nodes, X, y, 0.08, degree=degree), rtol=1e-3)


@pytest.mark.parametrize(("d", "kernel", "h"), [(2, "gaussian", 0.15), (3, "gaussian", 0.2), (2, "biweight", 1.2)])
@pytest.mark.filterwarnings("ignore::gpukde.EmptyWindowWarning")
def test_errors_are_right_where_too_few_rows_fix_a_plane(backend, rng, d, kernel, h):
    X, y, Q, weights = rng.normal(size=(80, d)), rng.normal(size=80), rng.uniform(-3, 3, (80, d)), rng.random(80)
    model = KernelRegression(h, kernel=kernel, degree=1, backend=backend).fit(X, y, weights)
    residuals = y - hat_matrix(X, X, h, kernel, weights, leave_out=True) @ y
    from_mean = (y - np.average(y, weights=weights)) * weights.sum() / (weights.sum() - weights)
    variances = hat_matrix(Q, X, h, kernel, weights) ** 2 @ np.where(np.isnan(residuals), from_mean, residuals) ** 2

    assert_allclose(model.predict(Q, return_std=True)[1], np.sqrt(variances), rtol=1e-3)


def test_errors_off_the_line_of_many_collinear_rows_are_the_local_means(backend, rng):
    X, y, Q = rng.random((200, 1)) * [1, 2], rng.normal(size=200), rng.random((5, 2))
    errors = KernelRegression(0.2, degree=1, backend=backend).fit(X, y).predict(Q, return_std=True)[1]

    assert_allclose(errors, dense_errors(Q, X, y, 0.2), rtol=1e-3)


@pytest.mark.parametrize("degree", [0, 1])
@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
def test_errors_honour_periods(backend, rng, degree, kernel):
    x, y, q = rng.random(80), rng.normal(size=80), np.array([0.01, 0.5, 0.98])
    every, rows = images(x, periods=[1], copies=2)
    settings = {"h": 0.1, "kernel": kernel, "degree": degree, "rows": rows}
    residuals = y - hat_matrix(x, every, leave_out=True, **settings) @ y
    model = KernelRegression(0.1, kernel=kernel, degree=degree, periods=[1], backend=backend).fit(x, y)

    assert_allclose(
        model.predict(q, return_std=True)[1], np.sqrt(hat_matrix(q, every, **settings) ** 2 @ residuals**2), rtol=1e-4
    )


def test_errors_and_bands_serve_any_distance(backend, rng):
    X, y, Q = rng.random((50, 2)), rng.normal(size=50), rng.random((5, 2))
    # Bands narrow a wider window by the spread of the columns, which a callable does not show.
    for bandwidth in (0.13, Nearest(9)):
        by_norm, by_call = (
            KernelRegression(bandwidth, metric=metric, backend=backend).fit(X, y) for metric in ("euclidean", cdist)
        )
        assert_allclose(by_call.predict(Q, return_std=True), by_norm.predict(Q, return_std=True), atol=1e-4)
        assert_allclose(by_call.confidence_band(Q), by_norm.confidence_band(Q), atol=1e-4)


def test_a_constant_response_has_no_error(backend):
    model = KernelRegression(1.0, backend=backend).fit([0, 1, 2], [5, 5, 5])

    assert_array_equal(model.predict([0.5], return_std=True), [[5], [0]])
    assert_array_equal(model.confidence_band([0.5], simultaneous=True), [[5], [5]])


def test_a_band_sets_no_limit_where_rows_are_too_few(backend):
    model = KernelRegression(1.0, kernel="epanechnikov", backend=backend).fit([0, 0.1, 5], [1, 2, 9])
    with pytest.warns(EmptyWindowWarning, match="1 of 4"):
        lower, upper = model.confidence_band([0, 5, 0.9, 3])

    assert (np.isfinite(lower[:2]) & (lower[:2] < upper[:2])).all()
    assert_array_equal([lower[2:], upper[2:]], [[-np.inf, np.nan], [np.inf, np.nan]])


@pytest.mark.parametrize("degree", [0, 1])
def test_lone_rows_that_agree_by_chance_do_not_make_a_band_narrow(backend, rng, degree):
    x, y = np.append(rng.random(100), [3, 3.05, 3.1]), np.append(rng.normal(size=100), [0.5, 0.5, 0.5])
    lower, upper = KernelRegression(0.05, degree=degree, backend=backend).fit(x, y).confidence_band([3.05])

    assert lower < 0 < upper
    assert upper - lower > 2


@pytest.mark.parametrize("degree", [0, 1])
def test_a_band_over_few_quiet_rows_is_not_as_wide_as_the_noise_elsewhere(backend, rng, degree):
    x = np.append(np.arange(20.0), rng.uniform(20, 40, 80))
    y = rng.normal(0, np.where(x < 20, 1, 50))
    lower, upper = KernelRegression(1.5, degree=degree, backend=backend).fit(x, y).confidence_band([5, 8])

    assert ((lower > -15) & (lower < 0) & (upper > 0) & (upper < 15)).all()


@pytest.mark.parametrize("degree", [0, 1])
def test_bands_are_nested_and_repeatable(backend, rng, degree):
    x, q = rng.random(60), np.linspace(0, 1, 5)
    model = KernelRegression(0.15, degree=degree, backend=backend).fit(x, np.sin(6 * x) + rng.normal(0, 0.3, 60))
    bands = [model.confidence_band(q, 0.5), model.confidence_band(q), model.confidence_band(q, simultaneous=True)]
    ladder = [*(lower for lower, _ in reversed(bands)), model.predict(q), *(upper for _, upper in bands)]

    assert (np.diff(ladder, axis=0) >= 0).all()
    assert (bands[2][1] - bands[2][0] > bands[1][1] - bands[1][0]).all()
    assert_allclose(pickle.loads(pickle.dumps(model)).confidence_band(q, simultaneous=True), bands[2])


@pytest.mark.parametrize("degree", [0, 1])
def test_bands_cover_the_true_function_where_plain_errors_do_not(rng, degree):
    x, q = rng.random(600), np.linspace(0.1, 0.9, 40)
    # Each response is a data set of its own. The bandwidth is a little wider than the best one.
    y, truth = np.sin(8 * np.pi * x)[:, None] + rng.normal(size=(600, 100)), np.sin(8 * np.pi * q)[:, None]
    model = KernelRegression(0.05, kernel="epanechnikov", degree=degree, backend="numpy").fit(x, y)
    predicted, errors = model.predict(q, return_std=True)
    lower, upper = model.confidence_band(q)
    outer_lower, outer_upper = model.confidence_band(q, 0.9, simultaneous=True)

    assert (abs(predicted - truth) < 1.96 * errors).mean() < 0.9
    assert 0.92 < ((lower < truth) & (truth < upper)).mean() < 0.98
    assert 0.8 < ((outer_lower < truth) & (truth < outer_upper)).all(axis=0).mean() < 0.98


@pytest.mark.parametrize("metric", ["euclidean", cdist])
def test_a_flat_fits_band_covers_a_faint_trend(rng, metric):
    x, q = rng.random((300, 1)), np.array([[0.05], [0.5], [0.95]])
    model = KernelRegression(30.0, metric=metric, backend="numpy").fit(x, 0.4 * x + rng.normal(size=(300, 200)))
    lower, upper = model.confidence_band(q)

    assert ((lower < 0.4 * q) & (0.4 * q < upper)).mean(axis=1).min() >= 0.88


def test_a_lines_band_covers_across_a_gap(rng):
    x, q = np.r_[rng.random(250), 1.5, 4], np.linspace(1.5, 4, 11)
    model = KernelRegression(3.0, degree=1, backend="numpy").fit(x, x[:, None] + rng.normal(0, 0.1, (252, 300)))
    lower, upper = model.confidence_band(q)

    assert ((q > lower.T) & (q < upper.T)).mean(axis=0).min() >= 0.88


def test_a_wide_lines_band_covers_in_a_thin_noisy_tail(rng):
    x = rng.lognormal(0, 0.5, 250)
    q, y = np.quantile(x, [0.1, 0.5, 0.9, 0.98, 1]), x[:, None] ** 0.85 * (1 + rng.normal(0, 0.14, (250, 300)))
    lower, upper = KernelRegression(5.0, degree=1, backend="numpy").fit(x, y).confidence_band(q)

    assert ((q**0.85 > lower.T) & (q**0.85 < upper.T)).mean(axis=0).min() >= 0.88


@pytest.mark.parametrize("settings", [{"level": 95}, {"level": 0}, {"level": 0.99999, "simultaneous": True}])
def test_a_bad_level_is_refused(settings):
    with pytest.raises(ValueError, match="level"):
        KernelRegression(1.0).fit([0, 1], [0, 1]).confidence_band([0.5], **settings)
