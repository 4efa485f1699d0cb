"""Estimators give the same answers when their rows, queries or grids do not fit in memory."""

import pickle
import tracemalloc
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpukde
from gpukde import KernelDensity, KernelRegression
from gpukde.rows import sizes
from tests import oracle
from tests.chunks import mapped, shrink_memory
from tests.conftest import HAS_GPU

assert_close = partial(assert_allclose, rtol=2e-5, atol=2e-5)


@pytest.fixture
def data(rng):
    X = rng.normal(size=(240, 2)).astype(np.float32)
    weights = rng.uniform(0.1, 3, 240) * (rng.random(240) > 0.1)
    return X, np.sin(2 * X[:, 0]) + 0.3 * rng.normal(size=240) + 50, weights


@pytest.fixture
def streamed(engine, monkeypatch, tmp_path):
    """Return a function that fits a model on memory maps, with memory for chunks of about 60 rows."""

    def fit(model, X, y=None, weights=None):
        shrink_memory(monkeypatch, engine, 60, 3)
        X, y, weights = (
            None if a is None else mapped(tmp_path, a, name) for a, name in zip((X, y, weights), "Xyw", strict=True)
        )
        assert not model.fit(X, y, sample_weight=weights).model_.plan.rows.resident
        return model

    return fit


def nodes_of(grid):
    return np.stack(np.meshgrid(*grid.axes, indexing="ij"), -1).reshape(-1, len(grid.axes))


@pytest.mark.parametrize("lattice", [False, True])
def test_density_of_streamed_rows_queries_and_grids(backend, streamed, data, take_path, rng, lattice):
    (X, _, weights), queries = data, rng.normal(size=(150, 2)) * 3
    take_path("lattice" if lattice else "tiles")
    model = streamed(KernelDensity(0.4, backend=backend), X, None, weights)
    grid = model.pdf_grid([np.linspace(-12, 12, 14), np.linspace(-9, 9, 11)])
    expected = partial(oracle.log_density, points=X, h=0.4, weights=weights)

    assert_allclose(model.pdf(queries), np.exp(expected(queries)), rtol=1e-5)
    assert_allclose(grid.values.ravel(), np.exp(expected(nodes_of(grid))), rtol=1e-5)
    assert_close(model.score(queries, sample_weight=np.arange(150)), expected(queries) @ np.arange(150) / 74.5)
    assert model.backend_ == backend
    whole = KernelDensity(0.4, backend="numpy").fit(X, sample_weight=weights)
    assert_allclose(*(each.pdf_grid(grid.axes, average=True).values for each in (model, whole)), atol=1e-7)


@pytest.mark.parametrize(
    "settings", [{}, {"degree": 1}, {"kernel": "epanechnikov", "bandwidth": 2.5}, {"periods": [3, None]}], ids=str
)
def test_streamed_regression_equals_that_in_memory(backend, streamed, data, rng, settings):
    queries, settings = rng.normal(size=(30, 2)), {"bandwidth": 0.5} | settings

    def results(model):
        found = model.predict(queries), model.gradient(queries), model.predict_grid([[-1, 0, 1], [0, 2]]).values
        return *found, model.loo_predict(), model.cv_scores([settings["bandwidth"]])

    expected = results(KernelRegression(backend="numpy", **settings).fit(*data))
    found = results(streamed(KernelRegression(backend=backend, **settings), *data))
    for actual, wanted in zip(found, expected, strict=True):
        assert_allclose(actual, wanted, rtol=0, atol=3e-5)


@pytest.mark.parametrize("settings", [{}, {"bounds": [(-4, None), None]}, {"periods": [None, 2.5]}], ids=str)
@pytest.mark.parametrize("weighted", [False, True])
def test_streamed_density_scores_equal_those_in_memory(backend, streamed, data, settings, weighted):
    X, weights = data[0][:150], data[2][:150] if weighted else None

    def results(model):
        scores = [model.cv_scores([0.3], criterion) for criterion in ("lscv", "mlcv")]
        return np.r_[*scores, model.bandwidth_, model.pdf_grid([[-3, 0], [0, 1]]).values.ravel()]

    expected = results(KernelDensity(0.4, backend="numpy", **settings).fit(X, sample_weight=weights))
    found = results(streamed(KernelDensity(0.4, backend=backend, **settings), X, None, weights))
    assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("backend", ["numpy"], indirect=True)
