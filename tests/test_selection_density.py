"""The selectors of a density's bandwidth."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq, minimize
from scipy.stats import gaussian_kde, norm

from gpukde import KernelDensity
from gpukde.backends import get_backend
from gpukde.rows import Sample
from gpukde.selection import Selection, SelectionWarning, share, summary
from gpukde.selection.share import subsample
from tests import oracle

SELECTORS = ["auto", "plugin", "lscv", "mlcv", "silverman", "scott", "normal_reference"]
quiet = pytest.mark.filterwarnings("ignore::gpukde.selection.SelectionWarning")


def chosen(selector, X, weights=None, **settings):
    settings.setdefault("backend", "numpy")
    return KernelDensity(selector, **settings).fit(X, sample_weight=weights).bandwidth_


def dense_score(criterion, X, h, weights=None):
    """The Gaussian criterion, signed so that less is better."""
    logs = oracle.log_density(X, X, h, weights=weights, leave_out=True)
    if criterion == "mlcv":
        return -np.average(logs, weights=weights)
    overlaps = np.exp(oracle.log_density(X, X, h * 2 ** (h.ndim / 2), weights=weights))
    return np.average(overlaps - 2 * np.exp(logs), weights=weights)


def two_clusters(rng, n, d):
    return rng.normal(size=(n, d)) @ (np.eye(d) + 0.6 * np.eye(d, k=1)) + 3 * rng.integers(0, 2, (n, 1))


def test_rules_follow_their_formulas(backend, rng):
    X = np.column_stack([rng.standard_t(3, 200), rng.random(200), rng.normal(size=200)])
    sd, iqr = X.std(axis=0, ddof=1), np.subtract(*np.percentile(X, [75, 25], axis=0))
    rate = 200 ** (-1 / 7)
    assert_allclose(chosen("scott", X, backend=backend), sd * rate)
    assert_allclose(chosen("normal_reference", X, backend=backend), sd * rate * 0.8 ** (1 / 7))
    assert_allclose(chosen("silverman", X, backend=backend), 0.9 * np.minimum(sd, iqr / 1.34) * rate)
    assert_allclose(chosen("scott", X, backend=backend, bandwidth_form="scalar"), np.sqrt(np.mean(sd**2)) * rate)


def test_scotts_weighted_matrix_is_scipys(backend, rng):
    X, weights = two_clusters(rng, 100, 2), rng.random(100)
    expected = gaussian_kde(X.T, weights=weights).covariance
    assert_allclose(chosen("scott", X, weights, bandwidth_form="full", backend=backend), expected)


def test_weighted_quartiles_reduce_to_numpys(backend, rng):
    x = rng.standard_t(2, 102)
    assert_allclose(chosen("silverman", x, 1 + 1e-10 * rng.random(102), backend=backend), chosen("silverman", x))


@pytest.mark.parametrize(("kernel", "ratio"), [("epanechnikov", 2.2138), ("rectangular", 1.7401), ("biweight", 2.6226)])
@pytest.mark.parametrize("selector", ["auto", "plugin", "silverman"])
def test_other_kernels_get_the_canonical_ratio(rng, selector, kernel, ratio):
    x = rng.normal(size=60)
    assert_allclose(chosen(selector, x, kernel=kernel), ratio * chosen(selector, x), rtol=1e-4)


def test_plugin_solves_the_sheather_jones_equation(backend, rng):
    n, x = 150, two_clusters(rng, 150, 1).ravel()
    scale = min(x.std(ddof=1), np.subtract(*np.percentile(x, [75, 25])) / 1.349)

    def functional(order, pilot):
        u = (x[:, None] - x) / pilot
        total = (np.polynomial.HermiteE.basis(order)(u) * norm.pdf(u)).sum()
        return abs(total) / (n * (n - 1) * pilot ** (order + 1))

    ratio = functional(4, 1.24 * scale * n ** (-1 / 7)) / functional(6, 1.23 * scale * n ** (-1 / 9))

    def excess(h):
        return (2 * np.sqrt(np.pi) * n * functional(4, 1.357 * ratio ** (1 / 7) * h ** (5 / 7))) ** -0.2 - h

    assert_allclose(chosen("plugin", x, backend=backend), brentq(excess, 0.1, 2), rtol=0.005)


@pytest.mark.parametrize("form", ["diagonal", "full"])
def test_plugin_finds_the_asymptotic_optimum_of_a_mixture(rng, form):
    """Far clusters of covariance C have the best bandwidth of one of them, with half the rows."""
    n, root = 40_000, np.array([[1, 0.8], [0, 0.6]]) if form == "full" else np.diag([1, 0.5])
    X = rng.normal(size=(n, 2)) @ root + np.outer(rng.integers(0, 2, n), [0, 5])
    expected = root.T @ root * (n / 2) ** (-1 / 3)
    found = chosen("plugin", X, bandwidth_form=form)
    assert_allclose(found if form == "full" else np.diag(found**2), expected, rtol=0.25)


@pytest.mark.parametrize("criterion", ["lscv", "mlcv"])
@pytest.mark.parametrize("form", ["scalar", "diagonal", "full"])
def test_search_reaches_the_dense_criterions_optimum(rng, criterion, form):
    X, weights = two_clusters(rng, 120, 2), rng.uniform(0.5, 1, 120)
    h = chosen(criterion, X, weights, bandwidth_form=form)

    def score(t):
        if form == "full":
            factor = np.linalg.cholesky(h) @ np.array([[np.exp(t[0]), 0], [t[2], np.exp(t[1])]])
            return dense_score(criterion, X, factor @ factor.T, weights)
        return dense_score(criterion, X, h * np.exp(t), weights)

    size = {"scalar": 1, "diagonal": 2, "full": 3}[form]
    assert abs(minimize(score, np.zeros(size), method="BFGS", tol=1e-7).x).max() < 0.02
    assert form != "scalar" or h[0] == h[1]


@pytest.mark.parametrize("kernel", oracle.KERNELS)
@pytest.mark.parametrize("criterion", ["lscv", "mlcv"])
def test_record_holds_the_criterion_and_the_choice_is_its_best(rng, criterion, kernel):
    model = KernelDensity(criterion, kernel=kernel, backend="numpy").fit(rng.normal(size=80))
    selection, sign = model.selection_, 1 if criterion == "lscv" else -1
    assert (selection.method, selection.criterion, selection.fallback) == (criterion, criterion, None)
    assert (np.diff(selection.candidates[:, 0]) >= 0).all()
    assert selection.scanned.sum() > 10
    assert_allclose(selection.scores, model.cv_scores(selection.candidates, criterion), rtol=1e-5, atol=1e-7)
    assert_array_equal(selection.candidates[(sign * selection.scores).argmin()], model.bandwidth_)


def test_record_prints_on_one_line():
    record = Selection(np.array([0.5, 2.0]), "lscv", np.ones((40, 2)), np.zeros(40), "lscv", subsample=900)
    assert repr(record) == "Selection(method='lscv', bandwidth=[0.5, 2.0], criterion='lscv', tried=40, subsample=900)"


@pytest.mark.parametrize("weighted", [False, True])
def test_statistics_of_large_tables_stay_on_the_backend_and_agree(backend, monkeypatch, rng, weighted):
    X, weights = rng.normal(size=(60, 2)).round(2), rng.uniform(0.5, 1, 60) if weighted else None
    X[::3, 0], X[1] = 0, 1e5
    expected = chosen("plugin", X, weights, bandwidth_form="full")
    monkeypatch.setattr(summary, "MOST_HOST_NUMBERS", 0)
    assert_allclose(chosen("plugin", X, weights, bandwidth_form="full", backend=backend), expected, rtol=1e-3)


@pytest.mark.parametrize("form", ["diagonal", "full"])
@pytest.mark.parametrize("selector", SELECTORS)
def test_selectors_follow_shifts_units_and_column_order(rng, selector, form):
    X, units = two_clusters(rng, 80, 2), np.array([1e-6, 1e7])
    h, moved = (chosen(selector, data, bandwidth_form=form) for data in (X, (X * units + [1, -1e11])[:, ::-1]))
    assert_allclose(np.flip(moved) / (units if form == "diagonal" else np.outer(units, units)), h, rtol=0.02)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_extreme_units_do_not_overflow(rng, unit):
    x = rng.normal(size=50)
    assert_allclose(chosen("auto", x * unit) / unit, chosen("auto", x), rtol=1e-3)


@pytest.mark.parametrize("selector", SELECTORS)
def test_rows_of_slight_weight_barely_count(rng, selector):
    x = rng.normal(size=100)
    weights = np.repeat([1e3, 1e-9], 100)
    assert_allclose(chosen(selector, np.append(x, rng.normal(0, 0.1, 100)), weights), chosen(selector, x), rtol=0.03)


@pytest.mark.parametrize("form", ["scalar", "diagonal", "full"])
@pytest.mark.parametrize("selector", ["auto", "plugin", "silverman", "lscv"])
def test_a_stray_outlier_is_ignored(rng, selector, form):
    X = rng.standard_t(6, (150, 2)) @ [[1, 0.7], [0, 0.7]]
    clean, spoilt = (chosen(selector, data, bandwidth_form=form) for data in (X, np.vstack([X, [1e7, 1e7]])))
    assert_allclose(spoilt, clean, rtol=0.15)


@quiet
@pytest.mark.parametrize("selector", ["auto", "plugin", "lscv", "mlcv"])
@pytest.mark.parametrize("d", [1, 6])
def test_copies_do_not_collapse_the_bandwidth(rng, selector, d):
    X = rng.normal(size=(60, d))
    assert_allclose(chosen(selector, np.repeat(X, 5, axis=0)), chosen(selector, X), rtol=0.1)


@pytest.mark.parametrize("criterion", ["lscv", "mlcv"])
def test_with_no_optimum_above_the_step_a_fallback_is_recorded(backend, rng, criterion):
    with pytest.warns(SelectionWarning, match="ties or rounding"):
        model = KernelDensity(criterion, backend=backend).fit(2.5 * rng.poisson(3, 60))
    assert (model.selection_.method, model.selection_.criterion) == ("plugin", criterion)
    assert model.selection_.fallback
    assert_allclose(model.bandwidth_, 2.5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("selector", ["auto", "plugin"])
@pytest.mark.parametrize("d", [1, 2])
def test_a_point_mass_is_set_aside(backend, rng, selector, d):
    X = rng.normal(size=(120, d))
    X[::2, 0] = 0
    assert_allclose(chosen(selector, X, backend=backend), chosen(selector, X[1::2]), rtol=1e-6 if d == 1 else 0.4)


def test_a_small_point_mass_among_continuous_values_is_set_aside(rng):
    x = rng.normal(size=20_000)
    assert_allclose(chosen("auto", np.append(x, np.zeros(600))), chosen("auto", x), rtol=0.02)


@quiet
@pytest.mark.parametrize("selector", SELECTORS)
@pytest.mark.parametrize("x", [[0, 1], [0, 0, 1], [0, 1, 1, 1, 1, 1, 1, 1]])
def test_tiny_samples_get_a_bandwidth_of_their_own_size(selector, x):
    assert 0.1 < chosen(selector, x)[0] < 3


def test_auto_is_the_plugin_unless_that_hides_finer_structure(rng):
    smooth = rng.normal(size=3000)
    assert_allclose(chosen("auto", smooth), chosen("plugin", smooth), rtol=0.01)
    comb = rng.normal(rng.integers(-2, 3, 3000), 0.02)
    assert_allclose(chosen("auto", comb), 1.06 * 0.02 * 600**-0.2, rtol=0.1)


@pytest.mark.parametrize("d", [6, 50])
def test_auto_in_many_columns_predicts_new_rows_better_than_the_rule(rng, d):
    X = rng.normal(size=(400, d))
    X[:, 0] = rng.normal(rng.choice([-1, 1], 400), 0.05)
    automatic, rule = (KernelDensity(name, backend="numpy").fit(X[:200]) for name in ("auto", "normal_reference"))
    assert automatic.score(X[200:]) > rule.score(X[200:]) + 200
    assert automatic.bandwidth_[0] < automatic.bandwidth_[1:].min() / 2


@pytest.mark.parametrize("weighted", [False, True])
def test_auto_takes_a_seeded_subsample_and_scales_its_choice(budget, rng, weighted):
    x, weights = rng.normal(size=50_000), rng.exponential(size=50_000) if weighted else None
    whole = chosen("auto", x, weights)
    budget(0.1, "numpy")
    model = KernelDensity(backend="numpy").fit(x, sample_weight=weights)
    assert 1000 <= model.selection_.subsample < 10_000
    assert_allclose(model.bandwidth_, whole, rtol=0.1)
    assert_array_equal(chosen("auto", x, weights), model.bandwidth_)


def test_auto_summarises_a_share_of_a_wide_table_and_still_scales_to_all_of_it(monkeypatch, rng):
    X = rng.normal(size=(3000, 5))
    monkeypatch.setattr(share, "LEAST_ROWS", 30)
    monkeypatch.setattr(share, "MOST_SUMMARISED_NUMBERS", 0)
    model = KernelDensity(backend="numpy").fit(X)
    rows = subsample(Sample(get_backend("numpy"), X), 300).points.coordinates
    assert model.selection_.subsample == 300
    assert_allclose(model.bandwidth_, chosen("auto", rows) * 0.1 ** (1 / 9))


@pytest.mark.parametrize("weighted", [False, True])
def test_a_subsample_keeps_a_column_that_seldom_varies(backend, monkeypatch, budget, rng, weighted):
    budget(0, backend)
    monkeypatch.setattr(share, "LEAST_ROWS", 30)
    X = np.column_stack([rng.normal(size=900), np.arange(900) == 7])
    model = KernelDensity(backend=backend).fit(X, sample_weight=rng.uniform(0.5, 1, 900) if weighted else None)
    assert model.selection_.subsample == 31
    assert model.bandwidth_[1] >= 0.7


@pytest.mark.parametrize("selector", ["auto", "plugin", "lscv", "mlcv"])
def test_a_period_is_honoured(rng, selector):
    x = rng.normal(0, 10, 100)
    assert_allclose(chosen(selector, x % 360, periods=[360]), chosen(selector, x), rtol=0.02)
    assert chosen(selector, (np.arange(50) + 0.1 * rng.random(50)) * 7.2, periods=[360]) <= 180.001


def test_the_choice_does_not_hang_on_the_tolerance(rng):
    x = rng.normal(size=200_000)
    assert_allclose(chosen("lscv", x, rtol=0.1), chosen("lscv", x, rtol=1e-12), rtol=0.005)


@pytest.mark.parametrize("selector", SELECTORS)
def test_columns_that_allow_no_bandwidth_are_named(rng, selector):
    table = pd.DataFrame(rng.normal(size=(30, 4)), columns=["a", "b", "c", "d"])
    with pytest.raises(ValueError, match="column 'b' and column 'd' are constant"):
        chosen(selector, table.assign(b=1.0, d=[0.3, 0.1 + 0.2] * 15))
    with pytest.raises(ValueError, match="column 'a', column 'b' and column 'd' are collinear"):
        chosen(selector, table.assign(d=table.a - 2 * table.b), bandwidth_form="full")
    with pytest.raises(ValueError, match="1 sample"):
        chosen(selector, table[:1])
    assert np.ptp(chosen(selector, table.assign(b=1.0), bandwidth_form="scalar")) == 0


def test_lscv_is_refused_under_other_norms_where_auto_serves(rng):
    X = rng.normal(size=(40, 2))
    with pytest.raises(ValueError, match="'lscv' cannot be combined with a metric that is not Euclidean"):
        chosen("lscv", X, metric="manhattan")
    assert (chosen("auto", X, metric="manhattan") > chosen("auto", X)).all()
    with pytest.raises(ValueError, match=r"bandwidth must be .*'lscv'.*got 'cv'"):
        chosen("cv", X)
