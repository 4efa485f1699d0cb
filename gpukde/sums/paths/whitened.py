"""Sums under a matrix bandwidth, in coordinates where its window is round.

The change of coordinates moves a point D bandwidths from its centre by D last places. Queries for which that matters
are redone in groups, each whitened about a centre of its own.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gpukde.backends.values import Array, Queries, Request, Sums
from gpukde.bandwidth import whitening
from gpukde.geometry.whitening import DRIFT
from gpukde.rows import Sample

# Near its edge a compact window is as sensitive as a Gaussian this far out.
EDGE_DISTANCE = 30.0

Pass = Callable[[Sample, Queries, Request], Sums]


def whitened_sums(sample: Sample, queries: Queries, request: Request, run: Pass) -> Sums:
    """Run a pass that takes no matrix bandwidth."""
    xp, (change, rows) = sample.xp, sample.whitened(request.window.bandwidth)
    moved, window = change.queries(xp, queries), change.request(request).window
    sums, unit = run(rows, moved, replace(request, window=window)), float(window.bandwidth[0])
    far = reach = xp.full(len(queries), EDGE_DISTANCE)
    if not window.profile.compact:
        depth = xp.maximum(math.log(sample.total_weight) - sums.log_total(xp), 0)
        far, reach = 1 + xp.sqrt(2 * depth), xp.sqrt(2 * (depth - math.log(request.skip_share)))
    # Within its own distance from the data, a query's centre adds nothing to the formula's rounding.
    radii = xp.maximum(request.rtol / DRIFT / far, far) * unit
    drifted = xp.flatnonzero(xp.abs(moved.coordinates).max(axis=1) > radii)
    if len(drifted):
        margins = unit * (reach if not window.profile.compact else xp.ones(len(queries))) * 1.01
        matrix, round_request = xp.asarray(whitening(request.window.bandwidth)), _round(request)
        for index, near in _groups(xp, moved.coordinates, radii, margins, drifted, rows.coordinates):
            sums.put(index, _recentred(sample, near, queries.take(index), matrix, round_request, run))
    return sums


def _round(request: Request) -> Request:
    return replace(request, window=replace(request.window, bandwidth=np.ones(len(request.window.bandwidth))))


def _groups(xp: Any, q: Array, radii: Array, margins: Array, index: Array, x: Array) -> Iterator[tuple[Array, Array]]:
    """Halve the queries until each part lies within its radii. Yield the parts, and the rows within their margins."""
    pending = [(index, xp.arange(len(x)))]
    while pending:
        index, near = pending.pop()
        low, high, margin, rows = q[index].min(axis=0), q[index].max(axis=0), margins[index].max(), x[near]
        near, k = near[((rows >= low - margin) & (rows <= high + margin)).all(axis=1)], int((high - low).argmax())
        below = q[index, k] <= low[k] / 2 + high[k] / 2
        if float(high[k] - low[k]) > float(radii[index].min()) and not below.all():
            pending += [(index[below], near), (index[~below], near)]
        elif len(near):
            yield index, near


def _recentred(sample: Sample, near: Array, queries: Queries, matrix: Array, request: Request, run: Pass) -> Sums:
    xp, centre = sample.xp, queries.coordinates[0]
    if queries.exclude is not None:
        near = xp.unique(xp.concatenate([near, queries.exclude]))
        queries = replace(queries, exclude=xp.searchsorted(near, queries.exclude))
    rows = sample.take(near)
    origins = None if queries.origins is None else (queries.origins - centre) @ matrix
    queries = replace(queries, coordinates=(queries.coordinates - centre) @ matrix, origins=origins)
    return run(rows.replaced(coordinates=(rows.coordinates - centre) @ matrix, numbers=None), queries, request)
