"""The conditional density against its dense formula."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, ndtr
from scipy.stats import norm

import gpukde
from gpukde import ConditionalDensity
from tests import oracle


@pytest.mark.parametrize(
    ("path", "chunk_rows", "rtol"), [(None, None, 1e-10), ("tiles", None, 1e-5), ("lattice", 70, 1e-5)]
)
def test_every_method_is_the_ratio_of_sums(backend, take_path, rng, path, chunk_rows, rtol):
    x, level, weights, groups = rng.random(150), rng.integers(0, 3, 150), rng.uniform(0.2, 1, 150), np.arange(150) // 5
    y, X = np.exp(x + level + rng.normal(0, 0.3, 150) + 30 * (groups == 0)), np.c_[x, level]
    take_path(path, chunk_rows=chunk_rows)
    model = ConditionalDensity([0.1, 0.2, 0.25], scales=["linear", "nominal", "log"], rtol=rtol, backend=backend)
    model.fit(X, y, weights, groups)
    logs = oracle.log_weights(x, x, 0.1, weights=weights) + np.log(0.2) * (level[:, None] != level)

    def log_pdf(logs, at):
        joint = logs + oracle.log_weights(np.log(at), np.log(y), 0.25)
        return logsumexp(joint, axis=1) - logsumexp(logs, axis=1) - np.log(0.25 * np.sqrt(2 * np.pi) * at)

    def cdf(at):
        return (oracle.shares(logs) * ndtr((np.log(at)[:, None] - np.log(y)) / 0.25)).sum(axis=1)

    assert_allclose(model.score_samples(X, y[::-1]), log_pdf(logs, y[::-1]), atol=rtol)
    assert_allclose(
        model.pdf_grid([x[:1], None, [0.0, 3.0]]).values[0, level[0]],
        [0, np.exp(log_pdf(logs[:1], np.array([3.0])))[0]],
        rtol=rtol,
    )
    assert_allclose(model.cdf(X, y), cdf(y), atol=rtol)
    assert_allclose(
        [cdf(column) for column in model.ppf(X, [0.01, 0.5, 0.99]).T], [[0.01], [0.5], [0.99]] * np.ones(150), atol=rtol
    )
    left_out = log_pdf(np.where(groups[:, None] == groups, -np.inf, logs), y)
    assert_allclose(model.cv_scores([model.bandwidth_]), np.average(left_out, weights=weights), atol=rtol)


def test_draws_follow_the_distribution_and_quantiles_are_smooth(backend, rng):
    x = rng.random(200)
    model = ConditionalDensity([0.1, 0.2], backend=backend).fit(x, rng.choice([-1, 1], 200) * (1 + x))
    draws, at = model.sample(np.full(20_000, 0.5), 0), np.array([-1.6, -1.3, 0, 1.5])

    assert_allclose((draws[:, None] <= at).mean(axis=0), model.cdf([0.5] * 4, at), atol=0.01)
    assert abs(np.diff(model.ppf(np.linspace(0.3, 0.7, 200), 0.2), 2)).max() < 1e-3
    assert model.ppf([0.5], [0, 1]).tolist() == [[-np.inf, np.inf]]
    assert model.ppf([], 0.5).shape == model.pdf([], []).shape == (0,)


def test_a_factor_alone_and_dates_as_y(rng):
    start, kind = np.datetime64("2024-01-01", "s"), rng.choice(["early", "late"], 400)
    dates = start + (rng.normal(20 * (kind == "late"), 2) * 86400).astype("m8[s]")
    model, asked = (
        ConditionalDensity().fit(pd.DataFrame({"kind": kind}), dates),
        pd.DataFrame({"kind": ["early", "late"]}),
    )

    assert_allclose((model.ppf(asked, 0.5) - start) / np.timedelta64(1, "D"), [0, 20], atol=0.5)
    assert_allclose(model.pdf(asked, start), [0.2, 0], atol=0.03)
    assert model.pdf_grid(9).values.shape == (2, 9)


def test_an_empty_cell_gives_nan_with_a_warning():
    model = ConditionalDensity([0, 0, 1], scales=["nominal", "nominal"]).fit([[0, 0], [1, 1]], [1, 2])

    for method in (model.pdf, model.cdf, model.ppf):
        with pytest.warns(gpukde.EmptyWindowWarning):
            assert np.isnan(method([[0, 1], [1, 1]], 0.5)).tolist() == [True, False]


@pytest.mark.parametrize("selector", ["auto", "mlcv"])
def test_useless_columns_are_smoothed_away(rng, selector):
    frame = pd.DataFrame({"x": rng.random(800), "noise": rng.random(800), "colour": rng.choice(list("rgb"), 800)})

    h = ConditionalDensity(selector).fit(frame, np.sin(6 * frame.x) + rng.normal(0, 0.2, 800)).bandwidth_

    assert h[0] < 0.05 and h[1] > 0.25 and h[2] > 0.4 and 0.04 < h[3] < 0.15


@pytest.mark.parametrize("change", [np.rint, lambda y: np.maximum(y, 0), lambda y: np.r_[1e4, y[1:]]])
def test_rounding_zeros_and_an_outlier_in_y_leave_its_bandwidth_sound(rng, change):
    x = rng.random(1500)

    assert 0.3 < ConditionalDensity().fit(x, change(6 * x + rng.normal(0, 3, 1500))).bandwidth_[1] < 1.6


@pytest.mark.parametrize(("n", "step", "scale"), [(500, 5, "linear"), (500, 5, "log"), (4000, 10, "linear")])
def test_favourite_values_of_y_leave_no_spikes(rng, n, step, scale):
    x, at = rng.random(n), np.linspace(5, 35, 61)
    y = 40 * x + rng.normal(0, 8, n)
    y = np.where(rng.random(n) < 0.45, step * np.rint(y / step), y)

    model = ConditionalDensity(scales={"y": scale}).fit(x, y + 100)

    assert_allclose(model.pdf(np.full(61, 0.5), at + 100), norm.pdf(at, 20, 8), atol=0.015)


def test_heaps_that_x_tells_apart_stay_sharp(rng):
    x = rng.random(300)
    y = rng.normal(0, 10, 12)[(12 * x).astype(int)] + rng.normal(0, 0.02, 300)

    assert ConditionalDensity().fit(x, y).bandwidth_[1] < 0.03


def test_two_smooth_branches_are_not_taken_for_heaps(rng):
    x, noise = rng.random(300), rng.normal(0, 0.05, 300)

    assert ConditionalDensity().fit(x, rng.choice([-1, 1], 300) * (1 + x) + noise).bandwidth_[1] < 0.04


@pytest.mark.parametrize(
    ("bandwidth", "y", "message"),
    [
        ("auto", pd.Series(["a", "b", "a"]), "use KernelClassifier"),
        ("auto", np.ones((3, 2)), "y must be one column"),
        ("auto", [1, 2, np.nan], "y contains NaN"),
        ("cv", [1, 2, 4], "one of .'auto', 'mlcv'"),
        ([[1, 0.5], [0.5, 1]], [1, 2, 4], "cannot be combined with a matrix"),
    ],
)
def test_a_mistake_is_named(bandwidth, y, message):
    with pytest.raises(ValueError, match=message):
        ConditionalDensity(bandwidth).fit([1, 2, 3], y)


@pytest.mark.parametrize("key", ["y", "price"])
def test_the_response_goes_by_y_or_by_its_own_name(rng, key):
    X, price = pd.DataFrame({"a": rng.random(9)}), pd.Series(rng.random(9), name="price")
    model = ConditionalDensity({key: 0.2, "a": 0.3}).fit(X, price)

    assert list(model.bandwidth_) == [0.3, 0.2]
    assert model.pdf_grid({key: 5, "a": 3}).values.shape == (3, 5)
    assert model.cv_scores([{key: 0.2, "a": 0.3}]) == model.cv_scores([[0.3, 0.2]])
    with pytest.raises(ValueError, match="both 'y' and 'price'"):
        model.pdf_grid({"y": 5, "price": 3})
