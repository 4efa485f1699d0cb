"""Windows whose radius at each query is set by its nearest neighbours."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpukde.backends.protocol import Neighbours
from gpukde.backends.values import TOTAL, Array, Queries, Sums, Term
from gpukde.bandwidth import Window
from gpukde.sums.measured import Measured
from gpukde.sums.sample import Sample
from gpukde.sums.search import batches, distinct_queries, search, tie_ends, tie_limits
from gpukde.sums.summable import Score, Summable


@dataclass(frozen=True, eq=False)
class NearestWindow(Window):
    """A window whose bandwidth is in units of the radius midway between the k-th distance and the next larger one."""

    k: int = 1


class Adaptive(Summable):
    """Rows that can be summed under a `NearestWindow`, and under other windows as ``inner`` sums them.

    ``scored`` lists the rows over which cross-validation averages, if not all.
    """

    def __init__(self, inner: Sample | Measured, scored: Array | None = None) -> None:
        self.inner, self._scored = inner, scored
        self.backend, self.xp, self.points = inner.backend, inner.xp, inner.points

    def __reduce__(self) -> tuple[Any, ...]:
        return Adaptive, (self.inner,)

    @property
    def plain(self) -> Sample:
        return self.inner.plain

    def like(self, sample: Sample) -> "Adaptive":
        return Adaptive(self.inner.like(sample))

    def own_queries(self, leave_out: bool) -> Queries:
        queries = super().own_queries(leave_out)
        return queries if self._scored is None else queries.take(self._scored)

    def sums(self, queries: Queries, window: Window, rtol: float, terms: Sequence[Term] = TOTAL) -> Sums:
        copies: Any = slice(None)
        if queries.radii is None and queries.origins is None and queries.log_floor is None:
            queries, copies = distinct_queries(self.backend, queries)
        inner, queries = with_radii(self, queries, window)
        return inner.sums(queries, window, rtol, terms).take(copies)

    def scan(
        self, queries: Queries, windows: Sequence[Window], rtol: float, terms: Sequence[Term] = TOTAL
    ) -> Iterator[tuple[int, Sums]]:
        """The windows share one search, and come back in their own order."""
        for index, inner, widened in radii_scan(self, queries, windows):
            yield index, inner.sums(widened, windows[index], rtol, terms)

    def loo_means(self, windows: Sequence[Window], rtol: float, terms: Sequence[Term], score: Score) -> np.ndarray:
        if self._scored is None:
            return super().loo_means(windows, rtol, terms, score)
        rows = self.plain.take(self._scored).points
        totals = [
            [float((part * rows.amounts(0)).sum()) for part in score(self.xp, sums, rows, windows[index])]
            for index, sums in self.scan(self.own_queries(leave_out=True), windows, rtol, terms)
        ]
        return np.array(totals) / rows.total_weight


def with_radii(sample: Summable, queries: Queries, window: Window) -> tuple[Summable, Queries]:
    """Return rows and queries that give this window's sums with no further search."""
    [(_, inner, queries)] = radii_scan(sample, queries, [window])
    return inner, queries


def radii_scan(
    sample: Summable, queries: Queries, windows: Sequence[Window]
) -> Iterator[tuple[int, Summable, Queries]]:
    """Yield each window's index, and what `with_radii` gives for it."""
    inner = sample.inner if isinstance(sample, Adaptive) else sample
    ks = sorted({window.k for window in windows if isinstance(window, NearestWindow)})
    radii = {}
    if ks and queries.radii is None:
        assert isinstance(inner, Sample | Measured)
        distinct, copies = distinct_queries(inner.backend, queries)
        radii = dict(zip(ks, midway_radii(inner, distinct, ks, windows[0].p), strict=True))
    for index, window in enumerate(windows):
        if radii and isinstance(window, NearestWindow):
            yield index, inner, replace(queries, radii=radii[window.k][copies])
        else:
            yield index, inner, queries


def midway_radii(sample: Sample | Measured, queries: Queries, ks: Sequence[int], p: float) -> Array:
    """Return (len(ks), m) radii, each midway between the k-th distance and the next larger one.

    With no larger one the radius is just past the k-th; with fewer than k rows to meet, just past the last.
    """
    xp, available = sample.xp, len(sample) - (queries.exclude is not None)
    radii = xp.ones((len(ks), len(queries)))
    count = min(max(ks) + 1, available)
    for span in batches(len(queries) if count else 0, 4 * count + 1):
        block = queries.take(span)
        distances = search(sample, block, count, p).distances
        limits = tie_limits(sample, block, distances)
        # The next larger distance for the ks whose ties run to the end of the list.
        beyond = xp.full(len(block), math.inf)
        if count < available and len(tied := xp.flatnonzero(distances[:, -1] <= limits[:, -2])):
            after = Neighbours(limits[tied, -1], xp.full(len(tied), len(sample), dtype=np.int64))
            beyond[tied] = sample.nearest(block.take(tied), 1, p, after).distances[:, 0]
        listed = xp.concatenate([distances, beyond[:, None]], axis=1)
        columns = xp.asarray([min(k, count) - 1 for k in ks])
        kth = distances[:, columns]
        larger = xp.take_along_axis(listed, tie_ends(xp, distances, limits, columns), axis=1)
        midway = xp.maximum(kth / 2 + larger / 2, xp.nextafter(kth, math.inf))
        radii[:, span] = xp.where(larger < math.inf, midway, xp.where(kth > 0, limits[:, columns], 1.0)).T
    return radii
