"""Nearest neighbours and regression on curves. Every time includes ``fit``, and for a peer, building its index."""

import math

import numpy as np

from bench import peers
from bench.exact import checked_rows, regression_error
from bench.table import Row, timed
from gpukde import KernelRegression, KNeighborsRegressor
from gpukde.backends import get_backend
from gpukde.curves import L2

K = 10


def rows(backend):
    if backend == "cuda":
        yield from (few_dimensions(d) for d in (2, 3))
        yield from (many_dimensions(d) for d in (32, 128))
        yield on_curves()
    else:
        yield on_the_cpu(2**18, 3)
        yield on_the_cpu(2**15, 32)


def normal(backend, n, d):
    return get_backend(backend).xp.random.default_rng(0).standard_normal((2, n, d))


def ours(backend, queries, points):
    """Return the search's time, and the largest relative error of its distances. Its rows must be the right ones."""
    xp, y = get_backend(backend).xp, points[:, 0].copy()
    seconds, (distances, found) = timed(
        lambda: KNeighborsRegressor(K, backend=backend).fit(points, y).kneighbors(queries), backend
    )
    errors = []
    for row in checked_rows(queries, 32).tolist():
        exact = xp.sqrt((points - queries[row]) ** 2 @ xp.ones(points.shape[1]))
        order = exact.argsort()[:K]
        assert found[row].tolist() == order.tolist()
        errors.append(float(abs(distances[row] / exact[order] - 1).max()))
    return seconds, max(errors)


def compared(backend, queries, points, times, target):
    (n, d), peer = points.shape, min(times, key=times.get)
    seconds, error = ours(backend, queries, points)
    return Row(f"{K} nearest, n = m = 2^{n.bit_length() - 1}, d = {d}", seconds, peer, times[peer], target, error)


def once(call, warm_up):
    """Time a slow GPU peer once, after a small call that compiles it."""
    warm_up()
    return timed(call, "cuda", budget=0, warm=False)[0]


def few_dimensions(d):
    from cupyx.scipy.spatial import KDTree

    queries, points = normal("cuda", 2**20, d)
    seconds, _ = timed(lambda: KDTree(points).query(queries, K), "cuda", budget=0.2)
    return compared("cuda", queries, points, {"CuPy KDTree": seconds}, 3)


def many_dimensions(d):
    import torch

    queries, points = normal("cuda", 2**18, d)
    q, x = peers.tensors(queries, points)
    searches = {
        "KeOps": lambda q: peers.squared_distances(q, x).argKmin(K, 1),
        "PyTorch": lambda q: torch.cat([torch.cdist(part, x).topk(K, largest=False)[1] for part in q.split(4096)]),
    }
    times = {name: once(lambda f=f: f(q), lambda f=f: f(q[:4096])) for name, f in searches.items()}
    return compared("cuda", queries, points, times, 2)


def on_curves(n=10**5, samples=128, rtol=1e-4, h=0.3):
    """Brownian paths under `L2`. The peers are given the curves with the trapezoid rule's weights already applied."""
    xp = get_backend("cuda").xp
    queries, curves = normal("cuda", n, samples).cumsum(axis=2) / math.sqrt(samples)
    y = xp.sin(curves[:, samples // 2]) + curves[:, -1]
    model = KernelRegression(h, metric=L2(), rtol=rtol, backend="cuda")
    seconds, found = timed(lambda: model.fit(curves, y).predict(queries), "cuda")
    roots = xp.asarray(np.sqrt(np.convolve(np.full(samples - 1, 1 / (samples - 1)), [0.5, 0.5])))
    queries, curves = queries * roots, curves * roots
    error = regression_error("cuda", found, queries, curves, y, h)
    assert error <= rtol
    times = {"KeOps": peers.keops(queries, curves, h, y), "PyTorch": peers.pytorch(queries, curves, h, y)}
    peer = min(times, key=times.get)
    return Row(
        f"Regression on {n:,} curves of {samples} samples, rtol = {rtol:g}", seconds, peer, times[peer], 3, error
    )


def on_the_cpu(n, d):
    from scipy.spatial import cKDTree
    from sklearn.neighbors import NearestNeighbors

    from gpukde.backends.host.threads import thread_count

    queries, points = normal("numpy", n, d)
    searches = {
        "SciPy": lambda q: cKDTree(points).query(q, K, workers=thread_count()),
        "scikit-learn": lambda q: NearestNeighbors(n_neighbors=K, n_jobs=thread_count()).fit(points).kneighbors(q),
    }
    # A peer that is far behind on a few queries is not timed on all of them.
    trials = {name: timed(lambda f=f: f(queries[:1024]), budget=0)[0] for name, f in searches.items()}
    contenders = {name: f for name, f in searches.items() if trials[name] < 4 * min(trials.values())}
    times = {name: timed(lambda f=f: f(queries), budget=3, warm=False)[0] for name, f in contenders.items()}
    return compared("numpy", queries, points, times, 0.8)
