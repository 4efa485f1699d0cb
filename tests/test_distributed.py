"""Dask arrays on a real cluster of worker processes give the answers of one process."""

import time
from contextlib import ExitStack
from functools import partial

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpukde
from gpukde import KernelDensity, KernelRegression
from gpukde.rows import survey
from gpukde.sums.forcing import forced
from tests import oracle

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

UNEVEN = (130, 0, 1, 69, 0, 100)
assert_close = partial(assert_allclose, rtol=2e-5, atol=2e-5)


@pytest.fixture(scope="module")
def cluster():
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=2, **options) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster) as client:
        yield client


@pytest.fixture
def data(rng):
    X, weights = rng.normal(size=(300, 2)), rng.uniform(0.1, 3, 300) * (rng.random(300) > 0.1)
    weights[130] = 0
    return X, np.sin(2 * X) + 0.3 * rng.normal(size=(300, 2)), weights


def spread_out(X, y, weights):
    """Each array has blocks of its own, and X's are uneven, empty in places, and split across the columns."""
    return da.from_array(X, (UNEVEN, 1)), da.from_array(y, 77), da.from_array(weights, 200)


@pytest.fixture
def force():
    with ExitStack() as stack:
        yield lambda path: stack.enter_context(forced("numpy", path))


def test_the_cluster_listens_on_loopback_only(client):
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [socket for process in family for socket in process.net_connections() if socket.status == "LISTEN"]

    assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}


@pytest.mark.parametrize("lattice", [False, True])
def test_density_matches_the_formula_into_the_far_tails(client, data, force, paths, rng, lattice):
    if lattice:
        force("lattice")
    (X, _, weights), queries = data, np.vstack([rng.normal(size=(40, 2)), [[8, 0], [-500, 90]]])
    blocks, _, block_weights = spread_out(*data)
    model = KernelDensity(0.4, backend="numpy").fit(blocks, sample_weight=block_weights)
    expected = partial(oracle.log_density, points=X, h=0.4, weights=weights)
    lazy = model.score_samples(da.from_array(queries, ((30, 0, 12), 2)))
    grid = model.pdf_grid([[-12, 0, 3], [0, 9]])

    assert isinstance(lazy, da.Array)
    assert_allclose(lazy.compute(), expected(queries), rtol=1e-12, atol=1e-5)
    assert_allclose(model.pdf(queries), np.exp(expected(queries)), rtol=1e-5)
    assert_allclose(grid.values.ravel(), np.exp(expected([[a, b] for a in (-12, 0, 3) for b in (0, 9)])), rtol=1e-5)
    assert ("spread" in paths()) == lattice
    whole = KernelDensity(0.4, backend="numpy").fit(X, sample_weight=weights)
    assert_allclose(*(each.pdf_grid(grid.axes, average=True).values for each in (model, whole)), atol=1e-7)
    single = KernelDensity(0.4, backend="numpy").fit(X, sample_weight=weights)
    for criterion in ("lscv", "mlcv"):
        assert_allclose(model.cv_scores([0.3], criterion), single.cv_scores([0.3], criterion), rtol=1e-5)


@pytest.mark.parametrize(("degree", "lattice"), [(0, False), (0, True), (1, True)])
def test_regression_on_persisted_arrays_matches_one_process(client, data, force, rng, degree, lattice):
    queries = np.vstack([rng.normal(size=(20, 2)), [[6, 1]]])

    def results(model, at):
        return model.predict(at), model.gradient(at), model.loo_predict(), model.cv_scores([0.5])

    expected = results(KernelRegression(0.5, degree=degree, backend="numpy").fit(*data), queries)
    if lattice:
        force("lattice")
    model = KernelRegression(0.5, degree=degree, backend="numpy").fit(*client.persist(spread_out(*data)))
    found = results(model, da.from_array(queries, (15, 2)))

    assert [type(result) for result in found] == [da.Array] * 3 + [np.ndarray]
    for actual, wanted in zip(found, expected, strict=True):
        assert actual.shape == wanted.shape
        assert_close(np.asarray(actual), wanted)


