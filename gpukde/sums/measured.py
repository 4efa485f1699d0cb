"""Sums and neighbours under distances that come from a function or a matrix, and not from a norm."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpukde.backends.protocol import Neighbours
from gpukde.backends.values import TOTAL, Array, Queries, Sums, Term, probe_rows
from gpukde.bandwidth import Window
from gpukde.kernels import Power
from gpukde.progress import progress
from gpukde.sums.sample import Sample
from gpukde.sums.summable import Summable

BLOCK_PAIRS = 2**19
RANGE_PROBE = 256

Distances = Callable[[Sample, Array], Array]
"""From a sample and the coordinates of m queries to a new (m, n) array of their distances to its rows."""


class Measured(Summable):
    """Rows whose distances are asked of ``distances``, a block of queries at a time. Everything is in float64.

    A window counts through its profile and its first bandwidth. There are no axes, and so no moments.
    """

    slowdown = 20.0

    def __init__(self, sample: Sample, distances: Distances) -> None:
        self._plain, self._distances = sample, distances
        self.backend, self.xp, self.points = sample.backend, sample.xp, sample.points

    def __reduce__(self) -> tuple[Any, ...]:
        return Measured, (self._plain, self._distances)

    @property
    def plain(self) -> Sample:
        return self._plain

    def like(self, sample: Sample) -> "Measured":
        return Measured(sample, self._distances)

    @functools.cached_property
    def distance_range(self) -> tuple[float, float, float]:
        return distance_range(self)

    def sums(self, queries: Queries, window: Window, rtol: float, terms: Sequence[Term] = TOTAL) -> Sums:
        [(_, sums)] = self.scan(queries, [window], rtol, terms)
        return sums

    def scan(
        self, queries: Queries, windows: Sequence[Window], rtol: float, terms: Sequence[Term] = TOTAL
    ) -> Iterator[tuple[int, Sums]]:
        """The windows share each block of distances."""
        if any(term.axes or term.slope is not None for term in terms):
            raise ValueError("Slopes and local linear fits have no meaning under a callable or 'precomputed' metric.")
        xp, m, values = self.xp, len(queries), self.points.values
        columns = xp.stack(
            [values[t.value - 1] if t.value and values is not None else xp.ones(len(self)) for t in terms]
        )
        results = [Sums(xp.empty(m), xp.empty((len(terms), m))) for _ in windows]
        for span, block, distances in self._blocks(queries):
            for result, window in zip(results, windows, strict=True):
                log_scale, weights = self._weights(distances, block, window)
                result.put(span, Sums(log_scale, columns @ weights.T))
        yield from enumerate(results)

    def weight_blocks(self, queries: Queries, window: Window) -> Iterator[tuple[slice, Array, Array]]:
        """Yield ``(span, log_scale, weights)``: row j weighs ``exp(log_scale[i]) * weights[i, j]`` at query i."""
        for span, block, distances in self._blocks(queries):
            yield span, *self._weights(distances, block, window)

    def nearest(self, queries: Queries, k: int, p: float = 2.0, after: Neighbours | None = None) -> Neighbours:
        """As `Sample.nearest`. ``p`` plays no part."""
        xp, n, count = self.xp, len(self), min(k, len(self))
        found = Neighbours(xp.full((len(queries), k), math.inf), xp.full((len(queries), k), -1, dtype=np.int64))
        for span, _, distances in self._blocks(queries):
            if after is not None:
                last = after.distances[span, None]
                passed = (distances < last) | ((distances == last) & (xp.arange(n) <= after.rows[span, None]))
                distances = xp.where(passed, math.inf, distances)
            edge = xp.sort(distances, axis=1)[:, count - 1 : count]
            inside, tied = distances < edge, distances == edge
            inside |= tied & (xp.cumsum(tied, axis=1) <= count - inside.sum(axis=1, keepdims=True))
            rows = xp.flatnonzero(inside).reshape(-1, count) % n
            distances = xp.take_along_axis(distances, rows, axis=1)
            order = xp.argsort(distances, axis=1, kind="stable")
            found.distances[span, :count] = distances = xp.take_along_axis(distances, order, axis=1)
            found.rows[span, :count] = xp.where(distances < math.inf, xp.take_along_axis(rows, order, axis=1), -1)
        return found

    def _blocks(self, queries: Queries) -> Iterator[tuple[slice, Queries, Array]]:
        """Yield blocks of queries with their distances. A left-out row is infinitely far."""
        step = max(1, BLOCK_PAIRS // len(self))
        with progress(-(-len(queries) // step)) as advance:
            for start in range(0, len(queries), step):
                block = queries.take(span := slice(start, start + step))
                distances = self._distances(self._plain, block.coordinates)
                if block.exclude is not None:
                    distances[self.xp.arange(len(block)), block.exclude] = math.inf
                yield span, block, distances
                advance()

    def _weights(self, distances: Array, queries: Queries, window: Window) -> tuple[Array, Array]:
        xp, profile, given = self.xp, window.profile, self.points.weights
        with np.errstate(over="ignore"):
            r = distances / (float(window.bandwidth[0]) * (1.0 if queries.radii is None else queries.radii[:, None]))
            if isinstance(profile, Power):
                weights = (1 - xp.minimum(r, 1) ** profile.inner) ** profile.outer * (r < 1)
                return xp.zeros(len(r)), weights if given is None else weights * given
            r *= -0.5 * r
        if given is not None:
            r += xp.log(given)
        top = r.max(axis=1)
        log_scale = xp.where(top > -math.inf, top, 0.0)
        r -= log_scale[:, None]
        return log_scale, xp.exp(xp.maximum(r, -700)) * (r > -700)


class Scores(Sample):
    """Curves mapped to Euclidean coordinates. These mean nothing one by one, so selectors go by distances alone."""

    @functools.cached_property
    def distance_range(self) -> tuple[float, float, float]:
        return distance_range(self)


def distance_range(sample: Sample | Measured) -> tuple[float, float, float]:
    """Return the least, the median and the greatest positive distance between rows, as seen from a probe of them."""
    xp, to_host = sample.xp, sample.backend.to_host
    rows = xp.asarray(probe_rows(len(sample), RANGE_PROBE))
    queries = Queries(sample.points.coordinates[rows])
    beyond_copies = Neighbours(xp.zeros(len(rows)), xp.full(len(rows), len(sample), dtype=np.int64))
    closest = to_host(sample.nearest(queries, 1, after=beyond_copies).distances)
    among = to_host(sample.like(sample.plain.take(rows)).nearest(queries, len(rows)).distances)
    seen = np.concatenate([closest.ravel(), among.ravel()])
    if not len(seen := seen[(seen > 0) & (seen < math.inf)]):
        raise ValueError(
            f"No bandwidth can be chosen: under this metric the {len(sample)} sample(s) in X are all alike. "
            "Give a bandwidth, or use another metric."
        )
    return float(seen.min()), float(np.median(seen)), float(seen.max())
