"""Axes that the library picks, and a density's means over the cells of a grid."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import ndtr

from gpukde import KernelDensity, KernelRegression
from tests import oracle
from tests.smoothers import images


def edges_of(axis):
    return np.r_[1.5 * axis[0] - axis[1] / 2, (axis[1:] + axis[:-1]) / 2, 1.5 * axis[-1] - axis[-2] / 2]


def dense_means(X, h, axes, weights=None, limits=None):
    total, weights = 0.0, np.ones(len(X)) if weights is None else weights
    edges = [edges_of(np.asarray(axis, dtype=float)) for axis in axes]
    inside = edges if limits is None else [edge.clip(*ends) for edge, ends in zip(edges, limits, strict=True)]
    for row, weight in zip(X, weights, strict=True):
        parts = zip(inside, edges, row, np.broadcast_to(h, len(row)), strict=True)
        total = total + weight * functools.reduce(
            np.multiply.outer, [np.diff(ndtr((a - x) / width)) / np.diff(b) for a, b, x, width in parts]
        )
    return total / weights.sum()


def mass(grid):
    return grid.values.sum() * np.prod([axis[1] - axis[0] for axis in grid.axes])


@pytest.mark.parametrize("rtol", [1e-5, 1e-11])
@pytest.mark.parametrize("h", [[0.01], [3.0], [0.02, 0.05], [0.02, 4.0], [0.1, 1, 9], [0.3] * 5], ids=str)
@pytest.mark.parametrize("path", ["flat", "tiles"])
def test_gaussian_cell_means_are_the_dense_formula(backend, take_path, rng, path, h, rtol):
    take_path(path)
    X, weights = rng.standard_t(2, (60, len(h))), rng.random(60)
    axes = [np.sort(rng.uniform(-6, 6, {1: 200, 2: 70, 3: 30, 5: 4}[len(h)])) for _ in h]
    grid = KernelDensity(h, rtol=rtol, backend=backend).fit(X, sample_weight=weights).pdf_grid(axes, average=True)
    expected = dense_means(X, h, axes, weights)

    assert grid.averaged
    assert_allclose(grid.values, expected, rtol=0, atol=max(rtol, 1e-10) * expected.max())


def test_cell_means_honour_bounds_and_periods(backend, rng):
    X, axes = rng.random((30, 2)), [np.linspace(-0.2, 1.3, 9), np.linspace(5.5, 8, 12)]
    domain = {"bounds": [(0, 1), None], "periods": [None, 1]}
    every, _ = images(X, **domain, copies=9)
    expected = dense_means(every, 0.15, axes, limits=[(0, 1), (None, np.inf)]) * len(every) / len(X)

    found = KernelDensity(0.15, backend=backend, **domain).fit(X).pdf_grid(axes, average=True)
    assert_allclose(found.values, expected, atol=1e-5)


@pytest.mark.parametrize("h", [0.002, 0.1], ids=["drawn", "summed"])
@pytest.mark.parametrize(
    "settings",
    [{"kernel": "rectangular"}, {"metric": "manhattan"}, {"kernel": "biweight", "bounds": [(0, 4), None]}, {}],
    ids=str,
)
def test_coarse_picked_axes_hold_the_mass_under_any_window(rng, settings, h):
    X = rng.integers(0, 5, (200, 2)) * [1, 30]
    grid = KernelDensity(h if settings else np.array([[1, 0.9], [0.9, 1]]) * h**2, **settings).fit(X).pdf_grid(7)

    assert grid.averaged
    assert mass(grid) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("d", [1, 2])
def test_means_under_a_compact_kernel_are_close_to_a_fine_average(backend, rng, d):
    X, axis = rng.normal(size=(20, d)), np.linspace(-3, 3, 7)
    fine = np.stack(np.meshgrid(*[(np.arange(140) - 69.5) / 20] * d, indexing="ij"), axis=-1).reshape(-1, d)
    values = np.exp(oracle.log_density(fine, X, 0.8, "epanechnikov")).reshape([7, 20] * d).mean(axis=(1, 3)[:d])
    grid = KernelDensity(0.8, kernel="epanechnikov", backend=backend).fit(X).pdf_grid([axis] * d, average=True)

    assert_allclose(grid.values, values, atol=0.02 * values.max())


def test_only_coarse_axes_that_the_library_picked_are_averaged(rng):
    model = KernelDensity(0.05).fit(rng.normal(size=100))
    coarse = model.pdf_grid(20)

    assert [grid.averaged for grid in (coarse, model.pdf_grid(500), model.pdf_grid(coarse.axes))] == [
        True,
        False,
        False,
    ]
    assert_allclose(model.pdf_grid(coarse.axes, average=True).values, coarse.values, atol=1e-9)
    assert_allclose((plain := model.pdf_grid(20, average=False)).values, model.pdf(plain.axes[0]), rtol=1e-5)


@pytest.mark.parametrize(("grid", "average"), [(5, "yes"), ([[0.0]], True)])
def test_a_bad_request_for_means_is_named(grid, average):
    with pytest.raises(ValueError, match="average"):
        KernelDensity(1).fit([0, 1]).pdf_grid(grid, average)


def test_picked_axes_hold_the_weight_of_heavy_rows_and_of_many_tails(backend, rng):
    x, weights = np.append(rng.normal(size=1000), 500), np.append(np.ones(1000), 20)
    assert KernelRegression(1, backend=backend).fit(x, x, weights).predict_grid(2).axes[0][-1] == 500
    X = rng.normal(size=(1000, 3))
    for k in range(3):
        X[7 * k : 7 * k + 7, k] = 10.0 ** np.arange(2, 9)
    assert mass(KernelDensity(0.3, backend=backend).fit(X).pdf_grid(5)) >= 0.99
