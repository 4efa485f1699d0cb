import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.dummy import DummyRegressor

from gpukde import ECDF, NaiveDensity
from gpukde.dimension import bias_variance, nearest_distance, neighbourhood_edge


def test_the_formulas_give_the_textbook_values():
    assert_allclose(neighbourhood_edge([0.01, 0.1], 10), [0.63, 0.79], atol=0.005)
    assert nearest_distance(500, 10) == pytest.approx(0.52, abs=0.005)
    assert nearest_distance(1e20, 1) == pytest.approx(np.log(2) / 1e20, rel=1e-12, abs=0)


def test_half_of_all_samples_have_a_point_within_the_nearest_distance(rng):
    radii = rng.random((4000, 50)) ** (1 / 6)
    assert np.mean(radii.min(axis=1) < nearest_distance(50, 6)) == pytest.approx(0.5, abs=0.03)


def test_the_split_is_the_moments_of_the_runs():
    runs = iter([1.0, 2.0, 6.0])
    split = bias_variance(DummyRegressor(), lambda rng: ([[0]], [1e9 + next(runs)]), [[0]], 1e9 + 1, repeats=3)
    assert_allclose([split.mean - 1e9, split.bias_squared, split.variance, split.mse], [[3], [4], [14 / 3], [26 / 3]])
    assert_allclose(split.mse_error, np.std([0, 1, 25], ddof=1) / np.sqrt(3))


def test_the_naive_estimator_has_its_binomial_bias_and_variance():
    model = NaiveDensity(0.1)
    split = bias_variance(model, lambda rng: rng.random(100), [0, 0.5], np.ones_like, repeats=800, random_state=0)
    assert_allclose(split.bias, [-0.5, 0], atol=0.03)
    assert_allclose(split.variance, np.array([0.1 * 0.9, 0.2 * 0.8]) / (100 * 0.2**2), rtol=0.15)
    assert not hasattr(model, "bandwidth_")


def test_a_seed_repeats_the_result_on_any_arrays(engine):
    def mse(convert):
        model, points = ECDF(backend=engine.name), convert([0.5])
        return bias_variance(model, lambda rng: convert(rng.random(9)), points, points, repeats=5, random_state=1).mse

    assert mse(np.asarray) == mse(engine.asarray) > 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: neighbourhood_edge(10, 2), "share"),
        (lambda: neighbourhood_edge(0.1, 0), "dimensions"),
        (lambda: nearest_distance(np.nan, 2), "n must"),
        (lambda: bias_variance(ECDF(), lambda rng: [0], [0], 0, repeats=1), "repeats"),
        (lambda: bias_variance(ECDF(), lambda rng: [0], [0], 0, method="pdf"), "no method pdf"),
        (lambda: bias_variance(ECDF(), lambda rng: [0], [0], [0, 1]), "truth has shape"),
    ],
)
def test_bad_arguments_are_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()
