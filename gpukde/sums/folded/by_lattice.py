"""The lattice under bounds and periods.

A normal window factors over the axes, and so do the images. Each axis's blur takes them in, and neither the spread
nor the gather sees any.
"""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from gpukde.backends.values import Array, Frame, Queries, Request, Sums
from gpukde.sums import sample as plain
from gpukde.sums.folded.by_images import ByImages
from gpukde.sums.folded.images import AxisImages, Mirrors
from gpukde.sums.lattice import run as lattice
from gpukde.sums.lattice import sampled
from gpukde.sums.lattice.blur import AxisBlur
from gpukde.sums.lattice.plan import Plan, Planner, applies
from gpukde.sums.nodes import Nodes

log = logging.getLogger("gpukde.sums")


@dataclass(frozen=True, eq=False)
class _Moved(Frame):
    """A frame's windows, with other coordinates for its nodes."""

    coordinates: np.ndarray

    def nodes(self, k: int) -> np.ndarray:
        return self.coordinates


class _FoldedBlur(AxisBlur):
    """Blurs to the targets' images too, and adds those to their targets: in the matrix, unless that is banded."""

    def __init__(
        self,
        mirrors: Mirrors,
        xp: Any,
        source: Frame,
        target: Frame | np.ndarray,
        k: int,
        h: float,
        reach: float,
        *rest: float,
    ) -> None:
        moved: Frame | np.ndarray
        if isinstance(target, Frame):
            self.images = AxisImages(target.nodes(k), k, mirrors, (reach + target.footprint * target.steps[k] / h) ** 2)
            moved = _Moved(*(getattr(target, field.name) for field in fields(Frame)), self.images.nodes)  # type: ignore[call-arg]
        else:
            self.images = AxisImages(target, k, mirrors, reach**2)
            moved = self.images.nodes
        super().__init__(xp, source, moved, k, h, reach, *rest)

    def __call__(self, field: Array, power: int) -> Array:
        if self.rows is not None:
            return self._folded(super().__call__(field, power), power)
        return (field.reshape(len(field), -1).T @ self._folded(self._matrix(power), power)).reshape(
            *field.shape[1:], -1
        )

    def _folded(self, array: Array, power: int) -> Array:
        positions, signs = self.images.table
        if len(positions) == 1:
            return array.take(self.xp.asarray(positions[0]), axis=-1)
        parts = array.take(self.xp.asarray(positions), axis=-1)
        parts *= self.xp.asarray(signs if power % 2 else abs(signs))
        return parts.sum(axis=-2)


class ByLattice:
    """A planned lattice over the rows of ``exact``, which redoes the queries that miss."""

    def __init__(self, exact: ByImages, request: Request, plan: Plan) -> None:
        self.exact, self.request, self.plan, mirrors = exact, request, plan, exact.mirrors(request)
        self.backend, self.xp, self.points = exact.inner.backend, exact.xp, exact.points
        self.source, self.rest = sampled.spread_for(exact.inner, plan, request)
        self.through = functools.partial(_FoldedBlur, mirrors)
        self.copies = math.prod(len(signs) + 1 for signs, _ in mirrors.maps.values())

    @staticmethod
    def planned(
        exact: ByImages, request: Request, m: int, choose: Callable[[Planner], Plan | None]
    ) -> "ByLattice | None":
        """Return the lattice that ``choose`` plans for m queries, if there is one."""
        if not applies(request) or len(exact.inner) * m <= plain.DIRECT_PAIRS:
            return None
        if (plan := choose(sampled.planner(exact.inner, request))) is None:
            return None
        log.debug("folded lattice")
        return ByLattice(exact, request, plan)

    def sums(self, queries: Queries) -> Sums:
        assert self.plan.target is not None
        xp, target = self.xp, self.plan.target.frame
        limit = lattice.reach(self.source, self.request, target)
        sums = lattice.at_points(
            self.backend,
            self.points,
            self.source,
            target,
            queries.coordinates,
            self.request,
            limit,
            self.through,
            self.copies,
        )
        if not self.plan.target.covers:
            sums.error = xp.where(target.outside(queries.coordinates, xp), math.inf, sums.error)
        if self.rest is not None:
            self._add_rest(sums, xp.arange(len(queries)), queries.coordinates, limit)
        return sums.settled(xp, self.request.rtol, queries, self._redo)

    def grid_sums(self, axes: Sequence[np.ndarray], log_floor: float | None) -> Sums:
        nodes, limit = Nodes(self.xp, axes), lattice.reach(self.source, self.request)
        sums = lattice.on_grid(
            self.backend, self.points, self.source, axes, self.request, limit, self.through, self.copies
        )
        for numbers, coordinates in nodes.batches(None) if self.rest is not None else ():
            self._add_rest(sums, numbers, coordinates, limit)
        return nodes.settle(sums, self.request.rtol, self._redo, log_floor)

    def pair_totals(self) -> np.ndarray:
        if self.rest is not None:
            return self.exact.pair_totals(self.request)
        return lattice.over_pairs(self.backend, self.source, self.request, self.through)

    def _redo(self, queries: Queries) -> Sums:
        return self.exact.sums(queries, self.request)

    def _add_rest(self, sums: Sums, index: Array, coordinates: Array, limit: float) -> None:
        """Add the rows outside the spread. No mirror brings one nearer to a query, though a period may."""
        assert self.rest is not None
        xp, domain = self.xp, self.exact.domain
        if not domain.periodic.any():
            near = xp.flatnonzero(
                sampled.may_reach(self.rest, self.source, coordinates, limit * self.request.window.bandwidth)
            )
            index, coordinates = index[near], coordinates.take(near, axis=0)
        if len(index):
            known = sums.take(index)
            queries = Queries(coordinates, log_floor=known.log_total(xp) - math.log(16))
            sums.put(index, known.plus(ByImages(self.rest, domain).sums(queries, self.request), xp))
