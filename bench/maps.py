"""The sphere, adaptive densities and regions, ``fit`` included. KeOps's plain sum stands for the dense formula."""

import math

import numpy as np

from bench import peers
from bench.exact import checked_rows, log_weights
from bench.shapes import towns
from bench.table import Row, timed
from gpukde import KernelDensity, Sphere
from gpukde.backends import get_backend

RTOL, RADIUS = 1e-5, Sphere().radius


def places(n):
    """Return the towns as longitudes and latitudes, twice."""
    X = towns(2 * n, 2, np.random.default_rng(0)) * [3, 1.5]
    return np.split(np.c_[(X[:, 0] + 180) % 360 - 180, X[:, 1].clip(-89, 89)], 2)


def in_space(xp, X):
    turn, rise = xp.radians(X).T
    return RADIUS * xp.stack([xp.cos(rise) * xp.cos(turn), xp.cos(rise) * xp.sin(turn), xp.sin(rise)], axis=1)


def checked_error(xp, found, queries, points, h, least=1e-300):
    """Return the largest relative error of a Gaussian density in two dimensions. ``h`` is one width, or one a row."""
    widths, error = xp.ones(len(points)) * h, 0.0
    for row in checked_rows(queries, 48).tolist():
        weights = xp.exp(log_weights(xp, queries[row], points, widths[:, None], "gaussian")) / widths**2
        exact = float(weights.mean()) / (2 * math.pi)
        error = max(error, abs(float(found.ravel()[row]) - exact) / max(exact, least))
    assert error <= RTOL, f"an error of {error:.1e}"
    return error


def world_row(backend, n, h):
    engine, axes = get_backend(backend), [np.arange(-179.875, 180, 0.25), np.arange(-89.875, 90, 0.25)]
    X, nodes = map(engine.asarray, (places(n)[0], np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 2)))
    seconds, grid = timed(lambda: KernelDensity(h, metric=Sphere(), backend=backend).fit(X).pdf_grid(axes), backend)
    spatial = in_space(engine.xp, nodes), in_space(engine.xp, X)
    case, error = (
        f"Sphere, n = {n:,}, 1440 × 720 nodes, h = {h:g} km",
        checked_error(engine.xp, grid.values, *spatial, h),
    )
    if backend == "cuda":
        return Row(case, seconds, "KeOps", peers.keops(*spatial, h), 30, error)
    return Row(case, seconds, error=error)


def haversine_row(n, h):
    from sklearn import neighbors

    X, queries = places(n)
    seconds, found = timed(lambda: KernelDensity(h, metric=Sphere(), backend="numpy").fit(X).pdf(queries))
    peer = neighbors.KernelDensity(bandwidth=h / RADIUS, metric="haversine", rtol=RTOL)
    turned = np.radians(X[:, ::-1]), np.radians(queries[:, ::-1])
    peer_seconds = timed(lambda: peer.fit(turned[0]).score_samples(turned[1]), warm=False)[0]
    error = checked_error(np, found, in_space(np, queries), in_space(np, X), h)
    return Row(f"Sphere, n = m = {n:,}, h = {h:g} km", seconds, "scikit-learn", peer_seconds, 20, error)


def adaptive_row(backend, name, rows):
    engine, n = get_backend(backend), len(rows) // 2
    X, queries, h = engine.asarray(rows[:n]), engine.asarray(rows[n:]), n ** (-1 / 6)
    model = KernelDensity(h, adaptive=0.5, backend=backend)
    seconds, found = timed(lambda: model.fit(X).pdf(queries), backend)
    case = f"Adaptive, α = 0.5, n = m = {n:,}, {name}"
    error = checked_error(engine.xp, found, queries, X, h * engine.asarray(model.local_factors_))
    if backend == "cuda":
        return Row(case, seconds, "KeOps", peers.keops(queries, X, h), 10, error)
    fixed = timed(lambda: KernelDensity(h, backend=backend).fit(X).pdf(queries))[0]
    return Row(case, seconds, "one width", fixed, error=error)


def rows(backend):
    n, rng, on_gpu = 2**20 if backend == "cuda" else 10**5, np.random.default_rng(0), backend == "cuda"
    for h in (5.0, 50.0, 500.0):
        yield world_row(backend, n, h)
    yield adaptive_row(backend, "normal", rng.normal(size=(2 * n, 2)))
    yield adaptive_row(backend, "t₄", rng.standard_t(4, (2 * n, 2)))
    X = get_backend(backend).asarray(places(n)[0])
    seconds, model = timed(lambda: KernelDensity(adaptive=True, backend=backend).fit(X), backend, warm=on_gpu)
    case, note = f"adaptive=True, n = {n:,}" + ", within 3 s" * on_gpu, f"α = {model.alpha_:g}"
    yield Row(case, seconds, note=note, met=seconds <= 3 if on_gpu else None)
    model = KernelDensity(50.0, metric=Sphere(), backend=backend)
    seconds, outline = timed(lambda: model.fit(X).region(0.95).__geo_interface__, backend, warm=on_gpu)
    yield Row(f"Sphere, n = {n:,}, h = 50 km, the 95% outline", seconds, note=f"{len(outline['coordinates'])} polygons")
    if not on_gpu:
        yield haversine_row(n, 50.0)
