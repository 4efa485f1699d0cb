"""`Plan`: the sums over some rows under a geometry.

A fast pass, by the cheapest path, gives every target a value and an error estimate. A careful pass then redoes the
targets whose estimate misses ``rtol``. Small problems go straight to the careful pass.
"""

import functools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpukde.backends.protocol import Backend
from gpukde.backends.values import TOTAL, Array, Queries, Request, Sums, Term
from gpukde.bandwidth import Window, log_determinant
from gpukde.geometry import OPEN, Geometry
from gpukde.rows import Rows, Sample
from gpukde.rows.sketch import Sketch
from gpukde.sums.neighbours.radii import radii_scan
from gpukde.sums.neighbours.search import Searcher, distinct_queries
from gpukde.sums.nodes import Nodes, Targets
from gpukde.sums.paths import rungs
from gpukde.sums.paths.lattice import outskirts
from gpukde.sums.paths.lattice.path import LatticePath
from gpukde.sums.paths.levels import by_levels
from gpukde.sums.paths.magnitudes import as_part
from gpukde.sums.paths.pairs import Pairs, has_fast_pass
from gpukde.sums.paths.product import by_product

PERIOD_CUTS = 64
# Fewer misses than this are outliers, which meet few rows in the careful pass.
MANY_MISSES = 2048

log = logging.getLogger("gpukde.sums")


