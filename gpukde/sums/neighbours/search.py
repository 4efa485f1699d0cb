"""The search for nearest rows, in which distances equal but for the rounding of decimals are ties."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpukde.backends.protocol import Backend, Neighbours
from gpukde.backends.values import Array, Queries, probe_rows
from gpukde.geometry import Geometry
from gpukde.progress import progress
from gpukde.rows import Sample
from gpukde.sums.paths import dense
from gpukde.sums.paths.pairs import CAREFUL_SLOWDOWN

RANGE_PROBE = 256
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


class Searcher(NamedTuple):
    """``others`` is how many rows a query can count on if it leaves one out, with its group."""

    sample: Sample
    geometry: Geometry
    others: int

    def available(self, queries: Queries) -> int:
        return self.others if queries.leave_out else len(self.sample)

    def nearest(self, queries: Queries, k: int, after: Neighbours | None = None) -> Neighbours:
        """Return the k nearest rows, by distance and then by row, that come after ``after`` in that order."""
        if queries.groups is not None:
            return self._of_other_groups(queries, k, after)
        sample, d = self.sample, len(self.sample.low)
        if after is None and k < len(sample):
            distinct, copies = distinct_queries(sample.backend, Queries(queries.coordinates), 16 * REPEAT_PROBE // k)
            if 2 * len(distinct) < len(queries):
                if queries.exclude is None:
                    return Neighbours(*(part[copies] for part in self.nearest(distinct, k)))
                return _without(sample.xp, self.nearest(distinct, k + 1), copies, queries.exclude)
        if self.geometry.distances:
            return dense.nearest(sample, self.geometry.distances, queries, k, after)
        tree = sample.tree(np.ones(d), len(queries) * CAREFUL_SLOWDOWN)
        return sample.backend.nearest(tree, queries, k, 2.0 if d == 1 else self.geometry.p, after)

    def _of_other_groups(self, queries: Queries, k: int, after: Neighbours | None) -> Neighbours:
        """Go through ever longer pages of neighbours, until each query has k from other groups or there are no more."""
        xp, m, width = self.sample.xp, len(queries), k
        found = Neighbours(xp.full((m, k), math.inf), xp.full((m, k), -1, dtype=np.int64))
        index, counts = xp.arange(m), xp.zeros(m, dtype=np.int64)
        while len(index):
            width, some = (
                min(2 * width + 8, max(k, BATCH_NEIGHBOURS // len(index)), len(self.sample)),
                queries.take(index),
            )
            page = self.nearest(replace(some, groups=None), width, after)
            wanted = (page.rows >= 0) & (self.sample.groups[page.rows] != some.groups[:, None])  # type: ignore[index]
            places = counts[index, None] + xp.cumsum(wanted, axis=1)
            query, entry = xp.nonzero(wanted & (places <= k))
            for result, part in zip(found, page, strict=True):
                result[index[query], places[query, entry] - 1] = part[query, entry]
            counts[index] = places[:, -1]
            going = xp.flatnonzero((places[:, -1] < k) & (page.rows[:, -1] >= 0))
            index, after = index[going], Neighbours(*(part[going, -1] for part in page))
        return found

    def search(self, queries: Queries, k: int) -> Neighbours:
        """Return k neighbours for each query, of which there are enough. Refuse distances that float64 cannot rank."""
        width, p = float((self.sample.high / 2 - self.sample.low / 2).max()), self.geometry.p
        if not self.geometry.distances and width and (p if p < math.inf else 1) * math.log10(width) < -220:
            raise ValueError(f"X spans only {2 * width:.1e}, so distances under this metric underflow. Rescale X.")
        found = self.nearest(queries, k)
        if len(queries) and float(found.distances[:, -1].max()) == math.inf:
            raise ValueError("Some rows of X are so far apart that distances under this metric overflow. Rescale X.")
        return found

    def tie_limits(self, queries: Queries, distances: Array) -> Array:
        """Return the greatest distance that ties with each of the (m, K) distances.

        A stored decimal is off by up to half its last place, so the error goes with the coordinates, not the distance.
        """
        xp, (least, greatest) = self.sample.xp, TIED_WITHIN
        if self.geometry.distances:
            return distances * (1 + least)
        rounding = (2 * np.finfo(float).eps * xp.abs(queries.coordinates)).max(axis=1, keepdims=True)
        return distances * (1 + least) + xp.minimum(2 * rounding, distances * greatest)

    def distance_range(self) -> tuple[float, float, float] | None:
        """Return the least, the median and the greatest positive distance, as seen from a probe, if there is one."""
        sample, xp = self.sample, self.sample.xp
        probe = sample.take(xp.asarray(probe_rows(len(sample), RANGE_PROBE)))
        queries, count = Queries(probe.coordinates), len(probe)
        closest = self.nearest(queries, 1, Neighbours(xp.zeros(count), xp.full(count, len(sample), dtype=np.int64)))
        among = self._replace(sample=probe).nearest(queries, count)
        seen = np.concatenate([sample.backend.to_host(found.distances).ravel() for found in (closest, among)])
        seen = seen[(seen > 0) & (seen < math.inf)]
        return (float(seen.min()), float(np.median(seen)), float(seen.max())) if len(seen) else None


def _without(xp: Any, found: Neighbours, copies: Array, excluded: Array) -> Neighbours:
    """Return each copy's neighbours without its excluded row, or else without the last."""
    distances, rows = (part[copies] for part in found)
    past = xp.cumsum(rows[:, :-1] == excluded[:, None], axis=1) > 0
    return Neighbours(*(xp.where(past, part[:, 1:], part[:, :-1]) for part in (distances, rows)))


