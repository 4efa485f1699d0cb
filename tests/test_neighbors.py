import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.metrics import d2_pinball_score
from sklearn.utils.estimator_checks import check_estimator

import gpukde.statistics.counts
import gpukde.sums.neighbours.search
from gpukde import KernelRegression, KNeighborsClassifier, KNeighborsRegressor, Minkowski, Nearest
from gpukde.plot.models import column_names
from tests.neighbour_oracle import distances, left_out, means, members, quantiles

LABELS = np.array(["ash", "elm", "oak"])
LOSS = np.array([[0, 1, 2], [5, 0, 1], [1, 3, 0]])


@pytest.fixture(params=["distinct", "rounded"])
def data(request, rng):
    X, Q = rng.normal(size=(60, 2)), rng.normal(size=(12, 2))
    X, Q = (np.round(X), np.round(Q)) if request.param == "rounded" else (X, Q)
    return X, X[:, 0] + rng.normal(size=60), rng.uniform(0.1, 1, 60), Q


@pytest.mark.parametrize("k", [1, 5, 40, 59, 60])
def test_means_and_quantiles_count_every_tie(backend, data, k):
    X, y, w, Q = data
    for weights in None, w:
        near = members(distances(Q, X), k, 1.0 if weights is None else w)
        mean = KNeighborsRegressor(k, backend=backend).fit(X, y, weights)
        median = KNeighborsRegressor(k, quantile=0.5, backend=backend).fit(X, y, weights)
        assert_allclose(mean.predict(Q), means(near, y), rtol=0, atol=1e-12)
        assert_array_equal(median.predict(Q), quantiles(near, y, 0.5))


@pytest.mark.parametrize(("metric", "p"), [("manhattan", 1), ("chebyshev", np.inf), (Minkowski(3), 3), (cdist, 2)])
def test_other_metrics_count_every_tie(backend, data, metric, p):
    X, y, _, Q = data
    near = members(distances(Q, X, p), 4)
    model = KNeighborsRegressor(4, metric=metric, backend=backend)
    assert_allclose(model.fit(X, y).predict(Q), means(near, y), rtol=0, atol=1e-12)
    assert_array_equal(model.set_params(quantile=0.3).fit(X, y).predict(Q), quantiles(near, y, 0.3))


def test_repeated_queries_share_one_nearest_window(rng):
    x = rng.normal(size=3000).round(1)
    model, (values, copies) = (
        KernelRegression(Nearest(30)).fit(x, rng.normal(size=3000)),
        np.unique(x, return_inverse=True),
    )

    assert_allclose(model.predict(x), model.predict(values)[copies], atol=1e-5)


def test_the_regressor_keeps_the_name_of_y(rng):
    pandas = pytest.importorskip("pandas")
    model = KNeighborsRegressor().fit(rng.normal(size=20), pandas.Series(rng.normal(size=20), name="price"))

    assert column_names(model, None, 1) == ["x", "price"]


def test_scores_take_the_backends_own_arrays(engine, rng):
    X = engine.asarray(rng.normal(size=(40, 2)))
    for kind, y in (KNeighborsRegressor, X[:, 0]), (KNeighborsClassifier, X[:, 0] > 0):
        assert kind(1, backend=engine.name).fit(X, y).score(X, y) == 1


def test_quantiles_are_scored_by_the_pinball_loss(rng):
    X, y, levels = rng.normal(size=(60, 2)), rng.normal(size=(60, 2)), [0.2, 0.9]
    model = KNeighborsRegressor(9, quantile=levels).fit(X, y)
    each = [d2_pinball_score(y, model.predict(X)[..., t], alpha=level) for t, level in enumerate(levels)]

    assert model.score(X, y) == pytest.approx(np.mean(each))


@pytest.mark.parametrize(
    ("d", "metric", "origin"),
    [(1, "euclidean", 0), (2, "euclidean", 1e9), (2, "manhattan", 0), (5, "chebyshev", 1e4), (3, cdist, 0)],
)
def test_tenths_tie_as_whole_numbers_do(backend, rng, d, metric, origin):
    X, Q = (np.round(rng.normal(origin + 58, 3, (n, d))) for n in (200, 40))
    y, settings = rng.normal(size=200), {"metric": metric, "backend": backend}

    def results(unit):
        neighbours = KNeighborsRegressor(4, **settings).fit(X / unit, y)
        window = KernelRegression(Nearest(4), kernel="rectangular", **settings).fit(X / unit, y)
        chosen = KNeighborsRegressor("cv", **settings).fit(X / unit, y).selection_.scores
        rows = neighbours.kneighbors(Q / unit)[1], neighbours.kneighbors()[1]
        return neighbours.predict(Q / unit), window.predict(Q / unit), chosen, *rows

    for tenths, whole in zip(results(10), results(1), strict=True):
        assert_allclose(tenths, whole, atol=1e-5)


