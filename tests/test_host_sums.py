import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpukde.backends import HOST
from gpukde.backends.host import tiles, tiling
from gpukde.backends.host.copies import without_copies
from gpukde.backends.values import Request
from gpukde.bandwidth import Window
from gpukde.kernels import KERNELS
from gpukde.rows import Sample
from gpukde.sums import Plan, Queries, Term
from gpukde.sums.forcing import forced
from tests import oracle


def moment_terms(d):
    pairs = [(j, k) for j in range(d) for k in range(j, d)]
    return (Term(), Term(1), *(Term(c, (k,)) for c in (0, 1) for k in range(d)), *(Term(0, pair) for pair in pairs))


def weighted_sample(rng, points):
    return Sample(HOST, points, rng.uniform(0.01, 1, len(points)), rng.uniform(-1, 1, (1, len(points))))


def dense(sample, queries, h, kernel, p):
    """Return the offsets in radii, (m, n, d), and the log weights."""
    x, radii = sample.points.coordinates, np.ones(len(queries)) if queries.radii is None else queries.radii
    logs = np.vstack(
        [
            oracle.log_weights(q[None], x, h * radius, kernel, p, sample.points.weights)
            for q, radius in zip(queries.coordinates, radii, strict=True)
        ]
    )
    if queries.exclude is not None:
        logs[np.arange(len(logs)), queries.exclude] = -np.inf
    return oracle.offsets(queries.coordinates, x, h) / radii[:, None, None], logs


def check_moments(sample, queries, h, kernel, p, rtol):
    d = queries.coordinates.shape[1]
    terms, (u, logs) = moment_terms(d), dense(sample, queries, h, kernel, p)
    shares, values = oracle.shares(logs), (1.0, sample.points.values[0])

    sums = Plan(sample).sums(queries, Window(KERNELS[kernel], np.full(d, h), p), rtol, terms)

    assert_allclose(sums.log_total(np), np.logaddexp.reduce(logs, axis=1), rtol=1e-14, atol=rtol)
    for term, found in zip(terms[1:], sums.means(), strict=True):
        factors = values[term.value] * u[..., list(term.axes)].prod(axis=-1)
        size = 1 + np.nan_to_num((shares * abs(factors)).sum(axis=1))
        assert_allclose(found / size, (shares * factors).sum(axis=1) / size, rtol=0, atol=rtol)


@pytest.fixture
def ordered(monkeypatch):
    """Make small inputs walk an ordered tree, in several tiles."""
    monkeypatch.setattr(tiling, "SIZES", np.array([256]))
    with forced("numpy", "tiles"):
        yield


@pytest.mark.usefixtures("ordered")
@pytest.mark.parametrize(
    ("kernel", "p"), [("gaussian", 2), ("gaussian", 1), ("biweight", 2), ("rectangular", math.inf)]
)
@pytest.mark.parametrize(("d", "rtol"), [(1, 1e-5), (2, 1e-5), (2, 1e-10), (3, 1e-5)])
def test_moments_hold_among_the_points_and_far_from_them(rng, kernel, p, d, rtol):
    sample = weighted_sample(rng, np.exp(rng.normal(size=(2100, d))) + 1e4)
    queries = np.vstack([sample.points.coordinates[:250] + 0.01, rng.uniform(-20, 60, (250, d)) + 1e4])
    check_moments(sample, Queries(queries), 0.3, kernel, p, rtol)


@pytest.mark.usefixtures("ordered")
@pytest.mark.parametrize(("kernel", "p"), [("gaussian", 2), ("triangular", 1), ("rectangular", 2)])
@pytest.mark.parametrize("d", [1, 2, 5])
def test_each_query_keeps_its_own_radius_and_left_out_row(rng, kernel, p, d):
    sample = weighted_sample(rng, rng.standard_t(2, size=(2100, d)).round(1))
    queries = Queries(sample.points.coordinates[:500], np.arange(500), np.exp(rng.normal(size=500)))
    check_moments(sample, queries, 0.2, kernel, p, 1e-5)


@pytest.mark.parametrize("outlier", [1e9, 1e30])
def test_an_outlier_adds_nothing_to_the_fast_moments(rng, outlier):
    points = np.vstack([rng.normal(size=(2100, 5)), np.full(5, outlier)])
    check_moments(weighted_sample(rng, points), Queries(2 * points[:500]), 0.5, "gaussian", 2, 1e-5)


def test_moments_hold_in_a_tile_that_spans_a_million_bandwidths(rng):
    points = rng.normal(size=(300, 2)) + 1e6 * (np.arange(300) % 2)[:, None]
    check_moments(weighted_sample(rng, points), Queries(points[:20] + 0.1), 0.5, "gaussian", 2, 1e-5)


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov", "triangular"])
@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
@pytest.mark.parametrize("h", [0.7, 4.0])
def test_slopes_are_the_derivatives_of_the_sums(rng, kernel, p, h):
    sample, queries = weighted_sample(rng, rng.normal(size=(400, 4))), rng.normal(size=(30, 4)) / 2
    terms = (Term(), *(Term(1, slope=k) for k in range(4)))

    def dense_sums(moved):
        return np.exp(dense(sample, Queries(moved), h, kernel, p)[1]) @ sample.points.values[0]

    [sums] = Plan(sample).pairs.fast(
        sample, Queries(queries), [Request(Window(KERNELS[kernel], np.full(4, h), p), terms, 1e-9)]
    )

    expected = [(dense_sums(queries + step) - dense_sums(queries - step)) / 2e-7 for step in 1e-7 * h * np.eye(4)]
    assert_allclose(sums.scaled[1:] * np.exp(sums.log_scale), expected, atol=1e-6)


@pytest.mark.usefixtures("ordered")
@pytest.mark.parametrize(("kernel", "p"), [("gaussian", 1), ("rectangular", 2), ("epanechnikov", math.inf)])
def test_copies_of_a_point_are_summed_as_one(rng, kernel, p):
    sample = weighted_sample(rng, (3 * rng.normal(size=(2100, 2))).round() / 4)
    check_moments(sample, Queries(sample.points.coordinates[:500]), 0.5, kernel, p, 1e-5)

    merged = without_copies(HOST.build_tree(sample.points, np.ones(2)))
    assert len(merged.points) == len(np.unique(sample.points.coordinates + 0.0, axis=0))


def test_tiles_around_the_bulk_of_heavy_tails_are_split_and_lose_no_query(rng, monkeypatch):
    monkeypatch.setattr(tiling, "SIZES", np.array([1024]))
    points = rng.standard_cauchy((50_000, 2))
    queries, window = Queries(points[abs(points).max(axis=1) > 30]), Window(KERNELS["gaussian"], np.full(2, 0.1))
    tree = HOST.build_tree(Sample(HOST, points).points, window.bandwidth)

    found = tiling.query_tiles(tree, queries, Request(window, (Term(),), 1e-5), careful=False)

    assert len(found) > 4
    assert sorted(np.concatenate(found)) == list(range(len(queries)))


def test_narrow_windows_of_their_own_meet_few_points(rng, monkeypatch):
    met, add = [], tiles._Tile._add
    monkeypatch.setattr(
        tiles._Tile,
        "_add",
        lambda tile, leaves, x, *rest: (met.append(x.size * len(tile.queries)), add(tile, leaves, x, *rest)),
    )
    points = rng.uniform(size=(50_000, 1))
    Plan(Sample(HOST, points)).sums(
        Queries(points, radii=np.full(50_000, 2e-4)), Window(KERNELS["gaussian"], np.ones(1)), 1e-5
    )
    assert 0 < sum(met) < 1500 * 50_000
