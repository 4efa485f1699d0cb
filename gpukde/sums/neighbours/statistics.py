"""Means and quantiles over each query's k nearest rows, every row tied with the k-th included.

One search lists a neighbour more than the largest k. Ties that end within the list are read off it. Those that run to
its end may go on for thousands of rows, so they are summed under a rectangular window that just holds them.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpukde.backends.values import Array, Queries, Sums, value_terms
from gpukde.bandwidth import Window
from gpukde.kernels import KERNELS
from gpukde.sums.neighbours.search import batches, distinct_queries, tie_ends
from gpukde.sums.plan import Plan
from gpukde.sums.quantiles import TIE, in_order, kernel_quantiles

EXACT = 1e-12
CLASSES_AT_ONCE = 15
# In more dimensions a window skips little and ties are few, so a somewhat longer list is tried first.
FEW_DIMENSIONS = 3
FURTHER = 24
LEAST_RADIUS = 1e-170
"""Less than any positive distance whose square does not underflow, and far from underflowing itself."""


class Statistic(ABC):
    """``size`` numbers that sum up the value columns of a neighbourhood."""

    size: int

    def __init__(self, plan: Plan) -> None:
        self.plan, self.sample, self.searcher, self.xp = plan, plan.sample, plan.searcher, plan.xp
        self.values: Array = plan.sample.values
        self.window = Window(KERNELS["rectangular"], np.ones(len(plan.rows.low)), plan.geometry.p)

    def at(self, queries: Queries, k: int, finish: Callable[[Array], Array] = lambda part: part) -> Array:
        """Return the (size, m) statistics for one k, or what ``finish`` makes of them, a batch at a time."""
        queries, copies = distinct_queries(self.sample.backend, queries)
        parts = [finish(part[..., 0]) for _, part in self.scan(queries, np.array([k]))]
        return self.xp.concatenate(parts or [finish(self.xp.empty((self.size, 0)))], axis=-1)[..., copies]

    def scan(self, queries: Queries, ks: np.ndarray) -> Iterator[tuple[slice, Array]]:
        """Yield spans of the queries with their (size, queries, len(ks)) statistics. ``ks`` increase."""
        count = int(ks[-1]) + 1
        for span in batches(len(queries), 6 * count + 2 * self.size * len(ks)):
            yield span, self._searched(queries.take(span), ks, count)

    def _searched(self, queries: Queries, ks: np.ndarray, wanted: int) -> Array:
        xp, available = self.xp, self.searcher.available(queries)
        count, first_search = min(wanted, available), wanted == ks[-1] + 1
        distances, rows = self.searcher.search(queries, count)
        if len(ks) == 1 and first_search and count < available:
            limits = self.searcher.tie_limits(queries, distances[:, -2:])
            results, unfinished = self._listed(rows[:, :-1], None), distances[:, -1:] <= limits[:, :1]
        else:
            limits = self.searcher.tie_limits(queries, distances)
            ends = tie_ends(xp, distances, limits, xp.asarray(ks - 1))
            results, unfinished = self._listed(rows, ends), ends == count
        if count == available or not len(tied := xp.flatnonzero(unfinished[:, -1])):
            return results
        if first_search and len(self.window.bandwidth) > FEW_DIMENSIONS:
            results[:, tied] = self._searched(queries.take(tied), ks, count + FURTHER)
        else:
            radii = xp.maximum(limits[tied, -1], LEAST_RADIUS)
            whole = self._within(replace(queries.take(tied), radii=radii))
            results[:, tied] = xp.where(unfinished[tied], whole[..., None], results[:, tied])
        return results

    @abstractmethod
    def _listed(self, rows: Array, ends: Array | None) -> Array:
        """Return (size, m, J) statistics of the first ``ends`` (m, J) of each query's rows; of all, if None."""

    @abstractmethod
    def _within(self, queries: Queries) -> Array:
        """Return (size, m) statistics of the rows nearer than each query's radius."""