def test_whole_numbers_far_from_the_origin_do_not_tie(backend):
    model = KNeighborsRegressor(2, backend=backend).fit(4e15 + np.arange(5), [0, 1, 20, 30, 40])

    assert_array_equal(model.predict([4e15]), [0.5])


def test_thousands_of_ties_all_count(rng):
    X, y, Q = rng.integers(0, 4, 12_000), rng.normal(size=12_000), np.array([0, 0.5, 2.2, 9, 0])
    near = members(distances(Q, X), 3)
    assert_allclose(KNeighborsRegressor(3).fit(X, y).predict(Q), means(near, y), rtol=0, atol=1e-12)
    assert_array_equal(KNeighborsRegressor(3, quantile=0.9).fit(X, y).predict(Q), quantiles(near, y, 0.9))


def test_repeated_queries_are_answered_once_and_in_place(backend, data, rng, monkeypatch):
    monkeypatch.setattr(gpukde.sums.neighbours.search, "REPEAT_PROBE", 16)
    X, y, _, Q = data
    Q = np.vstack([Q, [[1e20, 0], [1e20, 1]]])[rng.integers(14, size=50)]
    model = KNeighborsRegressor(3, backend=backend).fit(X, y)
    assert_allclose(model.predict(Q), means(members(distances(Q, X), 3), y), rtol=0, atol=1e-12)
    assert_array_equal(model.kneighbors(Q)[1], np.argsort(distances(Q, X), axis=1, kind="stable")[:, :3])


@pytest.mark.parametrize("quantile", [None, 0.5])
def test_short_and_long_runs_of_ties_count_in_many_dimensions(backend, rng, quantile):
    X, y = rng.integers(0, 2, (120, 6)) * (np.arange(120) < 70)[:, None], rng.normal(size=120)
    near = members(distances(X[60:80], X), 4)
    found = KNeighborsRegressor(4, quantile=quantile, backend=backend).fit(X, y).predict(X[60:80])
    assert_allclose(found, means(near, y) if quantile is None else quantiles(near, y, quantile), rtol=0, atol=1e-12)


def test_responses_and_quantiles_each_get_an_axis(backend, data):
    X, y, _, Q = data
    Y, near = np.column_stack([y, 1e9 - y**2]), members(distances(Q, X), 6)
    assert_allclose(KNeighborsRegressor(6, backend=backend).fit(X, Y).predict(Q), means(near, Y), rtol=1e-12)
    found = KNeighborsRegressor(6, quantile=[0.1, 0.5, 0.8], backend=backend).fit(X, Y).predict(Q)
    assert_array_equal(found.T, [[quantiles(near, column, level) for column in Y.T] for level in (0.1, 0.5, 0.8)])


def test_the_classifier_takes_the_bayes_decision(backend, data, rng):
    X, _, w, Q = data
    labels = rng.choice(LABELS, len(X))
    shares = means(members(distances(Q, X), 7, w), labels[:, None] == LABELS)
    model = KNeighborsClassifier(7, loss=LOSS, backend=backend).fit(X, labels, w)
    assert_allclose(model.predict_proba(Q), shares, atol=1e-12)
    assert_array_equal(model.predict(Q), LABELS[(shares @ LOSS).argmin(axis=1)])


def test_many_classes_keep_their_own_shares(data):
    X, _, _, Q = data
    labels = np.arange(60) % 49
    expected = means(members(distances(Q, X), 3), labels[:, None] == np.arange(49))
    assert_allclose(KNeighborsClassifier(3).fit(X, labels).predict_proba(Q), expected, atol=1e-12)


def test_kneighbors_numbers_rows_as_given_and_skips_weight_zero(backend, data):
    X, y, w, Q = data
    w[::5] = 0
    model = KNeighborsRegressor(4, backend=backend).fit(X, y, w)
    for found, matrix in (model.kneighbors(Q), distances(Q, X)), (model.kneighbors(), left_out(distances(X, X))):
        matrix[:, w == 0] = np.inf
        assert_array_equal(found[1], np.argsort(matrix, axis=1, kind="stable")[:, :4])
        assert_array_equal(found[0], np.sort(matrix, axis=1)[:, :4])
    assert model.kneighbors(Q, 9, return_distance=False).shape == (12, 9)