@pytest.mark.parametrize("lattice", [False, True])
def test_tasks_take_their_arrays_to_the_backend_and_back(backend, data, take_path, lattice):
    (X, y, weights), axes = data, [[-9, 0], [0, 1]]
    single = KernelRegression(0.5, backend="numpy").fit(*data)
    expected = single.predict(X * 2), single.loo_predict(), single.predict_grid(axes).values, single.cv_scores([0.5])
    take_path("lattice" if lattice else "tiles")
    with dask.config.set(scheduler="synchronous"):
        model = KernelRegression(0.5, backend=backend).fit(da.from_array(X, (150, 2)), y, weights)
        lazy = model.predict(da.from_array(X * 2, (200, 2))), model.loo_predict()
        found = *dask.compute(*lazy), model.predict_grid(axes).values, model.cv_scores([0.5])

    assert model.backend_ == backend
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("selector", ["scott", "plugin", "cv"])
def test_selectors_match_one_process(client, data, selector):
    make = partial(KernelRegression if selector == "cv" else KernelDensity, selector, backend="numpy")
    x, y = data[0][:, 0], data[1][:, 0]

    assert_allclose(make().fit(da.from_array(x, 150), y).bandwidth_, make().fit(x, y).bandwidth_, rtol=1e-3)


def test_dask_queries_are_not_touched_until_computed(client, data):
    def unreadable(block):
        raise OSError("read")

    queries = da.zeros((10, 2), chunks=(5, 2)).map_blocks(unreadable, meta=np.empty((0, 2)))
    for X in (data[0], da.from_array(data[0], (150, 2))):
        lazy = KernelDensity(0.4, backend="numpy").fit(X).pdf(queries)
        assert lazy.chunks == ((5, 5),)
        with pytest.raises(OSError, match="read"):
            lazy.compute()


def test_models_in_memory_take_dask_queries_as_they_were_when_asked(client, data):
    X, labels = data[0], np.array(["a", "bb"])[(data[1][:, 0] > 0).astype(int)]
    model, queries = gpukde.KNeighborsClassifier(3, backend="numpy").fit(X, labels), da.from_array(X, (UNEVEN, 2))
    expected = model.predict(X), *model.kneighbors(X)
    lazy = model.predict(queries), *model.kneighbors(queries)
    model.fit(X[::-1], labels)

    for actual, wanted in zip(lazy, expected, strict=True):
        assert_array_equal(actual.compute(), wanted, strict=True)


def test_the_client_gets_only_a_share_of_the_rows(client, monkeypatch):
    monkeypatch.setattr(survey, "SHARE_ROWS", 500)
    X = da.random.default_rng(0).normal(size=(20_000, 1), chunks=(3000, 1))
    # A mask leaves the blocks' sizes unknown.
    X = X[X[:, 0] > -1]
    model, whole = KernelDensity("scott", backend="numpy").fit(X), X.compute()

    assert len(model.model_.plan.rows.share) < 520
    assert_allclose(model.bandwidth_, whole.std(ddof=1) * len(whole) ** -0.2)


def test_what_cannot_work_on_dask_says_so(client, data):
    X, y, _ = spread_out(*data)
    with pytest.raises(ValueError, match="KernelQuantileRegression needs all the rows in one place"):
        gpukde.KernelQuantileRegression(0.5, backend="numpy").fit(X, y[:, 0])
    with pytest.raises(ValueError, match=r"without Nearest\(k\)"):
        KernelRegression(gpukde.Nearest(5), backend="numpy").fit(X, y)
    with pytest.raises(ValueError, match=r"KernelRegression\.predict\(return_std=True\) needs all the rows"):
        KernelRegression(0.5, backend="numpy").fit(X, y).predict(X, return_std=True)
    with pytest.raises(ValueError, match="X contains NaN, first in column 0, row 131"):
        KernelDensity(0.5, backend="numpy").fit(da.where(da.arange(300)[:, None] > 130, np.nan, X))


def test_a_worker_stopped_midway_changes_nothing(cluster, client, data):
    X = data[0]
    blocks = da.from_array(X, (30, 2)).map_blocks(lambda block: time.sleep(0.1) or block, meta=np.empty((0, 2)))
    lazy = KernelDensity(0.4, backend="numpy").fit(blocks).score_samples(da.from_array(X[:40] * 5, (20, 2)))
    future, victim = client.compute(lazy), next(iter(cluster.workers.values()))
    while not client.has_what().get(victim.worker_address):
        time.sleep(0.01)
    assert not future.done()
    stopped = psutil.Process(victim.pid)
    stopped.kill()

    assert_allclose(future.result(), oracle.log_density(X[:40] * 5, X, 0.4), rtol=1e-12, atol=1e-5)
    assert not stopped.is_running()
