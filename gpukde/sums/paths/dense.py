"""Sums and neighbours from every distance, a block of queries at a time, in float64.

A window counts through its profile and its first bandwidth. There are no axes, and so no moments.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpukde.backends.protocol import Neighbours
from gpukde.backends.values import Array, Queries, Request, Sums
from gpukde.bandwidth import Window
from gpukde.geometry.distances import Distances
from gpukde.kernels import Power
from gpukde.progress import progress
from gpukde.rows import Sample

BLOCK_PAIRS = 2**19


def sums(sample: Sample, distances: Distances, queries: Queries, requests: Sequence[Request]) -> list[Sums]:
    xp, m, terms = sample.xp, len(queries), requests[0].terms
    columns = xp.stack([sample.values[t.value - 1] if t.value else xp.ones(len(sample)) for t in terms])  # type: ignore[index]
    results = [Sums(xp.empty(m), xp.empty((len(terms), m))) for _ in requests]
    for span, block, found in blocks(sample, distances, queries):
        for result, request in zip(results, requests, strict=True):
            log_scale, weights = scaled_weights(sample, found, block, request.window)
            result.put(span, Sums(log_scale, columns @ weights.T))
    return results


def nearest(sample: Sample, distances: Distances, queries: Queries, k: int, after: Neighbours | None) -> Neighbours:
    xp, n, count = sample.xp, len(sample), min(k, len(sample))
    result = Neighbours(xp.full((len(queries), k), math.inf), xp.full((len(queries), k), -1, dtype=np.int64))
    for span, _, found in blocks(sample, distances, queries):
        if after is not None:
            last = after.distances[span, None]
            found = xp.where(
                (found < last) | ((found == last) & (xp.arange(n) <= after.rows[span, None])), math.inf, found
            )
        edge = xp.sort(found, axis=1)[:, count - 1 : count]
        inside, tied = found < edge, found == edge
        inside |= tied & (xp.cumsum(tied, axis=1) <= count - inside.sum(axis=1, keepdims=True))
        rows = xp.flatnonzero(inside).reshape(-1, count) % n
        found = xp.take_along_axis(found, rows, axis=1)
        order = xp.argsort(found, axis=1, kind="stable")
        result.distances[span, :count] = found = xp.take_along_axis(found, order, axis=1)
        result.rows[span, :count] = xp.where(found < math.inf, xp.take_along_axis(rows, order, axis=1), -1)
    return result


def blocks(sample: Sample, distances: Distances, queries: Queries) -> Iterator[tuple[slice, Queries, Array]]:
    """Yield blocks of queries with their distances. A left-out row is infinitely far."""
    step = max(1, BLOCK_PAIRS // len(sample))
    with progress(-(-len(queries) // step)) as advance:
        for start in range(0, len(queries), step):
            block = queries.take(span := slice(start, start + step))
            found = distances(sample.backend, block.coordinates, sample.coordinates)
            if block.exclude is not None:
                found[sample.xp.arange(len(block)), block.exclude] = math.inf
            if block.groups is not None:
                found[block.groups[:, None] == sample.groups] = math.inf
            yield span, block, found
            advance()


def scaled_weights(sample: Sample, distances: Array, queries: Queries, window: Window) -> tuple[Array, Array]:
    """Return ``(log_scale, weights)``: row j weighs ``exp(log_scale[i]) * weights[i, j]`` at query i."""
    xp = sample.xp
    with np.errstate(over="ignore"):
        r = distances / (float(window.bandwidth[0]) * (1.0 if queries.radii is None else queries.radii[:, None]))
    return profile_weights(xp, window, r, sample.weights)


def profile_weights(
    xp: Any, window: Window, r: Array, weights: Array | None, log_scale: Array | None = None
) -> tuple[Array, Array]:
    """Return `scaled_weights` for (m, n) distances in bandwidths, at this scale if one is given. It overwrites r."""
    if isinstance(profile := window.profile, Power):
        heights = (1 - xp.minimum(r, 1) ** profile.inner) ** profile.outer * (r < 1)
        heights = heights if weights is None else heights * weights
        return (xp.zeros(len(r)), heights) if log_scale is None else (log_scale, heights * xp.exp(-log_scale)[:, None])
    with np.errstate(over="ignore", divide="ignore"):
        r *= -0.5 * r
        if weights is not None:
            r += xp.log(weights)
    if log_scale is None:
        log_scale = xp.where((top := r.max(axis=1)) > -math.inf, top, 0.0)
    r -= log_scale[:, None]
    return log_scale, xp.exp(xp.clip(r, -700, 700)) * (r > -700)