@pytest.mark.parametrize("kind", ["mean", "quantile", "class"])
@pytest.mark.parametrize("reach", [128, 8])
def test_cross_validation_scores_every_k(backend, data, kind, reach, monkeypatch):
    monkeypatch.setattr(gpukde.statistics.counts, "FIRST_REACH", reach)
    X, y, w, _ = data
    codes = np.digitize(y, [-0.5, 0.5])

    def losses(near):
        if kind == "class":
            return LOSS[codes, (means(near, np.eye(3)[codes]) @ LOSS).argmin(axis=1)]
        residuals = y - (means(near, y) if kind == "mean" else quantiles(near, y, 0.7))
        return residuals**2 if kind == "mean" else np.maximum(0.7 * residuals, -0.3 * residuals)

    if kind == "class":
        model = KNeighborsClassifier("cv", loss=LOSS, backend=backend).fit(X, codes, w)
    else:
        model = KNeighborsRegressor("cv", quantile=None if kind == "mean" else 0.7, backend=backend).fit(X, y, w)

    ks = model.selection_.candidates
    expected = [np.average(losses(members(left_out(distances(X, X)), k, w)), weights=w) for k in ks]
    assert_array_equal(ks, np.arange(1, 60)[: len(ks) if reach == 8 else None])
    assert_allclose(model.selection_.scores, expected, rtol=1e-10)
    assert model.n_neighbors_ == ks[np.argmin(expected)]


def test_cross_validation_looks_past_a_level_stretch_of_ties(rng):
    X = np.repeat(np.arange(10), 150)
    assert KNeighborsRegressor("cv").fit(X, rng.normal(size=1500)).n_neighbors_ >= 150


def test_copies_of_rows_do_not_vouch_for_each_other(rng):
    X = rng.random(150)
    y = np.sin(6 * X) + rng.normal(size=150)
    once = KNeighborsRegressor("cv").fit(X, y).n_neighbors_
    assert once > 5
    assert KNeighborsRegressor("cv").fit(np.tile(X, 2), np.tile(y, 2)).n_neighbors_ == 2 * once
    twice = distances(np.tile(X, 2), np.tile(X, 2))
    assert KNeighborsRegressor("cv", metric="precomputed").fit(twice, np.tile(y, 2)).n_neighbors_ == 2 * once


def test_batches_change_nothing(backend, data, monkeypatch):
    X, y, w, Q = data
    whole = KNeighborsRegressor("cv", backend=backend).fit(X, y, w)
    expected = whole.predict(Q)
    monkeypatch.setattr(gpukde.sums.neighbours.search, "BATCH_NEIGHBOURS", 2000)
    batched = KNeighborsRegressor("cv", backend=backend).fit(X, y, w)
    assert_allclose(batched.selection_.scores, whole.selection_.scores, rtol=1e-12)
    assert_allclose(batched.predict(np.tile(Q, (5, 1))), np.tile(expected, 5), rtol=1e-12)


def test_grids_hold_the_predictions_at_their_nodes(backend, data):
    X, y, _, _ = data
    axes = [np.array([-1, 0.3, 2]), np.array([0.0, 1.0])]
    nodes = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 2)
    regressor = KNeighborsRegressor(backend=backend).fit(X, y)
    classifier = KNeighborsClassifier(backend=backend).fit(X, LABELS[(y > 0) * 2])
    for model in regressor, classifier:
        assert_array_equal(model.predict_grid(axes).values, model.predict(nodes).reshape(3, 2))
    assert_array_equal(classifier.predict_proba_grid(axes).values, classifier.predict_proba(nodes).reshape(3, 2, 2))


def test_a_pickled_model_and_no_queries_both_work(backend, data):
    X, y, _, Q = data
    model = KNeighborsRegressor(backend=backend).fit(X, y)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(Q), model.predict(Q))
    assert model.predict(Q[:0]).shape == (0,)
    assert model.kneighbors(Q[:0])[1].shape == (0, 5)


@pytest.mark.parametrize("k", [0, 2.0, True, "auto", 11])
def test_a_bad_count_is_refused_by_name(k):
    with pytest.raises(ValueError, match="n_neighbors"):
        KNeighborsRegressor(k).fit(np.arange(10), np.arange(10))


@pytest.mark.parametrize(("metric", "unit"), [("euclidean", 1e200), (Minkowski(32), 1e12)])
def test_distances_past_the_range_of_float64_are_refused(backend, rng, metric, unit):
    X, model = rng.normal(size=(30, 2)), KNeighborsRegressor(metric=metric, backend=backend)
    for scale, message in (unit, "overflow"), (1 / unit, "underflow"):
        with pytest.raises(ValueError, match=message):
            model.fit(X * scale, X[:, 0]).predict(X * scale)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("metric", ["euclidean", "precomputed"])
@pytest.mark.parametrize("kind", [KNeighborsRegressor, KNeighborsClassifier])
def test_scikit_learn_accepts_the_estimators(kind, metric):
    expected = {
        "check_fit1d": "A 1-D X is one column.",
        "check_sample_weight_equivalence_on_dense_data": "Weights are relative, so they cannot count towards k.",
    }
    check_estimator(kind(metric=metric, backend="numpy"), expected_failed_checks=expected)
