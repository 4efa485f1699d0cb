"""The lattice under bounds and periods.

A normal window factors over the axes, and so do the images. Each axis's blur takes them in, and neither the spread
nor the gather sees any.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from gpukde.backends.values import Array, Frame, Queries, Request, Sums
from gpukde.sums import sample as plain
from gpukde.sums.folded.by_images import ByImages
from gpukde.sums.folded.images import AxisImages
from gpukde.sums.lattice import run as lattice
from gpukde.sums.lattice.blur import AxisBlur, blur
from gpukde.sums.lattice.plan import Plan, Planner, Spread, applies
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

    def __init__(self, xp: Any, source: Spread, target: Frame | np.ndarray, images: AxisImages, *rest: Any) -> None:
        moved: Frame | np.ndarray = images.nodes
        if isinstance(target, Frame):
            moved = _Moved(*(getattr(target, field.name) for field in fields(Frame)), images.nodes)  # type: ignore[call-arg]
        super().__init__(xp, source.frame, moved, images.k, *rest)
        self.images = images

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
        self.exact, self.request, self.plan, self.mirrors = exact, request, plan, exact.mirrors(request)
        self.backend, self.xp, self.points = exact.inner.backend, exact.xp, exact.points
        self.source, self.rest = exact.inner._spread_for(plan, request)

    @staticmethod
    def planned(
        exact: ByImages, request: Request, m: int, choose: Callable[[Planner], Plan | None]
    ) -> "ByLattice | None":
        """Return the lattice that ``choose`` plans for m queries, if there is one."""
        if not applies(request) or len(exact.inner) * m <= plain.DIRECT_PAIRS:
            return None
        if (plan := choose(exact.inner._planner(request))) is None:
            return None
        log.debug("folded lattice")
        return ByLattice(exact, request, plan)

    def sums(self, queries: Queries) -> Sums:
        assert self.plan.target is not None
        xp, target = self.xp, self.plan.target.frame
        limit, single = lattice.reach(self.source, self.request, target), self.source.frame.single or target.single
        scaled = self.backend.gather(queries.coordinates, self._blurred([target] * len(target.steps), limit), target)
        sums = self._with_error(scaled, single, limit, 0.0, len(self.points) * lattice._floor(single))
        if not self.plan.target.covers:
            sums.error = xp.where(target.outside(queries.coordinates, xp), math.inf, sums.error)
        if self.rest is not None:
            self._add_rest(sums, xp.arange(len(queries)), queries.coordinates, limit)
        missed = sums.missed(xp, self.request.rtol, queries.log_floor)
        sums.error = None
        if len(missed):
            sums.put(missed, self.exact.sums(queries.take(missed), self.request))
        return sums

    def grid_sums(self, axes: Sequence[np.ndarray], log_floor: float | None) -> Sums:
        nodes, limit, single = Nodes(self.xp, axes), lattice.reach(self.source, self.request), self.source.frame.single
        scaled = self._blurred(axes, limit, lattice.GRID_BOOST).reshape(len(self.request.terms), -1)
        log_scale, weights = -lattice.GRID_BOOST * len(axes), self.points.weights
        floor = self.points.total_weight * 1e-300 * math.exp(-log_scale - lattice.GRID_BOOST)
        if weights is not None and float(weights.min()) < (1e-10 if single else 1e-200):
            floor += len(self.points) * lattice._floor(single) * math.exp(-log_scale)
        sums = self._with_error(scaled, single, limit, log_scale, floor)
        for numbers, coordinates in nodes.batches(None) if self.rest is not None else ():
            self._add_rest(sums, numbers, coordinates, limit)
        missed = sums.missed(self.xp, self.request.rtol, log_floor)
        sums.error = None
        return nodes.fill(sums, lambda queries: self.exact.sums(queries, self.request), log_floor, missed)

    def pair_totals(self) -> np.ndarray:
        if self.rest is not None:
            return self.exact.pair_totals(self.request)
        frame = self.source.frame
        blurred = self._blurred([frame] * len(frame.steps), min(lattice.reach(self.source, self.request), 12.0))
        return np.array([float(self.xp.vdot(self.source.fields[0], field)) for field in blurred])

    def _add_rest(self, sums: Sums, index: Array, coordinates: Array, limit: float) -> None:
        """Add the rows outside the spread. No mirror brings one nearer to a query, though a period may."""
        assert self.rest is not None
        xp, domain = self.xp, self.exact.domain
        if not domain.periodic.any():
            near = xp.flatnonzero(self.rest._may_reach(self.source, coordinates, limit * self.request.window.bandwidth))
            index, coordinates = index[near], coordinates.take(near, axis=0)
        if len(index):
            known = sums.take(index)
            queries = Queries(coordinates, log_floor=known.log_total(xp) - math.log(16))
            sums.put(index, known.plus(ByImages(self.rest, domain).sums(queries, self.request), xp))

    def _with_error(self, scaled: Array, single: bool, limit: float, log_scale: float, floor: float) -> Sums:
        copies = math.prod(len(signs) + 1 for signs, _ in self.mirrors.maps.values())
        points = replace(self.points, total_weight=self.points.total_weight * copies)
        return lattice._with_error(self.backend, points, self.request, single, scaled, limit, log_scale, floor * copies)

    def _blurred(self, targets: Sequence[Frame | np.ndarray], limit: float, boost: float = 0.0) -> Array:
        axes, source = [], self.source
        for k, (target, h) in enumerate(zip(targets, self.request.window.bandwidth.tolist(), strict=True)):
            nodes, reach = target, limit
            if isinstance(target, Frame):
                nodes, reach = target.nodes(k), limit + target.footprint * target.steps[k] / h
            assert isinstance(nodes, np.ndarray)
            images = AxisImages(nodes, k, self.mirrors, reach**2)
            axes.append(_FoldedBlur(self.xp, source, target, images, h, limit, source.design.tail, boost))
        blurred = blur(source.fields, axes, self.request.terms)
        return blurred[0][None] if len(blurred) == 1 else self.xp.stack(blurred)
