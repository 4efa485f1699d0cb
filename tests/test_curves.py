import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import simpson
from scipy.interpolate import make_lsq_spline
from scipy.spatial.distance import cdist
from sklearn import cross_decomposition, decomposition
from sklearn.base import clone

from gpukde import KernelRegression, KNeighborsClassifier, KNeighborsRegressor, Nearest
from gpukde.curves import L2, PCA, PLS, Derivative
from tests.neighbour_oracle import kernel_weights, means

GRID = 3 + 5 * np.linspace(0, 1, 40) ** 1.3


@pytest.fixture
def curves(rng):
    X = rng.normal(size=(70, 40)).cumsum(axis=1)
    return X[:60], X[:60, 10] - X[:60, 30] + rng.normal(size=60), X[60:]


def distances_under(metric, backend, X, y, Q, weights=None, kind=KNeighborsRegressor):
    found, rows = kind(len(X), metric=metric, backend=backend).fit(X, y, weights).kneighbors(Q)
    return np.take_along_axis(found, rows.argsort(axis=1), axis=1)


@pytest.mark.parametrize("grid", [None, GRID])
def test_l2_is_the_trapezoid_rule(backend, curves, grid):
    X, y, Q = curves
    squares = np.trapezoid((Q[:, None] - X) ** 2, np.linspace(0, 1, 40) if grid is None else grid)
    assert_allclose(distances_under(L2(grid), backend, X, y, Q), np.sqrt(squares), rtol=1e-12)


@pytest.mark.parametrize(("order", "knots"), [(0, 4), (1, 0), (2, 9), (3, 4)])
def test_derivative_is_the_norm_of_the_splines_derivative(backend, curves, order, knots):
    X, y, Q = curves
    breaks, fine = np.pad(np.linspace(3, 8, knots + 2), order + 2, mode="edge"), np.linspace(3, 8, 1001)
    x, q = (make_lsq_spline(GRID, rows.T, breaks, order + 2)(fine, order).T for rows in (X, Q))
    expected = np.sqrt(simpson((q[:, None] - x) ** 2, x=fine))
    assert_allclose(distances_under(Derivative(order, knots, GRID), backend, X, y, Q), expected, rtol=1e-7)


def test_a_second_derivative_ignores_lines_and_offsets(curves):
    X, y, Q = curves
    expected = distances_under(Derivative(grid=GRID), "numpy", X, y, Q)
    assert_allclose(
        distances_under(Derivative(grid=GRID), "numpy", X + 1e8, y, Q + 1e8 + 9 * GRID), expected, rtol=1e-6
    )


@pytest.mark.parametrize("rows", [20, 60])
def test_pca_and_pls_give_the_distances_of_scikit_learns_scores(backend, curves, rows):
    X, y, Q = curves[0][:rows], curves[1][:rows], curves[2]
    for metric, peer in (PCA(4), decomposition.PCA(4)), (PLS(4), cross_decomposition.PLSRegression(4, scale=False)):
        expected = cdist(peer.fit(X, y).transform(Q), peer.transform(X))
        assert_allclose(distances_under(metric, backend, X, y, Q), expected, rtol=1e-9)


def test_pls_learns_from_class_indicators(backend, curves):
    X, y, Q = curves
    codes = np.digitize(y, [-2, 2])
    peer = cross_decomposition.PLSRegression(2, scale=False, tol=1e-24).fit(X, np.eye(3)[codes])
    found = distances_under(PLS(2), backend, X, codes, Q, kind=KNeighborsClassifier)
    assert_allclose(found, cdist(peer.transform(Q), peer.transform(X)), rtol=1e-7)


def test_pca_with_every_axis_on_a_grid_is_l2(curves):
    assert_allclose(distances_under(PCA(40, GRID), "numpy", *curves), distances_under(L2(GRID), "numpy", *curves))


@pytest.mark.parametrize("kind", [PCA, PLS])
def test_weights_count_as_repeats_in_what_is_learnt(backend, curves, rng, kind):
    X, y, Q = curves
    counts = rng.integers(0, 4, 60)
    model = KernelRegression(3.0, metric=kind(3), backend=backend)
    expected = clone(model).fit(X.repeat(counts, axis=0), y.repeat(counts)).predict(Q)
    assert_allclose(model.fit(X, y, counts).predict(Q), expected, atol=1e-5 * np.ptp(y))
    assert_allclose(model.loo_predict()[counts == 0], model.predict(X[counts == 0]), atol=1e-5 * np.ptp(y))


@pytest.mark.parametrize("kind", [PCA, PLS])
def test_axes_that_the_data_do_not_fix_are_left_out(curves, kind):
    X, y, Q = curves
    flat = np.outer(y, X[0])
    assert_allclose(distances_under(kind(5), "numpy", flat, y, Q), distances_under(kind(1), "numpy", flat, y, Q))


def test_copies_of_a_curve_stay_tied(backend, curves):
    X, _, Q = curves
    model = KNeighborsRegressor(1, metric=Derivative(1, 6), backend=backend).fit(X[np.zeros(37, int)], np.arange(37))
    assert_allclose(model.predict(Q), 18)


def test_a_metric_is_not_changed_by_fit_and_a_model_not_by_its_metric(backend, curves):
    X, y, Q = curves
    metric = PCA(3)
    model = KernelRegression(4, metric=metric, backend=backend).fit(X, y)
    expected = means(kernel_weights(distances_under(PCA(3), backend, X, y, Q), 4, "gaussian"), y)
    assert vars(metric) == {"n_components": 3, "grid": None}
    model.set_params(metric__n_components=1)
    assert model.bandwidth_ == 4
    assert_allclose(model.predict(Q), expected, atol=1e-5 * np.ptp(y))
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(Q), model.predict(Q))


@pytest.mark.parametrize("bandwidth", ["auto", Nearest("cv")])
def test_a_derivative_sees_through_random_baselines(rng, bandwidth):
    t, y = np.linspace(0, 1, 30), rng.normal(size=140)
    X = y[:, None] * np.sin(6 * t) + 30 * rng.normal(size=(140, 1)) * t
    errors = [
        np.mean((KernelRegression(bandwidth, metric=metric).fit(X[:100], y[:100]).predict(X[100:]) - y[100:]) ** 2)
        for metric in (Derivative(), L2())
    ]
    assert errors[0] < 0.05 < errors[1]


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (L2(np.arange(39)), "grid must be 40"),
        (L2(GRID[::-1]), "increasing"),
        (L2("wavelengths"), "grid must be"),
        (Derivative(-1), "order"),
        (Derivative(2, 36), "fewer knots"),
        (Derivative(2, 20, np.r_[np.arange(39), 1000]), "fewer knots"),
        (PCA(41), "n_components=41"),
        (PLS(0.5), "n_components"),
        (PCA, "instance"),
        ("cosine", "gpukde.curves"),
    ],
)
def test_a_bad_metric_is_refused_by_name(curves, metric, message):
    with pytest.raises(ValueError, match=message):
        KernelRegression(1.0, metric=metric).fit(*curves[:2])
