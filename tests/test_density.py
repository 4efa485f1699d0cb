import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpukde import KernelDensity, Minkowski
from tests import oracle

MATRIX = [[0.3, 0.2], [0.2, 0.5]]


@pytest.mark.parametrize("kernel", oracle.KERNELS)
@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
@pytest.mark.parametrize("bandwidth", [0.7, [0.5, 1.1], MATRIX], ids=["number", "columns", "matrix"])
def test_density_is_the_dense_formula(backend, rng, kernel, p, bandwidth):
    X, Q, weights = rng.normal(size=(70, 2)), 2 * rng.normal(size=(9, 2)), rng.random(70)
    model = KernelDensity(bandwidth, kernel=kernel, metric=Minkowski(p), backend=backend).fit(X, sample_weight=weights)
    expected = oracle.log_density(Q, X, bandwidth, kernel, p, weights)

    assert_allclose(model.score_samples(Q), expected, atol=1e-5)
    assert_allclose(model.pdf(Q), np.exp(expected), rtol=1e-5)
    assert model.backend_ == backend


@pytest.mark.parametrize("path", ["tiles", "linear"])
@pytest.mark.parametrize("bandwidth", [[0.2, 0.3], MATRIX], ids=["columns", "matrix"])
def test_a_grid_holds_the_density_at_its_nodes(backend, take_path, rng, path, bandwidth):
    take_path(path)
    X, axes = rng.normal(size=(900, 2)), [np.linspace(-9, 9, 23), np.geomspace(0.01, 30, 17)]
    nodes = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 2)
    grid = KernelDensity(bandwidth, backend=backend).fit(X).pdf_grid(axes)

    assert_allclose(grid.values.ravel(), np.exp(oracle.log_density(nodes, X, bandwidth)), rtol=1e-5, atol=1e-305)


def test_chosen_axes_hold_the_mass_and_ignore_a_far_outlier(rng):
    grid = KernelDensity(0.3).fit(np.append(rng.normal(size=999), 1e7)).pdf_grid(400)

    assert np.trapezoid(grid.values, grid.axes[0]) == pytest.approx(0.999, abs=1e-4)


def test_chosen_axes_hold_a_small_far_cluster_but_not_a_repeated_code(rng):
    x = np.concatenate([rng.normal(size=9880), rng.normal(50, 1, 60), np.full(60, -9999)])
    grid = KernelDensity(0.3).fit(x).pdf_grid(400)

    assert np.trapezoid(grid.values, grid.axes[0]) == pytest.approx(0.994, abs=1e-4)


@pytest.mark.parametrize("kernel", oracle.KERNELS)
@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize("weighted", [False, True])
def test_cv_scores_are_their_definitions(backend, rng, kernel, d, weighted):
    X, widths = rng.random((12, d)), [1.1, 0.8]
    weights = rng.random(12) if weighted else np.ones(12)
    model = KernelDensity(1.0, kernel=kernel, backend=backend).fit(X, sample_weight=weights)
    axis = (
        np.linspace(-5, 6, 40001 if d == 1 else 221)
        if kernel == "gaussian"
        else np.linspace(-1.2, 2.2, 40001 if d == 1 else 301)
    )
    nodes = np.stack(np.meshgrid(*[axis] * d), axis=-1).reshape(-1, d)
    least_squares, likelihood = [], []
    for h in widths:
        left_out = oracle.log_density(X, X, h, kernel, weights=weights, leave_out=True)
        integral = np.exp(2 * oracle.log_density(nodes, X, h, kernel, weights=weights)).sum() * (axis[1] - axis[0]) ** d
        least_squares.append(integral - 2 * np.average(np.exp(left_out), weights=weights))
        likelihood.append(np.average(left_out, weights=weights))

    # The reference's own quadrature is what limits the first comparison.
    assert_allclose(model.cv_scores(widths, "lscv"), least_squares, rtol=1e-3 if kernel == "rectangular" else 1e-5)
    assert_allclose(model.cv_scores(widths, "mlcv"), likelihood, rtol=1e-5)


def test_one_heavy_row_does_not_cancel_the_others_weight(backend, rng):
    X, weights = rng.normal(size=20), np.append(1e30, np.ones(19))
    expected = np.average(oracle.log_density(X, X, 0.5, weights=weights, leave_out=True), weights=weights)

    assert_allclose(
        KernelDensity(1, backend=backend).fit(X, sample_weight=weights).cv_scores([0.5], "mlcv"), expected, rtol=1e-5
    )
