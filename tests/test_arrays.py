"""Other libraries' arrays and frames, files that change under a model, and requests past the limits."""

import os
import pickle
import subprocess
import sys
import types

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpukde
from gpukde import KernelClassifier, KernelDensity, KernelQuantileRegression, KernelRegression
from tests.chunks import mapped, shrink_memory

FRAMES = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.table}
SUPERVISED = [
    KernelRegression(1.0),
    KernelClassifier(1.0),
    KernelQuantileRegression(1.0),
    gpukde.KNeighborsRegressor(3),
    gpukde.KNeighborsClassifier(3),
]


@pytest.fixture
def columns(rng):
    return {"a": rng.normal(size=40), "b": rng.integers(0, 9, 40)}


@pytest.mark.parametrize("library", FRAMES)
@pytest.mark.parametrize("model", SUPERVISED, ids=repr)
def test_frames_give_what_arrays_do_and_another_order_is_refused(library, model, columns):
    frame, X, y = FRAMES[library], np.column_stack(list(columns.values())), np.arange(40) % 3
    expected = model.fit(X, y).predict(X)

    model.fit(frame(columns), frame({"y": y})["y"])

    assert list(model.feature_names_in_) == ["a", "b"]
    assert_array_equal(model.predict(frame(columns)), expected)
    with pytest.raises(ValueError, match=r"in their order: \['a', 'b'\]"):
        model.predict(frame(dict(reversed(columns.items()))))


def test_numbered_columns_in_another_order_are_refused(rng):
    frame = pd.DataFrame(rng.normal(size=(40, 2)))
    model = KernelDensity(1.0).fit(frame)

    assert_array_equal(model.pdf(frame), model.pdf(frame.to_numpy()))
    with pytest.raises(ValueError, match="in their order"):
        model.pdf(frame[[1, 0]])
    with pytest.raises(ValueError, match="in their order"):
        gpukde.kernel_sum(frame[[1, 0]], frame, bandwidth=1.0)


def test_responses_in_another_order_are_not_scored(columns):
    X, y = np.arange(40.0), pd.DataFrame(columns)

    with pytest.raises(ValueError, match="y must have the columns"):
        KernelRegression(1.0).fit(X, y).score(X, y[["b", "a"]])


@pytest.mark.parametrize("library", FRAMES)
@pytest.mark.parametrize(("cell", "message"), [(None, "column 'b'"), ("red", "encode or drop column 'b'")])
def test_a_bad_column_is_named(library, cell, message):
    with pytest.raises(ValueError, match=message):
        KernelDensity(1.0, scales="linear").fit(FRAMES[library]({"a": [1.0, 2.0], "b": [cell, cell or 1]}))


@pytest.mark.parametrize("model", SUPERVISED, ids=repr)
def test_score_refuses_a_masked_response(model):
    X, y = np.arange(9.0)[:, None], np.arange(9) % 2

    with pytest.raises(ValueError, match="y has masked"):
        model.fit(X, y).score(X, np.ma.masked_equal(y, 0))


class Tensor:
    """What gpukde meets of a CPU tensor of PyTorch 2.8, whose ``__dlpack__`` cannot be asked for a device."""

    def __init__(self, values, dtype="torch.float64", requires_grad=False):
        self.values, self.dtype, self.requires_grad, self.shape = values, dtype, requires_grad, values.shape
        self.ndim = values.ndim

    def __dlpack__(self, stream=None):
        if self.requires_grad or "bfloat" in self.dtype:
            raise BufferError
        return self.values.__dlpack__()

    def __dlpack_device__(self):
        return 1, 0

    def detach(self):
        return Tensor(self.values, self.dtype)

    def float(self):
        return Tensor(self.values.astype(np.float32), "torch.float32")


@pytest.mark.parametrize("dtype", ["torch.float64", "torch.bfloat16"])
def test_old_and_narrow_tensors_are_read(backend, dtype):
    x = np.arange(20.0)

    found = KernelRegression(2.0, backend=backend).fit(Tensor(x, dtype), Tensor(x, dtype)).predict(x)

    assert_allclose(found, KernelRegression(2.0).fit(x, x).predict(x), rtol=1e-5)


@pytest.mark.parametrize("place", ["X", "y", "sample_weight", "bandwidth", "queries"])
def test_a_tensor_that_needs_a_gradient_is_refused_while_gradients_are_recorded(monkeypatch, place):
    x = np.arange(1.0, 9.0)
    given = {"X": x, "y": x, "sample_weight": x, "bandwidth": np.ones(1), "queries": x}
    given[place] = Tensor(given[place], requires_grad=True)
    monkeypatch.setattr(Tensor, "tolist", lambda self: self.values.tolist(), raising=False)

    def predict(recording):
        monkeypatch.setitem(
            sys.modules, "torch", types.SimpleNamespace(is_grad_enabled=lambda: recording, Tensor=Tensor)
        )
        model = KernelRegression(given["bandwidth"], degree=1).fit(given["X"], given["y"], given["sample_weight"])
        return model.predict(given["queries"])

    assert predict(recording=False).shape == (8,)
    with pytest.raises(ValueError, match="requires a gradient"):
        predict(recording=True)


