import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from gpukde import KernelDensity, KernelRegression, Minkowski, Nearest, curves
from gpukde.bandwidth import Window
from gpukde.kernels import GAUSSIAN
from gpukde.sums import Nodes, Queries, Term
from tests import oracle
from tests.smoothers import hat_matrix, images

DOMAINS = {
    "corner": {"bounds": [(0, None), (None, 1)]},
    "box": {"bounds": [(0, 1), (-0.25, 1)]},
    "torus": {"periods": [1, 1.5]},
    "mixed": {"bounds": [None, (0, 1)], "periods": [1, None]},
    "cylinder": {"periods": [1, None]},
}


def log_density(Q, X, h, domain, kernel="gaussian", p=2, weights=None, leave_out=False, copies=4):
    Q, (every, rows) = oracle.table(Q), images(X, **domain, copies=copies)
    weights, d = np.ones(len(X)) if weights is None else weights, Q.shape[1]
    logs = oracle.log_weights(Q, every, h, kernel, p, weights[rows])
    if leave_out:
        logs[np.arange(len(X))[:, None] == rows] = -np.inf
    volume = np.log(np.broadcast_to(h, d)).sum() + oracle.log_mass(kernel, d, p)
    logs = logsumexp(logs, axis=1) - np.log(weights.sum() - leave_out * weights[: len(Q) if leave_out else 1]) - volume
    for q, ends in zip(Q.T, domain.get("bounds", ()), strict=False):
        low, high = np.array(ends or (None, None), dtype=float)
        logs[(q < low) | (q > high)] = -np.inf
    return logs


def nodes_of(axes):
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))


@pytest.mark.parametrize("domain", DOMAINS.values(), ids=DOMAINS)
@pytest.mark.parametrize(
    ("kernel", "p", "h"),
    [
        ("gaussian", 2, [0.02, 0.6]),
        ("gaussian", math.inf, 0.3),
        ("epanechnikov", 1, [2.3, 0.4]),
        ("rectangular", 2, 0.5),
    ],
)
def test_density_is_the_sum_over_all_images(backend, rng, domain, kernel, p, h):
    X, weights = rng.random((25, 2)) ** 2, rng.random(25)
    axes = [np.array([-1.2, 0, 0.01, 0.6, 0.97, 1, 1.7]), np.array([-2, 0, 0.3, 1, 1.3])]
    model = KernelDensity(h, kernel=kernel, metric=Minkowski(p), backend=backend, **domain).fit(X, None, weights)
    expected = log_density(nodes_of(axes), X, h, domain, kernel, p, weights, copies=7)

    assert_allclose(model.score_samples(nodes_of(axes)), expected, rtol=1e-5, atol=1e-5)
    assert_allclose(model.pdf_grid(axes).values.ravel(), np.exp(expected), rtol=1e-5, atol=1e-300)


@pytest.mark.parametrize("path", ["tiles", "linear"])
@pytest.mark.parametrize("name", ["corner", "mixed"])
def test_fast_paths_hold_where_the_nearest_image_is_far(backend, take_path, rng, path, name):
    take_path(path)
    X, domain = 0.3 * rng.random((400, 2)) + [0.01, 0.69], DOMAINS[name]
    axes = [np.linspace(0, 1, 19), np.linspace(0, 1, 11)]
    model = KernelDensity(0.03, backend=backend, **domain).fit(X)
    expected = np.exp(log_density(nodes_of(axes), X, 0.03, domain, copies=1))

    assert_allclose(model.pdf(nodes_of(axes)), expected, rtol=1e-5)
    assert_allclose(model.pdf_grid(axes).values.ravel(), expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["corner", "cylinder"])
def test_a_lattice_takes_images_and_outliers_in(backend, take_path, paths, rng, name):
    take_path("linear")
    X, domain = rng.random((600, 2)) ** 2, DOMAINS[name]
    X[:2, 1] = [-1e5, -1e5 - 0.1]
    Q, axes = X[:300] + np.array([0, -0.01]), [np.linspace(0, 1, 12), np.array([-1e5, *np.linspace(-1, 1, 25)])]
    model = KernelDensity(0.1, backend=backend, **domain).fit(X)

    assert_allclose(model.score_samples(Q), log_density(Q, X, 0.1, domain, copies=1), rtol=1e-5, atol=1e-5)
    assert paths()[0] == "lattice"
    assert_allclose(
        model.pdf_grid(axes).values.ravel(), np.exp(log_density(nodes_of(axes), X, 0.1, domain, copies=1)), rtol=1e-5
    )


