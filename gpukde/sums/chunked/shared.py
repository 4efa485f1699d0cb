"""One lattice for all chunks. Nodes lie at fixed places, so the chunks' spreads add up, and one blur serves them."""

import functools
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpukde.backends.protocol import Backend
from gpukde.backends.values import Array, Frame, Points, Queries, Request, Sums
from gpukde.bandwidth import whitening
from gpukde.sums.chunked.chunk import Chunk, Rows
from gpukde.sums.chunked.source import CHUNK_BYTES
from gpukde.sums.chunked.tasks import Gathered, every_query, gathered, scored
from gpukde.sums.cloud import Cloud
from gpukde.sums.lattice import run, sampled
from gpukde.sums.lattice.layout import Layout
from gpukde.sums.lattice.plan import Plan, Planner, Spread
from gpukde.sums.nodes import Nodes
from gpukde.sums.summable import Score

log = logging.getLogger("gpukde.sums")


class SharedCloud(Cloud):
    """A cloud of ``n`` points, known by a share of them and by the extent of all."""

    def __init__(self, backend: Backend, share: Array, extent: tuple[np.ndarray, np.ndarray], n: int) -> None:
        super().__init__(backend, share, extent)
        self.n = n

    def __len__(self) -> int:
        return self.n

    @functools.cached_property
    def probe(self) -> np.ndarray:
        return Cloud(self.backend, self.coordinates, (self.low, self.high)).probe


class SharedPlanner(Planner):
    """Counts that tiles meet the queries once for each chunk, and that each chunk fills a lattice of its own."""

    def __init__(self, points: Cloud, total_weight: float, earlier: Spread | None, request: Request, chunks: int):
        super().__init__(points, total_weight, earlier, request)
        self.chunks = chunks

    def on_grid(self, axes: Sequence[np.ndarray]) -> Plan | None:
        """The fringe serves far nodes cheaply, so a finer lattice is worth neither a second spread nor much memory."""
        shape = tuple(map(len, axes))
        usual = self._plan(self.usual, math.prod(shape), shape, None, 0.0)
        if usual and usual.source is self.earlier:
            return usual
        best = super().on_grid(axes)
        return usual if best and usual and self._bytes(best.source) > CHUNK_BYTES else best

    def _tile_cost(self, m: int, crowding: float) -> float:
        return super()._tile_cost(m, crowding) + self.chunks * (self.costs.call + m * self.costs.ordered_point)

    def _bytes(self, *layouts: Layout | Spread | None) -> int:
        """The total so far and one chunk's part are held at once."""
        return 2 * 8 * len(self.columns) * sum(math.prod(option.frame.shape) for option in layouts if option)

    def _fits(self, *layouts: Layout | None) -> bool:
        return super()._fits(*layouts) and self._bytes(*layouts) <= max(2**24, self.points.backend.free_memory() / 2)

    def _blur_cost(self, source: Frame, shape: tuple[int, ...] | None) -> float:
        adding = self.chunks * len(self.columns) * math.prod(source.shape) * self.costs.lattice_node
        return super()._blur_cost(source, shape) + (0 if self.earlier and source is self.earlier.frame else adding)


@dataclass(frozen=True, eq=False)
class View:
    """The lattice's coordinates: ``(x − centre) @ matrix``, in which a matrix bandwidth is round, or else x itself.

    ``outline`` stands for all the points. It has their number and total weight, and as its weights the least.
    """

    outline: Points
    centre: np.ndarray
    matrix: np.ndarray | None

    def serving(self, request: Request) -> "View":
        """Return a view for the request's bandwidth: this one, if it will do."""
        bandwidth = request.window.bandwidth
        if bandwidth.ndim == 1:
            return self if self.matrix is None else replace(self, matrix=None)
        matrix = whitening(bandwidth) / whitening(bandwidth)[0, 0]
        alike = self.matrix is not None and np.allclose(self.matrix, matrix, rtol=1e-14, atol=0)
        return self if alike else replace(self, matrix=matrix)

    def request(self, request: Request) -> Request:
        if self.matrix is None:
            return request
        bandwidth = np.full(len(self.matrix), 1 / whitening(request.window.bandwidth)[0, 0])
        return replace(request, window=replace(request.window, bandwidth=bandwidth))

    def place(self, xp: Any, coordinates: Array) -> Array:
        return coordinates if self.matrix is None else (coordinates - xp.asarray(self.centre)) @ xp.asarray(self.matrix)

    def cloud(self, backend: Backend, share: Array, n: int) -> Cloud:
        low, high = self.outline.low, self.outline.high
        if self.matrix is not None:
            ends = (np.stack([low, high]) - self.centre)[:, :, None] * self.matrix
            slack = 1e-12 * abs(ends).sum(axis=(0, 1))
            low, high = ends.min(axis=0).sum(axis=0) - slack, ends.max(axis=0).sum(axis=0) + slack
        return SharedCloud(backend, self.place(backend.xp, share), (low, high), n)


class Lattice(NamedTuple):
    """The spread of some chunks, and their rows that lie outside it, in the view's coordinates."""

    view: View
    spread: Spread
    rest: Gathered