@pytest.mark.parametrize(("selector", "rtol"), [("scott", 1e-9), ("plugin", 0.02), ("lscv", 0.02), ("cv", 0.02)])
def test_selectors_use_all_the_streamed_rows(streamed, data, selector, rtol):
    make = partial(KernelRegression if selector == "cv" else KernelDensity, selector, backend="numpy")
    X, y = data[0][:, 0], data[1] if selector == "cv" else None
    expected = make().fit(X, y).bandwidth_

    assert_allclose(streamed(make(), X, y).bandwidth_, expected, rtol=rtol)


def test_batches_and_slabs_serve_estimators_that_hold_their_rows(backend, engine, monkeypatch, data, rng):
    X, labels, queries = data[0][:40], np.array(["a", "bb"])[(data[1][:40] > 50).astype(int)], rng.normal(size=(50, 2))
    models = [
        gpukde.KernelClassifier(0.5, backend=backend).fit(X, labels),
        gpukde.KNeighborsClassifier(3, backend=backend).fit(X, labels),
        gpukde.KernelQuantileRegression(0.5, quantile=[0.2, 0.8], backend=backend).fit(X, data[1][:40]),
    ]
    expected = [(model.predict(queries), model.predict_grid([2, 30])) for model in models]
    shrink_memory(monkeypatch, engine, 10, 3)

    for model, (predictions, grid) in zip(models, expected, strict=True):
        slabbed = model.predict_grid([2, 30])
        assert_array_equal(model.predict(queries), predictions)
        assert_array_equal(slabbed.values, grid.values)
        assert_array_equal(np.concatenate(slabbed.axes), np.concatenate(grid.axes))


def test_a_streamed_classifier_equals_that_in_memory(backend, streamed, data):
    X, labels, weights = data[0], np.digitize(data[1], [49.5, 50.5]), data[2]
    make = partial(gpukde.KernelClassifier, 0.4, loss=[[0, 1, 1], [5, 0, 5], [1, 1, 0]])
    whole = make(backend="numpy").fit(X, labels, weights)
    expected = whole.predict_proba(X[:20]), whole.cv_scores([0.3])
    model = streamed(make(backend=backend), X, labels, weights)

    assert_close(model.predict_proba(X[:20]), expected[0])
    assert_close(model.cv_scores([0.3]), expected[1])


def test_the_bare_sum_streams_its_points_and_queries(backend, engine, monkeypatch, data):
    X, values = data[0], data[2]
    shrink_memory(monkeypatch, engine, 40, 4)
    found = gpukde.kernel_sum(X[:100], X, values, bandwidth=0.4, backend=backend)

    assert_allclose(found, np.exp(oracle.log_weights(X[:100], X, 0.4)) @ values, rtol=1e-5)


