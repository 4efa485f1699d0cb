"""The passes over the chunks that make a sum: one fast pass, and one careful pass for the queries that it missed."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gpukde.backends.values import Frame, Queries, Request, Sums
from gpukde.sums import sample as in_memory
from gpukde.sums.chunked import shared, tasks
from gpukde.sums.chunked.chunk import Rows
from gpukde.sums.chunked.fringe import Bulk, fringe_rows
from gpukde.sums.chunked.shared import Lattice, SharedPlanner, View
from gpukde.sums.chunked.source import Pending, Source, rows_that_fit
from gpukde.sums.cloud import Cloud
from gpukde.sums.lattice import plan as lattice_plan
from gpukde.sums.lattice.plan import Plan, Planner, Spread
from gpukde.sums.nodes import Nodes
from gpukde.sums.sample import Sample
from gpukde.sums.whitened import DRIFT, whitened_sums

log = logging.getLogger("gpukde.sums")


class Route(NamedTuple):
    """A shared lattice, and the frame in which to gather from it, if that is wanted."""

    lattice: Pending
    target: Frame | None


class Fringe(NamedTuple):
    bulk: Bulk
    rows: Rows
    sample: Sample


class Passes:
    """``share`` is an even share of the source's rows. The last lattice and fringe are kept, and replaced whole."""

    def __init__(self, source: Source, view: View, share: Sample) -> None:
        self.source, self.backend, self.xp = source, source.backend, source.backend.xp
        self.view, self.share, self.n = view, share, len(view.outline)
        self._lattice: Lattice | None = None
        self._fringe: tuple[Request, Fringe | None] | None = None

    @property
    def most_rows(self) -> int:
        """The most rows to gather in one place."""
        return rows_that_fit(self.backend, self.source.columns)

    def sums(self, queries: Queries, request: Request) -> Sums:
        plain = queries.exclude is None and queries.radii is None and queries.origins is None
        if self.n * len(queries) <= in_memory.DIRECT_PAIRS:
            return self._swept(queries, request)

        def plan(planner: Planner, view: View) -> Plan | None:
            return planner.at_points(Cloud(self.backend, view.place(self.xp, queries.coordinates)))

        if plain and (route := self.route(request, plan)):
            assert route.target is not None
            sums = shared.at_points(self.backend, route.lattice, route.target, queries, request)
        else:
            log.debug("chunks")
            sums = self.source.total(tasks.plus, tasks.fast, queries, request)
        missed = tasks.missed(self.backend, sums, queries, request)
        sums.error = None
        if len(missed.positions):
            sums.put(self.xp.asarray(missed.positions), self.careful(missed.queries, request))
        return sums

    def promise(self, queries: Pending, request: Request, route: Route | None = None) -> Pending:
        """Return `sums` for queries that may themselves be pending."""
        source = self.source
        if not source.is_lazy:
            return self.sums(queries, request)
        if route:
            sums = source.call(shared.at_points, *route, queries, request)
        else:
            sums = source.merged(tasks.plus, source.each(tasks.fast, queries, request))
        missed = source.call(tasks.missed, sums, queries, request)
        exact = source.sweep(tasks.plus, tasks.careful, missed.queries, request)
        return source.call(tasks.settled, sums, missed.positions, exact)

    def grid_sums(self, axes: Sequence[np.ndarray], request: Request, log_floor: float | None) -> Sums | None:
        """Return the sums at a grid's nodes, or None if these are best taken as points."""
        nodes = Nodes(self.xp, axes)
        if self.source.reading.domain is not None:
            return self.source.total(tasks.plus, tasks.on_grid, axes, request, log_floor)
        separable = len(axes) > 1 and request.window.bandwidth.ndim == 1
        if not (separable and self.n * nodes.count > in_memory.DIRECT_PAIRS):
            return None
        if not (route := self.route(request, lambda planner, _: planner.on_grid(axes))):
            return None
        sums = shared.on_grid(self.backend, route.lattice, axes, request)
        missed = sums.missed(self.xp, request.rtol, log_floor)
        sums.error = None
        return nodes.fill(sums, lambda queries: self.careful(queries, request), log_floor, missed)

    def careful(self, queries: Queries, request: Request) -> Sums:
        """Return sums within the tolerance: from the fringe where that serves, else from all chunks."""
        fringe = self._fringe_for(request) if len(queries) and queries.radii is None else None
        if fringe is None:
            return self._swept(queries, request)
        xp, m = self.xp, len(queries)
        is_remote = fringe.bulk.is_remote(xp, queries.coordinates)
        remote, near = xp.flatnonzero(is_remote), xp.flatnonzero(~is_remote)
        sums = Sums(xp.empty(m), xp.empty((len(request.terms), m)))
        if len(remote):
            log.debug("fringe")
            evaluate = partial(whitened_sums, fringe.sample, request=request, run=Sample.careful)
            sums.put(remote, tasks.leaving_out(fringe.sample, fringe.rows.numbers, queries.take(remote), evaluate))
        if len(near):
            sums.put(near, self._swept(queries.take(near), request))
        return sums

    def route_like_data(self, request: Request, m: int, lazily: bool = False) -> Route | None:
        """Return the route for m queries that lie as the rows do."""
        if self.n * m <= in_memory.DIRECT_PAIRS:
            return None
        share = self.share.points.coordinates
        return self.route(request, lambda planner, view: planner.at_points(view.cloud(self.backend, share, m)), lazily)

    def route(
        self, request: Request, choose: Callable[[Planner, View], Plan | None], lazily: bool = False
    ) -> Route | None:
        """Return the shared lattice of the plan that ``choose`` makes, or None if the chunks are better met singly."""
        if self.source.reading.domain is not None or not lattice_plan.applies(request):
            return None
        last = self._lattice
        view = (last.view if last else self.view).serving(request)
        earlier = last.spread if last and last.view is view else None
        cloud, placed = view.cloud(self.backend, self.share.points.coordinates, self.n), view.request(request)
        if view.matrix is not None and _drifts(cloud, placed):
            return None
        plan = choose(SharedPlanner(cloud, view.outline.total_weight, earlier, placed, self.source.count), view)
        if plan is None:
            return None
        target = plan.target.frame if plan.target else None
        if isinstance(plan.source, Spread):
            return Route(self.source.hold(last) if lazily else last, target)
        # The old lattice makes room for the new one.
        self._lattice = last = earlier = None
        log.debug("shared spread")
        parts = self.source.each(shared.spread, view, placed, plan)
        # Dask may use a task's result again.
        lattice = self.source.merged(partial(shared.merged, self.most_rows, not self.source.is_lazy), parts)
        if lazily:
            return Route(lattice, target)
        lattice = self.source.get(lattice)
        if lattice.rest is None:
            return None
        lattice = Lattice(view, lattice.spread, (Rows.joined(self.xp, lattice.rest),) if lattice.rest else ())
        self.backend.synchronize()
        self._lattice = lattice
        return Route(lattice, target)

    def gather(self, most: float, task: Callable[..., tasks.Gathered], *arguments: object) -> Rows | None:
        """Return the rows that the task picks from all chunks, or None if they are more than ``most``."""
        parts = self.source.total(partial(tasks.gathered, most), task, *arguments)
        return None if parts is None else Rows.joined(self.xp, parts)

    def _swept(self, queries: Queries, request: Request) -> Sums:
        if not len(queries):
            return self.share.careful(queries, request)
        log.debug("sweep")
        return self.source.get(self.source.sweep(tasks.plus, tasks.careful, queries, request))

    def _fringe_for(self, request: Request) -> Fringe | None:
        known, lattice = self._fringe, self._lattice
        if not lattice_plan.applies(request) or lattice is None:
            return None
        if known and known[0].skip_share <= request.skip_share and _same_bandwidth(known[0], request):
            return known[1]
        if not _serves(lattice, request):
            return None
        self._fringe = fringe = None
        if bulk := Bulk.of(self.backend, lattice, request):
            expected = self.n * float(bulk.is_fringe(self.xp, self.share.points.coordinates).mean())
            most = self.most_rows
            rows = self.gather(most, fringe_rows, bulk) if expected < most else None
            fringe = Fringe(bulk, rows, rows.sample(self.backend)) if rows and len(rows.numbers) else None
        self.backend.synchronize()
        self._fringe = request, fringe
        return fringe


def _drifts(whitened: Cloud, request: Request) -> bool:
    """Whether one centre is too few for these points, at queries up to ten bandwidths from them."""
    return bool(10 * DRIFT * np.abs([whitened.low, whitened.high]).max() > request.rtol * request.window.bandwidth[0])


def _same_bandwidth(first: Request, second: Request) -> bool:
    return np.array_equal(first.window.bandwidth, second.window.bandwidth)


def _serves(lattice: Lattice, request: Request) -> bool:
    """Whether the lattice is fine enough for the request's bandwidth."""
    if lattice.view.serving(request) is not lattice.view:
        return False
    frame, h = lattice.spread.frame, lattice.view.request(request).window.bandwidth
    return bool((h >= lattice.spread.design.ratio * frame.sharpness * frame.steps).all())
