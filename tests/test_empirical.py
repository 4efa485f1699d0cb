import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from gpukde import ECDF, Histogram, KernelDensity, NaiveDensity, Nearest
from gpukde.rows import Sample
from gpukde.selection.problem import SelectionWarning
from gpukde.statistics.binning import MOST_BINS, least_squares_scores
from gpukde.sums.cumulative.ranks import ranked


@pytest.fixture(params=["equal", "weighted"])
def rounded(request, rng):
    """Values with ties, their weights, and queries on, between and beyond them."""
    x = rng.normal(size=300).round(1)
    return x, np.ones(300) if request.param == "equal" else rng.integers(0, 4, 300), np.arange(-80, 80) / 20


def test_the_ecdf_is_the_share_at_or_below(backend, rounded):
    x, w, q = rounded
    got = ECDF(backend=backend).fit(x, sample_weight=w).cdf(q)
    assert_allclose(got, (x <= q[:, None]) @ w / w.sum(), rtol=1e-14)
    assert (got[0], got[-1]) == (0, 1)


@pytest.mark.parametrize("decimals", [1, 9])
def test_many_queries_count_alike_among_few_values_and_many(backend, rng, decimals):
    x = rng.normal(size=40_000).round(decimals)
    q = np.concatenate([x[:20_000], [-9.0, 9.0], rng.normal(size=100)])

    assert_array_equal(ECDF(backend=backend).fit(x).cdf(q), np.searchsorted(np.sort(x), q, side="right") / len(x))


def test_ppf_is_the_inverted_cdf(backend, rounded):
    x, w, _ = rounded
    model, shares = ECDF(backend=backend).fit(x, sample_weight=w), np.arange(101) / 100
    expected = np.quantile(x[w > 0], shares, weights=w[w > 0], method="inverted_cdf")
    assert_array_equal(model.ppf(shares), expected)
    assert_array_equal(model.ppf(model.cdf(x[w > 0])), x[w > 0])


def test_the_band_has_the_dkw_width_for_the_effective_size(backend):
    model = ECDF(backend=backend).fit(np.arange(200), sample_weight=np.tile([1, 3], 100))
    margin = np.sqrt(np.log(2 / 0.1) / (2 * 160))
    assert_allclose(
        model.confidence_band([-1, 99, 500], 0.9), [[0, 0.5 - margin, 1 - margin], [margin, 0.5 + margin, 1]]
    )


def test_the_band_holds_the_whole_truth_as_often_as_it_says(rng):
    def holds(x):
        q = np.concatenate([x, x - 1e-12])
        lower, upper = ECDF().fit(x).confidence_band(q, 0.8)
        return ((lower <= q) & (q <= upper)).all()

    assert 0.77 < np.mean([holds(rng.random(200)) for _ in range(600)]) < 0.88


def test_the_naive_density_counts_a_half_open_window(backend, rounded):
    x, w, q = rounded
    inside = (x > q[:, None] - 0.5) & (x <= q[:, None] + 0.5)
    assert_allclose(NaiveDensity(0.5, backend=backend).fit(x, sample_weight=w).pdf(q), inside @ w / w.sum(), rtol=1e-13)


def test_light_rows_in_the_upper_tail_keep_their_digits(backend, rng):
    x, w = np.arange(1000.0), np.append(rng.random(998), [3e-19, 1e-20])
    got = NaiveDensity(0.5, backend=backend).fit(x, sample_weight=w).pdf([998, 999])
    assert_allclose(got, w[-2:] / w.sum(), rtol=0, atol=1e-29)
    assert_allclose(Histogram([997.5, 998.5, 999.5], backend=backend).fit(x, sample_weight=w).density_, got, rtol=1e-8)


def test_the_naive_bandwidth_is_chosen_as_the_rectangular_kernels(rng):
    x = rng.normal(size=200)
    model = NaiveDensity().fit(x)
    assert_allclose(model.bandwidth_, KernelDensity(kernel="rectangular").fit(x).bandwidth_)
    assert model.selection_.method


@pytest.mark.parametrize("bins", [7, [-1, -0.9, 0, 1.5]])
def test_a_histogram_is_the_share_of_all_the_data_over_the_width(backend, rounded, bins):
    x, w, q = rounded
    model = Histogram(bins, backend=backend).fit(x, sample_weight=w)
    counts, edges = np.histogram(x[w > 0], bins, weights=w[w > 0])
    density = counts / w.sum() / np.diff(edges)
    assert_array_equal(model.edges_, edges)
    assert_allclose(model.density_, density, rtol=1e-13)
    q = np.append(q, edges)
    assert_allclose(model.pdf(q), [np.histogram([value], edges)[0] @ density for value in q], rtol=1e-13)


@pytest.mark.parametrize(("rule", "numpys"), [("auto", "fd"), ("fd", "fd"), ("scott", "scott")])
def test_the_rules_give_numpys_edges(backend, rng, rule, numpys):
    x = rng.lognormal(size=777)
    assert_array_equal(Histogram(rule, backend=backend).fit(x).edges_, np.histogram_bin_edges(x, numpys))


def test_quartiles_that_meet_fall_back_to_scott(rng):
    x = np.append(np.zeros(900), rng.normal(size=100))
    assert_array_equal(Histogram().fit(x).edges_, np.histogram_bin_edges(x, "scott"))


@pytest.mark.parametrize("bins", ["auto", "scott", "cv", 3])
@pytest.mark.parametrize("x", [[4.0], [1e20] * 5, [0, 1], [1, 1 + 2e-16], [0, 0, 0, 1e-200], [-1e200, 0, 1e200]])
def test_degenerate_data_still_give_unit_mass(bins, x):
    model = Histogram(bins).fit(x)
    assert model.density_ @ np.diff(model.edges_) == pytest.approx(1)
    assert (model.pdf(x) > 0).all()


