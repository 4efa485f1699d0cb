import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpukde import EmptyWindowWarning, KernelRegression, Minkowski, Nearest
from tests import oracle
from tests.smoothers import hat_matrix

MATRIX = [[0.3, 0.1], [0.1, 0.2]]


def surface(rng, n, d=2, draw="random"):
    X = getattr(rng, draw)((n, d))
    return X, np.sin(3 * X[:, 0]) + X[:, -1] ** 2 + rng.normal(0, 0.3, n)


@pytest.mark.parametrize("kernel", oracle.KERNELS)
@pytest.mark.parametrize("bandwidth", [[0.4, 0.5], MATRIX], ids=["columns", "matrix"])
def test_local_linear_is_weighted_least_squares(backend, rng, kernel, bandwidth):
    (X, y), Q, weights = surface(rng, 60), rng.random((7, 2)), rng.random(60)
    y = np.stack([y + 1e6, -5 * y**2], axis=1)
    model = KernelRegression(bandwidth, kernel=kernel, degree=1, backend=backend).fit(X, y, weights)
    values, slopes = hat_matrix(Q, X, bandwidth, kernel, weights=weights, with_slopes=True)

    assert_allclose(model.predict(Q), values @ y, rtol=0, atol=1e-4)
    assert_allclose(model.gradient(Q), np.einsum("mkn,nc->mck", slopes, y - y.mean(axis=0)), atol=1e-3)


@pytest.mark.parametrize("path", ["tiles", "linear"])
@pytest.mark.parametrize(("d", "kernel"), [(1, "gaussian"), (1, "epanechnikov"), (2, "gaussian")])
def test_leave_one_out_and_its_score_hold_in_sparse_tails(backend, take_path, rng, path, d, kernel):
    take_path(path)
    X, y = surface(rng, 300, d, "standard_normal")
    widths = [0.12, 0.4, 60.0]
    model = KernelRegression(widths[0], kernel=kernel, degree=1, backend=backend).fit(X, y)
    fits = [hat_matrix(X, X, h, kernel, leave_out=True) @ y for h in widths]
    filled = [np.where(np.isnan(fit), (y.sum() - y) / 299, fit) for fit in fits]

    with pytest.warns(EmptyWindowWarning) if kernel != "gaussian" else np.errstate():
        assert_allclose(model.loo_predict(), fits[0], rtol=1e-4, atol=1e-5 * np.ptp(y))
    assert_allclose(model.cv_scores(widths), [np.mean((y - fit) ** 2) for fit in filled], rtol=1e-5)


@pytest.mark.parametrize("path", ["tiles", "linear"])
def test_a_grid_is_right_far_from_the_data(backend, take_path, rng, path):
    take_path(path)
    X, y = surface(rng, 400, draw="standard_normal")
    axes = [np.linspace(-8, 8, 13), np.linspace(-30, 5, 11)]
    grid = KernelRegression(0.3, degree=1, backend=backend).fit(X, y).predict_grid(axes)
    nodes = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 2)

    assert_allclose(grid.values.ravel(), hat_matrix(nodes, X, 0.3) @ y, rtol=1e-4, atol=1e-4)


def test_planes_are_reproduced_at_timestamps(backend, rng):
    X = rng.random((200, 3)) * [1e4, 1, 1e-6] + [1.7e9, 0, 0]
    y = (X - X[0]) @ [1e-4, -2, 3e6]
    model = KernelRegression([2e3, 0.2, 2e-7], degree=1, backend=backend).fit(X, y)

    assert_allclose(model.predict(X[:20]), y[:20], atol=1e-5)
    assert_allclose(model.gradient(X[:20]), np.tile([1e-4, -2, 3e6], (20, 1)), rtol=1e-4)


def test_without_a_slope_to_fix_it_is_the_local_mean(backend):
    model = KernelRegression(1.0, degree=1, backend=backend).fit([2, 2, 2], [1, 2, 6])

    assert_allclose(model.predict([2, 2.7, -40]), 3)
    assert_allclose(model.gradient([2.7]), 0, atol=1e-5)


