"""The estimators among scikit-learn's tools, other array libraries, threads and pickles."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

import gpukde
import gpukde.backends
from gpukde.backends.cuda import structs
from tests.conftest import HAS_GPU

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
TABLE_ESTIMATORS = [
    gpukde.KernelDensity(0.7),
    gpukde.KernelRegression(0.7),
    gpukde.KernelRegression(2.0, degree=1),
    gpukde.KernelQuantileRegression(0.7),
    gpukde.KernelClassifier(0.7),
    gpukde.KNeighborsRegressor(),
    gpukde.KNeighborsClassifier(),
]
each_estimator = pytest.mark.parametrize("estimator", TABLE_ESTIMATORS, ids=repr)


def answer(model, X):
    name = next(name for name in ("pdf", "predict_proba", "predict") if hasattr(model, name))
    return getattr(model, name)(X)


@pytest.fixture
def table(rng):
    X = rng.normal(size=(120, 2))
    return X, (X[:, 0] + rng.normal(size=120) > 0).astype(float)


@each_estimator
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learns_checks_pass(estimator):
    estimator = clone(estimator).set_params(backend="numpy")
    results = check_estimator(estimator, on_fail=None)
    # A 1-D X is one column here. Weights are relative, so a weight of two cannot count as two rows.
    counts_rows = hasattr(estimator, "n_neighbors") or getattr(estimator, "degree", 0)
    by_design = {"check_fit1d"} | ({"check_sample_weight_equivalence_on_dense_data"} if counts_rows else set())

    assert {result["check_name"] for result in results if result["status"] == "failed"} == by_design
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.parametrize("kind", [gpukde.KernelRegression, gpukde.KernelQuantileRegression])
def test_a_score_over_empty_windows_is_nan(kind):
    with pytest.warns(gpukde.EmptyWindowWarning):
        assert np.isnan(kind(1.0, kernel="epanechnikov").fit([0, 1], [0, 1]).score([0, 5], [0, 1]))


def test_a_parallel_grid_search_over_a_pipeline_finds_the_bandwidth(rng):
    X = rng.random((300, 1)) * 1000
    y = np.sin(X[:, 0] / 100) + rng.normal(0, 0.3, 300)
    pipeline = make_pipeline(StandardScaler(), gpukde.KernelRegression(backend="numpy"))
    search = GridSearchCV(pipeline, {"kernelregression__bandwidth": [0.001, 0.1, 10]}, cv=3, n_jobs=2).fit(X, y)

    assert search.best_params_ == {"kernelregression__bandwidth": 0.1}


@each_estimator
def test_a_pickled_model_loads_where_there_is_no_gpu(backend, monkeypatch, table, estimator):
    model = clone(estimator).set_params(backend=backend).fit(*table)
    expected, stored = answer(model, table[0]), pickle.dumps(model)
    assert pickle.loads(stored).backend_ == backend
    monkeypatch.setattr(gpukde.backends, "cuda_problem", lambda: "CuPy is not installed")
    loaded = pickle.loads(stored)

    assert b"cupy" not in stored and b"harness" not in stored
    assert loaded.backend_ == "numpy"
    assert_allclose(answer(loaded, table[0]), expected, atol=1e-5)


@each_estimator
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_data_frames_serve_as_tables(table, estimator, library):
    X, y = table
    frame = pytest.importorskip(library).DataFrame({"east": X[:, 0], "north": X[:, 1], "y": y})
    model = clone(estimator).fit(frame[["east", "north"]], frame["y"])

    assert list(model.feature_names_in_) == ["east", "north"]
    assert_allclose(answer(model, frame[["east", "north"]]), answer(clone(estimator).fit(X, y), X), atol=1e-9)
    with pytest.raises(ValueError, match="feature names"):
        answer(model, frame[["north", "east"]])


def test_a_grid_becomes_a_labelled_xarray(backend, table):
    frame = pd.DataFrame(table[0], columns=["east", "north"])
    model = gpukde.KernelDensity(0.5, backend=backend).fit(frame)
    array = model.pdf_grid([[0, 1, 2], [-1, 1]]).to_xarray()

    assert array.dims == ("east", "north")
    assert_allclose(array.sel(east=2, north=-1), model.pdf(pd.DataFrame({"east": [2], "north": [-1]}))[0], rtol=1e-6)


@each_estimator
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_score_takes_device_arrays(backend, engine, rng, table, estimator):
    arrays = (*table, rng.uniform(size=120))
    on_device = [engine.xp.asarray(array) for array in arrays]
    expected = clone(estimator).set_params(backend="numpy").fit(*arrays).score(*arrays)

    assert clone(estimator).set_params(backend=backend).fit(*on_device).score(*on_device) == pytest.approx(expected)


@each_estimator
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_device_arrays_stay_on_the_device(backend, engine, monkeypatch, rng, estimator):
    X = rng.normal(size=(200_000 if HAS_GPU else 2500, 2))
    y = (X[:, 0] > 0).astype(float)
    on_device = [engine.xp.asarray(array) for array in (X, y, X[:50])]
    sizes, to_host = [0], engine.device.to_host
    with monkeypatch.context() as patch:
        patch.setattr(engine.device, "to_host", lambda array: sizes.append(array.size) or to_host(array))
        found = answer(clone(estimator).set_params(backend=backend).fit(*on_device[:2]), on_device[2])

    assert isinstance(found, engine.xp.ndarray)
    assert max(sizes) < X.size
    assert_allclose(
        engine.to_host(found), answer(clone(estimator).set_params(backend="numpy").fit(X, y), X[:50]), atol=2e-5
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_pytorch_tensors_come_back_as_tensors(backend, table, device):
    torch = pytest.importorskip("torch")
    X, y = (torch.tensor(array, device=device, dtype=torch.float32, requires_grad=True) for array in table)
    found = gpukde.KernelRegression(0.5, backend=backend).fit(X, y).predict(X)

    assert (found.device.type, found.dtype) == (device, torch.float64)
    assert_allclose(found.cpu(), gpukde.KernelRegression(0.5).fit(*table).predict(table[0]), atol=1e-5)


@needs_gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_an_array_still_being_written_on_another_stream_is_read_whole(table, library):
    module, X = pytest.importorskip(library), table[0]
    stream = module.cuda.Stream(non_blocking=True) if library == "cupy" else module.cuda.stream(module.cuda.Stream())
    place = {} if library == "cupy" else {"device": "cuda"}
    with stream:
        late, busy = module.zeros((120, 2), dtype=module.float64, **place), module.ones((6000, 6000), **place)
        values = module.asarray(X, **place)
        for _ in range(5):
            busy = busy @ busy * 0
        late += values + busy[0, 0]
        found = gpukde.KernelDensity(0.5).fit(late).pdf(late).tolist()

    assert_allclose(found, gpukde.KernelDensity(0.5, backend="numpy").fit(X).pdf(X), rtol=1e-5)


@pytest.mark.parametrize("path", ["tiles", "linear"])
def test_threads_can_share_a_fitted_model(backend, take_path, rng, path):
    take_path(path)
    X, y = rng.normal(size=(400, 2)), rng.normal(size=400)
    jobs = [lambda model, h=h: model.cv_scores([h]) for h in (0.9, 0.3, 0.5)] + [lambda model: model.predict(X)]
    expected = [job(gpukde.KernelRegression(0.4, backend=backend).fit(X, y)) for job in jobs]
    shared = gpukde.KernelRegression(0.4, backend=backend).fit(X, y)
    with ThreadPoolExecutor(4) as pool:
        for found, wanted in zip(pool.map(lambda job: job(shared), jobs * 3), expected * 3, strict=True):
            assert_allclose(found, wanted, atol=1e-5)


@needs_gpu
def test_a_thousand_fits_leak_no_device_memory(rng):
    cupy = pytest.importorskip("cupy")
    X, used = cupy.asarray(rng.normal(size=(60_000, 2))), []
    gc.collect()
    gc.disable()
    try:
        for index in range(1000):
            kernel = ["gaussian", "epanechnikov"][index % 2]
            gpukde.KernelRegression(0.2 + index / 1e4, kernel=kernel).fit(X, X[:, 0]).predict(X)
            # The small tables that are kept for reuse are bounded in number, but not all of one size.
            structs._uploaded.cache_clear()
            used.append(cupy.get_default_memory_pool().used_bytes())
    finally:
        gc.enable()

    assert used[-1] <= used[200]
