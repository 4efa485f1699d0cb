"""Sums over rows in chunks equal the dense formula over all of them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from gpukde import KernelDensity
from gpukde.backends.values import Request
from gpukde.bandwidth import Window
from gpukde.kernels import get_kernel
from gpukde.rows import survey
from gpukde.rows.chunks import Conversion, Stream
from gpukde.rows.survey import outlined, surveyed
from gpukde.sums import TOTAL, Nodes, Plan, Queries, Term
from gpukde.sums.own_rows import loo_means, loo_sums, pair_total
from tests import oracle
from tests.chunks import mapped
from tests.conftest import HAS_GPU

RTOL = 1e-5
MATRIX = np.array([[0.09, 0.05], [0.05, 0.16]])


def window(h, kernel="gaussian"):
    return Window(get_kernel(kernel), np.asarray(h, dtype=float))


def log_total(xp, sums, rows, window):
    return [sums.log_total(xp)]


def assert_logs_close(engine, sums, expected):
    assert_allclose(engine.to_host(sums.log_total(engine.xp)), expected, rtol=1e-12, atol=RTOL)


@pytest.fixture
def chunked(backend, take_path, tmp_path):
    """Return a function from rows to a `Plan` over chunks of ``size`` rows."""

    def make(X, weights=None, y=None, size=70):
        arrays = [
            None if a is None else mapped(tmp_path, a, name) for a, name in zip((X, weights, y), "Xwy", strict=True)
        ]
        take_path(chunk_rows=size)
        rows = outlined(*surveyed(*arrays, backend, None), Conversion())
        assert rows.parts == -(-len(X) // size) > 1
        return Plan(rows)

    return make


@pytest.fixture
def passes(monkeypatch):
    """A list that gains an entry for each pass over the chunks."""
    made, each = [], Stream.each
    monkeypatch.setattr(Stream, "each", lambda self, *given: made.append(1) or each(self, *given))
    return made


def uneven_weights(rng, n):
    """Some are zero, a whole chunk's among them, and the largest is one."""
    weights = rng.uniform(0.05, 1, n) * (rng.random(n) > 0.1)
    weights[60:150], weights[0] = 0, 1
    return weights


@pytest.mark.parametrize(
    ("path", "kernel", "h"),
    [
        ("lattice", "gaussian", [0.3, 0.4]),
        ("lattice", "gaussian", MATRIX),
        ("tiles", "gaussian", [0.3, 0.4]),
        ("tiles", "epanechnikov", MATRIX * 9),
        (None, "gaussian", [0.3, 0.4]),
    ],
)
def test_sums_match_the_formula_near_and_far(chunked, engine, take_path, paths, rng, path, kernel, h):
    X, y, weights = rng.normal(size=(300, 2)), rng.uniform(-1, 1, 300), uneven_weights(rng, 300)
    X, y[[0, 1]], weights[1] = X[np.argsort(X[:, 0])], (-1, 1), 1
    queries = np.vstack([rng.normal(size=(60, 2)), [[9, 0], [-40, 35], [0, 300]]])
    if path:
        take_path(path)
    sums = chunked(X, weights, y).sums(Queries(engine.asarray(queries)), window(h, kernel), RTOL, (Term(), Term(1)))

    logs = oracle.log_weights(queries, X, h, kernel, weights=weights)
    assert_logs_close(engine, sums, logsumexp(logs, axis=1))
    assert_allclose(engine.to_host(sums.means())[0], oracle.shares(logs) @ y, atol=RTOL)
    assert ("spread" in paths()) == (path == "lattice")


@pytest.mark.parametrize(
    ("path", "kernel", "h"),
    [
        ("lattice", "gaussian", [0.3, 0.4]),
        ("lattice", "gaussian", MATRIX),
        ("tiles", "gaussian", [0.3, 0.4]),
        ("linear", "biweight", [4.0]),
    ],
)
def test_each_row_is_left_out_of_its_own_sum_alone(chunked, engine, take_path, rng, path, kernel, h):
    X, weights = rng.normal(size=(220, len(h))), uneven_weights(rng, 220)
    X[-1], X[200], weights[-1] = X[0], 5.0, 1
    take_path(path)
    plan, logs = chunked(X, weights), oracle.log_weights(X, X, h, kernel, weights=weights, exclude=np.arange(220))
    expected, kept = logsumexp(logs, axis=1), weights > 0

    found = [
        engine.to_host(sums.log_total(engine.xp)) for _, sums in loo_sums(plan, Request(window(h, kernel), TOTAL, RTOL))
    ]
    assert_allclose(np.concatenate(found), expected, atol=RTOL)
    [[mean]] = loo_means(plan, [window(h, kernel)], RTOL, TOTAL, log_total)
    assert_allclose(mean, np.average(expected[kept], weights=weights[kept]), atol=RTOL)