def test_a_line_stays_near_the_data_across_a_gap_and_beyond_them(backend, rng):
    x = np.append(rng.uniform(0, 4, 100), rng.uniform(7, 10, 100))
    y = np.sin(3 * x) + rng.normal(0, 0.3, 200)
    predicted = KernelRegression(0.12, degree=1, backend=backend).fit(x, y).predict(np.linspace(-5, 15, 200))

    assert abs(predicted).max() < 1.5 * abs(y).max()


def test_a_wide_line_reaches_a_far_row_of_its_own(backend, rng):
    x = np.append(rng.normal(size=100), 30)

    assert_allclose(KernelRegression(200, degree=1, backend=backend).fit(x, 2 * x).predict([30]), 60, rtol=1e-4)


@pytest.mark.parametrize("second", [lambda x: 2 * x + 1, np.ones_like], ids=["collinear", "constant"])
def test_a_redundant_column_changes_nothing_and_needs_no_pairs(rng, paths, second):
    x, y = surface(rng, 20_000, 1)
    X = np.hstack([x, second(x)])
    predicted = KernelRegression(0.1, degree=1, backend="numpy").fit(X, y).predict(X)

    assert set(paths()) == {"lattice", "spread"}
    assert_allclose(predicted[:20], hat_matrix(X[:20], X, 0.1) @ y, atol=1e-5)


def test_local_linear_takes_a_radius_from_the_neighbours(backend, rng):
    (X, y), Q = surface(rng, 80), 3 * rng.random((9, 2)) - 1
    model = KernelRegression(Nearest(6), kernel="biweight", degree=1, backend=backend).fit(X, y)
    radii = np.sort(oracle.distances(Q, X, 1.0), axis=1)[:, 5:7].mean(axis=1)
    hats = [hat_matrix(q[None], X, h, "biweight", with_slopes=True) for q, h in zip(Q, radii, strict=True)]

    assert_allclose(model.predict(Q), [values[0] @ y for values, _ in hats], atol=1e-4)
    assert_allclose(model.gradient(Q), [slopes[0] @ y for _, slopes in hats], atol=1e-3)


@pytest.mark.parametrize("kernel", oracle.KERNELS)
@pytest.mark.parametrize(("bandwidth", "p"), [([0.4, 0.5], 2), (MATRIX, 2), (0.5, 1), (MATRIX, 3)])
def test_the_local_means_gradient_is_its_derivative(backend, rng, kernel, bandwidth, p):
    (X, y), Q = surface(rng, 60), rng.random((5, 2))
    model = KernelRegression(bandwidth, kernel=kernel, metric=Minkowski(p), backend=backend).fit(X, y)
    ahead, behind = (
        np.stack([oracle.regression(Q + step, X, y, bandwidth, kernel, p) for step in side * np.eye(2)], axis=1)
        for side in (1e-7, -1e-7)
    )

    assert_allclose(model.gradient(Q), (ahead - behind) / 2e-7, atol=1e-4)


@pytest.mark.parametrize("degree", [0, 1])
def test_no_queries_give_no_results(backend, rng, degree):
    model, none = KernelRegression(0.3, degree=degree, backend=backend).fit(*surface(rng, 30)), np.empty((0, 2))

    assert model.gradient(none).shape == (0, 2)
    for part in (*model.predict(none, return_std=True), *model.confidence_band(none, simultaneous=True)):
        assert part.shape == (0,)


@pytest.mark.parametrize(
    ("settings", "columns", "message"),
    [
        ({"degree": 2}, 2, "degree must be"),
        ({"degree": 1}, 33, "at most 32 columns"),
        ({"degree": 1, "metric": lambda a, b: abs(a - b.T)}, 1, "degree=1 cannot be combined with a callable"),
    ],
)
def test_planes_without_meaning_are_refused_at_fit(rng, settings, columns, message):
    with pytest.raises(ValueError, match=message):
        KernelRegression(1.0, **settings).fit(*surface(rng, 40, columns))


@pytest.mark.parametrize("settings", [{"bandwidth": Nearest(3)}, {"bandwidth": 1, "metric": lambda a, b: abs(a - b.T)}])
def test_gradients_without_meaning_are_refused(rng, settings):
    with pytest.raises(ValueError, match="gradient"):
        KernelRegression(**settings).fit(*surface(rng, 20, 1)).gradient([0.5])
