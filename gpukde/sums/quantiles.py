"""Quantiles under kernel weights, for rows that come in increasing order of their response.

The rows are cut into brackets. The weight below each cut is an ordinary kernel sum of an indicator, so any fast path
finds the bracket in which a query's running weight reaches its target. Only that bracket is then walked, row by row.
A bracket too large to walk is a sample of its own, and is cut again.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpukde.backends.protocol import Costs
from gpukde.backends.values import Array, Queries, Sums, Term
from gpukde.bandwidth import Window
from gpukde.progress import progress
from gpukde.sums.adaptive import radii_scan
from gpukde.sums.lattice.plan import LEAST_PAIRS, TILE_BOX
from gpukde.sums.measured import Measured
from gpukde.sums.sample import Sample
from gpukde.sums.summable import Summable

TIE = 1e-13
"""A running weight within this share of its target has reached it, so that rounding does not decide exact ties."""

MOST_NUMBERS = 2**25
"""The size of the indicator columns, and of their sums for one batch of queries."""

# A GPU's tile pass serves seven value columns at a time.
BRACKET_COUNTS = (1, 4, 8, 15, 22, 36, 57, 92)


def in_order(sample: Summable) -> tuple[Summable, Array]:
    """Return the rows in increasing order of their first value column, and the numbers that they had before."""
    assert sample.points.values is not None
    order = sample.xp.argsort(sample.points.values[0])
    return sample.like(sample.plain.take(order)), order


def kernel_quantiles(
    sample: Summable, queries: Queries, windows: Sequence[Window], rtol: float, levels: Sequence[float]
) -> Iterator[tuple[int, Array]]:
    """Yield each window's index, in any order, with (levels, m) quantiles of a sample that is `in_order`.

    A quantile is the first value at which the running weight reaches that share of the query's total, to within
    ``rtol``. It is NaN where the window is empty.
    """
    assert sample.points.values is not None
    values, shares = sample.points.values[0], [level * (1 - max(TIE, rtol * 1e-5)) for level in levels]
    for index, rows in _rows(sample, queries, windows, rtol, shares):
        yield index, sample.xp.where(rows < 0, math.nan, values[rows])


def _rows(
    sample: Summable, queries: Queries, windows: Sequence[Window], rtol: float, shares: Sequence[float]
) -> Iterator[tuple[int, Array]]:
    if isinstance(sample, Sample) and all(window.bandwidth.ndim == 1 for window in windows):
        yield from _in_batches(sample, queries, windows, rtol, shares)
        return
    for index, inner, moved in radii_scan(sample, queries, windows):
        window = windows[index]
        if isinstance(inner, Measured):
            yield index, _from_blocks(inner, moved, window, shares)
            continue
        assert isinstance(inner, Sample)
        if window.bandwidth.ndim == 2:
            inner, moved, window = inner.whiten(moved, window)
        [(_, rows)] = _in_batches(inner, moved, [window], rtol, shares)
        yield index, rows


def _from_blocks(sample: Measured, queries: Queries, window: Window, shares: Sequence[float]) -> Array:
    """Every weight has to be computed anyway, so add them all up."""
    xp = sample.xp
    rows = xp.empty((len(shares), len(queries)), dtype=np.int64)
    for span, _, weights in sample.weight_blocks(queries, window):
        running = xp.cumsum(weights, axis=1)
        for found, share in zip(rows, shares, strict=True):
            reached = (running >= running[:, -1:] * share) & (weights > 0)
            found[span] = xp.where(running[:, -1] > 0, reached.argmax(axis=1), -1)
    return rows


def _in_batches(
    sample: Sample, queries: Queries, windows: Sequence[Window], rtol: float, shares: Sequence[float]
) -> Iterator[tuple[int, Array]]:
    xp, m = sample.xp, len(queries)
    work = _Work.of(sample, queries, windows[len(windows) // 2])
    brackets = _Brackets(sample, work, rtol, work.best(len(sample), m, len(shares))[1])
    batch = max(MOST_NUMBERS // max(brackets.count, 8), len(sample))
    if 0 < m <= batch:
        for index, sums in brackets.scan(queries, windows):
            yield index, xp.stack([brackets.find(queries, windows[index], sums, share) for share in shares])
        return
    for index, window in enumerate(windows):
        rows = xp.empty((len(shares), m), dtype=np.int64)
        with progress(math.ceil(m / batch)) as advance:
            for start in range(0, m, batch):
                part = queries.take(slice(start, start + batch))
                [(_, sums)] = brackets.scan(part, [window])
                for found, share in zip(rows, shares, strict=True):
                    found[start : start + batch] = brackets.find(part, window, sums, share)
                advance()
        yield index, rows


@dataclass(frozen=True)
class _Work:
    """Rough seconds for the steps of a search. ``crowding`` is the share of the pairs that tiles would visit."""

    costs: Costs
    d: int
    crowding: float
    linear: bool

    @staticmethod
    def of(sample: Sample, queries: Queries, window: Window) -> "_Work":
        d, compact = len(window.bandwidth), window.profile.compact
        linear = queries.radii is None and (d == 1 if compact else window.is_normal and d <= 3)
        work = _Work(sample.backend.costs, d, 1.0, linear)
        if d > 3 or work.walk(len(sample), len(queries)) < 100 * work.costs.call:
            return work
        box = (4.0 if compact else TILE_BOX) * window.bandwidth
        if queries.radii is not None:
            box = box * float(queries.radii.mean())
        return replace(work, crowding=float(sample.cloud.crowding(box).mean()))

    def walk(self, n: float, m: float) -> float:
        return n * m * self.costs.pair * (14 + 4 * self.d)

    def sums(self, n: float, m: float, columns: int) -> float:
        costs = self.costs
        pairs = m * min(n, n * self.crowding + LEAST_PAIRS)
        by_tiles = (n + m) * costs.ordered_point + pairs * (costs.pair + columns * costs.multiply_add)
        by_lattice = math.inf
        if self.linear:
            by_lattice = (n + m) * (columns + 4) * (costs.lattice_point / 4 + 16**self.d * costs.window_node * 1.5)
            by_lattice += columns * costs.call / 2
        return (6 if columns else 2) * costs.call + n * columns * costs.lattice_node + min(by_tiles, by_lattice)

    def best(self, n: float, m: float, levels: int = 1) -> tuple[float, int]:
        """Return the least cost of a search among n rows, and the number of brackets that has it."""
        return min(
            (self.sums(n, m, count - 1) + levels * count * self.finish(n / count, m / count, count > 1), count)
            for count in BRACKET_COUNTS
            if count == 1 or (count <= n and (count == 4 or count * n <= MOST_NUMBERS))
        )

    def finish(self, n: float, m: float, may_cut: bool = True) -> float:
        """Return the cost of settling the m queries that fell in a bracket of n rows."""
        walk = self.walk(n, m)
        return min(walk, self.best(n, m)[0]) if may_cut and walk > 4 * self.sums(n, m, 3) else walk


class _Brackets:
    """A sample cut into ``count`` runs of rows."""

    def __init__(self, sample: Sample, work: _Work, rtol: float, count: int) -> None:
        self.sample, self.xp, self.work, self.rtol, self.count = sample, sample.xp, work, rtol, count
        self.cuts = np.arange(count + 1) * len(sample) // count
        self.marked = sample
        if count > 1:
            below = self.xp.arange(len(sample)) < self.xp.asarray(self.cuts[1:-1, None])
            self.marked = sample.with_values(below.astype(np.float64))

    def scan(self, queries: Queries, windows: Sequence[Window]) -> Iterator[tuple[int, Sums]]:
        """Yield each window's sums: the total weight, then the weight below each inner cut."""
        return self.marked.scan(queries, windows, self.rtol, [Term(column) for column in range(self.count)])

    def find(self, queries: Queries, window: Window, sums: Sums, share: Array | float) -> Array:
        """Return the row at which each query's running weight reaches this share of its total."""
        xp, m = self.xp, len(queries)
        target, each = sums.total * share, xp.arange(m)
        bracket = (sums.scaled[1:] < target).sum(axis=0)
        below = xp.where(bracket > 0, sums.scaled[bracket, each], 0.0)
        cuts = xp.asarray(self.cuts)
        span = xp.stack([cuts[bracket], cuts[bracket + 1]])
        rows, walked = xp.full(m, -1, dtype=np.int64), sums.total > 0
        if large := self._too_large_to_walk(bracket):
            inside = sums.scaled[(bracket + 1) % self.count, each] - below
            shares = xp.clip((target - below) / xp.where(inside > 0, inside, 1.0), 0, 1)
            with progress(len(large)) as advance:
                for number in large:
                    chosen = xp.flatnonzero(walked & (bracket == number))
                    walked[chosen] = False
                    rows[chosen] = self._within(number, queries.take(chosen), window, shares[chosen])
                    advance()
        self._walk(rows, walked, queries, window, span, Sums(sums.log_scale, (target - below)[None]))
        if self.count > 1:
            # Where the running weight rests at its target, rounding can point to a bracket with no weight in it.
            span[0], span[1] = 0, len(self.sample)
            self._walk(rows, (rows < 0) & (sums.total > 0), queries, window, span, Sums(sums.log_scale, target[None]))
        return rows

    def _walk(self, rows: Array, mask: Array, queries: Queries, window: Window, span: Array, target: Sums) -> None:
        if len(chosen := self.xp.flatnonzero(mask)):
            span = self.xp.ascontiguousarray(span[:, chosen])
            crossing = self.sample.backend.crossing
            rows[chosen] = crossing(self.sample.points, queries.take(chosen), window, span, target.take(chosen))

    def _too_large_to_walk(self, bracket: Array) -> list[int]:
        work, n = self.work, len(self.sample) / self.count
        if self.count == 1 or work.finish(n, len(bracket)) == work.walk(n, len(bracket)):
            return []
        counts = self.sample.backend.to_host(self.xp.bincount(bracket)).tolist()
        return [number for number, m in enumerate(counts) if m and work.finish(n, m) < work.walk(n, m)]

    def _within(self, number: int, queries: Queries, window: Window, shares: Array) -> Array:
        """Search one bracket as a sample of its own."""
        xp, m = self.xp, len(queries)
        start, stop = self.cuts[number : number + 2].tolist()
        count = self.work.best(stop - start, m)[1]
        inner = _Brackets(self.sample.take(xp.arange(start, stop)), self.work, self.rtol, count)
        groups = [(xp.arange(m), queries)]
        if queries.exclude is not None:
            here = (queries.exclude >= start) & (queries.exclude < stop)
            groups = [
                (xp.flatnonzero(here), replace(queries, exclude=queries.exclude - start)),
                (xp.flatnonzero(~here), replace(queries, exclude=None)),
            ]
        rows = xp.empty(m, dtype=np.int64)
        for chosen, renumbered in groups:
            if len(chosen):
                part = renumbered.take(chosen)
                [(_, sums)] = inner.scan(part, [window])
                rows[chosen] = inner.find(part, window, sums, shares[chosen])
        return xp.where(rows < 0, -1, rows + start)