class Means(Statistic):
    """The weighted mean of each value column."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.size = len(self.values)

    def _listed(self, rows: Array, ends: Array | None) -> Array:
        xp, given = self.xp, self.sample.weights

        def added(numbers: Array) -> Array:
            if ends is None:
                return (numbers @ xp.ones(rows.shape[1]))[:, None]
            return xp.take_along_axis(xp.cumsum(numbers, axis=1), ends - 1, axis=1)

        if given is None:
            return xp.stack([added(column[rows]) for column in self.values]) / (rows.shape[1] if ends is None else ends)
        weights = given[rows]
        return xp.stack([added(column[rows] * weights) for column in self.values]) / added(weights)

    def _within(self, queries: Queries) -> Array:
        if queries.exclude is None or queries.groups is not None or self.plan.geometry.distances:
            return self._each(queries)
        xp, terms = self.xp, value_terms(self.size)
        sized = Queries(xp.concatenate([queries.coordinates, queries.radii[:, None]], axis=1))  # type: ignore[index]
        distinct, copies = distinct_queries(self.sample.backend, sized, 1)
        if 2 * len(distinct) > len(queries):
            return self._each(queries)
        # Copies of a row share one sum, and each takes its own part off.
        places = Queries(xp.ascontiguousarray(distinct.coordinates[:, :-1]), radii=distinct.column(-1).copy())
        sums = self.plan.sums(places, self.window, EXACT, terms)
        whole = (sums.scaled * xp.exp(sums.log_scale))[:, copies]
        own = xp.stack([xp.ones(len(queries)) * self.sample.amounts(term.value, queries.exclude) for term in terms])
        means = Sums(xp.zeros(len(queries)), whole - own).means()
        if len(heavy := xp.flatnonzero(2 * own[0] > whole[0])):
            means[:, heavy] = self._each(queries.take(heavy))
        return means

    def _each(self, queries: Queries) -> Array:
        return self.plan.sums(queries, self.window, EXACT, value_terms(self.size)).means()


class Shares(Statistic):
    """The weighted share of each class. One value column holds ``class number / classes``, however many there are."""

    def __init__(self, plan: Plan, classes: int) -> None:
        super().__init__(plan)
        self.size = classes

    def _listed(self, rows: Array, ends: Array | None) -> Array:
        xp, given, m = self.xp, self.sample.weights, len(rows)
        codes = class_numbers(xp, self.values[0][rows], self.size)
        weights = xp.ones(rows.shape) if given is None else given[rows]
        if ends is None:
            cells = (codes * m + xp.arange(m)[:, None]).ravel()
            totals = xp.bincount(cells, weights.ravel(), self.size * m).reshape(self.size, m, 1)
        else:
            running = (xp.cumsum(weights * (codes == code), axis=1) for code in range(self.size))
            totals = xp.stack([xp.take_along_axis(counts, ends - 1, axis=1) for counts in running])
        return totals / totals.sum(axis=0)

    def _within(self, queries: Queries) -> Array:
        xp, parts = self.xp, []
        codes = class_numbers(xp, self.values[0], self.size)
        for first in range(0, self.size, CLASSES_AT_ONCE):
            indicators = codes == xp.arange(first, min(first + CLASSES_AT_ONCE, self.size))[:, None]
            marked = self.plan.over(self.sample.with_values(indicators.astype(np.float64)))
            parts.append(Means(marked)._within(queries))
        return xp.concatenate(parts)


def class_numbers(xp: Any, values: Array, classes: int) -> Array:
    """Return the class numbers in a value column of `Shares`."""
    return xp.rint(values * classes).astype(np.int64)


class Quantiles(Statistic):
    """For each value column and then each level, the least value at which the running weight reaches that share."""

    def __init__(self, plan: Plan, levels: Sequence[float]) -> None:
        super().__init__(plan)
        self.levels, self.size = levels, len(self.values) * len(levels)

    def _listed(self, rows: Array, ends: Array | None) -> Array:
        xp, given, (m, count) = self.xp, self.sample.weights, rows.shape
        results = xp.empty((len(self.values), len(self.levels), m, 1 if ends is None else ends.shape[1]))
        for column, found in zip(self.values, results, strict=True):
            values = column[rows]
            order = xp.argsort(values, axis=1)
            values = xp.take_along_axis(values, order, axis=1)
            weights = xp.ones((1, count)) if given is None else given[xp.take_along_axis(rows, order, axis=1)]
            for j in range(results.shape[-1]):
                running = xp.cumsum(weights if ends is None else weights * (order < ends[:, j : j + 1]), axis=1)
                for t, level in enumerate(self.levels):
                    first = (running >= running[:, -1:] * (level * (1 - TIE))).argmax(axis=1)
                    found[t, :, j] = values[xp.arange(m), first]
        return results.reshape(self.size, m, -1)

    @functools.cached_property
    def _ordered(self) -> list[tuple[Plan, Array]]:
        """For each value column, the rows in its order, and where each row went."""
        sorted_by = (in_order(self.plan.over(self.sample.with_values(c[None]))) for c in self.values)
        return [(ordered, self.xp.argsort(order)) for ordered, order in sorted_by]

    def _within(self, queries: Queries) -> Array:
        parts = []
        for ordered, places in self._ordered:
            renumbered = queries if queries.exclude is None else replace(queries, exclude=places[queries.exclude])
            parts += [found for _, found in kernel_quantiles(ordered, renumbered, [self.window], EXACT, self.levels)]
        return self.xp.concatenate(parts)
