import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpukde import EmptyWindowWarning, KernelRegression
from tests import oracle


@pytest.mark.parametrize("kernel", oracle.KERNELS)
@pytest.mark.parametrize("responses", [(), (1,), (3,)])
def test_predictions_are_the_dense_formula(backend, rng, kernel, responses):
    X, Q, weights = rng.random((80, 2)), rng.random((7, 2)), rng.random(80)
    y = rng.normal(size=(80, *responses)) + 1e6
    model = KernelRegression([0.4, 0.5], kernel=kernel, backend=backend).fit(X, y, weights)

    assert_allclose(
        model.predict(Q), oracle.regression(Q, X, y, [0.4, 0.5], kernel, weights=weights), rtol=0, atol=1e-5
    )
    assert model.predict_grid([4, 5]).values.shape == (4, 5, *responses)


@pytest.mark.parametrize("path", ["tiles", "flat", "linear"])
def test_leave_one_out_answers_for_every_row_given(backend, take_path, rng, path):
    take_path(path)
    X, y, weights = rng.normal(size=(600, 2)), rng.normal(size=600), rng.integers(0, 3, 600)
    model = KernelRegression(0.3, backend=backend).fit(X, y, weights)
    widths = [0.3, 0.45, 0.36, 0.4, 2.0]
    expected = [oracle.regression(X, X, y, h, weights=weights, leave_out=True) for h in widths]

    assert_allclose(model.loo_predict(), expected[0], atol=1e-5 * np.ptp(y))
    assert_allclose(
        model.cv_scores(widths), [np.average((y - fit) ** 2, weights=weights) for fit in expected], rtol=1e-5
    )


def test_a_score_keeps_its_tolerance_when_the_residuals_are_tiny(rng):
    x = np.linspace(0, 2 * np.pi, 3001)
    y, h = np.cos(x), 0.003
    expected = np.mean((y - oracle.regression(x, x, y, h, leave_out=True)) ** 2)

    assert_allclose(KernelRegression(1).fit(x, y).cv_scores([h]), expected, rtol=1e-5)


def test_empty_windows_are_nan_and_counted_once(backend):
    model = KernelRegression(1, kernel="epanechnikov", backend=backend).fit([0, 1, 2], [10, 20, 30])
    with pytest.warns(EmptyWindowWarning, match="2 of 3") as caught:
        assert_allclose(model.predict([1, 3, 50]), [20, np.nan, np.nan])
    assert len(caught) == 1


def test_empty_windows_do_not_make_a_small_bandwidth_look_good(backend, rng):
    x = rng.random(100)
    tiny, fitting = (
        KernelRegression(1, kernel="biweight", backend=backend)
        .fit(x, x + rng.normal(0, 0.1, 100))
        .cv_scores([1e-7, 0.2])
    )

    assert tiny > 5 * fitting
