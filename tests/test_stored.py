"""Models pickled by a release must load, whole, in every later one.

``python -m tests.test_stored NAME`` stores today's models as ``tests/stored/NAME.pickle``. Never rewrite an old file.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpukde
from gpukde.curves import PCA

STORED = Path(__file__).parent / "stored"


def fitted_models():
    """Return each model with its method and queries. Together they hold every kind of fitted state."""
    rng = np.random.default_rng(0)
    X, weights = rng.random((24, 2)), rng.integers(0, 4, 24)
    y = X[:, 0] + rng.normal(0, 0.1, 24)
    frame = pd.DataFrame(X, columns=["east", "north"])
    cases = [
        (gpukde.KernelDensity(bandwidth_form="full"), "pdf", X, None),
        (
            gpukde.KernelDensity(0.3, kernel="biweight", bounds=[(0, 1), (None, None)], periods=[None, 1]),
            "pdf",
            X,
            None,
        ),
        (gpukde.KernelRegression(degree=1), "predict", frame, y),
        (gpukde.KernelRegression(gpukde.Nearest(5), metric=PCA(1)), "predict", X, y),
        (gpukde.KernelRegression(0.3, metric="precomputed"), "predict", abs(y[:, None] - y), y),
        (gpukde.KernelQuantileRegression(0.3, quantile=[0.2, 0.7], metric=gpukde.Minkowski(3)), "predict", X, y),
        (gpukde.KernelClassifier(0.3), "predict_proba", X, np.where(y > 0.5, "high", "low")),
        (gpukde.KNeighborsRegressor("cv"), "predict", X, y),
        (gpukde.KNeighborsClassifier(3), "predict_proba", X, y > 0.5),
        (gpukde.ECDF(), "cdf", y, None),
        (gpukde.Histogram(), "pdf", y, None),
        (gpukde.NaiveDensity(0.2), "pdf", y, None),
    ]
    return [
        (model.set_params(backend="numpy").fit(rows, target, sample_weight=weights), method, np.asarray(rows)[:5])
        for model, method, rows, target in cases
    ]


def answer(model, method, queries):
    names = getattr(model, "feature_names_in_", None)
    return getattr(model, method)(queries if names is None else pd.DataFrame(queries, columns=names))


@pytest.mark.parametrize("path", sorted(STORED.glob("*.pickle")), ids=lambda path: path.stem)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_stored_models_give_the_answers_that_they_gave(path):
    cases = pickle.loads(path.read_bytes())

    assert len(cases) >= 12
    for *case, expected in cases:
        assert_allclose(answer(*case), expected, rtol=1e-5)


if __name__ == "__main__":
    with (STORED / f"{sys.argv[1]}.pickle").open("xb") as file:
        pickle.dump([(*case, answer(*case)) for case in fitted_models()], file, protocol=5)