def spread(chunk: Chunk, view: View, request: Request, plan: Plan) -> Lattice:
    backend, xp, layout = chunk.backend, chunk.xp, plan.source
    assert isinstance(layout, Layout)
    rows = chunk.kept._replace(coordinates=view.place(xp, chunk.kept.coordinates))
    if not len(rows.numbers):
        fields = {term.value: xp.zeros(layout.frame.shape) for term in request.terms}
        return Lattice(view, Spread(plan.design, layout.frame, fields, None), ())
    part = run.spread(backend, _points(view, rows), request, plan.design, layout)
    return Lattice(view, replace(part, outside=None), () if part.outside is None else (rows.take(xp, part.outside),))


def merged(most: int, in_place: bool, xp: Any, first: Lattice, second: Lattice) -> Lattice:
    fields = {
        column: xp.add(field, second.spread.fields[column], out=field if in_place else None)
        for column, field in first.spread.fields.items()
    }
    return Lattice(first.view, replace(first.spread, fields=fields), gathered(most, xp, first.rest, second.rest))


def at_points(backend: Backend, lattice: Lattice, target: Frame, queries: Queries, request: Request) -> Sums:
    """Return a fast pass that leaves no row out. Queries outside ``target`` are left to the careful pass."""
    xp, request = backend.xp, lattice.view.request(request)
    if lattice.rest is None or not len(queries):
        return Sums.unknown(xp, len(request.terms), len(queries))
    log.debug("lattice")
    coordinates, reach = lattice.view.place(xp, queries.coordinates), run.reach(lattice.spread, request, target)
    sums = run.at_points(backend, lattice.view.outline, lattice.spread, target, coordinates, request, reach)
    _add_rest(backend, lattice, request, reach, sums, xp.arange(len(queries)), coordinates)
    sums.error = xp.where(target.outside(coordinates, xp), math.inf, sums.error)
    return sums


def on_grid(backend: Backend, lattice: Lattice, axes: Sequence[np.ndarray], request: Request) -> Sums:
    """Return a fast pass over a grid in the view's coordinates."""
    log.debug("lattice")
    request = lattice.view.request(request)
    reach = run.reach(lattice.spread, request)
    sums = run.on_grid(backend, lattice.view.outline, lattice.spread, axes, request, reach)
    for numbers, coordinates in Nodes(backend.xp, axes).batches(None) if lattice.rest else ():
        _add_rest(backend, lattice, request, reach, sums, numbers, coordinates)
    return sums


def at_rows(backend: Backend, lattice: Lattice, target: Frame, rows: Rows, request: Request, leave_out: bool) -> Sums:
    """Return a fast pass at rows of the table itself."""
    sums = at_points(backend, lattice, target, Queries(rows.coordinates), request)
    if leave_out:
        own = Queries(rows.coordinates, backend.xp.arange(len(rows.numbers)))
        run.leave_out(backend, _points(lattice.view, rows), own, request, sums)
    return sums


def scores(
    chunk: Chunk, lattice: Lattice, target: Frame, request: Request, leave_out: bool, score: Score | None
) -> tuple[np.ndarray | float, Gathered]:
    """Return the total scores of the rows that the lattice settles, and the other rows.

    With no ``score`` only the latter are wanted, and rows of weight zero count too.
    """
    xp, rows = chunk.xp, chunk.kept if score else chunk.every
    sums = at_rows(chunk.backend, lattice, target, rows, request, leave_out)
    hard, easy = sums.missed(xp, request.rtol), xp.ones(len(rows.numbers), dtype=bool)
    easy[hard] = False
    easy = xp.flatnonzero(easy)
    totals = scored(chunk.backend, sums.take(easy), rows.take(xp, easy), request, score) if score else 0.0
    return totals, (rows.take(xp, hard),)


def merged_scores(most: int, xp: Any, first: tuple[Any, Gathered], second: tuple[Any, Gathered]) -> tuple[Any, ...]:
    return first[0] + second[0], gathered(most, xp, first[1], second[1])


def own_sums(
    chunk: Chunk, lattice: Lattice, target: Frame, request: Request, hard: Rows, exact: Sums
) -> tuple[Queries, Sums]:
    """Return every row as a query and its leave-one-out sums, given those of the table's ``hard`` rows."""
    sums = at_rows(chunk.backend, lattice, target, chunk.every, request, leave_out=True)
    here = chunk.xp.flatnonzero((hard.numbers >= chunk.first) & (hard.numbers < chunk.first + chunk.size))
    sums.error = None
    sums.put(hard.numbers[here] - chunk.first, exact.take(here))
    return every_query(chunk), sums


def _points(view: View, rows: Rows) -> Points:
    """Return the rows for spreading and leaving out, which read their arrays only."""
    return replace(view.outline, coordinates=rows.coordinates, weights=rows.weights, values=rows.values)


def _add_rest(
    backend: Backend, lattice: Lattice, request: Request, reach: float, sums: Sums, index: Array, coordinates: Array
) -> None:
    if not lattice.rest:
        return
    xp, rest = backend.xp, Rows.joined(backend.xp, lattice.rest).sample(backend)
    near = xp.flatnonzero(sampled.may_reach(rest, lattice.spread, coordinates, reach * request.window.bandwidth))
    sampled.add_rest(rest, sums, index[near], coordinates[near], request)
