"""The search for nearest rows, in which distances equal but for the rounding of decimals are ties."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpukde.backends.protocol import Backend, Neighbours
from gpukde.backends.values import Array, Queries
from gpukde.progress import progress
from gpukde.sums.measured import Measured
from gpukde.sums.sample import Sample

BATCH_NEIGHBOURS = 2**24
REPEAT_PROBE = 1024
TIED_WITHIN = (1e-12, 1e-3)
"""The least and the greatest share of a distance that is put down to rounding."""


def batches(m: int, numbers_each: int) -> Iterator[slice]:
    """Yield spans of m queries, short enough for each query to hold this many numbers."""
    step = max(1, BATCH_NEIGHBOURS // numbers_each)
    with progress(-(-m // step), "nearest neighbours") as advance:
        for start in range(0, m, step):
            yield slice(start, start + step)
            advance()


def search(sample: Sample | Measured, queries: Queries, k: int, p: float) -> Neighbours:
    """Return k neighbours for each query, of which there are enough. Refuse distances that float64 cannot rank."""
    width, power = float((sample.points.high / 2 - sample.points.low / 2).max()), p if p < math.inf else 1
    if isinstance(sample, Sample) and width and power * math.log10(width) < -220:
        raise ValueError(f"X spans only {2 * width:.1e}, so distances under this metric underflow. Rescale X.")
    found = sample.nearest(queries, k, p)
    if len(queries) and float(found.distances[:, -1].max()) == math.inf:
        raise ValueError("Some rows of X are so far apart that distances under this metric overflow. Rescale X.")
    return found


def tie_limits(sample: Sample | Measured, queries: Queries, distances: Array) -> Array:
    """Return the greatest distance that ties with each of the (m, K) distances.

    A stored decimal is off by up to half its last place, so the error goes with the coordinates, not the distance.
    """
    xp, (least, greatest) = sample.xp, TIED_WITHIN
    if isinstance(sample, Measured):
        return distances * (1 + least)
    rounding = (2 * np.finfo(float).eps * xp.abs(queries.coordinates)).max(axis=1, keepdims=True)
    return distances * (1 + least) + xp.minimum(2 * rounding, distances * greatest)


def tie_ends(xp: Any, distances: Array, limits: Array, columns: Array) -> Array:
    """Return for each of these columns of the sorted (m, K) distances how many in its row are nearer or tied."""
    m, count = distances.shape
    last = xp.ones((m, count), dtype=bool)
    last[:, :-1] = distances[:, 1:] > limits[:, :-1]
    ends, starts = xp.flatnonzero(last), xp.arange(m)[:, None] * count
    return ends[xp.searchsorted(ends, starts + columns)] - starts + 1


def ranked(sample: Sample | Measured, queries: Queries, k: int, p: float) -> Neighbours:
    """Return exactly k neighbours for each query, with ties in the order of their rows."""
    xp, n = sample.xp, len(sample)
    count = min(k + 1, n - (queries.exclude is not None))
    distances, rows = search(sample, queries, count, p)
    limits = tie_limits(sample, queries, distances)
    apart = distances[:, 1:] > limits[:, :-1]
    index = xp.flatnonzero(~apart.all(axis=1))
    page, limit = Neighbours(distances[index], rows[index]), limits[index, k - 1 : k]
    # A key is a run of ties and a row.
    keys = rows[index]
    keys[:, 1:] += xp.cumsum(apart[index], axis=1) * n
    last_run = keys[:, k - 1 : k] // n * n
    while len(index):
        keys = xp.sort(keys, axis=1)[:, :count]
        rows[index] = keys % n
        if not len(unfinished := xp.flatnonzero(page.distances[:, -1] < limit[:, 0])):
            break
        index, keys, limit, last_run = (part[unfinished] for part in (index, keys, limit, last_run))
        # A page of one distance holds its lowest rows, so the next page starts past them all.
        reached, mixed = page.distances[unfinished, -1], page.distances[unfinished, 0] < page.distances[unfinished, -1]
        after = Neighbours(reached, xp.where(mixed, page.rows[unfinished, -1], n))
        page = sample.nearest(queries.take(index), count, p, after)
        keys = xp.concatenate([keys, xp.where(page.distances <= limit, last_run + page.rows, count * n)], axis=1)
    return Neighbours(xp.ascontiguousarray(distances[:, :k]), xp.ascontiguousarray(rows[:, :k]))


def distinct_queries(backend: Backend, queries: Queries) -> tuple[Queries, Any]:
    """Return the queries without repeats, if a probe finds many, and the index that restores them.

    Queries repeat where data are rounded, which is also where each has a great many ties to go through.
    """
    xp, (m, d) = backend.xp, queries.coordinates.shape
    if m <= REPEAT_PROBE or queries.exclude is not None or d > REPEAT_PROBE:
        return queries, slice(None)
    direction = xp.asarray(np.random.default_rng(0).normal(size=d))
    probe = queries.coordinates[xp.arange(REPEAT_PROBE) * (m // REPEAT_PROBE)] @ direction
    if len(np.unique(backend.to_host(probe))) < 0.99 * REPEAT_PROBE:
        _, first, copies = xp.unique(queries.coordinates @ direction, return_index=True, return_inverse=True)
        # Rows that differ may share a projection. They stand for themselves.
        others = xp.flatnonzero((queries.coordinates[first[copies]] != queries.coordinates).any(axis=1))
        copies[others] = len(first) + xp.arange(len(others))
        return queries.take(xp.concatenate([first, others])), copies
    return queries, slice(None)
