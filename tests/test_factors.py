"""Factors and groups against the dense product kernel, on every path."""

import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpukde
from gpukde import KernelDensity, KernelRegression
from tests import oracle

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

N, SIZES, ORDERED, SMOOTHING = 160, (3, 4, 131), (False, True, False), (0.2, 0.4, 0.3)
GEOMETRIES = {
    "plain": {"h": [0.2, 0.3]},
    "tight": {"h": [0.2, 0.3], "rtol": 1e-10},
    "compact": {"h": [0.8, 0.9], "kernel": "epanechnikov"},
    "matrix": {"h": [[0.04, 0.036], [0.036, 0.09]]},
    "periods": {"h": [0.2, 0.3], "periods": [0.8, None]},
}


class Case(NamedTuple):
    """X holds a nominal factor, a number, an ordinal factor, a number, and perhaps a factor of many levels."""

    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None
    settings: dict

    @property
    def factors(self):
        return [0, 2, 4][: self.X.shape[1] - 2]

    def model(self, kind, **more):
        settings, d = dict(self.settings), self.X.shape[1]
        h, bandwidth = np.array(settings.pop("h")), np.zeros(d)
        bandwidth[self.factors] = SMOOTHING[: d - 2]
        bandwidth = np.diag(bandwidth) if h.ndim == 2 else bandwidth
        bandwidth[np.ix_(*[[1, 3]] * h.ndim)] = h
        if "periods" in settings:
            settings["periods"] = [None, settings["periods"][0], None, None, None][:d]
        return kind(bandwidth, scales=["nominal", "linear", "ordinal", "linear", "nominal"][:d], **settings, **more)

    def weights_at(self, queries, leave_out=False, normalised=False):
        """Return the (images, m, n) weights and their offsets."""
        shifts = [0] if "periods" not in self.settings else 0.8 * np.arange(-4, 5)
        at = [queries[:, [1, 3]] + [shift, 0] for shift in shifts]
        x, h, kernel = self.X[:, [1, 3]], self.settings["h"], self.settings.get("kernel", "gaussian")
        weights = np.exp([oracle.log_weights(q, x, h, kernel) for q in at]) * self.weights
        for k, size, ordered, smoothing in zip(self.factors, SIZES, ORDERED, SMOOTHING, strict=False):
            gaps = abs(np.arange(size) - np.arange(size)[:, None])
            table = smoothing ** (gaps if ordered else gaps > 0)
            weights *= (table / (table.sum(axis=0) if normalised else 1))[
                np.ix_(queries[:, k].astype(int), self.X[:, k].astype(int))
            ]
        return weights * (self.others if leave_out else 1), np.array([x - q[:, None] for q in at])

    @property
    def others(self):
        labels = np.arange(N) if self.groups is None else self.groups
        return labels[:, None] != labels

    def smoother(self, queries, degree, leave_out=False):
        """Return the (m, 1 + slopes, n) weights of each y in the estimate, and in a plane's slopes."""
        weights, offsets = self.weights_at(queries, leave_out)
        design = np.concatenate([np.ones((*weights.shape, 1)), offsets], axis=-1)[..., : 1 + 2 * degree]
        moments = np.einsum("imn,imnj,imnk->mjk", weights, design, design)
        smoother = np.linalg.solve(moments, np.einsum("imn,imnj->mjn", weights, design))
        # A plane is followed only so far.
        mean, total = weights.sum(axis=0) / moments[:, :1, 0], moments[:, 0, 0]
        reach = 9 + total / self.weights[self.weights > 0].mean()
        followed = np.sqrt(reach / np.maximum(np.linalg.inv(moments)[:, 0, 0] * total - 1, reach))
        smoother[:, 0] = mean + followed[:, None] * (smoother[:, 0] - mean)
        return smoother

    def density(self, queries, leave_out=False):
        h, kernel = np.array(self.settings["h"]), self.settings.get("kernel", "gaussian")
        volume = (np.sqrt(np.linalg.det(h)) if h.ndim == 2 else h.prod()) * np.exp(oracle.log_mass(kernel, 2, 2))
        total = self.others @ self.weights if leave_out else self.weights.sum()
        return self.weights_at(queries, leave_out, normalised=True)[0].sum(axis=(0, 2)) / total / volume

    def errors(self, smoother, degree):
        parts = smoother * (self.y - self.smoother(self.X, degree, leave_out=True)[:, 0] @ self.y)
        return np.sqrt(((parts @ np.eye(N)[np.arange(N) if self.groups is None else self.groups]) ** 2).sum(axis=-1))


