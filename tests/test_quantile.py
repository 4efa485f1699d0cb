import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.metrics import d2_pinball_score
from sklearn.utils.estimator_checks import check_estimator

from gpukde import EmptyWindowWarning, KernelQuantileRegression, Nearest
from gpukde.curves import L2
from gpukde.sums import quantiles
from tests import oracle

LEVELS = [0.1, 0.5, 0.93]


def dense_quantiles(logs, y, levels):
    """(m, T) by NumPy's inverted_cdf; NaN for an empty window."""
    rows = oracle.shares(logs)
    return np.array(
        [
            np.full(len(levels), np.nan)
            if np.isnan(row[0])
            else np.quantile(y, levels, weights=row, method="inverted_cdf")
            for row in rows
        ]
    )


def assert_exact_for_some_weights(got, logs, y, levels, rtol):
    """Each answer has weight, and its step of the cumulative weight comes within rtol of the level."""
    shares = oracle.shares(logs)
    filled = ~np.isnan(shares[:, 0])
    assert_array_equal(~np.isnan(got), np.broadcast_to(filled[:, None], got.shape))
    for level, answers in zip(levels, got[filled].T, strict=True):
        assert ((shares[filled] * (y < answers[:, None])).sum(axis=1) <= level + rtol).all()
        assert ((shares[filled] * (y <= answers[:, None])).sum(axis=1) >= level - rtol).all()
        assert (np.isfinite(logs[filled]) & (y == answers[:, None])).any(axis=1).all()


def dense_pinball(logs, y, levels, weights):
    predicted = dense_quantiles(logs, y, levels)
    for i in np.flatnonzero(np.isnan(predicted[:, 0])):
        predicted[i] = np.quantile(np.delete(y, i), levels, weights=np.delete(weights, i), method="inverted_cdf")
    residuals, levels = y[:, None] - predicted, np.array(levels)
    return np.average(np.maximum(levels * residuals, (levels - 1) * residuals).mean(axis=1), weights=weights)


def noisy(rng, n, d):
    X = rng.normal(size=(n, d))
    return X, np.sin(2 * X[:, 0]) + 0.3 * rng.standard_t(2, n)


@pytest.fixture
def cut_twice(monkeypatch):
    """Make a few hundred rows go the way of millions: into brackets, and each of those into brackets again."""
    monkeypatch.setattr(quantiles._Work, "best", lambda self, n, m, levels=1: (0.0, 4))
    monkeypatch.setattr(quantiles._Work, "finish", lambda self, n, m: 0.0 if n > 25 else self.walk(n, m))


@pytest.mark.filterwarnings("ignore::gpukde.EmptyWindowWarning")
@pytest.mark.parametrize(
    ("kernel", "h", "metric", "p"),
    [
        ("gaussian", 0.3, "euclidean", 2),
        ("gaussian", [[0.2, 0.1], [0.1, 0.3]], "euclidean", 2),
        ("epanechnikov", [0.4, 0.8], "euclidean", 2),
        ("triangular", 0.7, "manhattan", 1),
    ],
)
def test_quantiles_are_numpys_under_the_kernel_weights(backend, rng, kernel, h, metric, p):
    (X, y), Q, w = noisy(rng, 150, 2), 2 * rng.normal(size=(30, 2)), rng.random(150) * (rng.random(150) > 0.1)
    y = y + 1.7e9
    model = KernelQuantileRegression(h, quantile=LEVELS, kernel=kernel, metric=metric, backend=backend).fit(X, y, w)
    assert_array_equal(model.predict(Q), dense_quantiles(oracle.log_weights(Q, X, h, kernel, p, w), y, LEVELS))


@pytest.mark.filterwarnings("ignore::gpukde.EmptyWindowWarning")
@pytest.mark.parametrize(
    ("path", "kernel", "d"), [("tiles", "gaussian", 2), ("linear", "gaussian", 1), ("linear", "epanechnikov", 1)]
)
def test_brackets_within_brackets_keep_the_contract(backend, rng, take_path, cut_twice, path, kernel, d):
    take_path(path)
    (X, y), Q, w = noisy(rng, 200, d), np.vstack([rng.normal(size=(40, d)), np.full((1, d), 40)]), rng.random(200)
    model = KernelQuantileRegression(0.4, quantile=[0.3], kernel=kernel, backend=backend).fit(X, y, w)
    assert_exact_for_some_weights(model.predict(Q), oracle.log_weights(Q, X, 0.4, kernel, 2, w), y, [0.3], 1e-5)


