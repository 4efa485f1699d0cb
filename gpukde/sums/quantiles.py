"""Quantiles under kernel weights, for rows that come in increasing order of their response.

The rows are cut into brackets. The weight below each cut is an ordinary kernel sum of an indicator, so any fast path
finds the bracket in which a query's running weight reaches its target. Only that bracket is then walked, row by row.
A bracket too large to walk is a sample of its own, and is cut again.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpukde.backends.protocol import Costs
from gpukde.backends.values import TOTAL, Array, Queries, Request, Sums, Term, comparisons, log_affinities
from gpukde.bandwidth import Window, whitening
from gpukde.geometry.distant import MOST_IMAGES
from gpukde.geometry.images import Images, mirrors_for, squared_reach
from gpukde.progress import progress
from gpukde.sums.paths import dense
from gpukde.sums.paths.lattice.path import MOST_LATTICE_COLUMNS
from gpukde.sums.paths.lattice.pricing import LEAST_PAIRS, TILE_BOX
from gpukde.sums.plan import Plan

TIE = 1e-13
"""A running weight within this share of its target has reached it, so that rounding does not decide exact ties."""

MOST_NUMBERS = 2**25
"""The size of the indicator columns, and of their sums for one batch of queries."""

# A walk under periods is made of array operations, over every image.
WALKED_NUMBERS, IMAGE_WALK_SLOWDOWN = 2**22, 8.0

# A GPU's tile pass serves seven value columns at a time.
BRACKET_COUNTS = (1, 4, 8, 15, 22, 36, 57, 92)


def in_order(plan: Plan) -> tuple[Plan, Array]:
    """Return the rows in increasing order of their first value column, and the numbers that they had before."""
    order = plan.xp.argsort(plan.sample.values[0])  # type: ignore[index]
    return plan.over(plan.sample.take(order)), order


def kernel_quantiles(
    plan: Plan, queries: Queries, windows: Sequence[Window], rtol: float, levels: Sequence[float]
) -> Iterator[tuple[int, Array]]:
    """Yield each window's index, in any order, with (levels, m) quantiles of rows that are `in_order`.

    A quantile is the first value at which the running weight reaches that share of the query's total, to within
    ``rtol``. It is NaN where the window is empty.
    """
    values, shares = plan.sample.values[0], [level * (1 - max(TIE, rtol * 1e-5)) for level in levels]  # type: ignore[index]
    queries = plan.inside(queries)[0]
    found = _in_batches(plan, queries, windows, rtol, shares)
    if plan.geometry.distances or any(window.neighbours or window.bandwidth.ndim == 2 for window in windows):
        sized = zip(plan.with_radii(queries, windows), windows, strict=True)
        found = enumerate(_alone(plan, at, window, rtol, shares) for at, window in sized)
    for index, rows in found:
        yield index, plan.xp.where(rows < 0, math.nan, values[rows])


def _alone(plan: Plan, queries: Queries, window: Window, rtol: float, shares: Sequence[float]) -> Array:
    xp, sample = plan.xp, plan.sample
    if distances := plan.geometry.distances:
        # Every weight has to be computed anyway, so add them all up.
        rows = xp.empty((len(shares), len(queries)), dtype=np.int64)
        for span, block, found in dense.blocks(sample, distances, queries):
            weights = dense.scaled_weights(sample, found, block, window)[1]
            for k, share in enumerate(shares):
                rows[k, span] = _first_reaching(xp, weights, weights.sum(axis=1) * share)
        return rows
    if window.bandwidth.ndim == 2 and not plan.geometry.domain:
        change, sample = sample.whitened(window.bandwidth)
        plan, queries, window = (
            plan.over(sample),
            change.queries(xp, queries),
            change.request(Request(window, (), rtol)).window,
        )
    [(_, rows)] = _in_batches(plan, queries, [window], rtol, shares)
    return rows


def _first_reaching(xp: Any, weights: Array, targets: Array) -> Array:
    """Return `Backend.row_at_weight` for a row of weights for each query."""
    running = xp.cumsum(weights, axis=1)
    reached = (running >= xp.minimum(targets, running[:, -1])[:, None]) & (weights > 0)
    return xp.where(running[:, -1] > 0, reached.argmax(axis=1), -1)


def _walk_with_images(
    plan: Plan, queries: Queries, request: Request, span: Array, target: Sums, log_total: Array
) -> Array:
    """Return `Backend.row_at_weight` under periods, where a row weighs as all the query's images see it."""
    xp, sample, domain, window = plan.xp, plan.sample, plan.geometry.domain, request.window
    assert domain is not None
    reach, length = squared_reach(domain, request, sample.total_weight, log_total), int((span[1] - span[0]).max())
    mirrors, found = mirrors_for(domain, request, sample.sketch.extent, reach), xp.empty(len(queries), dtype=np.int64)
    if mirrors.copies > MOST_IMAGES:
        raise ValueError(f"A query lies so far from the data that over {MOST_IMAGES:,} images of it count.")
    step, matrix = max(1, WALKED_NUMBERS // (length * len(window.box) * mirrors.copies)), whitening(window.bandwidth)
    for start in range(0, len(queries), step):
        block = queries.take(some := slice(start, start + step))
        rows = span[0, some, None] + xp.arange(length)
        counted = (
            rows < span[1, some, None]
            if block.exclude is None
            else (rows < span[1, some, None]) & (rows != block.exclude[:, None])
        )
        rows, weights = xp.minimum(rows, len(sample) - 1), xp.zeros(rows.shape)
        compared = comparisons(sample, block, window)
        multiples = xp.exp(log_affinities(xp, compared, rows, xp.arange(len(block))[:, None])) if compared else 1.0
        for images in (
            Images(xp.arange(len(block)), block.coordinates, None, None),
            *mirrors.of(xp, block.coordinates, reach[some]),
        ):
            offsets = sample.coordinates[rows[images.rows]] - images.coordinates[:, None]
            u = offsets @ xp.asarray(matrix) if window.bandwidth.ndim == 2 else offsets / xp.asarray(window.bandwidth)
            given = None if sample.weights is None else sample.weights[rows[images.rows]]
            r, log_scale = xp.linalg.norm(u, window.p, axis=2), target.log_scale[some][images.rows]
            xp.add.at(weights, images.rows, dense.profile_weights(xp, window, r, given, log_scale)[1])
        places = _first_reaching(xp, weights * counted * multiples, target.total[some])
        found[some] = xp.where(places < 0, -1, span[0, some] + places)
    return found


def _in_batches(
    plan: Plan, queries: Queries, windows: Sequence[Window], rtol: float, shares: Sequence[float]
) -> Iterator[tuple[int, Array]]:
    xp, m = plan.xp, len(queries)
    work = _Work.of(plan, queries, windows[len(windows) // 2])
    brackets = _Brackets(plan, work, rtol, work.best(len(plan), m, len(shares))[1])
    batch = max(MOST_NUMBERS // max(brackets.count, 8), len(plan))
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
    walk_slowdown: float

    @staticmethod
    def of(plan: Plan, queries: Queries, window: Window) -> "_Work":
        d, compact = len(window.bandwidth), window.profile.compact
        linear = queries.radii is None and (d == 1 if compact else window.is_normal and d <= MOST_LATTICE_COLUMNS)
        work = _Work(plan.backend.costs, d, 1.0, linear, IMAGE_WALK_SLOWDOWN if plan.geometry.domain else 1.0)
        if d > 3 or work.walk(len(plan), len(queries)) < 100 * work.costs.call:
            return work
        box = (4.0 if compact else TILE_BOX) * window.box
        if queries.radii is not None:
            box = box * float(queries.radii.mean())
        return replace(work, crowding=float(plan.rows.sketch.crowding(box).mean()))

    def walk(self, n: float, m: float) -> float:
        return n * m * self.costs.pair * self.costs.double * (14 + 4 * self.d) * self.walk_slowdown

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

    def __init__(self, plan: Plan, work: _Work, rtol: float, count: int) -> None:
        self.plan, self.xp, self.work, self.rtol, self.count = plan, plan.xp, work, rtol, count
        self.sample = sample = plan.sample
        self.cuts = np.arange(count + 1) * len(sample) // count
        self.marked = plan
        if count > 1:
            below = self.xp.arange(len(sample)) < self.xp.asarray(self.cuts[1:-1, None])
            self.marked = plan.over(sample.with_values(below.astype(np.float64)))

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
        self._walk(rows, walked, queries, window, span, sums, target - below)
        if self.count > 1:
            # Where the running weight rests at its target, rounding can point to a bracket with no weight in it.
            span[0], span[1] = 0, len(self.sample)
            self._walk(rows, (rows < 0) & (sums.total > 0), queries, window, span, sums, target)
        return rows

    def _walk(
        self, rows: Array, mask: Array, queries: Queries, window: Window, span: Array, sums: Sums, target: Array
    ) -> None:
        if len(chosen := self.xp.flatnonzero(mask)):
            span, queries = self.xp.ascontiguousarray(span[:, chosen]), queries.take(chosen)
            goal = Sums(sums.log_scale, target[None]).take(chosen)
            if self.plan.geometry.domain:
                request, known = Request(window, TOTAL, self.rtol), sums.take(chosen).log_total(self.xp)
                rows[chosen] = _walk_with_images(self.plan, queries, request, span, goal, known)
            else:
                rows[chosen] = self.plan.backend.row_at_weight(self.sample.points, queries, window, span, goal)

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
        inner = _Brackets(self.plan.over(self.sample.take(xp.arange(start, stop))), self.work, self.rtol, count)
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