def case(rng, geometry="plain", group_size=None, many_levels=False):
    a, b, c = (rng.permutation(np.arange(N) % size) for size in SIZES)
    u, v = rng.random((2, N))
    groups = None if group_size is None else rng.permutation(N) // group_size
    y = np.sin(8 * u) + v + a - b / 2 + rng.normal(0, 0.2, N)
    return Case(
        np.c_[a, u, b, v, c][:, : 4 + many_levels],
        y,
        rng.uniform(0.3, 1, N) * (np.arange(N) % 20 > 0),
        groups,
        GEOMETRIES[geometry],
    )


def cells():
    for geometry, rows, size in itertools.product(GEOMETRIES, ["memory", "streamed", "dask"], [None, 3, 60]):
        if rows == "memory" or (geometry in ("plain", "periods") and size != 3):
            for path, backend in itertools.product(
                ["tiles", "lattice"][: 1 + (geometry != "compact")], ["numpy", "cuda"]
            ):
                if backend == "numpy" or (rows != "dask" and size != 60 and geometry != "periods"):
                    yield geometry, rows, size, path, backend


@pytest.mark.parametrize(("geometry", "rows", "group_size", "path", "backend"), list(cells()), indirect=["backend"])
def test_densities_means_and_planes_are_the_product_kernels(geometry, rows, group_size, path, backend, take_path, rng):
    data = case(rng, geometry, group_size, many_levels=path == "tiles")
    axes = [[2, 0], [0.1, 0.5, 0.9], [0, 1, 3], [0.2, 0.8], [7]][: data.X.shape[1]]
    nodes, rtol = np.array(list(itertools.product(*axes))), data.settings.get("rtol", 1e-5)
    take_path(path, chunk_rows=90 if rows == "streamed" else None)
    given = (lambda x: da.from_array(x, (90, -1))) if rows == "dask" else np.asarray
    asked = given(data.X), data.y, data.weights, data.groups

    with dask.config.set(scheduler="synchronous"):
        density = data.model(KernelDensity, backend=backend).fit(*asked)
        for found in (density.pdf(given(nodes)), density.pdf_grid(axes).values.ravel()):
            assert_allclose(found, data.density(nodes), rtol=rtol)
        score = np.average(np.log(data.density(data.X, leave_out=True)), weights=data.weights)
        assert_allclose(density.cv_scores([density.bandwidth_], "mlcv"), score, atol=rtol)
        for degree in (0, 1):
            model, atol = (
                data.model(KernelRegression, degree=degree, backend=backend).fit(*asked),
                max(50 * rtol, 1e-7) if degree else 2 * rtol,
            )
            for found in (model.predict(given(nodes)), model.predict_grid(axes).values.ravel()):
                assert_allclose(found, data.smoother(nodes, degree)[:, 0] @ data.y, atol=atol)
            if not degree or geometry != "compact":
                assert_allclose(model.loo_predict(), data.smoother(data.X, degree, True)[:, 0] @ data.y, atol=atol)