@pytest.mark.filterwarnings("ignore::gpukde.EmptyWindowWarning")
@pytest.mark.parametrize(
    ("kernel", "d", "rtol"), [("gaussian", 2, 1e-5), ("gaussian", 1, 1e-11), ("biweight", 2, 1e-5)]
)
def test_the_contract_holds_at_a_size_that_chooses_its_own_brackets(rng, kernel, d, rtol):
    X, y = noisy(rng, 12_000, d)
    y = y.round(3)
    got = KernelQuantileRegression(0.2, quantile=LEVELS, kernel=kernel, rtol=rtol).fit(X, y).predict(1.5 * X)
    assert_exact_for_some_weights(got[:100], oracle.log_weights(1.5 * X[:100], X, 0.2, kernel), y, LEVELS, rtol)


@pytest.mark.parametrize("kernel", ["rectangular", "gaussian"])
@pytest.mark.parametrize("bracketed", [False, True])
def test_an_exact_tie_goes_to_the_lower_value(backend, rng, request, kernel, bracketed):
    if bracketed:
        request.getfixturevalue("cut_twice")
    y, levels = rng.normal(size=(6, 20)), [0.1, 0.25, 0.5]
    model = KernelQuantileRegression(0.7, quantile=levels, kernel=kernel, backend=backend)
    got = model.fit(np.repeat(100 * np.arange(6), 20), y.ravel()).predict(100 * np.arange(6) + 0.3)
    assert_array_equal(got, np.sort(y, axis=1)[:, [1, 4, 9]])


def test_a_bracket_that_rounding_chose_wrongly_is_not_the_end(rng, cut_twice, monkeypatch):
    scan = quantiles._Brackets.scan

    def rounded_down(self, queries, windows):
        for index, sums in scan(self, queries, windows):
            sums.scaled[1:] *= 1 - 1e-6
            yield index, sums

    monkeypatch.setattr(quantiles._Brackets, "scan", rounded_down)
    x = np.arange(200.0)
    model = KernelQuantileRegression(2, quantile=1 - 1e-8, kernel="rectangular").fit(x, x)
    assert_array_equal(model.predict([10, 70]), [11, 71])


def test_batches_of_queries_change_nothing(rng, monkeypatch):
    (X, y), Q = noisy(rng, 30, 2), rng.normal(size=(100, 2))
    monkeypatch.setattr(quantiles, "MOST_NUMBERS", 64)
    got = KernelQuantileRegression(0.5, quantile=LEVELS).fit(X, y).predict(Q)
    assert_array_equal(got, dense_quantiles(oracle.log_weights(Q, X, 0.5), y, LEVELS))


@pytest.mark.parametrize(("kernel", "d"), [("gaussian", 2), ("epanechnikov", 1)])
@pytest.mark.parametrize("bracketed", [False, True])
def test_cv_scores_are_the_left_out_pinball_loss(backend, rng, request, kernel, d, bracketed):
    if bracketed:
        request.getfixturevalue("cut_twice")
    (X, y), w, widths = noisy(rng, 110, d), rng.random(110), [0.5, 0.02]
    model = KernelQuantileRegression(1, quantile=[0.2, 0.5], kernel=kernel, backend=backend).fit(X, y, w)
    logs = [oracle.log_weights(X, X, h, kernel, 2, w, np.arange(110)) for h in widths]
    assert_allclose(model.cv_scores(widths), [dense_pinball(each, y, [0.2, 0.5], w) for each in logs], rtol=1e-12)


def test_cross_validation_tracks_the_median_through_wild_outliers(rng):
    x = rng.random(500)
    y = np.sin(2 * np.pi * x) + 0.2 * rng.standard_cauchy(500)
    model, q = KernelQuantileRegression().fit(x, y), np.linspace(0.05, 0.95, 50)
    assert model.selection_.method == "cv"
    assert np.sqrt(np.mean((model.predict(q) - np.sin(2 * np.pi * q)) ** 2)) < 0.12


