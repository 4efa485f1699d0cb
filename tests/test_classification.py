import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.utils.estimator_checks import check_estimator

from gpukde import EmptyWindowWarning, KernelClassifier, Nearest
from tests import oracle

LOSS = np.array([[0, 1, 4], [6, 0, 1], [1, 2, 0]])
NAMES = np.array(["ash", "elm", "oak"])


def three_classes(rng, n):
    codes = rng.integers(3, size=n)
    return rng.normal(size=(n, 2)) + np.array([[0, 0], [2, 0], [0, 2]])[codes], codes


@pytest.mark.parametrize("path", [None, "tiles", "linear"])
def test_probabilities_and_decisions_follow_the_formula(backend, rng, take_path, path):
    if path:
        take_path(path)
    (X, codes), Q, w = three_classes(rng, 150), np.vstack([rng.normal(size=(40, 2)), [[90, 5]]]), rng.random(150)
    model = KernelClassifier(0.6, loss=LOSS, backend=backend).fit(X, NAMES[codes], w)
    expected = oracle.shares(oracle.log_weights(Q, X, 0.6, weights=w)) @ np.eye(3)[codes]
    assert_allclose(model.predict_proba(Q), expected, rtol=0, atol=1e-5)
    assert_allclose(model.predict_proba(Q).sum(axis=1), 1, rtol=1e-14)
    assert_array_equal(model.predict(Q), NAMES[(expected @ LOSS).argmin(axis=1)])


def test_grids_hold_the_labels_and_probabilities_at_their_nodes(backend, rng):
    X, codes = three_classes(rng, 60)
    model = KernelClassifier(0.6, backend=backend).fit(pd.DataFrame(X, columns=["u", "v"]), NAMES[codes])
    xs, ys = [-1, 0, 3], [0, 3]
    nodes = pd.DataFrame([(a, b) for a in xs for b in ys], columns=["u", "v"])
    grid = model.predict_grid([xs, ys])
    assert grid.names == ("u", "v")
    assert_array_equal(grid.values, model.predict(nodes).reshape(3, 2))
    assert_allclose(model.predict_proba_grid([xs, ys]).values, model.predict_proba(nodes).reshape(3, 2, 3))


@pytest.mark.parametrize("loss", [None, [[0, 1], [1, 0]], [[0.1, 0.4], [0.5, 0.2]]])
def test_equal_risks_go_to_the_first_class_in_any_row_order(backend, rng, loss):
    half = rng.random(50)
    x, y = np.concatenate([half, -half]), np.repeat([7, 9], 50)
    for _ in range(4):
        order = rng.permutation(100)
        assert KernelClassifier(0.5, loss=loss, backend=backend).fit(x[order], y[order]).predict([0])[0] == 7


def test_an_empty_window_goes_by_the_weighted_frequencies(backend):
    model = KernelClassifier(1, kernel="biweight", backend=backend).fit([0, 0, 5], ["a", "a", "b"], [1, 1, 6])
    with pytest.warns(EmptyWindowWarning, match="1 of 2.*frequencies"):
        assert_allclose(model.predict_proba([0, 99]), [[1, 0], [0.25, 0.75]])
    with pytest.warns(EmptyWindowWarning):
        assert list(model.predict([0, 99])) == ["a", "b"]


@pytest.mark.parametrize(
    "y",
    [
        [True, False],
        np.array([200, 3], np.uint8),
        [2**62 + 1, 2**62],
        [2.0, -1.0],
        ["=b", "007"],
        pd.Series([2, 1], dtype="Int64"),
        pd.Series(["b", "a"], dtype="category"),
        pd.Series(["b", "a"], dtype="string"),
    ],
)
def test_labels_come_back_as_they_went_in(backend, y):
    model = KernelClassifier(0.1, backend=backend).fit([0, 1], y)
    for fitted in model, pickle.loads(pickle.dumps(model)):
        assert fitted.predict([0, 1]).tolist() == list(y)
    assert model.predict([0]).dtype == np.asarray(y).dtype
    assert model.predict(np.empty(0)).shape == (0,)


