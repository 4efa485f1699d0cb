"""Places in longitude and latitude, against the dense formula on chords."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad

import gpukde
from gpukde import KernelDensity, KernelRegression, Sphere
from tests import oracle

R = Sphere().radius


def in_space(X):
    turn, rise = np.radians(X[:, :2]).T
    return np.c_[R * np.c_[np.cos(rise) * np.cos(turn), np.cos(rise) * np.sin(turn), np.sin(rise)], X[:, 2:]]


@pytest.fixture
def places(rng):
    """Clusters on the date line, at the north pole, and in Africa."""
    X = np.repeat([[180.0, -17], [0, 88], [30, 5]], 40, axis=0) + rng.normal(size=(120, 2)) * [2, 1]
    X[40:80, 0] = rng.uniform(-180, 180, 40)
    return np.c_[(X[:, 0] + 180) % 360 - 180, np.minimum(X[:, 1], 90)]


def area_under(kernel, h):
    """A ring between chords c and c + dc has the area 2π c dc."""

    def weight(chord):
        return np.exp(oracle.log_weights(np.array([[chord]]), np.zeros((1, 1)), h, kernel))[0, 0] * 2 * np.pi * chord

    return quad(weight, 0, min(2 * R, (12 if kernel == "gaussian" else 1) * h))[0]


@pytest.mark.parametrize("h", [150.0, 20000.0])
@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
def test_a_density_is_per_square_km(backend, places, kernel, h):
    weights = np.exp(oracle.log_weights(in_space(places), in_space(places), h, kernel))

    found = KernelDensity(h, kernel=kernel, metric=Sphere(), backend=backend).fit(places).pdf(np.add(places, [360, 0]))

    assert_allclose(found, weights.mean(axis=1) / area_under(kernel, h), rtol=2e-5)


def test_a_further_column_has_its_own_bandwidth(backend, places, rng):
    X, y = np.c_[places, rng.normal(size=120)], rng.normal(size=120)
    model = KernelRegression([300, 300, 0.5], metric=Sphere(), backend=backend).fit(X, y)
    axes = [np.array([-179.0, 30, 181]), np.array([-17.0, 5, 90]), np.array([0.0, 1])]
    nodes = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 3)
    expected = oracle.regression(in_space(nodes), in_space(X), y, np.array([300, 300, 300, 0.5]))

    assert_allclose(model.predict_grid(axes).values.ravel(), expected, atol=3e-5)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(nodes), expected, atol=3e-5)


@pytest.mark.parametrize("h", [3.0, 400.0])
@pytest.mark.parametrize("rows", [slice(40), slice(40, 80), slice(None)])
def test_the_default_grid_holds_the_mass(places, rows, h):
    grid = KernelDensity(h, metric=Sphere()).fit(places[rows]).pdf_grid(96)
    across, up = (np.radians(axis[1] - axis[0]) for axis in grid.axes)

    assert (grid.values * np.cos(np.radians(grid.axes[1]))).sum() * across * up * R**2 == pytest.approx(1, abs=0.02)
    assert rows != slice(40) or np.ptp(grid.axes[0]) < 60


def test_the_chosen_bandwidth_is_the_same_wherever_the_cluster_lies(rng):
    offsets = rng.normal(size=(300, 2)) * 0.3
    chosen = [
        KernelDensity(metric=Sphere()).fit(np.c_[offsets[:, 0] / np.cos(np.radians(lat)) + lon, offsets[:, 1] + lat])
        for lon, lat in [(0, 0), (180, 0), (25, 70)]
    ]

    assert_allclose([model.bandwidth_ for model in chosen], 0.3 * 111.2 * 300 ** (-1 / 6), rtol=0.2)


def test_draws_spread_by_the_bandwidth(backend):
    draws = KernelDensity(100.0, metric=Sphere(), backend=backend).fit([[180.0, 89.5]]).sample(4000, 0)
    squares = ((in_space(draws) - in_space(np.array([[180.0, 89.5]]))) ** 2).sum(axis=1)

    assert squares.mean() == pytest.approx(2e4, rel=0.06) and abs(draws[:, 0]).max() <= 180


def test_classes_and_quantiles_see_across_the_date_line(backend):
    X, asked = np.array([[179.9, 0], [-178, 0], [-170, 0]]), [[-179.9, 0]]
    settings = {"metric": Sphere(), "backend": backend}

    assert gpukde.KernelClassifier(50.0, **settings).fit(X, list("abb")).predict(asked) == "a"
    assert gpukde.KNeighborsRegressor(1, **settings).fit(X, [1.0, 2, 3]).predict(asked) == pytest.approx(1)
    assert gpukde.KernelQuantileRegression(bandwidth=50.0, **settings).fit(X, [1.0, 2, 3]).predict(asked) == 1


def test_mistakes_are_named(places):
    with pytest.raises(ValueError, match=r"'lon'.*longitude, latitude"):
        KernelDensity(9.0, metric=Sphere()).fit(pd.DataFrame(places[:, ::-1], columns=["lat", "lon"]))
    with pytest.raises(ValueError, match="91"):
        KernelDensity(9.0, metric=Sphere()).fit(places).pdf([[0, 91]])
    for setting, ours in [({"metric": "haversine"}, "Sphere"), ({"metric": "l1"}, "Use 'manhattan'")]:
        with pytest.raises(ValueError, match=ours):
            KernelDensity(**setting).fit(places)
    for theirs, ours in [("tophat", "Use 'rectangular'"), ("linear", "Use 'triangular'")]:
        with pytest.raises(ValueError, match=ours):
            KernelDensity(kernel=theirs).fit(places)
