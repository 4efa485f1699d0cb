"""Each job goes the way that it should, and is right there."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpukde import KernelDensity, KernelRegression
from tests import oracle
from tests.conftest import HAS_GPU

# These sizes need the library's own cost estimates, and would take the harness minutes.
REAL_BACKENDS = ["numpy", "cuda"] if HAS_GPU else ["numpy"]
on_real_backends = pytest.mark.parametrize("backend", REAL_BACKENDS, indirect=True)
on_cuda = pytest.mark.parametrize("backend", ["cuda"], indirect=True)


def check(model, X, Q, rows=40):
    found = model.fit(X).score_samples(Q)
    extreme = np.argsort(abs(Q).max(axis=1))[-rows:]
    for chosen in (np.arange(min(rows, len(Q))), extreme):
        expected = oracle.log_density(Q[chosen], X, model.bandwidth, model.kernel)
        assert_allclose(found[chosen], expected, rtol=1e-12, atol=model.rtol)


def test_a_small_problem_is_direct(backend, paths, rng):
    check(KernelDensity(0.3, rtol=1e-12, backend=backend), rng.normal(size=(200, 2)), rng.normal(size=(50, 2)))

    assert paths() == ["direct"]


@on_real_backends
@pytest.mark.parametrize(
    ("kernel", "d", "h", "path"),
    [
        ("gaussian", 1, 0.1, "lattice"),
        ("gaussian", 2, 0.2, "lattice"),
        ("gaussian", 3, 0.7, "lattice"),
        ("gaussian", 2, 0.002, "tiles"),
        ("biweight", 1, 0.2, "intervals"),
        ("biweight", 2, 0.05, "tiles"),
    ],
)
def test_a_large_problem_takes_its_cheapest_path(backend, paths, rng, kernel, d, h, path):
    n = 40_000 if backend == "numpy" else 400_000
    check(KernelDensity(h, kernel=kernel, backend=backend), rng.normal(size=(n, d)), rng.normal(size=(n, d)), rows=10)

    assert paths()[0] == path


@on_real_backends
@pytest.mark.parametrize("shape", ["cauchy", "outlier", "distant clusters"])
def test_tails_and_gaps_do_not_lose_the_lattice(backend, paths, rng, shape):
    n = 100_000 if backend == "numpy" else 800_000
    x = rng.standard_cauchy((n, 2)) if shape == "cauchy" else rng.normal(size=(n, 2))
    x[:2] += 1e7 * (shape == "outlier")
    x += rng.choice([-3e5, 0, 1e4], (n, 1)) * (shape == "distant clusters")
    check(KernelDensity(0.3, backend=backend), x[::2], x[1::2], rows=20)

    assert paths()[0] == "lattice"


def test_a_lattice_in_three_dimensions_with_a_matrix_bandwidth(backend, take_path, paths, rng):
    take_path("linear")
    check(KernelDensity(np.eye(3) + 0.4, backend=backend), rng.normal(size=(700, 3)), rng.normal(size=(600, 3)))

    assert paths()[0] == "lattice"


def test_one_spread_serves_a_scan(backend, take_path, paths, rng):
    take_path("linear")
    x = rng.normal(size=2000)
    KernelRegression(1, backend=backend).fit(x, rng.normal(size=2000)).cv_scores(np.geomspace(0.1, 0.5, 8))
    taken = paths()

    assert (taken.count("lattice"), taken.count("spread")) == (8, 1)


@on_real_backends
def test_a_tight_spread_serves_a_looser_request_with_no_careful_pass(backend, paths, rng):
    X = rng.uniform(size=(50_000, 2))
    model = KernelDensity(0.05, rtol=1e-10, backend=backend).fit(X)
    model.pdf(X)
    plan = model.model_.plan
    for rtol in (1e-10, 1e-3):
        plan.sums(plan.own_queries(leave_out=True), model.model_.window(0.05), rtol)

    assert set(paths()) <= {"lattice", "spread"}


@on_real_backends
def test_a_grids_far_corners_need_no_careful_pass(backend, paths, rng):
    X = rng.normal(size=(50_000, 2)) @ [[1, 0.9], [0, 0.44]]
    grid = KernelDensity(0.1, backend=backend).fit(X).pdf_grid(256)
    edge = np.column_stack([grid.axes[0], np.full(256, grid.axes[1][0])])[::4]

    assert_allclose(grid.values[::4, 0], np.exp(oracle.log_density(edge, X, 0.1)), rtol=1e-5, atol=1e-305)
    assert paths() == ["lattice", "spread"]


@on_cuda
@pytest.mark.parametrize(
    ("d", "h", "rtol", "path"),
    [
        (8, 1.0, 1e-4, "tensor cores"),
        (130, 8.0, 1e-5, "tensor cores"),
        (1000, 20.0, 1e-5, "tensor cores"),
        (40, 3.0, 1e-10, "registers"),
    ],
)
def test_many_dimensions_use_tensor_cores_where_the_error_allows(backend, take_path, paths, rng, d, h, rtol, path):
    take_path("tiles")
    check(KernelDensity(h, rtol=rtol, backend=backend), rng.normal(size=(60, d)), rng.normal(size=(20, d)))

    assert paths() == ["tiles", path]


def test_the_matrix_of_weights_never_exists(rng):
    X = rng.normal(size=(12_000, 5))
    model = KernelDensity(1.0, backend="numpy").fit(X)
    tracemalloc.start()
    model.pdf(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 12_000**2


@pytest.mark.parametrize("rtol", [1e-5, 1e-9])
@pytest.mark.parametrize(("d", "far"), [(2, 0), (2, 40), (3, 0)])
def test_a_matrix_goes_to_a_grid_by_the_lattice_alone(backend, take_path, paths, rng, d, far, rtol):
    take_path("lattice")
    shape = np.array([[1, -0.9, 0.3], [-0.9, 1, -0.5], [0.3, -0.5, 1]])[:d, :d] * np.outer(*[[1, 30, 0.1][:d]] * 2)
    X, h = rng.multivariate_normal(np.full(d, 1e3), shape, 500), shape * 0.2 * (d - 1)
    X[:100, 1] += far * 30
    axes = [np.sort(rng.uniform(x.min(), x.max(), 24 - 5 * d)) for x in X.T]
    nodes = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, d)

    grid = KernelDensity(h, rtol=rtol, backend=backend).fit(X).pdf_grid(axes)

    assert_allclose(grid.values.ravel(), np.exp(oracle.log_density(nodes, X, h)), rtol=rtol, atol=1e-300)
    assert paths()[:2] == ["lattice", "spread"]
    y = X[:, 0] - 1e3
    assert_allclose(
        KernelRegression(h, rtol=rtol, backend=backend).fit(X, y).predict_grid(axes).values.ravel(),
        oracle.regression(nodes, X, y, h),
        atol=3 * rtol,
    )


def test_a_second_call_at_new_queries_neither_spreads_nor_blurs(backend, take_path, paths, rng):
    take_path("lattice")
    X, Q = rng.normal(size=(500, 2)), rng.normal(size=(100, 2)) / 2
    model = KernelDensity(0.4, backend=backend).fit(X)
    model.pdf(X)
    blurred, _ = model.model_.plan.rows.kept["blur"], paths()

    assert_allclose(model.pdf(Q), np.exp(oracle.log_density(Q, X, 0.4)), rtol=1e-5)
    assert (paths(), model.model_.plan.rows.kept["blur"]) == (["lattice"], blurred)
