"""Carrying out a lattice plan: spread, blur, gather."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from gpukde.backends.protocol import Backend
from gpukde.backends.values import Array, Frame, Points, Queries, Request, Sums
from gpukde.sums.lattice.blur import AxisBlur, blur
from gpukde.sums.lattice.design import FULL_REACH, Design, relative_error, window_tolerance
from gpukde.sums.lattice.layout import Layout
from gpukde.sums.lattice.plan import Spread
from gpukde.sums.magnitudes import known_magnitudes

# Grids are blurred in units of exp(−GRID_BOOST) along each axis, which keeps a density of 1e-300 clear of underflow.
GRID_BOOST = 100.0

Through = Callable[..., AxisBlur]


def _floor(single: bool) -> float:
    """Return what a point's window can lose to underflow."""
    return 1e-32 if single else 1e-290


def spread(backend: Backend, points: Points, request: Request, design: Design, layout: Layout) -> Spread:
    columns = sorted({term.value for term in request.terms})
    fields = dict(zip(columns, backend.spread(points, columns, layout.frame), strict=True))
    outside = None if layout.covers else backend.xp.flatnonzero(layout.frame.outside(points.coordinates, backend.xp))
    return Spread(design, layout.frame, fields, outside if outside is not None and len(outside) else None)


def reach(source: Spread, request: Request, target: Frame | None = None) -> float:
    """Return the distance in bandwidths past which a pair is only known to weigh little."""
    frames = [source.frame] if target is None else [source.frame, target]
    designs = [Design(window_tolerance(request), f.sharpness, f.footprint, 0.0, f.single) for f in frames]
    ratios = [float((request.window.bandwidth / (f.sharpness * f.steps)).min()) for f in frames]
    return min(FULL_REACH, *(design.reach(ratio) for design, ratio in zip(designs, ratios, strict=True)))


def _blurred(
    backend: Backend,
    source: Spread,
    request: Request,
    targets: Sequence[Frame | np.ndarray],
    limit: float,
    boost: float,
    through: Through,
) -> Array:
    """Return the terms' fields at the targets, stacked."""
    axes = [
        through(backend.xp, source.frame, target, k, float(h), limit, source.design.tail, boost)
        for k, (target, h) in enumerate(zip(targets, request.window.bandwidth, strict=True))
    ]
    fields = blur(source.fields, axes, request.terms)
    return fields[0][None] if len(fields) == 1 else backend.xp.stack(fields)


def at_points(
    backend: Backend,
    points: Points,
    source: Spread,
    target: Frame,
    queries: Array,
    request: Request,
    limit: float,
    through: Through = AxisBlur,
    copies: int = 1,
) -> Sums:
    """Return the sums over the spread points, at the queries inside ``target``.

    ``through`` makes each axis's blur. If it adds images, each point counts up to ``copies`` times.
    """
    fields = _blurred(backend, source, request, [target] * len(target.steps), limit, 0.0, through)
    single = source.frame.single or target.single
    floor = len(points) * _floor(single) + _beyond_reach(points, request, limit, 0.0)
    return _estimate(backend, request, single, backend.gather(queries, fields, target), 0.0, copies * floor)


def on_grid(
    backend: Backend,
    points: Points,
    source: Spread,
    axes: Sequence[np.ndarray],
    request: Request,
    limit: float,
    through: Through = AxisBlur,
    copies: int = 1,
) -> Sums:
    """Return the sums over the spread points at every node, in C order."""
    log_scale, single = -GRID_BOOST * len(axes), source.frame.single
    scaled = _blurred(backend, source, request, axes, limit, GRID_BOOST, through).reshape(len(request.terms), -1)
    floor = points.total_weight * 1e-300 * math.exp(-log_scale - GRID_BOOST)
    floor += _beyond_reach(points, request, limit, log_scale)
    # A light point's window underflows where a far node needs it most.
    lightest = 1.0 if points.weights is None else float(points.weights.min())
    if lightest * request.window.magnitudes.least < (1e-10 if single else 1e-200):
        floor += len(points) * _floor(single) * math.exp(-log_scale)
    return _estimate(backend, request, single, scaled, log_scale, copies * floor)


def over_pairs(backend: Backend, source: Spread, request: Request, through: Through = AxisBlur) -> np.ndarray:
    """Return each term's weighted sum over all pairs of the spread points."""
    limit = min(reach(source, request), 12.0)
    fields = _blurred(backend, source, request, [source.frame] * len(source.frame.steps), limit, 0.0, through)
    return np.array([float(backend.xp.vdot(source.fields[0], field)) for field in fields])


def _beyond_reach(points: Points, request: Request, limit: float, log_scale: float) -> float:
    return points.total_weight * math.exp(-0.5 * limit**2 - log_scale) * max(limit, 1) ** request.order


def _estimate(backend: Backend, request: Request, single: bool, scaled: Array, log_scale: float, floor: float) -> Sums:
    sums = Sums(backend.xp.full(scaled.shape[1], log_scale), scaled)
    sums.error = scaled[0] * relative_error(request, single)
    with np.errstate(over="ignore"):
        sums.error += floor / known_magnitudes(backend.xp, sums, request, request.window.magnitudes.least)
    return sums


def leave_out(backend: Backend, points: Points, queries: Queries, request: Request, sums: Sums) -> None:
    """Subtract each query's excluded row. The error stays as it is, so a query with little else to show misses."""
    xp, rows = backend.xp, queries.exclude
    own = queries.coordinates is points.coordinates
    share = 1.0
    if not own:
        u = (points.coordinates[rows] - queries.coordinates) / xp.asarray(request.window.bandwidth)
        share = xp.exp(-0.5 * sum(u[:, k] ** 2 for k in range(u.shape[1])))
    for total, term in zip(sums.scaled, request.terms, strict=True):
        if not (own and term.axes):
            amount = share * points.amounts(term.value, rows)
            total -= math.prod((u[:, k] for k in term.axes), start=amount)
    if request.keeps_digits:
        # The row's own value was rounded with the sum, and may have swamped it. The estimate has room for a few times.
        own_size = functools.reduce(xp.maximum, (abs(points.amounts(t.value, rows)) for t in request.terms if t.value))
        sizes = known_magnitudes(xp, sums, request, request.window.magnitudes.usual)
        sums.error += share * xp.maximum(own_size / sizes / 6 - 1, 0) * relative_error(request, request.single)