def tie_ends(xp: Any, distances: Array, limits: Array, columns: Array) -> Array:
    """Return for each of these columns of the sorted (m, K) distances how many in its row are nearer or tied."""
    m, count = distances.shape
    last = xp.ones((m, count), dtype=bool)
    last[:, :-1] = distances[:, 1:] > limits[:, :-1]
    ends, starts = xp.flatnonzero(last), xp.arange(m)[:, None] * count
    return ends[xp.searchsorted(ends, starts + columns)] - starts + 1


def ranked(searcher: Searcher, queries: Queries, k: int) -> Neighbours:
    """Return exactly k neighbours for each query, with ties in the order of their rows."""
    xp, n = searcher.sample.xp, len(searcher.sample)
    count = min(k + 1, searcher.available(queries))
    distances, rows = searcher.search(queries, count)
    limits = searcher.tie_limits(queries, distances)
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
        page = searcher.nearest(queries.take(index), count, after)
        keys = xp.concatenate([keys, xp.where(page.distances <= limit, last_run + page.rows, count * n)], axis=1)
    return Neighbours(xp.ascontiguousarray(distances[:, :k]), xp.ascontiguousarray(rows[:, :k]))


def distinct_queries(backend: Backend, queries: Queries, fewest: int = REPEAT_PROBE) -> tuple[Queries, Any]:
    """Return the queries without repeats, if a probe finds many, and the index that restores them.

    Queries repeat where data are rounded, which is also where each has a great many ties to go through.
    """
    xp, (m, d) = backend.xp, queries.coordinates.shape
    settings = queries.exclude, queries.radii, queries.origins, queries.log_floor, queries.groups
    if m <= fewest or d > REPEAT_PROBE or any(setting is not None for setting in settings):
        return queries, slice(None)
    direction = xp.asarray(np.random.default_rng(0).normal(size=d))
    probe = queries.coordinates[:: max(m // REPEAT_PROBE, 1)][:REPEAT_PROBE] @ direction
    if len(np.unique(backend.to_host(probe))) < 0.99 * len(probe):
        _, first, copies = xp.unique(queries.coordinates @ direction, return_index=True, return_inverse=True)
        # Rows that differ may share a projection. They stand for themselves.
        others = xp.flatnonzero((queries.coordinates[first[copies]] != queries.coordinates).any(axis=1))
        copies[others] = len(first) + xp.arange(len(others))
        return queries.take(xp.concatenate([first, others])), copies
    return queries, slice(None)
