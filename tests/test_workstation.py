"""A card whose float64 is slow: at the default tolerance its pairs are met in float32, and the answers still hold."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from gpukde import KernelDensity, KernelRegression, KNeighborsRegressor, Nearest
from gpukde.backends import get_backend
from gpukde.sums.forcing import forced
from tests import oracle
from tests.conftest import HAS_GPU, use_as_cuda, workstation_backend

FLOAT64_KERNELS = ("careful_sums", "tile_sums<double", "wide_pairs<double")


@pytest.fixture
def launched(monkeypatch):
    """Take the ways of large inputs on such a card, and return the list of the kernels launched."""
    engine, names = workstation_backend(get_backend("cuda").device if HAS_GPU else None), []
    use_as_cuda(monkeypatch, engine)
    launch = engine.device.launch
    engine.device.launch = lambda file, kernel, *rest: names.append(kernel) or launch(file, kernel, *rest)
    with forced("cuda", "tiles"):
        yield names


def in_float32(names):
    return names and not any(name.startswith(FLOAT64_KERNELS) for name in names)


@pytest.mark.parametrize("d", [3, 10])
def test_queries_up_to_seventy_bandwidths_away(launched, rng, d):
    X, weights = rng.normal(size=(500, d)) + 1e6, 10 ** rng.uniform(-40, 0, 500)
    Q, y = X[:60] + np.outer(np.linspace(0, 19, 60), np.eye(d)[0]), rng.normal(size=500)

    found = KernelRegression(0.3, backend="cuda").fit(X, y, weights).predict(Q)

    assert in_float32(launched) and any(name.startswith("split_sums") for name in launched)
    assert_allclose(found, oracle.regression(Q, X, y, 0.3, weights=weights), rtol=1e-5)


def test_queries_beyond_that_go_on_to_float64(launched, rng):
    X, y = rng.normal(size=(300, 3)), rng.normal(size=300)
    Q = X[:40] + np.geomspace(15, 1e5, 40)[:, None]

    assert_allclose(
        KernelRegression(0.3, backend="cuda").fit(X, y).predict(Q), oracle.regression(Q, X, y, 0.3), rtol=1e-5
    )
    assert not in_float32(launched)


@pytest.mark.parametrize(("d", "h"), [(64, 0.8), (20, 0.25), (100, 0.6)])
def test_narrow_windows_in_many_columns(launched, rng, d, h):
    (X, Q), y = rng.normal(size=(2, 130, d)), rng.normal(size=130)
    model = KernelRegression(h, backend="cuda").fit(X, y)

    assert_allclose(model.predict(Q), oracle.regression(Q, X, y, h), atol=3e-6)
    assert_allclose(model.loo_predict(), oracle.regression(X, X, y, h, leave_out=True), atol=3e-6)
    assert in_float32(launched) and any("ShiftedSummer" in name for name in launched)
    assert not any(name.startswith("split_sums") for name in launched)


@pytest.mark.parametrize("d", [6, 14, 50])
def test_gradients_in_many_columns(launched, rng, d):
    X, Q, h = rng.normal(size=(200, d)), rng.normal(size=(20, d)), rng.uniform(0.5, 1, d)

    found = KernelDensity(h, backend="cuda").fit(X).gradient(Q)

    assert in_float32(launched)
    assert_allclose(found, (oracle.shares(oracle.log_weights(Q, X, h)) @ X - Q) / h**2, atol=1e-5)


@pytest.mark.parametrize("d", [6, 14])
def test_local_planes_in_many_columns_of_which_some_are_smoothed_away(launched, rng, d):
    X, Q, h = rng.normal(size=(400, d)), rng.normal(size=(20, d)) / 2, np.r_[0.6, 1.0, np.full(d - 2, 100.0)]
    y = np.sin(X[:, 0]) + X[:, -1] + rng.normal(size=400) / 4

    found = KernelRegression(h, degree=1, backend="cuda").fit(X, y).predict(Q)

    assert in_float32(launched)
    assert_allclose(found, KernelRegression(h, degree=1, rtol=1e-12, backend="numpy").fit(X, y).predict(Q), atol=1e-5)


@pytest.mark.parametrize("d", [2, 14])
def test_windows_sized_by_neighbours(launched, rng, d):
    X, y = rng.normal(size=(400, d)) * rng.choice([0.001, 1], (400, 1)), rng.normal(size=400)
    Q = X[:50] * 1.5
    distances = cdist(Q, X)
    radii = np.sort(distances)[:, 29:31].mean(axis=1, keepdims=True)

    found = KernelRegression(Nearest(30), backend="cuda").fit(X, y).predict(Q)

    assert in_float32(launched)
    assert_allclose(found, oracle.shares(-0.5 * (distances / radii) ** 2) @ y, atol=5e-6)


@pytest.mark.parametrize("d", [3, 14])
@pytest.mark.parametrize("shape", ["plain", "nearly tied", "far queries", "outlier"])
def test_a_search_in_float32_finds_the_exact_neighbours(launched, rng, shape, d):
    X, Q = rng.normal(size=(300, d)), rng.normal(size=(9, d))
    if shape == "nearly tied":
        X *= (1 + 1e-8 * rng.permutation(300)[:, None]) / np.linalg.norm(X, axis=1, keepdims=True)
        Q *= 1e-9
    Q *= np.geomspace(1, 1e12, 9)[:, None] if shape == "far queries" else 1
    X[0] += 1e13 * (shape == "outlier")

    distances, rows = KNeighborsRegressor(60, backend="cuda").fit(X, X[:, 0]).kneighbors(Q)

    assert any(name.startswith("nearest") and name.endswith("true>") for name in launched)
    assert_allclose(distances, np.sort(cdist(Q, X))[:, :60], rtol=1e-14)
    assert_array_equal(rows[:5], np.argsort(cdist(Q, X))[:5, :60])


@pytest.mark.parametrize("chunk_rows", [None, 250])
def test_a_grid_in_many_columns_is_a_tiled_product(launched, paths, rng, chunk_rows):
    X, weights, h = rng.normal(size=(600, 5)) + 1e4, rng.lognormal(0, 3, 600), np.array([0.3, 0.5, 0.4, 0.2, 0.3])
    axes = [1e4 + np.linspace(-3, 3, count) for count in (7, 3, 2, 5, 4)]
    axes[1][0] = -1e9 if chunk_rows else axes[1][0]
    nodes, y = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 5), np.exp(3 * (X[:, :3] - 1e4))
    near = nodes[:, 1] > 0

    with forced("cuda", "tiles", chunk_rows, product=1.0):
        density = KernelDensity(h, backend="cuda").fit(X, sample_weight=weights).pdf_grid(axes).values.ravel()
        means = KernelRegression(h, backend="cuda").fit(X, y, weights).predict_grid(axes).values.reshape(-1, 3)

    assert paths().count("tiled product") == 2 and (chunk_rows or in_float32(launched))
    assert_allclose(density, np.exp(oracle.log_density(nodes, X, h, weights=weights)), rtol=1e-5, atol=1e-300)
    assert_allclose(means[near], oracle.regression(nodes[near], X, y, h, weights=weights), rtol=1e-5)


def test_rows_too_light_for_float32_still_count_on_a_grid(launched, rng):
    X, axes = np.r_[rng.normal(0, 0.01, (40, 4)), [[13.7, 0, 0, 0]]], [np.array([0.0, 0.1])] * 4
    nodes, weights = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 4), np.r_[[1e-46] * 40, 1]

    with forced("cuda", "tiles", product=1.0):
        found = KernelDensity(1.0, backend="cuda").fit(X, sample_weight=weights).pdf_grid(axes).values.ravel()

    assert_allclose(np.log(found), oracle.log_density(nodes, X, 1.0, weights=weights), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kernel", ["epanechnikov", "rectangular"])
def test_leaves_wholly_inside_the_windows_count_by_their_moments(launched, rng, kernel):
    X, y, weights = rng.normal(size=(1500, 2)), rng.lognormal(size=1500), rng.random(1500)
    model = KernelRegression(2.5, kernel=kernel, backend="cuda").fit(X, y, weights)

    assert_allclose(model.loo_predict(), oracle.regression(X, X, y, 2.5, kernel, 2, weights, True), rtol=1e-5)
