"""Callable and precomputed distances, and `Nearest` bandwidths, in the kernel estimators."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.model_selection import cross_val_predict

import gpukde.fitting.training
import gpukde.geometry.distances
import gpukde.statistics.counts
import gpukde.sums.paths.dense
from gpukde import KernelClassifier, KernelDensity, KernelQuantileRegression, KernelRegression, Nearest
from gpukde.curves import L2
from tests.neighbour_oracle import distances, kernel_weights, left_out, means, midway_radii, quantiles
from tests.oracle import KERNELS


def lopsided(a, b):
    """No norm: it is not symmetric, and breaks the triangle inequality."""
    return cdist(a, b, "sqeuclidean") * np.where(a[:, :1] > b[:, 0], 1, 2)


@pytest.fixture
def data(rng):
    X = rng.normal(size=(50, 2))
    return X, X[:, 0] + rng.normal(size=50), rng.uniform(0.1, 1, 50), rng.normal(size=(9, 2)) / 2


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("precomputed", [False, True])
def test_given_distances_are_summed_in_blocks(backend, data, kernel, precomputed, monkeypatch):
    monkeypatch.setattr(gpukde.sums.paths.dense, "BLOCK_PAIRS", 200)
    monkeypatch.setattr(gpukde.geometry.distances, "BLOCK_NUMBERS", 150)
    X, y, w, Q = data
    w[3::7] = 0
    own, new = lopsided(X, X), lopsided(Q, X)
    settings = {"kernel": kernel, "metric": "precomputed" if precomputed else lopsided, "backend": backend}
    X, Q = (own, new) if precomputed else (X, Q)
    near, others = kernel_weights(new, 6, kernel, w), means(kernel_weights(left_out(own), 6, kernel, w), y)

    model = KernelRegression(6, **settings).fit(X, y, w)

    assert_allclose(pickle.loads(pickle.dumps(model)).predict(Q), means(near, y), atol=1e-12)
    assert_allclose(model.loo_predict(), others, atol=1e-12)
    assert_allclose(model.cv_scores([6]), np.average((y - others) ** 2, weights=w))
    assert_array_equal(KernelQuantileRegression(6, **settings).fit(X, y, w).predict(Q), quantiles(near, y, 0.5))
    assert_allclose(KernelClassifier(6, **settings).fit(X, y > 0, w).predict_proba(Q)[:, 1], means(near, y > 0))


@pytest.mark.parametrize("bandwidth", ["cv", Nearest("cv")])
@pytest.mark.parametrize("metric", [cdist, L2()])
def test_copies_of_rows_do_not_shrink_the_bandwidth(data, metric, bandwidth):
    X, y, _, Q = data
    once, twice = (KernelRegression(bandwidth, metric=metric).fit(np.tile(X, (n, 1)), np.tile(y, n)) for n in (1, 2))
    assert_allclose(twice.predict(Q), once.predict(Q), atol=0.02)


def test_a_far_query_under_given_distances_takes_its_nearest_row(data):
    X, y, _, _ = data
    assert_allclose(KernelRegression(0.1, metric=cdist).fit(X, y).predict([[1e4, 0]]), y[X[:, 0].argmax()])


def test_scikit_learn_splits_a_precomputed_matrix_both_ways(data):
    X, y, _, _ = data
    found = cross_val_predict(KernelRegression(1, metric="precomputed"), cdist(X, X), y)
    assert_allclose(found, cross_val_predict(KernelRegression(1), X, y), atol=1e-5)


@pytest.mark.parametrize("metric", [cdist, "precomputed", L2([0, 2])])
def test_cross_validation_finds_the_best_single_bandwidth(backend, data, metric):
    X, y, _, _ = data
    matrix = cdist(X, X)
    model = KernelRegression("cv", metric=metric, backend=backend).fit(matrix if metric == "precomputed" else X, y)

    def score(h):
        return np.mean((y - means(kernel_weights(left_out(matrix), h, "gaussian"), y)) ** 2)

    assert isinstance(model.bandwidth_, float)
    assert_allclose(model.cv_scores(model.selection_.candidates[-3:]), model.selection_.scores[-3:], rtol=1e-5)
    assert score(model.bandwidth_) <= 1.001 * min(map(score, np.geomspace(0.02, 20, 100)))


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov", "rectangular"])
@pytest.mark.parametrize("metric", ["euclidean", cdist])
@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("k", [1, 6, 49])
def test_a_nearest_bandwidth_is_midway_to_the_next_larger_distance(backend, data, kernel, metric, rounded, k):
    X, y, w, Q = data
    X, Q = (np.round(X), np.round(Q)) if rounded else (X, Q)
    near, others = (kernel_weights(m, midway_radii(m, k), kernel, w) for m in (cdist(Q, X), left_out(cdist(X, X))))
    settings = {"kernel": kernel, "metric": metric, "backend": backend}

    model = KernelRegression(Nearest(k), **settings).fit(X, y, w)
    median = KernelQuantileRegression(Nearest(k), **settings).fit(X, y, w)

    assert_allclose(model.predict(Q), means(near, y), atol=1e-5)
    assert_allclose(model.loo_predict(), means(others, y), atol=1e-5)
    assert_array_equal(median.predict(Q), quantiles(near, y, 0.5))


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_nearest_window_is_never_empty(backend, kernel):
    for X in [3.0, 3.0, 3.0], [1.0, 1.0, np.nextafter(1, 2)]:
        model = KernelRegression(Nearest(2), kernel=kernel, backend=backend).fit(X, [4, 4, 4])
        assert_allclose(model.predict([0, 3, 1e6]), 4)


def test_a_nearest_bandwidth_serves_grids_and_survives_pickling(backend, data):
    X, y, _, _ = data
    model = pickle.loads(pickle.dumps(KernelRegression(Nearest(5), backend=backend).fit(X, y)))
    assert_allclose(model.predict_grid([[0, 1], [0.5, 2]]).values[:, 0], model.predict([[0, 0.5], [1, 0.5]]))


def loo_score(X, y, k, rows=slice(None)):
    matrix = left_out(distances(X, X))[rows]
    return np.mean((y[rows] - means(kernel_weights(matrix, midway_radii(matrix, k), "epanechnikov"), y)) ** 2)


def test_cross_validation_scores_every_count(backend, data):
    X, y = data[0][:30], data[1][:30]
    expected = [loo_score(X, y, k) for k in range(1, 30)]
    model = KernelRegression(Nearest("cv"), kernel="epanechnikov", backend=backend).fit(X, y)
    assert_allclose(model.selection_.scores, expected, rtol=1e-5)
    assert model.bandwidth_ == Nearest(1 + np.argmin(expected))
    assert_allclose(model.cv_scores([Nearest(4), 1e6]), [expected[3], np.var(y) * (30 / 29) ** 2], rtol=1e-5)


@pytest.mark.parametrize("kind", [KernelRegression, KernelQuantileRegression, KernelClassifier])
def test_large_samples_choose_a_count_from_a_share_of_the_rows(backend, rng, kind, monkeypatch):
    for name, value in ("FIRST_REACH", 4), ("FEWEST_SCORED", 40), ("RUNGS", 6):
        monkeypatch.setattr(gpukde.statistics.counts, name, value)
    monkeypatch.setattr(gpukde.fitting.training, "COSTLY_REACH", 4)
    monkeypatch.setattr(gpukde.fitting.training, "SCORED_NEIGHBOURS", 0)
    X = rng.random(120)
    y = X + rng.normal(size=120)

    model = kind(Nearest("cv"), kernel="epanechnikov", backend=backend).fit(
        X, y > 0.5 if kind is KernelClassifier else y
    )

    assert model.bandwidth_.k > 4
    assert model.selection_.scores.min() <= model.selection_.scores[-1]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (KernelRegression([1, 2], metric=L2()), "one number"),
        (KernelRegression(np.eye(2), metric=cdist), "one number"),
        (KernelRegression("plugin", metric=L2()), "plugin"),
        (KernelRegression(Nearest(3), bandwidth_form="full"), "bandwidth_form"),
        (KernelRegression(Nearest(51)), "only 50"),
        (KernelRegression(Nearest(3), periods=[1, 1]), "periods"),
        (KernelRegression(1, degree=1, metric=cdist), "degree"),
        (KernelRegression(1, metric="precomputed"), "square"),
        (KernelDensity(Nearest(3)), "Nearest"),
        (KernelDensity(1, metric=L2()), "metric"),
    ],
)
def test_settings_with_no_meaning_are_refused_at_fit(data, model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(*data[:2])


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (lambda a, b: 1.0, "two blocks"),
        (lambda a, b: cdist(a, b)[:, 1:], "two blocks"),
        (lambda a, b: -cdist(a, b), "Negative"),
        (lambda a, b: cdist(a, b) * np.nan, "metric contains NaN"),
    ],
)
def test_a_callable_that_gives_no_distances_is_refused_at_fit(data, metric, message):
    with pytest.raises(ValueError, match=message):
        KernelRegression(1, metric=metric).fit(*data[:2])


def test_grids_are_refused_where_columns_are_not_coordinates(data):
    X, y, _, _ = data
    for metric, rows in (L2(), X), ("precomputed", cdist(X, X)):
        with pytest.raises(ValueError, match="predict_grid"):
            KernelRegression(1, metric=metric).fit(rows, y).predict_grid(4)
