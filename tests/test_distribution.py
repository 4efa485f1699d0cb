import math
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import ndtr
from scipy.stats import kstest

from gpukde import KernelDensity, Minkowski
from gpukde.sums.cumulative import lattice as cumulative
from gpukde.sums.cumulative import pairs as cumulative_pairs
from tests import oracle
from tests.smoothers import images

SHARES_BELOW = {
    "epanechnikov": lambda t: 0.5 + 0.75 * t - 0.25 * t**3,
    "triangular": lambda t: 0.5 + t - t * abs(t) / 2,
    "rectangular": lambda t: 0.5 + t / 2,
    "biweight": lambda t: 0.5 + 15 / 16 * (t - 2 * t**3 / 3 + t**5 / 5),
}
LINES = {
    "open": {},
    "half line": {"bounds": [(0, None)]},
    "capped": {"bounds": [(None, 1)]},
    "interval": {"bounds": [(0, 1)]},
    "circle": {"periods": [1]},
}


def dense_cdf(Q, X, h, kernel="gaussian", weights=None, bounds=None, periods=None):
    Q, (every, rows) = oracle.table(Q), images(X, bounds, periods, copies=6)
    weights, d = np.ones(len(X)) if weights is None else weights, Q.shape[1]
    below = ndtr if kernel == "gaussian" else lambda t: SHARES_BELOW[kernel](np.clip(t, -1, 1))
    product = weights[rows]
    for k, width in enumerate(np.broadcast_to(h, d)):
        ends = (0, periods[k]) if periods and periods[k] else (bounds and bounds[k]) or (None, None)
        low, high = -np.inf if ends[0] is None else ends[0], np.inf if ends[1] is None else ends[1]
        upper = np.clip(Q[:, k, None], low, high)
        product = product * (below((upper - every[:, k]) / width) - below((low - every[:, k]) / width))
    return product.sum(axis=1) / weights.sum()


@pytest.mark.parametrize("kernel", oracle.KERNELS)
@pytest.mark.parametrize("domain", LINES.values(), ids=LINES)
@pytest.mark.parametrize(("h", "rtol"), [(0.03, 1e-5), (0.7, 1e-12)])
def test_cdf_on_a_line_and_its_inverse(backend, rng, kernel, domain, h, rtol):
    x, weights, q = rng.random(40) ** 2, rng.random(40), np.linspace(-1, 2, 61)
    model = KernelDensity(h, kernel=kernel, rtol=rtol, backend=backend, **domain).fit(x, sample_weight=weights)
    shares = np.array([1e-4, 0.2, 0.5, 0.97])

    assert_allclose(model.cdf(q), dense_cdf(q, x, h, kernel, weights, **domain), rtol=0, atol=rtol)
    assert_allclose(dense_cdf(model.ppf(shares), x, h, kernel, weights, **domain), shares, rtol=0, atol=rtol)


@pytest.mark.parametrize("kernel", ["gaussian", "triangular", "biweight"])
@pytest.mark.parametrize(("offset", "outlier"), [(1.7e9, 1e7), (0, 1e30), (1e13, 1e300)])
def test_cdf_survives_offsets_heavy_tails_and_outliers(backend, rng, kernel, offset, outlier):
    x = np.append(rng.standard_cauchy(500), [-outlier, outlier]) + offset
    q = np.append(x[-60:], x[:60] + 0.125)
    model = KernelDensity(0.2, kernel=kernel, backend=backend).fit(x)

    assert_allclose(model.cdf(q), dense_cdf(q, x, 0.2, kernel), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("draw", "d", "rtol"),
    [
        ("random", 2, 1e-5),
        ("random", 2, 1e-11),
        ("random", 3, 1e-5),
        ("standard_cauchy", 2, 1e-5),
        ("standard_cauchy", 4, 1e-5),
    ],
)
def test_cdf_in_several_columns_without_meeting_all_pairs(backend, engine, monkeypatch, rng, draw, d, rtol):
    monkeypatch.setattr(engine, "costs", replace(engine.costs, pair=1e-6 if draw == "random" else 2e-8, call=1e-4))
    monkeypatch.setattr(cumulative, "MOST_NODES", 64**3 if d == 3 else 100**2)
    pairs, by_pairs = [], cumulative.pair_cumulative
    monkeypatch.setattr(
        cumulative, "pair_cumulative", lambda x, q, *rest: pairs.append(len(x) * len(q)) or by_pairs(x, q, *rest)
    )
    X, Q, weights = getattr(rng, draw)((300, d)), 1.2 * getattr(rng, draw)((100, d)), rng.random(300)
    h = np.linspace(0.2, 0.3, d) / (10 if d == 4 else 1)
    model = KernelDensity(h, rtol=rtol, backend=backend).fit(X, sample_weight=weights)

    assert_allclose(model.cdf(Q), dense_cdf(Q, X, h, weights=weights), rtol=0, atol=rtol)
    assert sum(pairs) < 300 * 100 / 2


