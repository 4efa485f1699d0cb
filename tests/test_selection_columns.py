"""Selectors on tables with factors and groups."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpukde
from gpukde import KernelDensity, KernelRegression


def shops(rng, n):
    frame = pd.DataFrame(
        {"shop": rng.choice(list("abcd"), n), "x": rng.normal(size=n), "colour": rng.choice(list("rgb"), n)}
    )
    return frame.assign(z=rng.random(n)), np.sin(2 * frame.x) + 2 * (frame.shop == "a") + rng.normal(0, 0.3, n)


@pytest.mark.parametrize(
    "model",
    [
        KernelRegression(),
        KernelRegression("cv", degree=1),
        KernelRegression("plugin"),
        KernelRegression(kernel="epanechnikov"),
        KernelRegression(bandwidth_form="full"),
        KernelRegression(bandwidth_form="scalar"),
        gpukde.KernelQuantileRegression(),
        gpukde.KernelClassifier(),
    ],
    ids=repr,
)
def test_a_useful_factor_is_kept_apart_and_a_useless_one_pooled(rng, model):
    X, y = shops(rng, 500)
    y = y > 1 if isinstance(model, gpukde.KernelClassifier) else y

    h = model.fit(X, y).bandwidth_

    smoothing = (h.diagonal() if h.ndim == 2 else h)[[0, 2]]
    assert smoothing[0] < 0.05 and smoothing[1] > 0.3
    assert model.selection_.candidates.shape[1:] == h.shape
    assert_allclose(given_its_choice(model, h).fit(X, y).predict(X), model.predict(X))


def given_its_choice(model, bandwidth):
    return type(model)(**{**model.get_params(), "bandwidth": bandwidth})


@pytest.mark.parametrize("selector", ["auto", "scott", "plugin", "lscv", "mlcv"])
@pytest.mark.parametrize("columns", [["shop", "colour"], ["shop", "colour", "x"]])
def test_a_density_pools_the_factor_whose_levels_are_alike(rng, selector, columns):
    X = shops(rng, 600)[0].assign(shop=rng.choice(list("abcd"), 600, p=[0.85, 0.05, 0.05, 0.05]))

    h = KernelDensity(selector).fit(X[columns]).bandwidth_

    assert h[0] < 0.03 and h[1] > 0.2


def test_a_density_narrows_to_levels_that_are_far_tighter_than_the_table(rng):
    shop = rng.integers(0, 100, 4000)
    X = np.c_[shop, rng.normal(size=100)[shop] + rng.normal(0, 0.02, 4000)]

    assert 0.004 < KernelDensity(scales=["nominal", "linear"]).fit(X).bandwidth_[1] < 0.02


def test_factors_alone_choose_their_smoothing(backend, rng):
    X = rng.integers(0, [60, 3], (400, 2))

    h = (
        KernelRegression(degree=1, scales="nominal", backend=backend)
        .fit(X, X[:, 0] % 2 + rng.normal(0, 0.3, 400))
        .bandwidth_
    )

    assert h[0] < 0.01 and h[1] > 0.3


def test_many_levels_are_fitted_apart_though_a_share_holds_few_rows_of_each(rng):
    shop, X = rng.integers(0, 3000, 60_000), rng.random((60_000, 3))
    truth = rng.normal(size=3000)[shop] + X[:, 0]
    model = KernelRegression(scales=["nominal"] + ["linear"] * 3).fit(
        np.c_[shop, X], truth + rng.normal(0, 0.5, 60_000)
    )

    assert model.selection_.subsample
    assert np.std(model.predict(np.c_[shop, X][:2000]) - truth[:2000]) < 0.25


def test_more_rows_of_the_same_groups_do_not_narrow_the_window(rng):
    centres, offsets = rng.random((150, 3)), rng.normal(0, 0.5, 150)

    def widths(each):
        groups = np.repeat(np.arange(150), each)
        X = centres[groups] + rng.normal(0, 0.003, (len(groups), 3))
        return KernelRegression().fit(X, np.sin(6 * X).sum(axis=1) + offsets[groups], groups=groups).bandwidth_

    assert_allclose(widths(500), widths(4), rtol=0.25)


def test_a_density_covers_other_groups(rng):
    groups = np.repeat(np.arange(40), 100)
    X = rng.normal(size=(40, 2))[groups] + rng.normal(0, 0.03, (4000, 2))

    model = KernelDensity().fit(X, groups=groups)

    assert (model.pdf(rng.normal(size=(2000, 2))) >= model.level(0.95)).mean() > 0.8


@pytest.mark.parametrize("spread", [0.01, 3])
def test_a_band_covers_with_groups_that_lie_together_or_span_the_range(spread):
    q, groups, covered, everywhere = np.linspace(1, 5, 9), np.repeat(np.arange(40), 12), [], []
    for rng in map(np.random.default_rng, range(25)):
        x = (rng.uniform(0, 6, 40)[groups] + rng.normal(0, spread, 480)) % 6
        y = np.sin(x) + rng.normal(0, 0.5, 40)[groups] + rng.normal(0, 0.2, 480)
        model = KernelRegression(0.4, degree=1).fit(x, y, groups=groups)
        for found, simultaneous in ((covered, False), (everywhere, True)):
            lower, upper = model.confidence_band(q, simultaneous=simultaneous)
            found.append((lower < np.sin(q)) & (np.sin(q) < upper))

    assert 0.88 < np.mean(covered) < 1 and np.all(everywhere, axis=1).mean() > 0.85
