"""What "auto" gives on rows with the habits of real ones: heaps, tracks, chains, clusters and cycles."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from scipy.spatial.distance import cdist

from gpukde import KernelClassifier, KernelDensity, KernelQuantileRegression, KernelRegression
from gpukde.selection import share


def density_bandwidth(X, **settings):
    return KernelDensity(**settings).fit(X).bandwidth_


def chain(rng, n, d, step, slow=0):
    """Metropolis draws from a standard normal. The first ``slow`` columns move only at every eighth step."""
    draws = np.zeros((n, d))
    for i in range(1, n):
        trial = draws[i - 1] + rng.normal(0, step, d) * ((np.arange(d) >= slow) | (i % 8 == 0))
        accepted = 2 * np.log(rng.random()) < draws[i - 1] @ draws[i - 1] - trial @ trial
        draws[i] = trial if accepted else draws[i - 1]
    return draws


def inside(model, new):
    return np.mean(model.score_samples(new) >= np.quantile(model.score_samples(model.sample(3000, 0)), 0.05))


def assert_describes(X, new):
    """The 95% region holds most new rows, and their log density is not far below that under Scott's rule."""
    model, scott = (KernelDensity(name).fit(X) for name in ("auto", "scott"))
    logs = model.score_samples(new)
    assert inside(model, new) >= min(0.82, inside(scott, new) - 0.05)
    floor = np.quantile(theirs := scott.score_samples(new), 0.01)
    assert np.maximum(logs, floor).mean() > np.maximum(theirs, floor).mean() - 0.2


def test_a_track_holds_its_other_days(rng):
    fixes = lfilter([1], np.convolve([1, -0.99], [1, -0.8]), rng.normal(size=(3000, 2)), axis=0)
    odd = np.arange(3000) // 24 % 2 == 1
    assert_describes(fixes[odd], fixes[~odd])


def test_a_den_does_not_collapse_a_range(rng):
    X = rng.normal(size=(2500, 2)) * np.where(rng.random((2500, 1)) < 0.3, 0.01, 1)
    assert_describes(X[:500], X[500:])


@pytest.mark.parametrize(("d", "step", "slow"), [(3, 3, 0), (6, 1, 0), (8, 0.3, 0), (7, 0.9, 4)])
def test_a_chain_describes_its_target(rng, d, step, slow):
    assert_describes(chain(rng, 3000, d, step, slow), rng.normal(size=(1000, d)))


@pytest.mark.parametrize("saved", [lambda x, rng: x.round(2), lambda x, rng: x + rng.normal(0, 1e-3, x.shape)])
def test_a_chains_repeats_count_once_however_they_are_saved(rng, saved):
    x = chain(rng, 4000, 1, 10)
    assert_allclose(density_bandwidth(saved(x, rng)), density_bandwidth(np.unique(x)), rtol=0.35)


def test_rows_that_repeat_but_for_jitter_count_once_in_many_columns(rng):
    X = rng.normal(size=(200, 6))
    jittered = np.repeat(X, 4, axis=0) + rng.normal(0, 1e-4, (800, 6))
    assert_allclose(density_bandwidth(jittered), density_bandwidth(X), rtol=0.1)


