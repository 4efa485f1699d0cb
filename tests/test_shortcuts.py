"""The ways around quadratic work on hard inputs: each is taken, and gives the dense answer."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpukde import KernelDensity, KernelRegression, KNeighborsClassifier, KNeighborsRegressor
from gpukde.backends.cuda.backend import CudaBackend
from gpukde.sums import plan
from gpukde.sums.forcing import forced
from gpukde.sums.neighbours import search, statistics
from tests import oracle
from tests.harness import HostDevice

AXES = [np.array([-30.0, -1, 0.5]), np.linspace(-2, 2, 4), np.array([0.0, 1]), np.array([-1.0, 0, 9])]
NODES = np.stack(np.meshgrid(*AXES, indexing="ij"), axis=-1).reshape(-1, 4)
WIDTHS = np.array([0.3, 0.5, 0.4, 0.2])


@pytest.mark.parametrize("chunk_rows", [None, 250])
@pytest.mark.parametrize("rtol", [1e-5, 1e-12])
def test_a_grid_in_many_columns_is_a_matrix_product(backend, take_path, paths, rng, rtol, chunk_rows):
    X, weights = rng.normal(size=(600, 4)), rng.lognormal(0, 3, 600)
    y = np.exp(4 * X[:, 0])
    take_path("lattice", chunk_rows)
    settings = {"bandwidth": WIDTHS, "rtol": rtol, "backend": backend}

    density = KernelDensity(**settings).fit(X, sample_weight=weights).pdf_grid(AXES).values.ravel()
    means = KernelRegression(**settings).fit(X, y, weights).predict_grid(AXES).values.ravel()

    assert paths().count("product") == 2
    assert_allclose(density, np.exp(oracle.log_density(NODES, X, WIDTHS, weights=weights)), rtol=rtol, atol=1e-300)
    assert_allclose(means, oracle.regression(NODES, X, y, WIDTHS, weights=weights), rtol=rtol, atol=rtol)


def test_the_product_gives_a_local_planes_moments(backend, paths, rng):
    X = rng.normal(size=(300, 4))
    model = KernelRegression(2 * WIDTHS, degree=1, rtol=1e-10, backend=backend).fit(X, np.sin(X).sum(axis=1))
    expected = model.predict(NODES)

    with forced(backend, "lattice"):
        assert_allclose(model.predict_grid(AXES).values.ravel(), expected, atol=1e-6)
    assert "product" in paths()


def test_a_card_with_slow_float64_pays_more_for_products():
    slow = HostDevice()
    slow.double_slowdown = 64.0

    assert CudaBackend(slow).costs.product == 32 * CudaBackend(HostDevice()).costs.product


@pytest.mark.parametrize("steep", [False, True])
def test_many_misses_get_a_lattice_of_full_reach(backend, take_path, paths, rng, steep):
    x = rng.random(200)
    weights, queries = (np.exp(300 * x), 0.5 * rng.random(2100)) if steep else (None, 1.5 + 0.1 * rng.random(2100))
    take_path("lattice")

    found = KernelDensity(0.02, backend=backend).fit(x, sample_weight=weights).score_samples(queries)

    assert len(queries) > plan.MANY_MISSES and "careful" not in paths()
    assert_allclose(found, oracle.log_density(queries, x, 0.02, weights=weights), atol=1e-5, rtol=0)


@pytest.mark.parametrize("estimator", [KNeighborsRegressor, KNeighborsClassifier])
def test_copies_of_a_row_share_their_search_and_their_sum(monkeypatch, rng, estimator):
    X, weights = rng.integers(0, 3, (500, 2)).astype(float), np.r_[1e9, rng.uniform(1, 2, 499)]
    y = X.sum(axis=1) + rng.normal(size=500)

    def scores():
        return estimator("cv").fit(X, y if estimator is KNeighborsRegressor else y > 2, weights).selection_.scores

    shared = scores()
    for module in (search, statistics):
        monkeypatch.setattr(module, "distinct_queries", lambda _, queries, *fewest: (queries, slice(None)))

    assert_allclose(shared, scores(), rtol=1e-9)


@pytest.mark.parametrize("d", [5, 32])
def test_a_log_density_errs_by_its_own_size_even_where_the_probe_missed(backend, take_path, monkeypatch, rng, d):
    X, queries, h = rng.normal(size=(64, d)), rng.normal(size=(520, d)), 0.4
    queries[1:3] = X[:40] = 0.0
    take_path("tiles")
    asked, sums = [], plan.Plan.sums
    monkeypatch.setattr(plan.Plan, "sums", lambda *given: asked.append((len(given[1]), given[3])) or sums(*given))

    found = KernelDensity(h, backend=backend).fit(X).score_samples(queries)

    expected = oracle.log_density(queries, X, h)
    assert (abs(found - expected) <= 1e-5 * np.maximum(abs(expected), 1)).all()
    assert asked[1][0] == 520 and asked[1][1] > 1.5e-5 and asked[2][0] < 50 and asked[2][1] == 1e-5


def test_a_factor_beside_a_compact_kernel_on_a_line_goes_level_by_level(backend, take_path, paths, rng):
    X, y = np.column_stack([rng.normal(size=400).round(1), rng.integers(0, 3, 400)]), rng.normal(size=400)
    weights = np.maximum(1 - ((X[:, :1] - X[:, 0]) / 0.95) ** 2, 0) * np.where(X[:, 1:] == X[:, 1], 1, 0.2)
    np.fill_diagonal(weights, 0)
    take_path("linear")

    model = KernelRegression([0.95, 0.2], kernel="epanechnikov", scales=["linear", "nominal"], backend=backend)

    assert_allclose(model.fit(X, y).loo_predict(), weights @ y / weights.sum(axis=1), atol=1e-5)
    assert {"levels", "intervals"} <= set(paths())