def test_a_long_lattice_wraps(backend, take_path, paths, rng):
    take_path("linear")
    x, q = rng.random(900), np.linspace(0, 1, 300)
    density = KernelDensity(0.004, periods=[1], backend=backend).fit(x).pdf(q)

    assert paths()[0] == "lattice"
    assert_allclose(density, np.exp(log_density(q, x, 0.004, {"periods": [1]}, copies=1)), rtol=1e-5)


def test_a_tight_tolerance_takes_in_more_images(backend, rng):
    X, Q, domain = rng.random((30, 2)), rng.random((9, 2)), DOMAINS["mixed"]
    model = KernelDensity(0.7, rtol=1e-12, backend=backend, **domain).fit(X)

    assert_allclose(model.pdf(Q), np.exp(log_density(Q, X, 0.7, domain, copies=8)), rtol=1e-12)


@pytest.mark.parametrize("kernel", ["gaussian", "biweight"])
@pytest.mark.parametrize("name", ["box", "torus", "mixed"])
def test_mass_is_one_on_the_chosen_axes(rng, kernel, name):
    grid = KernelDensity(0.3, kernel=kernel, **DOMAINS[name]).fit(rng.random((20, 2))).pdf_grid(80)

    assert np.trapezoid(np.trapezoid(grid.values, grid.axes[1]), grid.axes[0]) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("path", [None, "linear"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
@pytest.mark.parametrize("domain", [{"bounds": [(0, 1)]}, {"periods": [1]}], ids=["bounds", "periods"])
def test_cv_leaves_a_row_out_with_its_images(backend, take_path, rng, path, weighted, kernel, domain):
    if path:
        take_path(path)
    x, weights, widths = rng.random(30) ** 2, rng.random(30) if weighted else np.ones(30), [0.2, 0.9]
    model = KernelDensity(0.1, kernel=kernel, backend=backend, **domain).fit(x, sample_weight=weights)
    left_out = np.array([log_density(x, x, h, domain, kernel, 2, weights, True, copies=6) for h in widths])
    middles = (np.arange(1000) + 0.5) / 1000
    squares = [np.exp(2 * log_density(middles, x, h, domain, kernel, 2, weights, copies=6)).mean() for h in widths]

    assert_allclose(model.cv_scores(widths, "mlcv"), left_out @ weights / weights.sum(), rtol=1e-5, atol=1e-5)
    assert_allclose(model.cv_scores(widths), squares - 2 * np.exp(left_out) @ weights / weights.sum(), rtol=1e-5)


@pytest.mark.parametrize("path", ["tiles", "linear"])
def test_odd_moments_change_sign_in_a_mirror(backend, take_path, rng, path):
    take_path(path)
    X, axes, domain = rng.random((300, 2)), [np.linspace(0, 1, 12), np.linspace(0, 1, 11)], DOMAINS["mixed"]
    folded = KernelDensity(0.2, backend=backend, **domain).fit(X).model_.plan
    window, terms = Window(GAUSSIAN, np.full(2, 0.2)), (Term(), Term(0, (1,)), Term(0, (0, 1)), Term(0, (1, 1)))
    every, _ = images(X, **domain, copies=2)
    shares, u = (
        oracle.shares(oracle.log_weights(nodes_of(axes), every, 0.2)),
        oracle.offsets(nodes_of(axes), every, 0.2),
    )
    expected = [(shares * u[..., list(term.axes)].prod(axis=-1)).sum(axis=1) for term in terms[1:]]

    at_nodes = folded.sums(Queries(folded.backend.asarray(nodes_of(axes))), window, 1e-8, terms)
    for sums in (at_nodes, folded.sums(Nodes(folded.xp, axes), window, 1e-8, terms)):
        assert_allclose(folded.backend.to_host(sums.means()), expected, atol=1e-7)


@pytest.mark.parametrize("selector", ["auto", "silverman", "plugin", "lscv", "mlcv"])
def test_selectors_do_not_see_where_a_period_is_cut(rng, selector):
    hours = rng.normal(0, 1.5, 300)
    at_midnight, at_noon = (KernelDensity(selector, periods=[24]).fit((hours + t) % 24).bandwidth_ for t in (0, 12))

    assert_allclose(at_midnight, at_noon, rtol=0.02)
    assert at_midnight < 1.5


@pytest.mark.parametrize("selector", ["auto", "lscv", "mlcv"])
def test_selectors_do_not_take_a_bound_for_a_feature(rng, selector):
    x = rng.exponential(size=2000)
    plain, bounded = (KernelDensity(selector, bounds=bounds).fit(x) for bounds in (None, [(0, None)]))

    assert bounded.pdf([0.0]) == pytest.approx(1, abs=0.25)
    assert plain.pdf([0.0]) < 0.6
    assert bounded.bandwidth_ > plain.bandwidth_


@pytest.mark.parametrize("degree", [0, 1])
@pytest.mark.parametrize(("kernel", "h"), [("gaussian", 0.04), ("gaussian", 0.2), ("triangular", 0.45)])
def test_periods_serve_regression(backend, rng, degree, kernel, h):
    X, axes = rng.random((60, 2)), [np.array([-0.02, 0.03, 0.5, 2.99]), np.array([0.2, 0.7])]
    y, Q = np.sin(2 * np.pi * X[:, 0]) + X[:, 1] + rng.normal(0, 0.1, 60), nodes_of(axes)
    model = KernelRegression(h, kernel=kernel, degree=degree, periods=[1, None], backend=backend)
    model.fit(X + rng.integers(-3, 3, (60, 1)) * [1, 0], y)
    every, rows = images(X, periods=[1, None], copies=5)
    expected = hat_matrix(Q, every, h, kernel, degree=degree, rows=rows) @ y
    left_out = hat_matrix(X, every, h, kernel, degree=degree, rows=rows, leave_out=True) @ y

    assert_allclose(model.predict(Q), expected, atol=1e-4)
    assert_allclose(model.predict_grid(axes).values.ravel(), expected, atol=1e-4)
    assert_allclose(model.loo_predict(), left_out, atol=1e-4)
    assert_allclose(model.cv_scores([h]), np.mean((y - left_out) ** 2), rtol=1e-5)


@pytest.mark.parametrize("degree", [0, 1])
def test_cv_smooths_away_a_period_that_does_not_matter(rng, degree):
    X = rng.random((200, 2)) * [24, 1]
    y = np.sin(6 * X[:, 1]) + rng.normal(0, 0.2, 200)

    assert 2 < KernelRegression("cv", degree=degree, periods=[24, None]).fit(X, y).bandwidth_[0] <= 12


def test_a_period_starts_at_zero_unless_the_data_are_centred_on_it():
    for angles, ends in (([10, 350, 725], [0, 360]), ([-170, 10], [-180, 180])):
        assert KernelDensity(5, periods=360).fit(angles).pdf_grid(90).axes[0][[0, -1]].tolist() == ends


def test_a_bounded_model_pickles(backend, rng):
    X = rng.random((20, 2))
    model = KernelDensity(0.2, backend=backend, **DOMAINS["mixed"]).fit(X)

    assert_allclose(pickle.loads(pickle.dumps(model)).pdf(X), model.pdf(X))


def test_a_row_of_weight_zero_may_lie_outside():
    assert KernelDensity(0.1, bounds=(0, 1)).fit([0.5, 7], sample_weight=[1, 0]).cdf([1.0]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bounds": [(0.5, None), None]}, "column 0, outside its bounds"),
        ({"bounds": [(0, 1)]}, "each of the 2 columns"),
        ({"bounds": (0, 1)}, r"must be \(low, high\)"),
        ({"bounds": [(1, 0), None]}, "low < high"),
        ({"bounds": [(0, np.nan), None]}, "low < high"),
        ({"periods": [0, None]}, "positive number"),
        ({"periods": 24}, "each of the 2 columns"),
        ({"periods": [1, None], "bounds": [(0, 1), None]}, "both set for column 0"),
        ({"periods": [1, None], "bandwidth": 1e6}, "10 times its period"),
    ],
)
def test_a_bad_domain_is_refused_at_fit(rng, settings, message):
    with pytest.raises(ValueError, match=message):
        KernelDensity(**{"bandwidth": 0.1, **settings}).fit(rng.random((20, 2)))


def test_too_many_bounded_columns_are_refused(rng):
    with pytest.raises(ValueError, match="at most 10 columns"):
        KernelDensity(0.1, bounds=[(0, 1)] * 11).fit(rng.random((5, 11)))


@pytest.mark.parametrize("settings", [{"bandwidth": Nearest(3)}, {"bandwidth": 1, "metric": curves.PCA(1)}])
def test_periods_need_a_norm_and_a_fixed_bandwidth(rng, settings):
    with pytest.raises(ValueError, match="periods cannot be combined"):
        KernelRegression(periods=[1, None], **settings).fit(rng.random((20, 2)), rng.random(20))