@pytest.mark.parametrize("geometry", ["plain", "compact", "matrix", "periods"])
@pytest.mark.parametrize("group_size", [None, 5])
def test_classes_and_quantiles_are_the_product_kernels(backend, take_path, rng, geometry, group_size):
    data = case(rng, geometry, group_size)
    take_path("tiles")
    classes = data.model(gpukde.KernelClassifier, backend=backend).fit(data.X, data.y > 0.5, data.weights, data.groups)
    quantiles = data.model(gpukde.KernelQuantileRegression, quantile=0.3, backend=backend)
    quantiles.fit(data.X, data.y, data.weights, data.groups)
    shares, left_out = (data.smoother(data.X, 0, leave_out)[:, 0] for leave_out in (False, True))
    at_rows, from_others = (
        np.sort(data.y)[(s[:, data.y.argsort()].cumsum(axis=1) >= 0.3).argmax(axis=1)] for s in (shares, left_out)
    )

    assert_allclose(classes.predict_proba(data.X)[:, 1], shares @ (data.y > 0.5), atol=1e-5)
    brier = np.average(2 * ((data.y > 0.5) - left_out @ (data.y > 0.5)) ** 2, weights=data.weights)
    assert_allclose(classes.cv_scores([classes.bandwidth_]), brier, rtol=1e-4)
    assert_allclose(quantiles.predict(data.X), at_rows)
    pinball = np.average((data.y - from_others) * (0.3 - (data.y < from_others)), weights=data.weights)
    assert_allclose(quantiles.cv_scores([quantiles.bandwidth_]), pinball)


@pytest.mark.parametrize("geometry", ["plain", "matrix", "compact"])
@pytest.mark.parametrize("group_size", [None, 8])
@pytest.mark.parametrize("degree", [0, 1])
def test_errors_of_estimates_and_slopes_are_the_sandwich(backend, rng, geometry, group_size, degree):
    data = case(rng, geometry, group_size)
    model = data.model(KernelRegression, degree=degree, backend=backend).fit(data.X, data.y, data.weights, data.groups)
    queries = data.X[:9] * [1, 0.5, 1, 0.5] + [0, 0.25, 0, 0.25]
    smoother = data.smoother(queries, degree)
    if not degree:
        steps = 1e-6 * np.eye(4)[[1, 3]]
        changes = [(data.smoother(queries + step, 0) - data.smoother(queries - step, 0)) / 2e-6 for step in steps]
        smoother = np.concatenate([smoother, *changes], axis=1)

    (_, errors), (slopes, slope_errors) = model.predict(queries, True), model.gradient(queries, return_std=True)

    assert_allclose(np.c_[errors, slope_errors[:, [1, 3]]], data.errors(smoother, degree), rtol=1e-3)
    assert_allclose(slopes[:, [1, 3]], smoother[:, 1:] @ data.y, atol=1e-3)
    assert_allclose(slopes, model.gradient(queries), atol=1e-3)
    assert np.isnan(slopes[:, [0, 2]]).all()


def test_the_error_of_a_slope_holds_where_one_row_has_nearly_all_the_weight(rng):
    x, y, q = np.arange(2000.0), rng.normal(size=2000), np.linspace(-9, -1, 600)
    model = KernelRegression(1.0).fit(x, y)
    shares = oracle.shares(oracle.log_weights(q, x, 1.0))
    weights = shares * (x - (shares @ x)[:, None])

    assert_allclose(model.gradient(q, True)[1][:, 0], np.sqrt(weights**2 @ (y - model.loo_predict()) ** 2), rtol=1e-3)


def test_errors_of_many_groups_are_near_the_sandwich(rng):
    groups = np.arange(6000) // 3
    x, y = rng.random(2000)[groups] + rng.normal(0, 0.01, 6000), rng.normal(size=2000)[groups]
    model, q = KernelRegression(0.1).fit(x, y, groups=groups), np.linspace(0, 1, 20)
    parts = oracle.shares(oracle.log_weights(q, x, 0.1)) * (y - model.loo_predict())

    ratios = model.predict(q, return_std=True)[1] / np.sqrt((parts.reshape(20, -1, 3).sum(axis=2) ** 2).sum(axis=1))

    assert abs(ratios - 1).max() < 0.13