@pytest.mark.parametrize(("path", "h"), [("lattice", [0.3, 0.4]), ("lattice", MATRIX), ("tiles", [0.3, 0.4])])
def test_pair_totals_count_pairs_across_chunks(chunked, take_path, rng, path, h):
    X, weights = rng.normal(size=(200, 2)), uneven_weights(rng, 200)
    take_path(path)
    expected = weights @ np.exp(oracle.log_weights(X, X, h, weights=weights)).sum(axis=1)

    assert_allclose(pair_total(chunked(X, weights), window(h), RTOL), expected, rtol=RTOL)


def test_outliers_beside_the_shared_lattice_still_count(chunked, engine, take_path, paths, rng):
    X = rng.normal(size=(400, 2))
    X[[3, 170, 171]] = [[4e4, 0], [-3e4, 2e4], [-3e4, 2e4 + 0.2]]
    take_path("lattice")
    plan, h, axes = chunked(X), [0.3, 0.3], [np.array([-3e4, -1, 0, 4e4]), np.array([0, 1, 2e4])]
    nodes = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 2)
    pairs = np.exp(oracle.log_weights(X, X, h))

    assert_logs_close(engine, plan.sums(Queries(engine.asarray(X)), window(h), RTOL), np.log(pairs.sum(axis=1)))
    assert "spread" in paths()
    assert_logs_close(
        engine, plan.sums(Nodes(engine.xp, axes), window(h), RTOL), logsumexp(oracle.log_weights(nodes, X, h), 1)
    )
    assert_allclose(pair_total(plan, window(h), RTOL), pairs.sum(), rtol=RTOL)


@pytest.mark.parametrize("backend", ["numpy"], indirect=True)
@pytest.mark.parametrize("size", [2000, 5000])
def test_cross_validation_takes_as_many_passes_however_many_chunks(chunked, passes, rng, size):
    plan = chunked(rng.normal(size=(40_000, 2)), size=size)
    passes.clear()
    loo_means(plan, [window([h, h]) for h in (0.2, 0.3)], RTOL, TOTAL, log_total)

    assert len(passes) <= 1 + 2 * 3


@pytest.mark.parametrize("h", [[0.05], [0.04, 0.05], [[0.0025, 0.001], [0.001, 0.0025]]])
def test_the_outskirts_alone_give_the_sums_far_from_the_data(chunked, engine, take_path, passes, paths, rng, h):
    d = len(h)
    if d > 1 and engine.name == "cuda" and not HAS_GPU:
        pytest.skip("too many rows for the harness")
    X = rng.normal(size=(4000, 1)) * 0.6 if d == 1 else rng.normal(size=(400_000, 2)) * 0.5
    near, far = rng.normal(size=(400 * d**3, d)) / 2, rng.normal(size=(20, d)) * 8
    take_path("lattice")
    plan = chunked(X, size=len(X) * 3 // 4)
    plan.sums(Queries(engine.asarray(np.vstack([near, [[9.0] * d]]))), window(h), RTOL)
    assert "outskirts" in paths()
    far = far[abs(far).max(axis=1) > 3]
    passes.clear()
    sums = plan.careful(Queries(engine.asarray(far)), Request(window(h), TOTAL, RTOL))

    assert_logs_close(engine, sums, logsumexp(oracle.log_weights(far, X, h), axis=1))
    assert not passes


@pytest.mark.parametrize("backend", ["numpy"], indirect=True)
def test_the_outskirts_serve_under_bounds_too(take_path, paths, rng):
    X, far = abs(rng.normal(size=(200_000, 2))) / 2, np.array([[0.0, 3.5], [4.0, 0.01], [3.0, 3.0], [0.1, 0.1]])
    take_path("lattice", chunk_rows=150_000)
    found = KernelDensity(0.05, bounds=[(0, None)] * 2, backend="numpy").fit(X).score_samples(np.vstack([far, X[:999]]))

    images = np.vstack([X * [a, b] for a in (1, -1) for b in (1, -1)])
    assert_allclose(found[:4], oracle.log_density(far, images, 0.05) + np.log(4), rtol=1e-5)
    assert "outskirts" in paths()


def test_statistics_cover_all_the_rows_and_the_share_is_some_of_them(chunked, engine, monkeypatch, rng):
    monkeypatch.setattr(survey, "SHARE_ROWS", 70)
    X, weights = rng.normal(size=(500, 2)), uneven_weights(rng, 500) * 1e200
    X[100] = 1e9
    rows, kept, scaled = chunked(X, weights).rows, weights > 0, weights / 1e200
    share = engine.to_host(rows.share.coordinates)

    assert len(rows) == kept.sum()
    assert_allclose([rows.low, rows.high], [X[kept].min(axis=0), X[kept].max(axis=0)])
    assert_allclose([rows.total_weight, rows.effective_size], scaled.sum() ** np.r_[1, 2] / [1, scaled @ scaled])
    assert_allclose(rows.means(lambda xp, rows: list(rows.coordinates.T)), np.average(X, 0, scaled))
    assert 60 <= len(share) <= 80
    assert np.isin(share, X[kept]).all()