def test_empty_windows_of_all_batches_are_counted_in_one_warning(backend, streamed, data):
    model = streamed(KernelRegression(1.0, kernel="epanechnikov", backend=backend), *data)
    with pytest.warns(gpukde.EmptyWindowWarning, match="100 of 200 queries") as caught:
        model.predict(np.tile([[0.0, 0.0], [50.0, 0.0]], (100, 1)))

    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_an_array_too_large_for_the_gpu_is_copied_on_the_host(backend, engine, monkeypatch, data):
    X, expected = data[0], np.exp(oracle.log_density(data[0][:5], data[0], 0.4))
    shrink_memory(monkeypatch, engine, 60, 2)
    model, queries = KernelDensity(0.4, backend=backend).fit(X), X[:5].copy()
    X[:] = 0

    assert not model.model_.plan.rows.resident
    assert_allclose(model.pdf(queries), expected, rtol=1e-5)
    assert_allclose(pickle.loads(pickle.dumps(model)).pdf(queries), expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_memory_map_is_used_in_place(tmp_path, monkeypatch, rng, dtype):
    X = mapped(tmp_path, rng.standard_normal((1_700_000, 2), dtype))
    monkeypatch.setattr(sizes, "CHUNK_BYTES", 2**24)
    tracemalloc.start()
    model = KernelDensity(0.3, backend="numpy").fit(X)
    kept = tracemalloc.get_traced_memory()[0]
    grid = model.pdf_grid(32)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert kept < X.nbytes / 4
    assert peak < 16 * len(X)
    assert_allclose(grid.values[0, 0], np.exp(oracle.log_density(nodes_of(grid)[:1], X, 0.3)), rtol=1e-5)


def test_everything_works_on_a_memory_map_that_fits(backend, tmp_path, monkeypatch, data):
    def results(X):
        density = KernelDensity(0.4, backend=backend).fit(X)
        regression = KernelRegression(0.4, backend=backend).fit(X, data[1])
        others = gpukde.KNeighborsRegressor(backend=backend).fit(X, data[1]), gpukde.ECDF(backend=backend).fit(X)
        draws, errors = density.sample(4, random_state=0), regression.predict(X[:3], return_std=True)[1]
        return np.r_[density.cdf(X[:3]), draws.ravel(), errors, others[0].predict(X[:3]), others[1].cdf(X[:3])]

    expected = results(data[0][:, 0])
    monkeypatch.setattr(sizes, "SMALL_BYTES", 0)

    assert_close(results(mapped(tmp_path, data[0][:, 0])), expected)


def test_what_needs_all_the_rows_is_refused_by_name(backend, streamed, engine, monkeypatch, data):
    density = streamed(KernelDensity(0.4, backend=backend), data[0])
    monkeypatch.setattr(engine, "free_memory", lambda: 1000)

    with pytest.raises(ValueError, match=r"KernelDensity\.sample needs all the rows"):
        density.sample()
    with pytest.raises(ValueError, match="KNeighborsRegressor needs all the rows"):
        gpukde.KNeighborsRegressor(backend=backend).fit(*data[:2])


@pytest.mark.parametrize(
    ("table", "place", "value", "message"),
    [
        (0, ([170, 230], 1), np.nan, "X contains NaN, first in column 1, row 170"),
        (1, 200, np.inf, "y contains infinity, first in row 200"),
        (2, 239, -1, "sample_weight has negative entries"),
        (2, slice(None), 0, "sample_weight is all zero"),
    ],
)
def test_a_fault_in_any_chunk_is_found_at_fit(backend, streamed, data, table, place, value, message):
    data[table][place] = value
    with pytest.raises(ValueError, match=message):
        streamed(KernelRegression(0.4, backend=backend), *data)


@pytest.mark.parametrize("dtype", ["f4", ">f8", "i2", "?"])
def test_fetch_gives_float64_whatever_the_layout(engine, rng, dtype):
    array = rng.integers(0, 3, (1_300_001, 3)).astype(dtype)[:, ::2]

    assert_array_equal(engine.to_host(engine.fetch(array)()), array.astype(np.float64), strict=True)


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_data_and_a_grid_beyond_the_pool_limit(tmp_path, rng):
    X = mapped(tmp_path, rng.standard_normal((20_000_000, 2), np.float32))
    expected = KernelDensity(0.05, backend="cuda").fit(np.array(X)).pdf_grid(2048)
    pool = gpukde.backends.get_backend("cuda").xp.get_default_memory_pool()
    pool.free_all_blocks()
    limit = pool.get_limit()
    pool.set_limit(pool.total_bytes() + 2**28)
    try:
        found = KernelDensity(0.05, backend="cuda").fit(X).pdf_grid(expected.axes)
    finally:
        pool.set_limit(limit)

    assert_allclose(found.values, expected.values, rtol=2e-5, atol=1e-299)