@pytest.mark.parametrize("wide", [False, True])
def test_results_go_to_jax_only_if_it_keeps_their_digits(monkeypatch, wide):
    monkeypatch.setitem(sys.modules, "jax", types.SimpleNamespace(config=types.SimpleNamespace(jax_enable_x64=wide)))
    space = types.ModuleType("jax.numpy")
    space.from_dlpack = lambda array: Tensor(array if wide else array.astype(np.float32))
    monkeypatch.setitem(sys.modules, "jax.numpy", space)
    monkeypatch.setattr(Tensor, "__module__", "jaxlib._jax")

    found = KernelDensity(1.0).fit([0.0]).pdf(Tensor(np.array([20.0])))

    assert isinstance(found, Tensor if wide else np.ndarray)
    assert_allclose(np.from_dlpack(found), np.exp(-200) / np.sqrt(2 * np.pi))


def test_a_row_for_each_variable_is_named_as_transposed(rng):
    X = rng.normal(size=(2, 500))

    for call in (
        lambda: KernelDensity().fit(X),
        lambda: KernelDensity().fit(X.tolist()),
        lambda: KernelRegression().fit(X, X[0]),
        lambda: KernelDensity(1.0).fit(X.T).pdf(X),
    ):
        with pytest.raises(ValueError, match="transpose"):
            call()
    assert KernelDensity(1.0).fit(rng.normal(size=(30, 500))).n_features_in_ == 500


@pytest.mark.parametrize("change", ["rewrite", "another map", "truncate"])
def test_a_memory_map_that_changed_is_refused(monkeypatch, engine, backend, tmp_path, rng, change):
    shrink_memory(monkeypatch, engine, 100, 2)
    X = mapped(tmp_path, rng.normal(size=(600, 2)))
    model, before = KernelDensity(0.5, backend=backend).fit(X), os.stat(X.filename)
    if change == "rewrite":
        np.save(X.filename, np.array(X) + (np.arange(600) == 1)[:, None])
        os.utime(X.filename, ns=(before.st_atime_ns, before.st_mtime_ns + 10**6))
    elif change == "another map":
        np.load(X.filename, mmap_mode="r+")[:] += 1
        os.utime(X.filename, ns=(before.st_atime_ns, before.st_mtime_ns))
    else:
        os.truncate(X.filename, 200)

    for use in (lambda: model.pdf([[0.0, 0.0]]), lambda: pickle.dumps(model)):
        with pytest.raises(ValueError, match="has changed since fit"):
            use()


def test_a_memory_map_outlives_its_files_name(monkeypatch, engine, backend, tmp_path, rng):
    shrink_memory(monkeypatch, engine, 100, 2)
    X = mapped(tmp_path, rng.normal(size=(600, 2)))
    model = KernelDensity(0.5, backend=backend).fit(X)
    before = model.pdf([[0.0, 0.0]])

    os.remove(X.filename)

    assert_allclose(model.pdf([[0.0, 0.0]]), before)


X2 = np.random.default_rng(0).normal(size=(20_000, 2))
TOO_MUCH = {
    "nodes": lambda: KernelDensity(1.0).fit(X2).pdf_grid(2**15),
    "quantile has": lambda: KernelQuantileRegression(quantile=np.linspace(0.1, 0.9, 10**6)).fit(X2, X2[:, 0]),
    "10,000 classes": lambda: KernelClassifier().fit(X2, np.arange(20_000) // 2),
    "n_samples": lambda: KernelDensity(1.0).fit(X2).sample(10**12),
}


@pytest.mark.parametrize("case", TOO_MUCH)
def test_a_request_past_the_limits_is_refused(case):
    with pytest.raises(ValueError, match=case):
        TOO_MUCH[case]()


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems do not enforce these caps.")
@pytest.mark.parametrize("cap", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_a_cap_on_the_process_counts_as_the_end_of_memory(cap):
    program = f"""
import resource, psutil, pytest, gpukde
model = gpukde.KernelDensity(1.0, backend="numpy").fit([[0.0, 0.0], [1.0, 1.0]])
resource.setrlimit(resource.{cap}, (psutil.Process().memory_info().vms + 2**29,) * 2)
pytest.raises(ValueError, model.pdf_grid, 2**14).match("GiB are free")
pytest.raises(ValueError, model.sample, 10**8).match("GiB are free")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)

    assert done.returncode == 0, done.stderr