@pytest.mark.parametrize("bins", ["auto", "cv"])
def test_far_outliers_get_wide_bins_and_the_rest_keep_theirs(backend, rng, bins):
    model = Histogram(bins, backend=backend).fit(np.append(rng.normal(size=5000), [1e13, -1e9]))
    masses = model.density_ * np.diff(model.edges_)
    assert len(masses) < 100
    assert_allclose([masses[0], masses[-1], masses.sum()], [1 / 5002, 1 / 5002, 1])
    assert_allclose(model.pdf([-1, 0, 1]), norm.pdf([-1, 0, 1]), atol=0.06)


def test_heavy_tails_stop_at_the_cap(rng):
    model = Histogram().fit(rng.standard_cauchy(100_000) ** 3)
    assert MOST_BINS / 2 < len(model.density_) <= MOST_BINS


def test_the_cv_criterion_is_the_left_out_formula(engine, rounded):
    x, w, _ = rounded
    x, w = x[w > 0], w[w > 0] / w.max()
    partitions = [np.linspace(x.min(), x.max(), 9), np.array([-5, 0, 0.3, 5])]

    def dense(edges):
        bins = np.minimum(np.digitize(x, edges) - 1, len(edges) - 2)
        left_out = ((bins == bins[:, None]) @ w - w) / (w.sum() - w) / np.diff(edges)[bins]
        return ((np.bincount(bins, w) / w.sum()) ** 2 / np.diff(edges)).sum() - 2 * np.average(left_out, weights=w)

    data = ranked(Sample(engine, engine.asarray(x[:, None]), None if w.min() == 1 else engine.asarray(w)))
    assert_allclose(least_squares_scores(data, partitions), [dense(edges) for edges in partitions], rtol=1e-12)


@pytest.mark.parametrize("copies", [1, 3])
def test_cross_validation_resolves_modes_that_the_rules_blur(backend, rng, copies):
    x, q = np.repeat(rng.normal(rng.choice([-5, 5], 2000), 0.2), copies), np.linspace(-7, 7, 3000)
    truth = (norm.pdf(q, -5, 0.2) + norm.pdf(q, 5, 0.2)) / 2
    cv, rule = (np.mean((Histogram(bins, backend=backend).fit(x).pdf(q) - truth) ** 2) for bins in ("cv", "fd"))
    assert cv < rule / 15


def test_cross_validation_on_rounded_data_gives_no_comb(rng):
    model = Histogram("cv").fit(rng.normal(size=100_000).round(1))
    assert_allclose(model.edges_ * 10 % 1, 0.5, atol=1e-6)
    q = np.linspace(-2, 2, 401)
    assert_allclose(model.pdf(q), norm.pdf(q), atol=0.04)


def test_cross_validation_sets_a_point_mass_aside(rng):
    x = rng.normal(size=700)
    assert 8 <= len(Histogram("cv").fit(np.append(np.zeros(300), x)).density_) <= 30


def test_cross_validation_falls_back_on_heaps(rng):
    x = np.append((3 * rng.normal(size=1200)).round() / 3, rng.normal(size=1800))
    with pytest.warns(SelectionWarning, match="values repeat"):
        assert_array_equal(Histogram("cv").fit(x).edges_, Histogram("fd").fit(x).edges_)


@pytest.mark.parametrize("unit", [1, 0.1])
@pytest.mark.parametrize("stray", [6, -0.83])
def test_auto_on_rounded_data_takes_whole_steps(backend, rng, unit, stray):
    counts = np.append(rng.poisson(6, 5000), stray)
    model = Histogram(backend=backend).fit(counts * unit)

    assert_allclose(model.edges_ / unit % 1, 0.5)
    assert_allclose(model.pdf(np.array([5, 5.4, 7]) * unit) * unit, [np.mean(counts == k) for k in (5, 5, 7)])


MODELS = [(ECDF(), "cdf"), (Histogram(), "pdf"), (NaiveDensity(0.4), "pdf")]


@pytest.mark.parametrize(("model", "method"), MODELS)
def test_models_copy_their_data_pickle_and_answer_in_kind(engine, rng, model, method):
    x, w, q = engine.asarray(rng.normal(size=50)), engine.asarray(rng.random(50)), np.linspace(-1, 1, 5)
    model = clone(model).set_params(backend=engine.name).fit(x, sample_weight=w)
    expected = getattr(model, method)(q)
    x += 1
    got = getattr(pickle.loads(pickle.dumps(model)), method)(engine.asarray(q))
    assert type(got) is type(x)
    assert_array_equal(engine.to_host(got), expected)
    assert getattr(model, method)([]).shape == (0,)


@pytest.mark.parametrize(("model", "method"), MODELS)
def test_several_columns_and_unfitted_use_are_refused(model, method):
    with pytest.raises(ValueError, match="takes one column"):
        clone(model).fit(np.eye(3))
    with pytest.raises(NotFittedError):
        getattr(model, method)([0])


@pytest.mark.parametrize("bins", ["sturges", 0, 2.5, True, MOST_BINS + 1, [1], [0, 0], [1, 0], [0, np.inf], None])
def test_bad_bins_are_refused(bins):
    with pytest.raises(ValueError, match="bins"):
        Histogram(bins).fit([0, 1])


def test_other_bad_arguments_are_refused_by_name():
    with pytest.raises(ValueError, match="q must"):
        ECDF().fit([0, 1]).ppf([50])
    with pytest.raises(ValueError, match="level"):
        ECDF().fit([0, 1]).confidence_band([0], 95)
    for bandwidth in Nearest(1), -1:
        with pytest.raises(ValueError, match="bandwidth"):
            NaiveDensity(bandwidth).fit([0, 1])
