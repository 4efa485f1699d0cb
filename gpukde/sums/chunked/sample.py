"""`Chunked`: a sample whose rows are met a chunk at a time."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn, cast

import numpy as np

from gpukde.backends.values import TOTAL, Array, Points, Queries, Request, Sums, Term
from gpukde.bandwidth import Window, log_determinant
from gpukde.domain import Domain
from gpukde.limits import require_memory
from gpukde.progress import progress
from gpukde.sums.chunked import shared, tasks
from gpukde.sums.chunked.chunk import NumberedPoints, Rows
from gpukde.sums.chunked.passes import Passes
from gpukde.sums.chunked.shared import View
from gpukde.sums.chunked.source import Pending, Source, row_bytes
from gpukde.sums.lattice import run as lattice
from gpukde.sums.sample import Sample, plain_terms
from gpukde.sums.summable import Score, Summable


@dataclass(frozen=True, eq=False)
class Outline:
    """What is known of all the rows of positive weight. It stands in for `Points`, whose arrays it refuses.

    ``lightest`` is the least weight, or None if all are equal. ``workers`` names the backend that meets the chunks.
    """

    count: int
    total_weight: float
    effective_size: float
    lightest: float | None
    low: np.ndarray
    high: np.ndarray
    workers: str

    def __len__(self) -> int:
        return self.count

    def _refuse(self) -> NoReturn:
        raise ValueError("This needs all the rows at once, and the data are in chunks. Fit on an array in memory.")

    coordinates = weights = values = amounts = property(_refuse)


class Chunked(Summable):
    """The rows of ``source``. ``share`` holds an even share of them. A row is left out by its number in the source."""

    def __init__(self, source: Source, outline: Outline, share: Sample) -> None:
        if share.backend is not source.backend:
            arrays = share.points.coordinates, share.points.weights, share.points.values
            moved = (None if a is None else source.backend.asarray(share.backend.to_host(a)) for a in arrays)
            share = Sample(source.backend, *moved)  # type: ignore[arg-type]
        self.source, self.outline, self.share = source, outline, share
        self.backend, self.xp, self.domain = source.backend, source.backend.xp, source.reading.domain
        low, high = outline.low, outline.high
        weights = None if outline.lightest is None else np.array([outline.lightest])
        stand_in = Points(range(outline.count), weights, None, outline.total_weight, low, high)
        self.passes = Passes(source, View(stand_in, np.median(share.cloud.probe, axis=0), None), share)
        if self.domain is not None:
            strays = (low < self.domain.low) | (high > self.domain.high)
            low, high = np.where(strays, self.domain.low, low), np.where(strays, self.domain.high, high)
        self.widest = np.full(len(low), np.inf) if self.domain is None else self.domain.repeats / 2
        self.points = cast(Points, replace(outline, low=low, high=high))

    def __reduce__(self) -> tuple[Any, ...]:
        return Chunked, (self.source, self.outline, self.share)

    def within(self, domain: Domain | None) -> "Chunked":
        """Return these rows with all their images under bounds and periods."""
        source = replace(self.source, reading=replace(self.source.reading, domain=domain))
        return self if domain is None else Chunked(source, self.outline, self.share)

    @functools.cached_property
    def plain(self) -> Sample:
        return self.like(self.share).plain

    def like(self, sample: Sample) -> Summable:
        return self.source.reading.summable(sample)

    @property
    def effective_size(self) -> float:
        return self.outline.effective_size

    @property
    def held_rows(self) -> int:
        return 0

    def whole(self, purpose: str) -> Summable:
        if self.source.is_lazy:
            raise ValueError(f"{purpose} needs all the rows in one place, so it cannot work on a Dask array.")
        needed, what = len(self) * row_bytes(self.source.columns), f"{purpose} needs all the rows in memory"
        require_memory(self.backend, needed, what, "Fit on a share of the rows.")
        rows = self.passes.gather(math.inf, tasks.spaced_rows, 1.0)
        assert rows is not None
        return self.like(rows.sample(self.backend))

    def leaving_out(self, rows: Points) -> Queries:
        assert isinstance(rows, NumberedPoints)
        return Queries(rows.coordinates, rows.numbers)

    def row_means(self, numbers: Callable[[Any, Points], Sequence[Array]]) -> np.ndarray:
        middle = self.plain.points.low / 2 + self.plain.points.high / 2
        return self.source.total(tasks.added, tasks.row_totals, numbers, middle) / self.total_weight

    def total_of(self, task: Callable[[Sample], Array]) -> Array:
        return self.source.total(tasks.added, tasks.total_of, task)

    def sums(self, queries: Queries, window: Window, rtol: float, terms: Sequence[Term] = TOTAL) -> Sums:
        return self.passes.sums(queries, _request(window, rtol, terms))

    def promises(
        self, blocks: Sequence[Pending], m: int, window: Window, rtol: float, terms: Sequence[Term]
    ) -> list[Pending]:
        """Return promises of `sums` for blocks of plain queries, m in all, that are promises themselves."""
        request = _request(window, rtol, terms)
        route = self.passes.route_like_data(request, m, lazily=True)
        return [self.passes.promise(queries, request, route) for queries in blocks]

    def grid_sums(
        self,
        axes: Sequence[np.ndarray],
        window: Window,
        rtol: float,
        terms: Sequence[Term] = TOTAL,
        log_floor: float | None = None,
    ) -> Sums:
        sums = self.passes.grid_sums(axes, _request(window, rtol, terms), log_floor)
        return sums or super().grid_sums(axes, window, rtol, terms, log_floor)

    def loo_means(self, windows: Sequence[Window], rtol: float, terms: Sequence[Term], score: Score) -> np.ndarray:
        totals = {}
        with progress(len(windows)) as advance:
            # The narrowest window's lattice serves the wider ones.
            for index in sorted(range(len(windows)), key=lambda i: log_determinant(windows[i].bandwidth)):
                totals[index] = self._own_totals(_request(windows[index], rtol, terms), score, leave_out=True)
                advance()
        return np.array([totals[index] for index in range(len(windows))]) / self.total_weight

    def pair_totals(self, window: Window, rtol: float, terms: Sequence[Term] = TOTAL) -> np.ndarray:
        request = _request(window, rtol, terms)
        route = self.passes.route(request, lambda planner, _: planner.over_pairs())
        if route and not route.lattice.rest:
            return lattice.over_pairs(self.backend, route.lattice.spread, route.lattice.view.request(request))
        return self._own_totals(request, _unscaled, leave_out=False)

    def own_total(self, window: Window, rtol: float) -> float:
        """Return the part of `pair_totals` that pairs each row with itself or with one of its own images."""
        if self.domain is None:
            return self.total_weight**2 / self.effective_size
        return self.source.total(tasks.added, tasks.own_total, Request(window, TOTAL, rtol))

    def own_sums(self, window: Window, rtol: float, terms: Sequence[Term]) -> Iterator[Pending]:
        """Yield, a chunk at a time, all rows of the source (of weight zero too) and their leave-one-out sums."""
        request = _request(window, rtol, terms)
        if found := self._from_lattice(request, None, leave_out=True):
            route, _, hard, exact = found
            return self.source.each(shared.own_sums, *route, request, hard, exact)
        return (
            self.source.call(tasks.paired, queries, self.passes.promise(queries, request))
            for queries in self.source.each(tasks.every_query)
        )

    def _own_totals(self, request: Request, score: Score, leave_out: bool) -> np.ndarray:
        source = self.source
        if found := self._from_lattice(request, score, leave_out):
            _, totals, hard, exact = found
            return np.asarray(totals + tasks.scored(self.backend, exact, hard, request, score))

        def totals_of(rows: Pending) -> Pending:
            sums = self.passes.promise(source.call(tasks.as_queries, rows, leave_out), request)
            return source.call(tasks.scored, sums, rows, request, score)

        return source.get(source.merged(tasks.added, map(totals_of, source.each(tasks.kept_rows))))

    def _from_lattice(
        self, request: Request, score: Score | None, leave_out: bool
    ) -> tuple[Any, np.ndarray | float, Rows, Sums] | None:
        """Return a route, the total scores of the rows that it settles, and the other rows with their sums."""
        if not (route := self.passes.route_like_data(request, len(self))):
            return None
        merge = partial(shared.merged_scores, self.passes.most_rows)
        totals, parts = self.source.total(merge, shared.scores, *route, request, leave_out, score)
        if parts is None:
            return None
        hard = Rows.joined(self.xp, parts)
        return route, totals, hard, self.passes.careful(tasks.as_queries(self.backend, hard, leave_out), request)


def _request(window: Window, rtol: float, terms: Sequence[Term]) -> Request:
    return Request(window, plain_terms(window, terms), rtol)


def _unscaled(xp: Any, sums: Sums, rows: Points, window: Window) -> list[Array]:
    return list(sums.scaled * xp.exp(sums.log_scale))
