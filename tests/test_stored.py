"""Models pickled by a release must load, whole, in every later one.

``python -m tests.test_stored NAME`` stores today's models as ``tests/stored/NAME.pickle``. Never rewrite an old file.
"""

import copy
import pickle
import pickletools
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.base import clone

import gpukde
from gpukde import KernelClassifier, KernelDensity, KernelRegression
from gpukde.curves import L2, PCA, PLS, Derivative
from gpukde.sums.forcing import forced
from tests.chunks import mapped

da = pytest.importorskip("dask.array")

STORED = Path(__file__).parent / "stored"
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


def fitted_models(backend="numpy", on_dask=True):
    """Return each model with a method and its queries. Together they hold every kind of fitted state."""
    rng = np.random.default_rng(0)
    X, weights, curves = rng.random((24, 2)), rng.integers(0, 4, 24), rng.normal(size=(24, 12)).cumsum(axis=1)
    y = X[:, 0] + rng.normal(0, 0.1, 24)
    frame, labels = pd.DataFrame(X, columns=["east", "north"]), np.where(y > 0.5, "high", "low")
    folded = {"bounds": [(0, 1), (None, None)], "periods": [None, 0.7]}
    days = np.datetime64("2024-01-01") + (X[:, 0] * 1e4).astype("m8[m]")
    table = pd.DataFrame({"day": days, "size": X[:, 1], "label": labels})
    coded = {"bandwidth": [0.3, 0.2], "scales": ["log", "ordinal"]}
    in_memory = [
        (KernelDensity(scales={"size": "asinh"}, periods={"day": 1}), "pdf", table, None),
        (gpukde.ConditionalDensity(), "cv_scores", table, y),
        (KernelDensity(bandwidth_form="full"), "pdf", X, None),
        (KernelDensity(0.3, kernel="biweight", **folded), "pdf", X, None),
        (KernelDensity("lscv"), "cdf", y, None),
        (KernelRegression(degree=1), "predict", frame, y),
        (KernelRegression(0.3, periods={"north": 0.7}), "gradient", frame, frame + y[:, None]),
        (KernelRegression(gpukde.Nearest(5), metric=PCA(1)), "predict", X, y),
        (KernelRegression(gpukde.Nearest("cv")), "loo_predict", X, y),
        (KernelRegression(0.3, metric="precomputed"), "loo_predict", abs(y[:, None] - y), y),
        (KernelRegression("cv", metric=cdist), "predict", X, y),
        (KernelRegression(3.0, metric=Derivative(1)), "predict", curves, y),
        (KernelClassifier(1.0, metric=PLS(2), loss=[[0, 1], [3, 0]]), "predict", curves, labels),
        (gpukde.KernelQuantileRegression(0.3, quantile=[0.2, 0.7], metric=gpukde.Minkowski(3)), "predict", X, y),
        (KernelClassifier(0.3, kernel="triangular"), "predict_proba", X, labels),
        (gpukde.KNeighborsRegressor("cv"), "predict", X, y),
        (gpukde.KNeighborsRegressor(4, quantile=[0.3, 0.6], metric=L2()), "predict", curves, X),
        (gpukde.KNeighborsClassifier(3, loss=[[0, 1], [3, 0]]), "predict", X, y > 0.5),
        (gpukde.KNeighborsClassifier(3), "kneighbors", X, labels),
        (gpukde.ECDF(), "cdf", y, None),
        (gpukde.Histogram(), "pdf", y, None),
        (gpukde.NaiveDensity(0.2), "pdf", y, None),
    ]
    in_chunks = [
        (KernelRegression(**coded), "loo_predict", np.c_[X[:, 0], weights], y),
        (KernelDensity(0.3, **folded), "pdf", X, None),
        (KernelDensity("scott", bandwidth_form="full"), "pdf", X, None),
        (KernelRegression(0.3, degree=1, periods=[None, 0.7]), "loo_predict", X, y),
    ]

    def grouped(model):
        return {"groups": np.arange(24) // 3} if getattr(model, "scales", None) else {}

    def fitted(cases, given=lambda rows: rows):
        return [
            (
                clone(model)
                .set_params(backend=backend)
                .fit(given(rows), target, sample_weight=weights, **grouped(model)),
                method,
                None
                if method in ("loo_predict", "kneighbors")
                else [[1, 0.3, 0.5, 0.2]]
                if method == "cv_scores"
                else np.asarray(rows)[:5],
            )
            for model, method, rows, target in cases
        ]

    models = fitted(in_memory)
    with forced(backend, chunk_rows=10):
        streamed = [*in_chunks, (KernelClassifier(0.3), "predict_proba", X, labels)]
        models += fitted(streamed, lambda rows: mapped(Path(tempfile.mkdtemp()), rows))
    return models + fitted(in_chunks * on_dask, lambda rows: da.from_array(rows, (10, 2)))


def answer(model, method, queries):
    names = getattr(model, "feature_names_in_", None)
    asked = (
        ()
        if queries is None
        else (queries if names is None or method == "cv_scores" else pd.DataFrame(queries, columns=names),)
    )
    return np.asarray(getattr(model, method)(*asked))


def assert_same(found, expected):
    if expected.dtype.kind == "f":
        assert_allclose(found, expected, rtol=2e-5)
    else:
        assert_array_equal(found, expected)


@pytest.mark.parametrize("path", sorted(STORED.glob("*.pickle")), ids=lambda path: path.stem)
def test_stored_models_give_the_answers_that_they_gave(path):
    cases = pickle.loads(path.read_bytes())

    assert len(cases) >= 12
    for model, *asked, expected in cases:
        assert_same(answer(model, *asked), expected)
        assert_same(answer(pickle.loads(pickle.dumps(model)), *asked), expected)
        assert clone(model).get_params().keys() == model.get_params().keys()


def test_a_pickle_names_one_loader_and_nothing_else_of_ours():
    for model, *_ in [*fitted_models(), (KernelRegression(gpukde.Nearest(3), metric=PCA(1)),)]:
        words = [word for _, word, _ in pickletools.genops(pickle.dumps(model)) if isinstance(word, str)]

        assert [word for word in words if "gpukde" in word] == ["gpukde.stored"]


def test_copies_keep_every_public_attribute(backend):
    for model, *asked in fitted_models(backend, on_dask=False):
        for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), copy.copy(model)):
            assert_same(answer(twin, *asked), answer(model, *asked))
            assert (twin.backend_, vars(twin).keys()) == (backend, vars(model).keys())
            assert repr(getattr(twin, "selection_", None)) == repr(getattr(model, "selection_", None))


class Labelled(KernelDensity):
    pass


def test_a_users_subclass_and_attributes_survive():
    model = Labelled(0.5).fit([0.0, 1.0])
    model.note = {"type": "Nearest", "k": (1, [2])}

    twin = pickle.loads(pickle.dumps(model))

    assert (type(twin), twin.note, twin.pdf(0.3)) == (Labelled, model.note, model.pdf(0.3))


def test_a_later_format_is_refused():
    load, (_, *stored) = KernelDensity().__reduce__()

    with pytest.raises(ValueError, match="Upgrade gpukde"):
        load(99, *stored)


if __name__ == "__main__":
    with (STORED / f"{sys.argv[1]}.pickle").open("xb") as file:
        pickle.dump([(*case, answer(*case)) for case in fitted_models()], file, protocol=5)
