"""Densities whose rows have their own widths, leave-one-out scores, and slopes."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, ndtr

from gpukde import KernelDensity, KernelRegression, Sphere
from tests import oracle
from tests.test_sphere import R, in_space

COVARIANCE = np.array([[1.0, 0.4], [0.4, 0.8]])


def log_terms(queries, X, model, kernel="gaussian"):
    return np.transpose(
        [
            oracle.log_density(queries, row[None], model.bandwidth_ * factor, kernel)
            for row, factor in zip(X, model.local_factors_, strict=True)
        ]
    )


@pytest.fixture
def tailed(rng):
    return rng.standard_t(2, (150, 2))


@pytest.mark.parametrize("kernel", ["gaussian", "biweight"])
def test_each_row_has_its_own_width(backend, tailed, rng, kernel):
    weights = rng.uniform(0.5, 2, 150)
    model = KernelDensity([0.5, 0.8], kernel=kernel, adaptive=0.5, backend=backend).fit(tailed, sample_weight=weights)
    axes = [np.linspace(-6, 6, 7), np.linspace(-3, 3, 4)]
    nodes = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 2)
    expected = np.exp(log_terms(nodes, tailed, model, kernel)) @ weights / weights.sum()

    assert model.local_factors_.max() > 8 * model.local_factors_.min()
    assert_allclose(model.pdf_grid(axes).values.ravel(), expected, rtol=2e-5)
    assert_allclose(pickle.loads(pickle.dumps(model)).pdf(nodes), expected, rtol=2e-5)


@pytest.mark.parametrize("adaptive", [False, 0.5])
@pytest.mark.parametrize("groups", [None, np.arange(150) // 10])
def test_a_row_is_scored_by_the_others(backend, tailed, adaptive, groups):
    model = KernelDensity(0.6, adaptive=adaptive, backend=backend).fit(tailed, groups=groups)
    model.local_factors_ = getattr(model, "local_factors_", np.ones(150))
    others = np.not_equal.outer(*[np.arange(150) if groups is None else groups] * 2)
    expected = logsumexp(log_terms(tailed, tailed, model), b=others / others.sum(axis=1)[:, None], axis=1)

    assert_allclose(model.loo_score_samples(), expected, atol=2e-5, rtol=1e-6)


@pytest.mark.parametrize("path", ["tiles", "lattice"])
@pytest.mark.parametrize(
    "setting",
    [{}, {"bounds": [(-3, 3), None]}, {"periods": [None, 6.0]}, {"metric": Sphere(57.3)}, {"bandwidth": COVARIANCE}],
)
def test_the_fast_paths_agree_with_the_careful_one(backend, take_path, paths, rng, path, setting):
    X, axes = rng.standard_t(5, (120, 2)).clip(-3, 3), [np.linspace(-3, 3, 5), np.linspace(-9, 9, 4)]
    model = KernelDensity(**{"bandwidth": 1.0, "adaptive": 0.2, "backend": backend, **setting}).fit(X)
    calls = model.loo_score_samples, lambda: np.log(model.pdf_grid(axes).values), lambda: model.gradient(X[:9])
    expected = [call() for call in calls]
    take_path(path)

    for call, known in zip(calls, expected, strict=True):
        assert_allclose(call(), known, atol=2e-5, rtol=1e-5)
    assert path in paths()


def test_the_distribution_follows_the_widths(backend, tailed):
    x, at = tailed[:, 0], np.array([-9.0, -1, 0.2, 4])
    model = KernelDensity(0.4, adaptive=0.7, backend=backend).fit(x)
    expected = ndtr((at[:, None] - x) / (0.4 * model.local_factors_)).mean(axis=1)
    draws = model.sample(6000, 0)

    assert_allclose(model.cdf(at), expected, atol=2e-5)
    assert_allclose((draws.reshape(-1, 1) <= at).mean(axis=0), expected, atol=0.02)
    assert (model.pdf(draws[:1500]) >= model.level(0.8)).mean() == pytest.approx(0.8, abs=0.035)


@pytest.mark.parametrize("setting", [{"bounds": (0, None)}, {"scales": "log"}, {"periods": 5.0}])
def test_the_mass_is_one(rng, setting):
    x = np.linspace(0, 5, 400) if "periods" in setting else np.geomspace(1e-9, 1e7, 2000)
    model = KernelDensity(0.15, adaptive=0.5, **setting).fit(rng.lognormal(0, 0.5, 100))

    assert np.trapezoid(model.pdf(x), x) == pytest.approx(1, abs=1e-3)


def test_on_a_sphere_each_width_has_its_own_area(backend, tailed):
    X = np.clip(tailed * 5, -80, 80)
    model = KernelDensity(900.0, metric=Sphere(), adaptive=0.5, backend=backend).fit(X)
    h, squares = 900 * model.local_factors_, ((in_space(X)[:, None] - in_space(X)) ** 2).sum(axis=2)
    areas = -2 * np.pi * h**2 * np.expm1(-2 * R**2 / h**2)

    assert_allclose(model.pdf(X), (np.exp(-squares / (2 * h**2)) / areas).mean(axis=1), rtol=2e-5)


def test_the_choice_gains_on_long_tails_and_loses_nothing_on_none(rng):
    for draw, gain in [(lambda: rng.standard_t(3, (800, 2)), 0.3), (lambda: rng.normal(size=(800, 2)), -0.02)]:
        X, new = draw(), draw()
        assert KernelDensity(adaptive=True).fit(X).score(new) > KernelDensity().fit(X).score(new) + 800 * gain


@pytest.mark.parametrize(
    "setting",
    [{}, {"adaptive": 0.5}, {"scales": ["log", "asinh"]}, {"bounds": [(0, None), None]}, {"metric": Sphere(60.0)}],
)
def test_the_gradient_is_that_of_the_log_density(backend, rng, setting):
    X, queries = rng.lognormal(0, 0.6, (60, 2)), rng.uniform(0.3, 3, (5, 2))
    model = KernelDensity(0.5, rtol=1e-11, backend=backend, **setting).fit(X)
    steps = [model.score_samples(queries + step) - model.score_samples(queries - step) for step in 1e-5 * np.eye(2)]

    assert_allclose(model.gradient(queries), np.transpose(steps) / 2e-5, rtol=1e-4, atol=1e-5)


def test_pytorch_differentiates_through_the_queries(rng):
    torch = pytest.importorskip("torch")
    X, queries = rng.normal(size=(60, 2)), torch.tensor(rng.normal(size=(4, 2)), requires_grad=True)
    density = KernelDensity(0.5, rtol=1e-12, backend="numpy").fit(X)
    fits = [KernelRegression(0.5, rtol=1e-12, backend="numpy").fit(X, y) for y in (X[:, 0], X**2)]

    for method in (density.pdf, density.score_samples, *(fit.predict for fit in fits)):
        assert torch.autograd.gradcheck(method, queries)
    for method in (density.cdf, KernelRegression(0.5, degree=1).fit(X, X).predict):
        with pytest.raises((ValueError, TypeError), match="gradient"):
            method(queries)
