"""Feature against feature: rows × geometry × estimator × path, each at points, on a grid and leaving out.

Every cell equals the dense formula, or is refused as `gpukde.geometry.refusals` lists.
"""

import itertools
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

import gpukde
from gpukde.curves import L2
from gpukde.geometry.refusals import REFUSALS, WORDS
from tests import oracle

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

N, K, LEVEL = 150, 12, 0.3
WIDTHS, MATRIX = [0.2, 0.3], [[0.04, 0.036], [0.036, 0.09]]
PERIODS, BOUNDS = [0.8, None], [(0, 1), (0, None)]
GEOMETRIES = {
    "plain": {"bandwidth": WIDTHS},
    "compact": {"bandwidth": [0.7, 0.9], "kernel": "biweight", "metric": "manhattan"},
    "matrix": {"bandwidth": MATRIX},
    "periods": {"bandwidth": WIDTHS, "periods": PERIODS},
    "compact periods": {"bandwidth": [0.9, 0.7], "kernel": "epanechnikov", "periods": PERIODS},
    "matrix periods": {"bandwidth": MATRIX, "periods": PERIODS},
    "bounds": {"bandwidth": WIDTHS, "bounds": BOUNDS},
    "matrix bounds": {"bandwidth": MATRIX, "bounds": BOUNDS},
    "matrix chebyshev both": {"bandwidth": MATRIX, "metric": "chebyshev", "bounds": [None, (0, 1)], "periods": PERIODS},
    "nearest": {"bandwidth": gpukde.Nearest(K)},
    "nearest periods": {"bandwidth": gpukde.Nearest(K), "periods": PERIODS},
    "curves": {"bandwidth": 0.2, "metric": L2()},
    "callable": {"bandwidth": 0.2, "metric": lambda a, b: cdist(*(np.from_dlpack(x, device="cpu") for x in (a, b)))},
}
ESTIMATORS = {
    "density": gpukde.KernelDensity,
    "mean": gpukde.KernelRegression,
    "plane": lambda **settings: gpukde.KernelRegression(degree=1, **settings),
    "classes": gpukde.KernelClassifier,
    "quantile": lambda **settings: gpukde.KernelQuantileRegression(quantile=LEVEL, **settings),
}


