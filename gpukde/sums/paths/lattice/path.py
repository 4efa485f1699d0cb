"""Choosing and preparing a lattice for some rows. Its spread and its last blur are kept for the next call."""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from gpukde.backends.values import Queries, Request, Sums
from gpukde.bandwidth import Window
from gpukde.geometry.whitening import Whitening
from gpukde.rows import Pending, Rows, Sample
from gpukde.rows.sizes import rows_that_fit
from gpukde.rows.sketch import Sketch
from gpukde.sums.nodes import Nodes
from gpukde.sums.paths.lattice import run
from gpukde.sums.paths.lattice.leaving_out import subtracting_cost
from gpukde.sums.paths.lattice.pricing import DIRECT_SLOWDOWN, Choice, Pricing
from gpukde.sums.paths.lattice.run import Blurred, Lattice, Layers, Spread
from gpukde.sums.paths.pairs import Pairs

MOST_LATTICE_COLUMNS = 3
MOST_KEPT_BYTES = 2**28

log = logging.getLogger("gpukde.sums")


class KeptBlur(NamedTuple):
    request: Request
    lattice: Lattice
    blurred: Blurred


class LatticePath(NamedTuple):
    """Each method returns a fast pass, or None where no lattice applies or tiles cost less."""

    rows: Rows
    pairs: Pairs

    @property
    def most_rows(self) -> int:
        """The most rows to gather in one place."""
        return len(self.rows) if self.rows.resident else rows_that_fit(self.rows.backend, self.rows.columns)  # type: ignore[attr-defined]

    def applies(self, request: Request, m: float) -> bool:
        window, geometry, d = request.window, self.pairs.geometry, len(request.window.bandwidth)
        # Under a matrix the images do not factor over the lattice's axes.
        factors = not (geometry.distances or window.neighbours or (geometry.domain and window.bandwidth.ndim == 2))
        return (
            window.is_normal
            and d <= MOST_LATTICE_COLUMNS
            and factors
            and len(self.rows) * m > self.rows.backend.costs.direct_pairs
        )

    def round_rows(self, window: Window, triangular: bool = False) -> tuple[Whitening | None, Rows]:
        """Return the rows in the lattice's coordinates, and the change to those."""
        return self.rows.whitened(window.bandwidth, triangular) if window.bandwidth.ndim == 2 else (None, self.rows)

    def at_points(self, queries: Queries, request: Request) -> Sums | None:
        rows, backend = self.rows, self.rows.backend
        if not self.applies(request, len(queries)) or (queries.leave_out and not rows.resident):
            return None
        change, round_rows = self.round_rows(request.window)
        if queries.own and rows.resident:
            sketch = round_rows.sketch
        else:
            placed = change.queries(rows.xp, queries) if change else queries
            sketch = Sketch(backend, placed.coordinates, placed.extent)
        groups, extra = 0, 0.0
        if queries.groups is not None:
            # Small groups are taken off pair by pair, and large ones get a layer each.
            count = self.pairs.geometry.groups
            extra = subtracting_cost(rows.share, queries, count)
            round_request = Whitening.request(request) if change else request
            layered = Pricing(round_rows, None, round_request, Layers.of(request, count)).at_points(sketch)
            plain = Pricing(round_rows, None, round_request, Layers.of(request, 0), extra).at_points(sketch)
            if layered and (not plain or layered.cost < plain.cost):
                groups, extra = count, 0.0
        if not (found := self._blurred(request, sketch, groups=groups, extra=extra)):
            return None
        left_out = rows.share if queries.leave_out else None
        return found[0].at_points(backend, found[1], queries, left_out, sketch, rows.share if rows.resident else None)

    def like_rows(
        self, request: Request, m: int, lazily: bool = False, groups: int = 0
    ) -> tuple[Lattice, Pending] | None:
        """Return a lattice and its fields, for m queries that lie as the rows do and leave so many groups apart."""
        if not self.applies(request, m):
            return None
        sketch = self.round_rows(request.window)[1].sketch
        return self._blurred(request, Sketch(self.rows.backend, sketch.coordinates, sketch.extent, m), lazily, groups)

    def on_grid(self, nodes: Nodes, request: Request) -> Sums | None:
        axes, by_matrix = nodes.axes, request.window.bandwidth.ndim == 2
        if (
            len(axes) == 1
            or (by_matrix and (request.order or request.window.mixing))
            or not self.applies(request, len(nodes))
        ):
            return None
        change = self.round_rows(request.window, triangular=True)[0]
        found = self._spread(request, lambda pricing: pricing.on_grid(axes, change), triangular=True)
        return found[0].on_grid(self.rows.backend, found[1], nodes) if found else None

    def over_pairs(self, request: Request) -> tuple[float, Sample | None, Request] | None:
        """Return the total over the spread rows' pairs; then the other rows and the request, in its coordinates."""
        # With no gather, a lattice can beat the careful pass on few rows.
        applies = self.applies(request, len(self.rows) * DIRECT_SLOWDOWN) and not request.window.mixing
        if not (applies and (found := self._spread(request, Pricing.over_pairs))):
            return None
        lattice, spread = found
        return lattice.over_pairs(self.rows.backend, spread), spread.rest[0] if spread.rest else None, lattice.request

    def kept_lattice(self, request: Request) -> tuple[Lattice, Spread] | None:
        """Return the lattice of the kept spread, if that is fine enough for the request."""
        change, rows = self.round_rows(request.window)
        request, spread = Whitening.request(request) if change else request, rows.kept.get("spread")
        if not spread or spread.layers.shape or request.window.mixing:
            return None
        if spread.design.ratio_of(request.window.bandwidth, spread.frame) < spread.design.ratio:
            return None
        return Lattice.of(rows, self.pairs, request, change, spread.design, spread.layers, spread.frame), spread

    def _blurred(
        self, request: Request, queries: Sketch, lazily: bool = False, groups: int = 0, extra: float = 0.0
    ) -> tuple[Lattice, Pending] | None:
        rows, last = self.rows, self.rows.kept.get("blur")
        alike = (
            last and last.lattice.pairs.geometry.domain is self.pairs.geometry.domain and _same(last.request, request)
        )
        if last and alike and last.lattice.layers.groups == groups and last.lattice.target.holds(queries.extent):
            log.debug("lattice")
            return last.lattice, rows.hold(last.blurred) if lazily else last.blurred
        rows.kept["blur"] = last = None
        if not (
            found := self._spread(
                request, lambda pricing: pricing.at_points(queries), lazily, groups=groups, extra=extra
            )
        ):
            return None
        lattice, spread = found
        if lazily:
            return lattice, rows.call(lattice.blurred, spread)
        blurred = lattice.blurred(rows.backend, spread)
        if blurred.fields[0].nbytes <= MOST_KEPT_BYTES:
            rows.store("blur", KeptBlur(request, lattice, blurred))
        return lattice, blurred

    def _spread(
        self,
        request: Request,
        choose: Callable[[Pricing], Choice | None],
        lazily: bool = False,
        triangular: bool = False,
        groups: int = 0,
        extra: float = 0.0,
    ) -> tuple[Lattice, Pending] | None:
        change, rows = self.round_rows(request.window, triangular)
        request = Whitening.request(request) if change else request
        layers, spread = Layers.of(request, groups), rows.kept.get("spread")
        spread = spread if spread and spread.layers == layers else None
        if not (choice := choose(Pricing(rows, spread, request, layers, extra))):
            return None
        log.debug("lattice")
        lattice = Lattice.of(
            rows, self.pairs, request, change, choice.design, layers, choice.source.frame, choice.target
        )
        if choice.source is spread:
            return lattice, rows.hold(spread) if lazily else spread
        # The old spread makes room for the new one.
        rows.kept["spread"] = spread = None
        log.debug("spread")
        parts = rows.each(
            run.spread, choice.design, choice.source, layers, sorted({term.value for term in request.terms})
        )
        # Dask may use a task's result again.
        spread = rows.merged(partial(run.merged, self.most_rows, not rows.is_lazy), parts)
        if lazily:
            return lattice, spread
        if (spread := rows.get(spread)).rest is None:
            return None
        return lattice, rows.store("spread", spread._replace(rest=spread.rest and (Sample.joined(spread.rest),)))


def _same(first: Request, second: Request) -> bool:
    alike = (first.terms, first.rtol, first.window.magnitudes) == (second.terms, second.rtol, second.window.magnitudes)
    return (
        alike
        and first.window.mixing == second.window.mixing
        and np.array_equal(first.window.bandwidth, second.window.bandwidth)
    )