@dataclass(frozen=True, eq=False)
class Plan:
    """Sums are zero beyond a bound, and a row is left out with all its images. Use `of` for rows not yet in a domain.

    What a path prepares is kept with the rows, for the next call. ``scored`` lists the rows over which cross-validation
    averages, if not all.
    """

    rows: Rows
    geometry: Geometry = OPEN
    scored: Array | None = None

    @staticmethod
    def of(rows: Rows, geometry: Geometry) -> "Plan":
        return Plan(rows.moved(geometry.domain) if geometry.domain else rows, geometry)

    def over(self, rows: Rows) -> "Plan":
        """Return the plan for other rows, such as a share of these."""
        return Plan.of(rows, self.geometry)

    def whole(self, purpose: str) -> "Plan":
        return Plan(self.rows.whole(purpose), self.geometry)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def backend(self) -> Backend:
        return self.rows.backend

    @property
    def xp(self) -> Any:
        return self.rows.xp

    @property
    def sample(self) -> Sample:
        """The rows, which must be in memory."""
        assert self.rows.resident
        return self.rows.share

    @functools.cached_property
    def unwrapped(self) -> Rows:
        """The rows for statistics such as a spread: each period is cut where that leaves the least variance."""
        if not (domain := self.geometry.domain):
            return self.rows
        share, starts = self.rows.share, np.zeros(len(domain.low))
        places = (np.arange(PERIOD_CUTS) - np.arange(PERIOD_CUTS)[:, None]) % PERIOD_CUTS
        for k in np.flatnonzero(domain.periodic).tolist():
            step = float(domain.spans[k]) / PERIOD_CUTS
            bins = self.xp.minimum((share.coordinates[:, k] - float(domain.low[k])) / step, PERIOD_CUTS - 1)
            counts = self.xp.bincount(bins.astype(np.int64), share.weights, PERIOD_CUTS)
            shares = self.backend.to_host(counts) / share.total_weight
            starts[k] = step * np.argmin(np.round(places**2 @ shares - (places @ shares) ** 2, 9))
        return self.rows.moved(replace(domain, low=domain.low + starts, high=domain.high + starts))

    @property
    def pairs(self) -> Pairs:
        return Pairs(self.geometry, len(self), functools.partial(Plan, geometry=Geometry(groups=self.geometry.groups)))

    @property
    def lattice(self) -> LatticePath:
        return LatticePath(self.rows, self.pairs)

    @property
    def searcher(self) -> Searcher:
        return Searcher(self.sample, self.geometry, self.others)

    @property
    def is_adaptive(self) -> bool:
        """Whether each row has a width of its own. Its weight then counts over its window's share of the volume."""
        return self.rows.share.widths is not None

    @functools.cached_property
    def others(self) -> int:
        """The fewest rows that remain when one is left out, with its group."""
        if not self.geometry.groups:
            return len(self) - 1
        return len(self) - int(self.xp.bincount(self.sample.groups).max())

    def own_queries(self, leave_out: bool) -> Queries:
        """Return the `scored` rows as queries, each leaving itself out if asked."""
        queries = self.sample.as_queries(leave_out)
        return queries if self.scored is None else queries.take(self.scored)

    def sums(self, targets: Targets, window: Window, rtol: float, terms: Sequence[Term] = TOTAL) -> Sums:
        """Return the terms at each target, each within ``rtol`` times the total weight there.

        Under a matrix bandwidth the terms' axes are those of `gpukde.bandwidth.whitening`.
        """
        if isinstance(targets, Nodes):
            return self._on_grid(targets, Request(window, tuple(terms), rtol))
        queries, copies = distinct_queries(self.backend, targets) if window.neighbours else (targets, None)
        [(_, sums)] = self.scan(queries, [window], rtol, terms)
        return sums if copies is None else sums.take(copies)

    def scan(
        self, queries: Queries, windows: Sequence[Window], rtol: float, terms: Sequence[Term] = TOTAL
    ) -> Iterator[tuple[int, Sums]]:
        """Yield ``(index, sums)`` for each window, in any order. They share searches, spreads and passes over pairs."""
        queries, beyond = self.inside(queries)
        for index, sums in self._scan(queries, [Request(window, tuple(terms), rtol) for window in windows]):
            if beyond is not None:
                sums.scaled *= ~beyond
            yield index, sums

    def with_radii(self, queries: Queries, windows: Sequence[Window]) -> list[Queries]:
        """Return for each window the queries that give its sums with no further search."""
        if queries.radii is not None or not any(window.neighbours for window in windows):
            return [queries] * len(windows)
        return radii_scan(self.searcher, queries, windows)

    def inside(self, queries: Queries) -> tuple[Queries, Array | None]:
        """Return the queries brought into the domain, and which of them lay beyond a bound, if any did."""
        if not (domain := self.geometry.domain) or not len(queries):
            return queries, None
        given, beyond = queries.coordinates, None
        low, high = extent = Sketch(self.backend, given, queries.extent).extent
        if not len(strays := np.flatnonzero((low < domain.low) | (high > domain.high)).tolist()):
            return replace(queries, extent=extent), None
        for k in set(strays) & set(domain.mirrored):
            outside = (given[:, k] < float(domain.low[k])) | (given[:, k] > float(domain.high[k]))
            beyond = outside if beyond is None else beyond | outside
        inside = self.geometry.folded(self.xp, given.copy())
        origins = None if queries.origins is None else queries.origins + (inside - given)
        return replace(queries, coordinates=inside, origins=origins, own=False, extent=None), beyond

    def careful(self, queries: Queries, request: Request, path: str = "careful") -> Sums:
        """Return sums within the tolerance, at queries in the domain."""
        if not len(queries):
            return Sums.zeros(self.xp, len(request.terms), 0)
        if self.is_adaptive:
            return rungs.careful(self, queries, request)
        log.debug(path)

        def swept(some: Queries) -> Sums:
            return self.rows.get(self.rows.sweep(Sums.plus, self.pairs.careful, some, request))

        return swept(queries) if self.rows.resident else outskirts.sums(self.lattice, queries, request, swept)

    def _scan(self, queries: Queries, requests: Sequence[Request]) -> Iterator[tuple[int, Sums]]:
        group: dict[int, Request] = {}
        small = len(self) * len(queries) <= self.backend.costs.direct_pairs and not self.geometry.distances
        sized = self.with_radii(queries, [request.window for request in requests])
        # The narrowest window's spread serves the wider ones.
        for index in sorted(range(len(requests)), key=lambda k: log_determinant(requests[k].window.bandwidth)):
            request = requests[index]
            if small or not len(queries) or not has_fast_pass(sized[index], request):
                yield index, self.careful(sized[index], request, "direct")
            elif sized[index].radii is not None:
                yield from self._by_pairs(sized[index], {index: request})
            elif (
                sums := rungs.fast(self, queries, request)
                if self.is_adaptive
                else self.lattice.at_points(queries, request)
            ):
                yield index, self._settled(sums, queries, request)
            elif sums := by_levels(self, queries, request):
                yield index, sums
            else:
                if group and not self.pairs.share_a_pass([*group.values(), request]):
                    yield from self._by_pairs(queries, group)
                    group = {}
                group[index] = request
        yield from self._by_pairs(queries, group) if group else ()

    def _by_pairs(self, queries: Queries, group: dict[int, Request]) -> Iterator[tuple[int, Sums]]:
        found = self.rows.reduce(Pairs.merged, self.pairs.fast, queries, tuple(group.values()))
        for (index, request), sums in zip(group.items(), found, strict=True):
            yield index, self._settled(sums, queries, request)

    def _on_grid(self, nodes: Nodes, request: Request) -> Sums:
        xp, domain, axes = self.xp, self.geometry.domain, list(nodes.axes)
        if nodes.sphere:
            return self._node_by_node(nodes, request)
        for k in domain.columns if domain else ():
            axes[k] = domain.fold(np, axes[k], k)  # type: ignore[union-attr]
        inside = Nodes(xp, axes, nodes.log_floor, nodes.keys)
        if self.is_adaptive:
            sums: Sums | None = rungs.fast(self, inside, request)
        else:
            sums = self.lattice.on_grid(inside, request) or by_product(self, inside, request)
        if not sums:
            return self._node_by_node(nodes, request)
        sums = self._settled(sums, inside, request)
        for k in domain.mirrored if domain else ():
            if not (within := axes[k] == nodes.axes[k]).all():
                shaped = sums.scaled.reshape(-1, len(within), len(Nodes(xp, axes[k + 1 :])))
                sums.scaled = (shaped * xp.asarray(within)[:, None]).reshape(len(request.terms), -1)
        return sums

    def _node_by_node(self, nodes: Nodes, request: Request) -> Sums:
        sums = Sums(self.xp.empty(len(nodes)), self.xp.empty((len(request.terms), len(nodes))))
        for index, queries in nodes.batches():
            sums.put(index, self.sums(queries, request.window, request.rtol, request.terms))
        return sums

    def _far_lattice(self, missed: Queries, targets: Targets, request: Request) -> Sums | None:
        """Return a second fast pass of full reach. A grid's first pass has it, and what the rows keep stays."""
        special = missed.log_floor is not None or missed.radii is not None
        if special or isinstance(targets, Nodes) or self.is_adaptive or not self.rows.resident:
            return None
        return LatticePath(self.sample.replaced(), self.pairs).at_points(missed, replace(request, far=True))

    def _settled(self, sums: Sums, targets: Targets, request: Request) -> Sums:
        def redo(index: Array, queries: Queries) -> Sums:
            if len(queries) >= MANY_MISSES and (again := self._far_lattice(queries, targets, request)):
                return again.settled(self.xp, request.rtol, queries, lambda _, rest: self.careful(rest, request))
            # What is known of the total lets each part pass over more of its rows.
            floored = queries if self.rows.resident else queries.at_least(self.xp, sums.take(index).log_least(self.xp))
            return self.careful(floored, request)

        sums = sums if targets.log_floor is None else as_part(self.xp, sums, request)
        return sums.settled(self.xp, request.rtol, targets, redo)