class Data(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray


def offsets_of_images(settings, queries, X):
    """(images, m, n, d): from each image of each query to each row."""
    maps = []
    for k in range(2):
        (low, high), period = (
            settings.get("bounds", [None] * 2)[k] or (None, None),
            settings.get("periods", [None] * 2)[k],
        )
        repeat = period or (None if high is None else 2 * (high - low))
        shifts = [0] if repeat is None else repeat * np.arange(-7, 8)
        maps.append([(1, s) for s in shifts] + [(-1, 2 * low + s) for s in shifts if low is not None])
    return np.stack([X - (queries * [a, b] + [s, t])[:, None] for (a, s), (b, t) in itertools.product(*maps)])


def log_weights(name, settings, queries, data, leave_out):
    """Return the (images, m, n) log weights, and the offsets."""
    offsets, h = offsets_of_images(settings, queries, data.X), settings["bandwidth"]
    if name == "nearest":
        apart = np.where(np.eye(len(queries), N) * leave_out + (data.weights == 0), np.inf, oracle.norm(offsets[0], 2))
        scaled, h = offsets / np.sort(apart, axis=1)[:, K - 1 : K + 1].mean(axis=1)[:, None, None], 1.0
    else:
        # The trapezoid rule gives each of two points the weight of a half.
        scaled = offsets * (math.sqrt(0.5) if name == "curves" else 1)
    p = {"manhattan": 1, "chebyshev": math.inf}.get(str(settings.get("metric")), 2)
    logs = oracle.log_weights([[0, 0]], scaled.reshape(-1, 2), h, settings.get("kernel", "gaussian"), p)
    with np.errstate(divide="ignore"):
        return (
            logs.reshape(offsets.shape[:3]) + np.log(data.weights * (1 - np.eye(len(queries), N) * leave_out)),
            offsets,
            p,
        )


def expected(estimator, name, queries, data, leave_out=False):
    settings, y = GEOMETRIES[name], data.y
    logs, offsets, p = log_weights(name, settings, queries, data, leave_out)
    if estimator == "density":
        h, others = np.asarray(settings["bandwidth"]), data.weights.sum() - data.weights[: len(queries)] * leave_out
        volume = math.sqrt(np.linalg.det(h)) if h.ndim == 2 else h.prod()
        inside = [
            (low <= x) & (x <= (high or np.inf))
            for x, (low, high) in zip(
                queries.T, (b or (-np.inf, None) for b in settings.get("bounds", [None] * 2)), strict=True
            )
        ]
        return (
            np.exp(logsumexp(logs, axis=(0, 2)) - oracle.log_mass(settings.get("kernel", "gaussian"), 2, p))
            / others
            / volume
            * np.all(inside, axis=0)
        )
    weights = np.exp(logs)
    shares = weights.sum(axis=0) / weights.sum(axis=(0, 2))[:, None]
    if estimator == "plane":
        design = np.concatenate([np.ones((*logs.shape, 1)), offsets], axis=-1)
        moments = np.einsum("imn,imnj,imnk->mjk", weights, design, design)
        return np.linalg.solve(moments, np.einsum("imn,imnj,n->mj", weights, design, y)[..., None])[:, 0, 0]
    if estimator == "quantile":
        return np.sort(y)[(shares[:, np.argsort(y)].cumsum(axis=1) >= LEVEL).argmax(axis=1)]
    return shares @ (y > 0 if estimator == "classes" else y)


def left_out_score(estimator, estimates, data):
    errors = (data.y > 0 if estimator == "classes" else data.y) - estimates
    losses = {
        "density": lambda: np.log(estimates),
        "classes": lambda: 2 * errors**2,
        "quantile": lambda: errors * (LEVEL - (errors < 0)),
    }
    return np.average(losses.get(estimator, lambda: errors**2)(), weights=data.weights)


def is_refused(estimator, name, rows):
    whole = name in ("nearest", "curves", "callable") or estimator in ("classes", "quantile")
    nearest = "nearest" in name and (estimator == "density" or "periods" in name)
    return nearest or (estimator, name) == ("plane", "callable") or (rows == "dask" and whole)


def cells():
    for estimator, name, rows in itertools.product(ESTIMATORS, GEOMETRIES, ["memory", "streamed", "dask"]):
        settings = GEOMETRIES[name]
        if "bounds" in settings if estimator != "density" else name in ("curves", "callable"):
            continue
        smooth = not {"kernel", "metric"} & settings.keys() and "nearest" not in name
        for path in ["tiles", "lattice"][: 1 + smooth]:
            # A task meets its backend the same way under any geometry.
            for backend in ["numpy", "cuda"][: 1 + (rows != "dask" or name == "periods")]:
                yield estimator, name, rows, path, backend


@pytest.mark.parametrize(("estimator", "name", "rows", "path", "backend"), list(cells()), indirect=["backend"])
def test_a_cell_equals_the_formula_or_is_refused(estimator, name, rows, path, backend, take_path, rng):
    X = rng.random((N, 2))
    data = Data(
        X, np.sin(8 * X[:, 0]) + X[:, 1] - 0.5 + rng.normal(0, 0.2, N), rng.uniform(0.3, 1, N) * (np.arange(N) % 20 > 0)
    )
    axes = [np.array([-0.05, 0.1, 0.5, 0.9, 1.05]), np.array([0.15, 0.4, 0.85])]
    nodes = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 2)
    take_path(path, chunk_rows=80 if rows == "streamed" else None)
    given = (lambda x: da.from_array(x, (80, 2))) if rows == "dask" else np.asarray
    model = ESTIMATORS[estimator](**GEOMETRIES[name], backend=backend)

    with dask.config.set(scheduler="synchronous"):
        if is_refused(estimator, name, rows):
            with pytest.raises(ValueError, match="cannot be combined with"):
                model.fit(given(X), data.y > 0 if estimator == "classes" else data.y, data.weights)
            return
        model.fit(given(X), data.y > 0 if estimator == "classes" else data.y, data.weights)
        method = {"density": "pdf", "classes": "predict_proba"}.get(estimator, "predict")
        found = [np.asarray(getattr(model, method)(given(nodes)))]
        if name != "curves":
            found.append(getattr(model, f"{method}_grid")(axes).values.reshape(found[0].shape))
        score = model.cv_scores([model.bandwidth], *["mlcv"] * (estimator == "density"))
        left_out = np.asarray(model.loo_predict()) if hasattr(model, "loo_predict") else None

    tolerance = (
        {"rtol": 1e-5} if estimator == "density" else {"atol": 2e-4 if estimator == "plane" else 1e-5, "rtol": 0}
    )
    for values in found:
        assert_allclose(
            values[:, 1] if estimator == "classes" else values, expected(estimator, name, nodes, data), **tolerance
        )
    at_rows = expected(estimator, name, X, data, leave_out=True)
    assert_allclose(score, left_out_score(estimator, at_rows, data), rtol=1e-5, atol=1e-5)
    if left_out is not None:
        assert_allclose(left_out, at_rows, **tolerance)


def test_the_manual_lists_what_is_refused():
    section = (
        (Path(__file__).parent.parent / "docs/api.md").read_text().partition("## What is refused")[2].partition("##")[0]
    )
    listed = [(WORDS.get(r.feature, r.feature), "; ".join(WORDS[name] for name in r.others)) for r in REFUSALS]

    assert re.findall(r"^\| (.*) \| (.*) \|$", section, re.MULTILINE)[1:] == listed
