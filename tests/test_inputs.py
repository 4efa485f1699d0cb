"""Bad input gets an error that names the argument, and ordinary input of any kind gives the same answer."""

import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpukde.backends
from gpukde import KernelDensity, KernelRegression, Minkowski, Nearest, kernel_sum

X = np.array([[0.0, 1.0], [1.0, 3.0], [2.0, 2.0], [4.0, 0.0]])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(
            ({"bandwidth": h}, "bandwidth")
            for h in (
                0,
                -1,
                np.nan,
                np.inf,
                [1, 2, 3],
                [[1, 2], [2, 1]],
                [[1, 0.5], [0, 1]],
                "scot",
                None,
                True,
                Nearest(2),
            )
        ),
        ({"kernel": "tophat"}, "kernel must be one of"),
        ({"metric": "cosine"}, "metric must be"),
        ({"bandwidth_form": "round"}, "bandwidth_form"),
        ({"rtol": 1e-13}, "rtol"),
        ({"rtol": "tight"}, "rtol"),
        ({"backend": "gpu"}, "backend must be one of"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        KernelDensity(**{"bandwidth": 1.0, **settings}).fit(X)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            (pd.DataFrame({"east": [1, 2], "north": [3, None]}), [1, 2]),
            "X contains NaN, first in column 'north', row 1",
        ),
        ((np.append(np.zeros(9000), np.inf), np.zeros(9001)), "X contains infinity, first in row 9000"),
        ((np.ma.masked_equal([1, 2, -999], -999), [1, 2, 3]), "X contains NaN"),
        (([1], pd.to_datetime(["2020-01-01"])), "y holds dates"),
        ((pd.DataFrame({"day": pd.to_datetime(["2020-01-01", None])}), [1, 2]), "NaN, first in column 'day', row 1"),
        ((pd.DataFrame({"age": [1, 2], "sex": ["f", None]}), [1, 2]), "NaN, first in column 'sex', row 1"),
        ((np.array([["1", "f"]]), [1]), "X must hold numbers only"),
        (([1], ["high"]), "y must hold numbers"),
        ((np.zeros((2, 2, 2)), [1, 2]), "X must be 1-D or 2-D"),
        ((X, [1, 2, np.nan, 4]), "y contains NaN"),
        ((X, [1, 2, 3]), "y has 3 rows but X has 4"),
        ((X, X, [1, 1, -1, 1]), "sample_weight has negative"),
        ((X, X, [0, 0, 0, 0]), "sample_weight is all zero"),
        ((X, X, [1, 1]), "sample_weight must have one entry for each"),
    ],
)
def test_bad_data_is_named(backend, arguments, message):
    with pytest.raises(ValueError, match=message):
        KernelRegression(1.0, backend=backend).fit(*arguments)


def test_a_grid_of_very_many_axes_is_refused():
    with pytest.raises(ValueError, match="at most 30 axes"):
        KernelDensity(1.0).fit(np.eye(1100)).pdf_grid()


def test_bad_queries_and_grids_are_named():
    model = KernelDensity(1.0).fit(X)
    for call, message in [
        (lambda: model.pdf([1.0, 2.0]), "Reshape your data"),
        (lambda: model.pdf([[1.0, 2.0, 3.0]]), "X has 3 features"),
        (lambda: model.pdf([[1.0, np.nan]]), "NaN"),
        (lambda: model.pdf_grid([[0, 1], [1, 0]]), "axis 1 is not a finite, strictly increasing"),
        (lambda: model.pdf_grid([[0, 1]]), "list of 2 increasing axes"),
        (lambda: model.pdf_grid(1), "at least 2 nodes"),
        (lambda: model.cv_scores([1.0], "aic"), "criterion"),
        (lambda: kernel_sum([1.0], X, bandwidth=1), "queries has 1 columns"),
        (lambda: Minkowski(0.5), "1 <= p"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("nodes", [10**6, 10**12])
def test_a_grid_too_large_for_memory_is_refused_at_once(nodes):
    model, started = KernelDensity(1.0).fit(X), time.process_time()
    with pytest.raises(ValueError, match=r"grid has .* nodes.* Use fewer nodes"):
        model.pdf_grid(nodes)
    assert time.process_time() - started < 2


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        pd.DataFrame,
        np.uint8,
        np.float16,
        lambda x: x.astype(">f8"),
        lambda x: x[::-1],
    ],
)
def test_any_form_of_a_table_gives_the_same_answer(backend, convert):
    model = KernelDensity(1.5, backend=backend)

    assert_allclose(model.fit(convert(X)).pdf(X), model.fit(X).pdf(X), rtol=1e-6)


def test_no_queries_give_no_answers(backend):
    assert KernelRegression(1.0, backend=backend).fit(X, X).predict(X[:0]).shape == (0, 2)


def test_inputs_are_never_written_and_later_changes_do_not_reach_the_model(backend):
    arrays = X.copy(), X[:, 0].copy(), np.arange(1.0, 5)
    model = KernelRegression(1.0, backend=backend).fit(*arrays)
    before = model.predict(X)
    assert_array_equal(np.column_stack(arrays), np.column_stack([X, X[:, 0], np.arange(1, 5)]))
    for array in arrays:
        array[0] += 9

    assert_array_equal(model.predict(X), before)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
@pytest.mark.parametrize("path", ["tiles", "linear"])
def test_the_units_do_not_matter(backend, take_path, rng, unit, path):
    take_path(path)
    x, y = rng.normal(size=(300, 2)), rng.normal(size=300)
    scaled = KernelRegression(0.5 * unit, backend=backend).fit(x * unit, y * unit, np.full(300, unit)).predict(x * unit)

    assert_allclose(scaled / unit, KernelRegression(0.5, backend=backend).fit(x, y).predict(x), atol=1e-5)


def test_the_environment_says_what_auto_means(monkeypatch):
    monkeypatch.setattr(gpukde.backends, "cuda_problem", lambda: "CuPy is not installed")
    monkeypatch.setenv("GPUKDE_BACKEND", "numpy")
    assert KernelDensity(1.0).fit(X).backend_ == "numpy"
    monkeypatch.setenv("GPUKDE_BACKEND", "cuda")
    with pytest.raises(RuntimeError, match=r"GPUKDE_BACKEND='cuda' needs a usable GPU: CuPy is not installed. Install"):
        KernelDensity(1.0).fit(X)


def test_auto_warns_once_of_a_gpu_that_it_cannot_use(monkeypatch, tmp_path):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 8.9\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("GPUKDE_BACKEND", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(gpukde.backends, "cuda_problem", lambda: f"of a fault in {tmp_path}")
    with pytest.warns(UserWarning, match="A GPU is present") as caught:
        assert [KernelDensity(1.0).fit(X).backend_ for _ in range(2)] == ["numpy"] * 2
    assert len(caught) == 1


def test_importing_does_not_touch_cuda():
    script = "import sys; from gpukde import *; print([m for m in sys.modules if m.startswith('cupy')])"

    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.strip()
        == "[]"
    )