@pytest.mark.parametrize(
    ("draw", "jitter"),
    [
        (lambda rng: rng.poisson(12, 20_000), 0.02),
        (lambda rng: rng.lognormal(12, 0.4, 3000) // 1000 * 1000, 100),
        (lambda rng: np.where(rng.random(2000) < 0.4, 0, rng.normal(3, 1, 2000)), 1e-7),
    ],
    ids=["counts", "prices", "zeros"],
)
def test_jitter_and_a_few_changed_rows_barely_move_a_density(rng, draw, jitter):
    x = draw(rng).astype(float)
    for changed in (x + rng.uniform(-jitter, jitter, len(x)), x + 0.5 * (np.arange(len(x)) < 3)):
        assert_allclose(density_bandwidth(changed), density_bandwidth(x), rtol=0.15)


def test_tight_far_modes_are_resolved(backend, rng):
    x = rng.normal(np.tile([20, 50, 100], 100), 0.02)
    assert_allclose(density_bandwidth(x, backend=backend), 1.06 * 0.02 * 100**-0.2, rtol=0.4)


def test_round_towns_along_a_road_get_a_round_window(rng):
    centres = rng.random((6, 2)) * [2000, 30]
    assert_allclose(density_bandwidth(centres[rng.integers(0, 6, 1800)] + rng.normal(size=(1800, 2))), 0.5, atol=0.25)


@pytest.mark.parametrize("estimator", [KernelDensity, KernelRegression])
@pytest.mark.parametrize("d", [2, 5])
def test_a_share_does_not_hang_on_the_rows_order(budget, rng, estimator, d):
    budget(0)
    X, order = rng.standard_t(3, (900, d)), rng.permutation(900)
    y = np.sin(X[:, 0]) + rng.normal(0, 0.3, 900)
    assert_allclose(estimator().fit(X[order], y[order]).bandwidth_, estimator().fit(X, y).bandwidth_, rtol=1e-3)


@pytest.mark.parametrize(
    ("selector", "n", "d", "period"),
    [
        ("auto", 2001, 1, 24),
        ("auto", 1500, 2, 24),
        ("auto", 60_000, 1, 24),
        ("auto", 300_000, 1, 1000),
        ("auto", 20_000, 3, 24),
        ("cv", 10_000, 1, 24),
    ],
)
def test_a_cycle_is_found_at_any_length(budget, rng, selector, n, d, period):
    budget(0.05)
    X = np.column_stack([np.arange(n), rng.normal(size=(n, d - 1))])
    truth = np.sin(2 * np.pi * X[:, 0] / period)
    model = KernelRegression(selector).fit(X, truth + rng.normal(0, 0.2, n))
    assert np.std(model.predict(X[:1000]) - truth[:1000]) < 0.16


@pytest.mark.parametrize("jitter", [0, 1e-5])
@pytest.mark.parametrize(
    "model", [KernelRegression(), KernelRegression(degree=1), KernelQuantileRegression()], ids=repr
)
def test_rows_that_share_an_x_leave_together(rng, model, jitter):
    sets = np.repeat(np.arange(100), 8)
    x = rng.uniform(0, 6, 100)[sets]
    y = np.sin(x) + rng.normal(0, 0.5, 100)[sets] + rng.normal(0, 0.1, 800)
    assert 0.15 < model.fit(x + rng.normal(0, jitter, 800), y).bandwidth_[0] < 1.5


def test_a_wild_response_does_not_flatten_the_rest(backend, rng):
    x = np.append(rng.uniform(0, 8, 100), 10)
    y = np.append(np.sin(x[:-1]) + rng.normal(0, 0.2, 100), 1e4)
    assert 0.1 < KernelRegression(backend=backend).fit(x, y).bandwidth_[0] < 0.4


def test_rare_events_are_not_clipped_away(rng):
    x = rng.random(2000)
    assert KernelRegression().fit(x, abs(x - 0.5) < 0.005).predict([0.5]) > 0.9


def test_a_noiseless_series_is_not_given_the_narrowest_of_equal_windows():
    x = np.arange(200.0)
    assert KernelRegression().fit(x, np.sin(x / 20)).bandwidth_ > 0.3


def test_separable_classes_are_not_taken_for_certain(backend, rng):
    labels = np.arange(80) % 2
    model = KernelClassifier(backend=backend).fit(rng.normal(6 * labels), labels)
    assert 1e-4 < model.predict_proba([1.5])[0, 1] < 0.3


def test_a_compact_window_leaves_few_rows_alone(rng):
    X = rng.lognormal(0, 1.5, (300, 2))
    model = KernelRegression(kernel="epanechnikov").fit(X, np.sin(3 * X).sum(axis=1))
    assert np.mean((cdist(X / model.bandwidth_, X / model.bandwidth_) < 1).sum(axis=1) == 1) <= 0.07


@pytest.mark.parametrize("settings", [{"periods": [9, 9, 9]}, {"metric": cdist}, {"degree": 1}], ids=min)
def test_costly_sums_get_a_smaller_share(monkeypatch, budget, rng, settings):
    budget(0.01)
    monkeypatch.setattr(share, "LEAST_ROWS", 10)
    X = rng.random((1000, 3))
    plain, costly = (KernelRegression(**given).fit(X, X[:, 0]).selection_.subsample for given in ({}, settings))
    assert costly < plain / 2