def test_device_labels_stay_on_the_device_with_their_type(engine):
    x, y = engine.xp.arange(3.0), engine.xp.asarray(np.array([5, -2, 5], np.int32))
    model = KernelClassifier(0.1, backend=engine.name).fit(x, y)
    assert type(model.predict(x)) is type(model.predict_grid(3).values) is type(x)
    assert_array_equal(engine.to_host(model.predict(x)), engine.to_host(y), strict=True)
    assert model.score(x, engine.xp.full(3, 5), x + 1) == pytest.approx(4 / 6)


def test_a_class_of_weight_zero_is_no_class(backend):
    model = KernelClassifier(1, backend=backend).fit([0, 1, 2], ["a", "b", "c"], [1, 0, 1])
    assert list(model.classes_) == ["a", "c"]
    assert_allclose(model.predict_proba([1]), [[0.5, 0.5]])


def test_cv_scores_are_the_left_out_brier_score(backend, rng):
    (X, codes), w = three_classes(rng, 80), rng.random(80)
    truth = np.eye(3)[codes]
    errors = truth - oracle.regression(X, X, truth, 0.5, weights=w, leave_out=True)
    got = KernelClassifier(1, backend=backend).fit(X, codes, w).cv_scores([0.5])
    assert_allclose(got, np.average((errors**2).sum(axis=1), weights=w))


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
def test_under_a_loss_the_score_counts_each_class_by_its_stakes(backend, rng, kernel):
    (X, codes), w = three_classes(rng, 80), rng.random(80)
    truth, staked = np.eye(3)[codes], w * LOSS.mean(axis=1)[codes]
    predicted = oracle.regression(X, X, truth, 0.5, kernel, weights=staked, leave_out=True)
    overall = (staked @ truth - staked[:, None] * truth) / (staked.sum() - staked[:, None])
    errors = truth - np.where(np.isnan(predicted), overall, predicted)
    got = KernelClassifier(1, loss=LOSS, kernel=kernel, backend=backend).fit(X, codes, w).cv_scores([0.5])
    assert_allclose(got, np.average((errors**2).sum(axis=1), weights=staked))


@pytest.mark.parametrize("bandwidth", ["auto", "plugin", Nearest("cv")])
def test_a_chosen_bandwidth_comes_near_the_bayes_rule(rng, bandwidth):
    model, (Q, codes) = KernelClassifier(bandwidth).fit(*three_classes(rng, 300)), three_classes(rng, 2000)
    best = np.mean(cdist(Q, [[0, 0], [2, 0], [0, 2]]).argmin(axis=1) == codes)
    assert model.score(Q, codes) > best - 0.025


def test_precomputed_distances_give_the_same_probabilities(backend, rng):
    (X, codes), Q = three_classes(rng, 40), rng.normal(size=(5, 2))
    model = KernelClassifier(0.7, metric="precomputed", backend=backend).fit(cdist(X, X), codes)
    assert_allclose(model.predict_proba(cdist(Q, X)), oracle.regression(Q, X, np.eye(3)[codes], 0.7))


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([0.5, 1.5], "Unknown label type: continuous"),
        ([0, np.nan], "y contains NaN"),
        (["a", None], "missing labels"),
        (["a", np.nan], "missing labels"),
        (["a", 1], "mixes strings and numbers"),
        (pd.Series(["a", None], dtype="string"), "missing labels"),
        (np.ma.array([0, 1], mask=[0, 1]), "masked"),
        (np.eye(2), "1d array"),
        ([0, 1, 0], "inconsistent"),
        (None, "requires y"),
    ],
)
def test_bad_labels_are_refused(y, message):
    with pytest.raises(ValueError, match=message):
        KernelClassifier(1).fit([0, 1], y)


@pytest.mark.parametrize("loss", [np.ones((3, 3)), [0, 1], [[0, np.inf], [1, 0]], "hinge"])
def test_a_bad_loss_is_refused_with_the_classes_order(loss):
    with pytest.raises(ValueError, match=r"loss must be a 2x2.*\['a', 'b'\]"):
        KernelClassifier(1, loss=loss).fit([0, 1], ["b", "a"])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_it_is_a_scikit_learn_estimator():
    check_estimator(KernelClassifier(1.0), expected_failed_checks={"check_fit1d": "a 1-D X is one column"})