@pytest.mark.parametrize("kernel", ["gaussian", "biweight"])
@pytest.mark.parametrize("d", [9, 14])
def test_many_columns_take_factors_and_groups(backend, take_path, rng, d, kernel):
    X, levels, groups, y = rng.random((300, d)), rng.integers(0, 4, 300), rng.integers(0, 9, 300), rng.normal(size=300)
    h = 0.7 if kernel == "gaussian" else 2.0
    weights = (
        np.exp(oracle.log_weights(X, X, h, kernel)) * 0.3 ** (levels[:, None] != levels) * (groups[:, None] != groups)
    )
    take_path("flat")

    model = KernelRegression([h] * d + [0.3], kernel=kernel, scales=["linear"] * d + ["nominal"], backend=backend)

    assert_allclose(
        model.fit(np.c_[X, levels], y, groups=groups).loo_predict(), weights @ y / weights.sum(axis=1), atol=1e-5
    )


@pytest.mark.parametrize("scale", ["nominal", "ordinal"])
def test_three_thousand_levels_take_the_lattice(paths, rng, scale):
    x, levels, y = rng.random(60_000), rng.permutation(60_000) % 3000, rng.normal(size=60_000)
    gaps = abs(levels[:30, None] - levels)
    weights = np.exp(oracle.log_weights(x[:30], x, 0.2)) * 0.01 ** (gaps if scale == "ordinal" else gaps > 0)

    found = KernelRegression([0.2, 0.01], scales=["linear", scale]).fit(np.c_[x, levels], y).predict(np.c_[x, levels])

    assert_allclose(found[:30], weights @ y / weights.sum(axis=1), atol=1e-5)
    assert "lattice" in paths()


@pytest.mark.parametrize(("smoothing", "group_size"), [(0.01, None), (0, 3)])
def test_levels_too_many_for_layers_are_met_one_at_a_time(paths, rng, smoothing, group_size):
    X, levels, y = rng.normal(size=(60_000, 2)), rng.integers(0, [900, 2], (60_000, 2)), rng.normal(size=60_000)
    labels = np.arange(60_000) // (group_size or 1)
    multiples = ([smoothing, 0.5] ** (levels[:30, None] != levels)).prod(axis=2) * (labels[:30, None] != labels)
    weights = np.exp(oracle.log_weights(X[:30], X, 0.15)) * multiples
    model = KernelRegression([0.15, 0.15, smoothing, 0.5], scales=["linear"] * 2 + ["nominal"] * 2)

    found = model.fit(np.c_[X, levels], y, groups=group_size and labels).loo_predict()

    assert_allclose(found[:30], weights @ y / weights.sum(axis=1), atol=1e-5)
    assert "levels" in paths()


@pytest.mark.parametrize("path", ["lattice", "tiles"])
def test_rows_outside_the_lattice_and_groups_that_fill_their_windows(backend, take_path, rng, path):
    groups = np.arange(600) // 6
    x, levels, y = (
        rng.standard_cauchy(100)[groups] ** 3 + rng.normal(0, 0.01, 600),
        rng.integers(0, 3, 600),
        rng.normal(size=600),
    )
    with np.errstate(divide="ignore"):
        logs = oracle.log_weights(x, x, 0.05) + np.log(
            1e-3 ** (levels[:, None] != levels) * (groups[:, None] != groups)
        )
    take_path(path)

    model = KernelRegression([0.05, 1e-3], scales=["linear", "nominal"], backend=backend).fit(
        np.c_[x, levels], y, groups=groups
    )

    assert_allclose(model.loo_predict(), oracle.shares(logs) @ y, atol=3e-5)