def test_other_metrics_give_what_their_distances_imply(backend, rng):
    (X, y), Q, w = noisy(rng, 60, 2), rng.normal(size=(9, 2)), rng.random(60) * (rng.random(60) > 0.1)
    expected = dense_quantiles(oracle.log_weights(Q, X, 0.5, weights=w), y, LEVELS)
    for metric, rows, queries in [(cdist, X, Q), ("precomputed", cdist(X, X), cdist(Q, X)), (L2([0, 2]), X, Q)]:
        model = KernelQuantileRegression(0.5, quantile=LEVELS, metric=metric, backend=backend).fit(rows, y, w)
        assert_array_equal(model.predict(queries), expected)
        assert_array_equal(pickle.loads(pickle.dumps(model)).predict(queries), expected)


@pytest.mark.parametrize("metric", ["euclidean", cdist])
def test_a_nearest_rectangular_window_gives_the_neighbours_median(backend, rng, cut_twice, metric):
    (X, y), Q = noisy(rng, 120, 2), rng.normal(size=(20, 2))
    model = KernelQuantileRegression(Nearest(6), kernel="rectangular", metric=metric, backend=backend).fit(X, y)
    assert_array_equal(model.predict(Q), np.sort(y[np.argsort(cdist(Q, X))[:, :6]])[:, 2])
    left_out = np.sort(y[np.argsort(cdist(X, X))[:, 1:7]])[:, 2]
    assert_allclose(model.cv_scores([Nearest(6)]), abs(y - left_out).mean() / 2)


def test_a_count_chosen_by_cross_validation_beats_its_extremes(rng):
    model = KernelQuantileRegression(Nearest("cv"), kernel="epanechnikov").fit(*noisy(rng, 120, 1))
    chosen, *others = model.cv_scores([model.bandwidth_, Nearest(1), Nearest(100)])
    assert chosen < min(others)


def test_a_grid_holds_the_predictions_at_its_nodes(backend, rng):
    xs, ys = [-1, 0, 0.1], [0, 2]
    model = KernelQuantileRegression(0.3, quantile=LEVELS, backend=backend).fit(*noisy(rng, 50, 2))
    expected = model.predict([(a, b) for a in xs for b in ys]).reshape(3, 2, 3)
    assert_array_equal(model.predict_grid([xs, ys]).values, expected)
    assert (np.diff(expected) >= 0).all()


def test_shapes_follow_the_quantile_argument(backend):
    for quantile, shape in [(0.5, ()), ([0.5], (1,)), ((0.9, 0.1), (2,))]:
        model = KernelQuantileRegression(1, quantile=quantile, backend=backend).fit([0], [3])
        assert_array_equal(model.predict([0, 1e3]), np.full((2, *shape), 3.0), strict=True)
        assert model.predict(np.empty(0)).shape == (0, *shape)


def test_an_empty_window_is_nan_with_one_warning():
    model = KernelQuantileRegression(1, kernel="rectangular").fit([0, 0.5], [1, 2])
    with pytest.warns(EmptyWindowWarning, match="2 of 3") as caught:
        assert_array_equal(model.predict([0, 1.5, 9]), [1, np.nan, np.nan])
    assert len(caught) == 1


def test_the_score_is_the_share_of_pinball_loss_explained(rng):
    X, y = noisy(rng, 80, 1)
    model = KernelQuantileRegression(0.2, quantile=[0.2, 0.9]).fit(X, y)
    low, high = model.predict(X).T
    assert model.score(X, y) == pytest.approx(
        (d2_pinball_score(y, low, alpha=0.2) + d2_pinball_score(y, high, alpha=0.9)) / 2
    )


@pytest.mark.parametrize("quantile", [0, 1.0, 50, np.nan, [], [[0.5]], [0.5, [0.1]], "median", None])
def test_a_bad_quantile_is_refused(quantile):
    with pytest.raises(ValueError, match="quantile must be"):
        KernelQuantileRegression(1, quantile=quantile).fit([0, 1], [0, 1])


def test_several_responses_and_the_plugin_are_refused(rng):
    with pytest.raises(ValueError, match="1d array"):
        KernelQuantileRegression(1).fit([0, 1], np.eye(2))
    with pytest.raises(ValueError, match="plugin"):
        KernelQuantileRegression("plugin").fit(*noisy(rng, 30, 1))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_it_is_a_scikit_learn_estimator():
    check_estimator(KernelQuantileRegression(1.0), expected_failed_checks={"check_fit1d": "a 1-D X is one column"})


def test_a_thousand_columns_are_served(rng):
    X = rng.normal(size=(30, 1000))

    assert_array_equal(KernelQuantileRegression(1.0, backend="numpy").fit(X, X[:, 0]).predict(X), X[:, 0])