@pytest.mark.parametrize("rtol", [1e-3, 1e-5, 1e-12])
@pytest.mark.parametrize("offset", [0, 1.7e9])
def test_cdf_in_many_columns_mixes_narrow_and_wide_axes(backend, monkeypatch, rng, rtol, offset):
    monkeypatch.setattr(cumulative_pairs, "WINDOW_NUMBERS", 2**13)
    X, Q = rng.normal(size=(400, 5)) + offset, rng.normal(1, 1, size=(150, 5)) + offset
    X[:3, 0], Q[:2, 1], weights, h = -1e30, 1e30, rng.random(400), [0.3, 0.5, 1e-4, 2.0, 50.0]
    model = KernelDensity(h, rtol=rtol, backend=backend).fit(X, sample_weight=weights)

    assert_allclose(model.cdf(Q), dense_cdf(Q, X, h, weights=weights), rtol=0, atol=rtol)


def test_cdf_past_an_outlier_on_the_large_input_path(take_path, backend, rng):
    take_path("linear")
    X = np.vstack([rng.normal(size=(100, 2)), [1e6, 1e6]])

    assert_allclose(KernelDensity(0.5, backend=backend).fit(X).cdf(X), dense_cdf(X, X, 0.5), rtol=0, atol=1e-5)


@pytest.mark.parametrize("corner", [[-50, -50], [50, 50], [-50, 50], [0.5, 50]])
def test_cdf_far_from_the_data(rng, corner):
    X, Q = rng.random((2000, 2)), rng.random((500, 2)) + corner

    assert_allclose(KernelDensity(0.1).fit(X).cdf(Q)[:20], dense_cdf(Q[:20], X, 0.1), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "domain", [{"bounds": [(0, None), (0, 1)]}, {"bounds": [None, (None, 1)], "periods": [1, None]}]
)
def test_cdf_in_several_columns_honours_the_domain(backend, rng, domain):
    X, Q = rng.random((30, 2)), 1.4 * rng.random((25, 2)) - 0.2
    model = KernelDensity([0.3, 0.1], backend=backend, **domain).fit(X)

    assert_allclose(model.cdf(Q), dense_cdf(Q, X, [0.3, 0.1], **domain), rtol=0, atol=1e-5)


def test_quantiles_at_the_ends_and_in_a_gap(backend):
    def quantiles(**settings):
        return KernelDensity(1, backend=backend, **settings).fit([0.5, 10]).ppf([0, 0.5, 1])

    assert_allclose(quantiles(kernel="rectangular"), [-0.5, 1.5, 11], atol=1e-5)
    assert_allclose(quantiles(), [-np.inf, 5.25, np.inf], atol=1e-5)
    assert_array_equal(quantiles(bounds=[(0, 12)])[[0, 2]], [0, 12])


@pytest.mark.parametrize("kernel", oracle.KERNELS)
@pytest.mark.parametrize("name", ["open", "interval", "circle"])
def test_draws_follow_the_cdf(backend, kernel, name):
    x, weights = np.array([0.1, 0.5, 0.95]), np.array([3.0, 0.0, 1.0])
    model = KernelDensity(0.4, kernel=kernel, backend=backend, **LINES[name]).fit(x, sample_weight=weights)
    drawn = model.sample(5000, random_state=1)

    assert kstest(drawn[:, 0], lambda q: dense_cdf(q, x, 0.4, kernel, weights, **LINES[name])).pvalue > 1e-3
    assert_array_equal(drawn, model.sample(5000, random_state=1))


@pytest.mark.parametrize("kernel", ["gaussian", "triangular", "biweight"])
@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
def test_draws_and_levels_follow_the_density_under_any_norm(kernel, p):
    model = KernelDensity([[1, 0.6], [0.6, 2]], kernel=kernel, metric=Minkowski(p)).fit([[0, 0], [1, 0.5], [1.5, 0]])
    edges = np.linspace(-9, 9, 361) / (1 if kernel == "gaussian" else 3)
    density = model.pdf_grid([(edges[1:] + edges[:-1]) / 2] * 2).values
    masses = density * (edges[1] - edges[0]) ** 2
    counts = np.histogram2d(*model.sample(50_000, random_state=0).T, bins=[edges, edges])[0]

    assert abs((counts / 50_000 - masses).cumsum(axis=0).cumsum(axis=1)).max() < 0.009
    assert_allclose([masses[density >= t].sum() for t in model.level([0.5, 0.9])], [0.5, 0.9], atol=0.002)


def test_a_normals_level_is_known(backend, monkeypatch):
    monkeypatch.setattr("gpukde.density.LOG2_LEVEL_DRAWS", 10)
    model = KernelDensity(1, backend=backend).fit([[0, 0]])

    assert model.level(0.5) == pytest.approx(0.5 / (2 * np.pi), rel=0.02)
    assert model.level(1) == 0


def test_a_level_honours_a_bound():
    half_normal = KernelDensity(1, bounds=[(0, None)]).fit([0])

    assert half_normal.level(2 * ndtr(1) - 1) == pytest.approx(2 * math.exp(-0.5) / math.sqrt(2 * math.pi), rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "call", "message"),
    [
        ({"kernel": "biweight"}, lambda model: model.cdf([[0, 0]]), "cdf in several columns"),
        ({"bandwidth": [[1, 0.5], [0.5, 1]]}, lambda model: model.cdf([[0, 0]]), "cdf in several columns"),
        ({}, lambda model: model.ppf([0.5]), "one column"),
        ({}, lambda model: model.level(90), "mass must be"),
        ({}, lambda model: model.sample(-1), "n_samples"),
    ],
)
def test_questions_without_an_answer_are_refused(settings, call, message):
    with pytest.raises(ValueError, match=message):
        call(KernelDensity(**{"bandwidth": 1, **settings}).fit([[0, 1], [1, 0]]))