@pytest.mark.parametrize("settings", [{}, {"periods": [1.0, None, None]}])
def test_a_cell_with_no_rows_is_empty_under_separate_fits(backend, settings):
    X = np.array([[0.1, 0, 0], [0.2, 1, 1], [0.4, 1, 1]])
    model = KernelRegression([0.1, 0, 0], scales=["linear", "nominal", "nominal"], backend=backend, **settings).fit(
        X, [1, 2, 4]
    )

    with pytest.warns(gpukde.EmptyWindowWarning):
        assert_allclose(model.predict([[0.9, 0, 0], [0.3, 1, 1], [0.3, 0, 1]]), [1, 3, np.nan])
    assert_allclose(model.cv_scores([model.bandwidth_]), 4.0)


@pytest.mark.parametrize("scales", [["nominal", "ordinal"], ["nominal", "ordinal", "linear"]])
def test_least_squares_is_its_definition_and_draws_follow_the_density(backend, rng, scales):
    d, groups = len(scales), np.arange(60) // 4
    X = np.c_[rng.integers(0, 3, 60), rng.binomial(3, 0.4, 60), rng.normal(size=60)][:, :d]
    model = KernelDensity([0.2, 0.4, 0.5][:d], scales=scales, backend=backend).fit(X, groups=groups)
    grid = model.pdf_grid([None, None, np.linspace(-8, 8, 161)][:d])
    cell = 0.1 if d == 3 else 1
    left_out = np.exp(model.cv_scores([model.bandwidth_], "mlcv"))
    others = [
        KernelDensity(model.bandwidth_, scales=scales).fit(X, sample_weight=groups != g).pdf(X[groups == g])
        for g in range(15)
    ]
    draws = model.sample(40_000, 0)

    assert_allclose(grid.values.sum() * cell, 1, rtol=1e-5)
    assert_allclose(left_out, np.exp(np.log(others).mean()), rtol=1e-5)
    assert_allclose(model.cv_scores([model.bandwidth_]), (grid.values**2).sum() * cell - 2 * np.mean(others), rtol=1e-4)
    shares = grid.values.reshape(*grid.values.shape[:2], -1).sum(axis=2) * cell
    assert_allclose(pd.crosstab(draws[:, 0], draws[:, 1]) / 40_000, shares, atol=0.007)


@pytest.mark.parametrize(
    ("kernel", "backend"),
    [("gaussian", "numpy"), ("gaussian", "cuda"), ("epanechnikov", "numpy")],
    indirect=["backend"],
)
def test_a_coarse_grid_holds_each_levels_mass(backend, rng, kernel):
    frame = pd.DataFrame({"x": rng.normal(size=90), "kind": ["a"] * 30 + ["b"] * 60, "z": rng.normal(size=90)})

    grid = KernelDensity([0.02, 0.25, 0.02], kernel=kernel, backend=backend).fit(frame).pdf_grid(6)

    assert grid.averaged
    area = np.diff(grid.axes[0])[0] * np.diff(grid.axes[2])[0]
    assert_allclose(grid.values.sum(axis=(0, 2)) * area, [0.4, 0.6], atol=0.005)


@pytest.mark.parametrize("size", [3, 50])
def test_neighbours_leave_their_group_out(backend, rng, size):
    groups = np.arange(200) // size
    X, y = rng.normal(size=(200, 2))[groups] + rng.normal(0, 0.05, (200, 2)), rng.normal(size=200)
    distances = np.where(groups[:, None] == groups, np.inf, oracle.distances(X, X, 1.0))
    weights = np.exp(-0.5 * (distances / np.sort(distances, axis=1)[:, 3:5].mean(axis=1, keepdims=True)) ** 2)

    rows = gpukde.KNeighborsRegressor(4, backend=backend).fit(X, y, groups=groups).kneighbors(return_distance=False)
    found = KernelRegression(gpukde.Nearest(4), backend=backend).fit(X, y, groups=groups).loo_predict()

    assert (rows == distances.argsort(axis=1)[:, :4]).all()
    assert_allclose(found, weights @ y / weights.sum(axis=1), atol=1e-5)
