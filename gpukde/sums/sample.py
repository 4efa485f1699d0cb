"""`Sample`: weighted points on a backend, and the choice of path for each sum over them."""

import functools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpukde.backends import available_backend
from gpukde.backends.protocol import Backend, Neighbours
from gpukde.backends.values import TOTAL, Array, Points, Queries, Request, Sums, Term
from gpukde.bandwidth import Window, log_determinant, whitening
from gpukde.sums import intervals
from gpukde.sums.cloud import Cloud
from gpukde.sums.lattice import plan as lattice_plan
from gpukde.sums.lattice import sampled
from gpukde.sums.lattice.plan import Spread
from gpukde.sums.magnitudes import Gauged, as_part
from gpukde.sums.nodes import Nodes
from gpukde.sums.summable import Summable
from gpukde.sums.whitened import whitened_sums

DIRECT_PAIRS = 10**6
WINDOWS_PER_PASS = 4
CAREFUL_SLOWDOWN = 20

log = logging.getLogger("gpukde.sums")


class Sample(Summable):
    """``coordinates`` (n, d), ``weights`` (n,) in (0, 1] or None, and ``values`` (C, n) in [−1, 1] or None.

    The arrays are float64, C-contiguous, on the backend, and never change. What is derived from them (their order
    in space, their last spread) is kept for the next call, and replaced whole, so threads may share a sample.
    """

    def __init__(
        self,
        backend: Backend,
        coordinates: Array,
        weights: Array | None = None,
        values: Array | None = None,
        extent: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        self.backend, self.xp = backend, backend.xp
        self.cloud = Cloud(backend, coordinates, extent)
        total_weight = float(len(coordinates) if weights is None else weights.sum())
        self.points = Points(coordinates, weights, values, total_weight, self.cloud.low, self.cloud.high)
        self._ordered: tuple[np.ndarray, Any] | None = None
        self.last_spread: tuple[Spread, Sample | None] | None = None
        self._whitened: tuple[np.ndarray, Sample] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as NumPy arrays, so that a machine without a GPU can load the sample."""
        arrays = self.points.coordinates, self.points.weights, self.points.values
        return restore, (self.backend.name, *(None if a is None else self.backend.to_host(a) for a in arrays))

    @property
    def plain(self) -> "Sample":
        return self

    def like(self, sample: "Sample") -> "Sample":
        return sample

    @functools.cached_property
    def effective_size(self) -> float:
        weights = self.points.weights
        return len(self) if weights is None else self.points.total_weight**2 / float(weights @ weights)

    def take(self, rows: Array) -> "Sample":
        points = self.points
        weights = None if points.weights is None else points.weights[rows]
        values = None if points.values is None else self.xp.ascontiguousarray(points.values[:, rows])
        return Sample(self.backend, points.coordinates[rows], weights, values)

    def with_values(self, values: Array | None) -> "Sample":
        points = self.points
        return Sample(self.backend, points.coordinates, points.weights, values, (points.low, points.high))

    def sums(self, queries: Queries, window: Window, rtol: float, terms: Sequence[Term] = TOTAL) -> Sums:
        [(_, sums)] = self.scan(queries, [window], rtol, terms)
        return sums

    def scan(
        self, queries: Queries, windows: Sequence[Window], rtol: float, terms: Sequence[Term] = TOTAL
    ) -> Iterator[tuple[int, Sums]]:
        """The windows share spreads, and passes over the pairs."""
        group: list[tuple[int, Request]] = []
        for index in sorted(range(len(windows)), key=lambda i: log_determinant(windows[i].bandwidth)):
            window = windows[index]
            request = Request(window, plain_terms(window, terms), rtol)
            if window.bandwidth.ndim == 2:
                yield index, whitened_sums(self, queries, request, Sample._requested)
            elif len(self) * len(queries) <= DIRECT_PAIRS or queries.radii is not None or queries.origins is not None:
                yield index, self.careful(queries, request, "direct")
            elif (sums := self._without_pairs(queries, request)) is not None:
                yield index, self._settled(sums, queries, request)
            else:
                if group and not (
                    len(group) < WINDOWS_PER_PASS and not request.order and _shares_a_pass(group[0][1].window, window)
                ):
                    yield from self._one_pass(queries, group)
                    group = []
                group.append((index, request))
        if group:
            yield from self._one_pass(queries, group)

    def grid_sums(
        self,
        axes: Sequence[np.ndarray],
        window: Window,
        rtol: float,
        terms: Sequence[Term] = TOTAL,
        log_floor: float | None = None,
    ) -> Sums:
        request = Request(window, plain_terms(window, terms), rtol)
        if (sums := self.fast_grid_sums(axes, request)) is None:
            return super().grid_sums(axes, window, rtol, terms, log_floor)
        return Nodes(self.xp, axes).settle(sums, rtol, lambda queries: self.careful(queries, request), log_floor)

    def fast_sums(self, queries: Queries, request: Request) -> Sums:
        """Return a fast pass alone, with its error estimates. The bandwidth is not a matrix."""
        request = replace(request, terms=plain_terms(request.window, request.terms))
        if queries.radii is not None or queries.origins is not None or not len(queries):
            return replace(self.careful(queries, request), error=self.xp.zeros(len(queries)))
        return as_part(self.xp, self._without_pairs(queries, request) or self.tile_sums(queries, request)[0], request)

    def fast_grid_sums(self, axes: Sequence[np.ndarray], request: Request) -> Sums | None:
        """Return a fast pass over a grid, with its error estimates, or None if its nodes are best taken as points."""
        nodes, request = Nodes(self.xp, axes), replace(request, terms=plain_terms(request.window, request.terms))
        separable = len(axes) > 1 and request.window.bandwidth.ndim == 1 and lattice_plan.applies(request)
        plan = (
            sampled.planner(self, request).on_grid(axes)
            if separable and len(self) * nodes.count > DIRECT_PAIRS
            else None
        )
        return sampled.on_grid(self, plan, axes, request) if plan else None

    def pair_totals(self, window: Window, rtol: float, terms: Sequence[Term] = TOTAL) -> np.ndarray:
        if window.bandwidth.ndim == 2:
            sample, _, plain = self.whiten(self.own_queries(False), window)
            return sample.pair_totals(plain, rtol, terms)
        request = Request(window, tuple(terms), rtol)
        worthwhile = lattice_plan.applies(request) and len(self) ** 2 > DIRECT_PAIRS
        plan = sampled.planner(self, request).over_pairs() if worthwhile else None
        return sampled.over_pairs(self, plan, request) if plan else super().pair_totals(window, rtol, terms)

    def nearest(self, queries: Queries, k: int, p: float = 2.0, after: Neighbours | None = None) -> Neighbours:
        """Return the k nearest points, by distance and then by row, that come after ``after`` in that order."""
        d = len(self.points.low)
        tree = self.tree(np.ones(d), len(queries) * CAREFUL_SLOWDOWN)
        return self.backend.nearest(tree, queries, k, 2.0 if d == 1 else p, after)

    def tile_sums(self, queries: Queries, request: Request, stretches: Sequence[float] = (1.0,)) -> list[Sums]:
        """Return the tiled fast pass at the window times each stretch."""
        log.debug("tiles")
        if request.keeps_digits:
            assert len(stretches) == 1
            return [self._gauged.sums(lambda sample, *asked: sample._tiled(*asked)[0], queries, request)]
        return self._tiled(queries, request, stretches)

    def careful(self, queries: Queries, request: Request, path: str = "careful") -> Sums:
        if not len(queries):
            return Sums(self.xp.zeros(0), self.xp.zeros((len(request.terms), 0)))
        log.debug(path)
        if request.keeps_digits and len(self) * len(queries) > DIRECT_PAIRS:
            return self._gauged.sums(Sample._searched, queries, request)
        return self._searched(queries, request)

    def _tiled(self, queries: Queries, request: Request, stretches: Sequence[float] = (1.0,)) -> list[Sums]:
        # Other windows cost more for each pair, or skip more, so ordering pays sooner.
        tree = self.tree(request.window.bandwidth, len(queries) * (1 if request.window.is_normal else 5))
        return self.backend.tile_sums(tree, queries, request, stretches)

    def _searched(self, queries: Queries, request: Request) -> Sums:
        tree = self.tree(
            request.window.bandwidth, len(queries) * CAREFUL_SLOWDOWN if len(self) * len(queries) > DIRECT_PAIRS else 0
        )
        return self.backend.exact_sums(tree, queries, request)

    @functools.cached_property
    def _gauged(self) -> Gauged:
        return Gauged(self)

    def tree(self, scales: np.ndarray, queries: int) -> Any:
        """Return the points in tiles: ordered in space, unless that costs more than skipping could save."""
        costs = self.backend.costs
        if self._ordered is not None and np.ptp(np.log(self._ordered[0] / scales)) < math.log(4):
            return self._ordered[1]
        if (
            len(self) * queries * (costs.pair + len(scales) * costs.pair_axis)
            < len(self) * costs.ordered_point + costs.call
        ):
            return self._unordered
        tree = self.backend.build_tree(self.points, scales)
        self.backend.synchronize()
        self._ordered = scales, tree
        return tree

    @functools.cached_property
    def _unordered(self) -> Any:
        return self.backend.build_tree(self.points, None)

    @functools.cached_property
    def line(self) -> intervals.Line:
        line = intervals.Line(self.xp, self.points)
        self.backend.synchronize()
        return line

    def whiten(self, queries: Queries, window: Window) -> tuple["Sample", Queries, Window]:
        """Return the sample, the queries and the window in coordinates where a matrix bandwidth is round."""
        xp, points, matrix = self.xp, self.points, whitening(window.bandwidth)
        cached = self._whitened
        if cached is None or not np.allclose(cached[0] / cached[0][0, 0], matrix / matrix[0, 0], rtol=1e-14, atol=0):
            whitened = self._centred(points.coordinates) @ xp.asarray(matrix)
            cached = matrix, Sample(self.backend, whitened, points.weights, points.values)
            self._whitened = cached
        used, sample = cached

        def move(coordinates: Array | None) -> Array | None:
            if coordinates is points.coordinates:
                return sample.points.coordinates
            return None if coordinates is None else self._centred(coordinates) @ xp.asarray(used)

        moved = replace(queries, coordinates=move(queries.coordinates), origins=move(queries.origins))
        return sample, moved, replace(window, bandwidth=np.full(len(matrix), used[0, 0] / matrix[0, 0]))

    def _requested(self, queries: Queries, request: Request) -> Sums:
        return self.sums(queries, request.window, request.rtol, request.terms)

    def _centred(self, coordinates: Array) -> Array:
        return coordinates - self.xp.asarray(np.median(self.cloud.probe, axis=0))

    def _settled(self, sums: Sums, queries: Queries, request: Request) -> Sums:
        sums = sums if queries.log_floor is None else as_part(self.xp, sums, request)
        return sums.settled(self.xp, request.rtol, queries, lambda missed: self.careful(missed, request))

    def _one_pass(self, queries: Queries, group: list[tuple[int, Request]]) -> Iterator[tuple[int, Sums]]:
        widest = group[-1][1]
        stretches = [request.window.stretch_from(widest.window) or 1.0 for _, request in group]
        for (index, request), sums in zip(group, self.tile_sums(queries, widest, stretches), strict=True):
            yield index, self._settled(sums, queries, request)

    def _without_pairs(self, queries: Queries, request: Request) -> Sums | None:
        """Return a fast pass that does not visit pairs, where one applies and beats tiles."""
        costs = self.backend.costs
        if intervals.applies(self.points, queries, request):
            if (
                len(self) * len(queries) * costs.pair
                < (len(self) + len(queries)) * costs.ordered_point / 2 + 2 * costs.call
            ):
                return None
            log.debug("intervals")
            return intervals.interval_sums(self.line, queries, request)
        if not lattice_plan.applies(request):
            return None
        own = queries.coordinates is self.points.coordinates
        plan = sampled.planner(self, request).at_points(self.cloud if own else Cloud(self.backend, queries.coordinates))
        return sampled.at_points(self, plan, queries, request) if plan else None


def restore(backend_name: str, *arrays: np.ndarray | None) -> Sample:
    """Rebuild a pickled sample. Stored models refer to this function by name."""
    backend = available_backend(backend_name)
    return Sample(backend, *(None if array is None else backend.asarray(array) for array in arrays))  # type: ignore[arg-type]


def plain_terms(window: Window, terms: Sequence[Term]) -> tuple[Term, ...]:
    """A normal window's slope is its first moment, which every fast path serves."""
    return tuple(Term(t.value, (*t.axes, t.slope)) if window.is_normal and t.slope is not None else t for t in terms)


def _shares_a_pass(narrowest: Window, window: Window) -> bool:
    """One pass skips only what the widest window can. A step's edge must be decided at its own bandwidth."""
    stretch, d = window.stretch_from(narrowest), len(window.bandwidth)
    return stretch is not None and not window.profile.has_step and (d > 5 or stretch**d <= 4)
