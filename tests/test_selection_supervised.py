"""The selectors of a bandwidth for a response."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq, minimize
from scipy.spatial.distance import cdist

from gpukde import KernelClassifier, KernelRegression
from gpukde.backends import get_backend
from gpukde.rows import Sample
from gpukde.selection import SelectionWarning
from gpukde.selection.share import subsample
from tests import oracle


def fitted(selector, X, y, weights=None, **settings):
    settings.setdefault("backend", "numpy")
    return KernelRegression(selector, **settings).fit(X, y, sample_weight=weights)


def chosen(*arguments, **settings):
    return fitted(*arguments, **settings).bandwidth_


def dense_score(X, y, h, weights=None):
    return np.average((y - oracle.regression(X, X, y, h, weights=weights, leave_out=True)) ** 2, weights=weights)


def waves(rng, n, d, noise=0.3):
    X = rng.random((n, d))
    return X, np.sin(6 * X).sum(axis=1) + rng.normal(0, noise, n)


def test_cv_reaches_the_dense_criterions_optimum(backend, rng):
    (X, y), weights = waves(rng, 70, 2), rng.uniform(0.5, 1, 70)
    model = fitted("cv", X, y, weights, backend=backend)
    polished = minimize(lambda t: dense_score(X, y, model.bandwidth_ * np.exp(t), weights), [0, 0], tol=1e-8)
    assert abs(polished.x).max() < 0.01
    assert_allclose(model.selection_.scores.min(), dense_score(X, y, model.bandwidth_, weights))


@pytest.mark.parametrize("kernel", oracle.KERNELS)
def test_cv_is_as_good_as_a_fine_grid(rng, kernel):
    model = fitted("cv", *waves(rng, 150, 1), kernel=kernel)
    assert model.cv_scores([model.bandwidth_])[0] <= 1.01 * model.cv_scores(np.geomspace(0.01, 1, 100)).min()


@pytest.mark.parametrize("n", [300, 5000])
def test_cv_finds_a_signal_far_finer_than_the_rule_of_thumb(rng, n):
    x = rng.random(n)
    assert chosen("cv", x, np.sin(n / 3 * x) + rng.normal(0, 0.3, n)) < 3 / n


@pytest.mark.parametrize("d", [3, 30])
def test_useless_columns_are_smoothed_away(rng, d):
    X = rng.random((300, d))
    h = chosen("auto", X, np.sin(6 * X[:, 0]) + 4 * (X[:, 1] - 0.5) ** 2 + rng.normal(0, 0.1, 300))
    assert h[:2].max() < 0.15
    assert np.median(h[2:]) > 0.5


def test_a_full_matrix_lies_along_a_ridge(rng):
    X = rng.random((150, 2))
    y = np.sin(5 * X.sum(axis=1)) + rng.normal(0, 0.2, 150)
    matrix = chosen("cv", X, y, bandwidth_form="full")
    assert matrix[0, 1] / np.sqrt(matrix[0, 0] * matrix[1, 1]) < -0.95
    assert dense_score(X, y, matrix) < 0.9 * dense_score(X, y, chosen("cv", X, y))


def test_plugin_is_the_fixed_point_of_its_formula(backend, rng):
    n, (X, y) = 120, waves(rng, 120, 1)

    def excess(h):
        pilot = h * n ** (2 / 35)
        slope = np.subtract(*(oracle.regression(X, X, y, pilot + step) for step in (1e-6, -1e-6))) / 2e-6
        bias = np.mean(np.exp(oracle.log_density(X, X, pilot)) * (slope / pilot) ** 2)
        return (dense_score(X, y, h) / (2 * np.sqrt(np.pi) * n * bias)) ** 0.2 - h

    assert_allclose(chosen("plugin", X, y, backend=backend), brentq(excess, 0.02, 0.1), rtol=0.01)


@pytest.mark.parametrize("form", ["scalar", "diagonal", "full"])
@pytest.mark.parametrize("selector", ["cv", "plugin"])
def test_selectors_follow_shifts_and_units(rng, selector, form):
    (X, y), units = waves(rng, 80, 2), np.array([1e5, 1e5 if form == "scalar" else 1e-4])
    h, moved = (chosen(selector, *data, bandwidth_form=form) for data in ((X, y), (X * units + 7, 1e6 + y * 1e-3)))
    assert_allclose(moved / (np.outer(units, units) if form == "full" else units), h, rtol=0.01)


@pytest.mark.parametrize("selector", ["auto", "cv", "plugin"])
def test_copies_are_left_out_together(backend, rng, selector):
    X, y = waves(rng, 60, 1)
    copies = rng.integers(1, 5, 60)
    repeated = chosen(selector, np.repeat(X, copies), np.repeat(y, copies), backend=backend)
    assert_allclose(repeated, chosen(selector, X, y, copies), rtol=0.02)


def test_copies_of_labelled_rows_are_left_out_together(rng):
    X, y = waves(rng, 100, 1)
    once, thrice = (KernelClassifier(backend="numpy").fit(np.repeat(X, k), np.repeat(y > 0, k)) for k in (1, 3))
    assert_allclose(thrice.bandwidth_, once.bandwidth_, rtol=0.02)


def test_counts_that_agree_by_chance_are_left_out_one_by_one(rng):
    x = rng.random(300).round(2)
    y = rng.poisson(np.exp(np.sin(6 * x))).astype(float)
    model = fitted("cv", x, y)
    assert_allclose(model.selection_.scores.min(), dense_score(x, y, model.bandwidth_))


def test_cv_stops_at_the_rounding_step_and_says_so(rng):
    x = rng.random(300)
    with pytest.warns(SelectionWarning, match="rounding step of column 0"):
        model = fitted("cv", x.round(1), np.sin(9 * x) + rng.normal(0, 0.1, 300))
    assert_allclose(model.bandwidth_, 0.1)
    assert model.selection_.fallback


@pytest.mark.filterwarnings("error")
def test_an_indicator_keeps_its_groups_apart(rng):
    (X, y), group = waves(rng, 200, 1), rng.integers(0, 2, 200)
    model = fitted("auto", np.column_stack([X, group]), y + 5 * group)
    assert_allclose(np.diff(model.predict([[0.5, 0], [0.5, 1]])), 5, atol=0.4)


@pytest.mark.parametrize("kernel", ["epanechnikov", "rectangular"])
def test_empty_windows_never_win(backend, rng, kernel):
    x, y = rng.random(60), np.append(rng.normal(size=59), 1e3)
    assert np.isfinite(fitted("cv", x, y, kernel=kernel, backend=backend).loo_predict()).mean() >= 0.95


@pytest.mark.parametrize("selector", ["auto", "plugin"])
def test_a_constant_response_gets_a_wide_bandwidth(rng, selector):
    assert chosen(selector, rng.random(50), np.ones(50)) > 1
    assert chosen(selector, [0, 1], [1, 2]) > 1


@pytest.mark.parametrize("selector", ["cv", "plugin"])
def test_an_outlier_in_x_is_ignored(rng, selector):
    X, y = waves(rng, 150, 1)
    assert_allclose(chosen(selector, np.append(X, 1e7), np.append(y, 0)), chosen(selector, X, y), rtol=0.05)


@pytest.mark.parametrize("selector", ["cv", "plugin"])
def test_a_local_plane_is_not_narrowed_by_a_slope(rng, selector):
    X, y = waves(rng, 150, 1)
    assert_allclose(chosen(selector, X, y + 30 * X[:, 0], degree=1), chosen(selector, X, y, degree=1), rtol=0.02)


def test_auto_on_a_subsample_narrows_only_the_useful_columns(budget, rng):
    X = rng.random((20_000, 2))
    y = np.sin(6 * X[:, 0]) + rng.normal(0, 0.3, 20_000)
    budget(0.3, "numpy")
    model = fitted("auto", X, y)
    size = model.selection_.subsample
    rows = subsample(Sample(get_backend("numpy"), X, None, y[None]), size).points
    assert 2000 < size < 10_000
    expected = chosen("auto", rows.coordinates, rows.values[0]) * [(size / 20_000) ** 0.2, 1]
    assert_allclose(model.bandwidth_[0], expected[0], rtol=0.1)
    assert model.bandwidth_[1] > 1
    # A compact kernel takes the Gaussian's choice in the canonical ratio.
    assert_allclose(chosen("auto", X, y, kernel="epanechnikov"), 2.4019 * model.bandwidth_, rtol=1e-3)


def test_a_metric_of_the_users_gives_the_round_kernels_choice(rng):
    X, y = waves(rng, 100, 2)
    expected = chosen("cv", X, y, bandwidth_form="scalar")[0]
    assert_allclose(chosen("cv", X, y, metric=cdist), expected, rtol=0.01)
    assert_allclose(chosen("cv", cdist(X, X), y, metric="precomputed"), expected, rtol=0.01)
    assert 1 <= chosen("auto", cdist(X, X), y, metric="precomputed") / expected < 1.2


def test_a_density_selector_is_refused_by_name(rng):
    with pytest.raises(ValueError, match=r"bandwidth must be .*'cv'.*got 'lscv'"):
        chosen("lscv", *waves(rng, 20, 1))


@pytest.mark.parametrize("levels", [7, 24])
def test_auto_keeps_weekdays_and_hours_apart(rng, levels):
    x, effects = rng.integers(0, levels, 600), rng.normal(size=levels)
    model = KernelRegression().fit(x, effects[x] + rng.normal(0, 0.2, 600))

    assert abs(model.predict(np.arange(levels)) - effects).max() < 0.2


def test_auto_takes_a_compact_window_from_the_gaussian_in_many_columns(rng):
    X = rng.normal(size=(60, 12))
    gaussian, compact = (KernelRegression(kernel=k).fit(X, X[:, 0]).bandwidth_ for k in ("gaussian", "epanechnikov"))

    assert np.ptp(compact / gaussian) < 1e-9
