"""The lattice's arithmetic: spread, blur, gather, and the rows that lie outside it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpukde.backends.protocol import Backend
from gpukde.backends.values import ACCEPTED_SHARE, Array, Fields, Frame, Queries, Request, Sums
from gpukde.factors import Affinity, flat_index
from gpukde.geometry.images import Mirrors, mirrors_for
from gpukde.geometry.whitening import DRIFT, Whitening
from gpukde.rows import Rows, Sample
from gpukde.rows.sample import Gathered, gathered
from gpukde.rows.sketch import Sketch
from gpukde.sums.nodes import Nodes
from gpukde.sums.paths.lattice.blur import AxisBlur, blur
from gpukde.sums.paths.lattice.design import FULL_REACH, Design, relative_error, window_tolerance
from gpukde.sums.paths.lattice.layout import Layout
from gpukde.sums.paths.lattice.leaving_out import Leaving
from gpukde.sums.paths.lattice.shear import ShearedBlur, grid_lines, split_exponent
from gpukde.sums.paths.magnitudes import as_part, known_magnitudes
from gpukde.sums.paths.pairs import FLOOR_SHARE, Pairs

# Grids are blurred in units of exp(−GRID_BOOST) along each axis, which keeps a density of 1e-300 clear of underflow.
GRID_BOOST = 100.0


class Layers(NamedTuple):
    """A lattice has a layer for each combination of the factors' keys, and of so many ``groups`` if they are apart.

    A key that is pooled counts as one of a single value.
    """

    sizes: tuple[int, ...] = ()
    groups: int = 0

    @staticmethod
    def of(request: Request, groups: int) -> "Layers":
        return Layers(
            tuple(1 if affinity.is_pooled else affinity.size for affinity in request.window.affinities), groups
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.sizes, self.groups) if self.groups else self.sizes

    def numbers(self, keys: Array | None, groups: Array | None = None) -> Array | None:
        """Return the layer of each row or query."""
        columns = [keys[:, k] * (size > 1) for k, size in enumerate(self.sizes)] + [groups] * bool(self.groups)  # type: ignore[index]
        return flat_index(columns, self.shape) if columns else None


class Spread(NamedTuple):
    """Rows on a lattice: one field for each value column. ``rest`` holds the rows that lie outside it."""

    design: Design
    frame: Frame
    layers: Layers
    fields: Fields
    rest: Gathered


class Blurred(NamedTuple):
    """All the terms' fields, as number 0, ready to be gathered from."""

    fields: Fields
    rest: Gathered


def spread(part: Sample, design: Design, layout: Layout, layers: Layers, columns: Sequence[int]) -> Spread:
    xp, frame = part.xp, layout.frame
    shape = len(columns), *layers.shape, *frame.shape
    if len(part):
        fields = part.backend.spread(part.points, columns, frame, layers.numbers(part.keys, part.groups)).reshape(shape)
    else:
        fields = xp.zeros(shape)
    outside = () if layout.covers else xp.flatnonzero(frame.outside(part.coordinates, xp))
    return Spread(
        design, frame, layers, Fields(zip(columns, fields, strict=True)), (part.take(outside),) if len(outside) else ()
    )


def merged(most: int, in_place: bool, first: Spread, second: Spread) -> Spread:
    fields = first.fields if in_place else first.fields.mapped(lambda field: field.copy())
    for column, field in second.fields.items():
        fields[column] += field
    return first._replace(fields=fields, rest=gathered(most, first.rest, second.rest))


@dataclass(frozen=True, eq=False)
class Lattice:
    """One request's use of a spread on ``source``, in the coordinates after ``change``. It holds no device array."""

    request: Request
    change: Whitening | None
    pairs: Pairs
    mirrors: Mirrors | None
    layers: Layers
    source: Frame
    target: Frame | None
    tail: float
    total_weight: float
    lightest: float

    @staticmethod
    def of(
        rows: Rows,
        pairs: Pairs,
        request: Request,
        change: Whitening | None,
        design: Design,
        layers: Layers,
        source: Frame,
        target: Frame | None = None,
    ) -> "Lattice":
        domain = pairs.geometry.domain
        mirrors = mirrors_for(domain, request, rows.sketch.extent) if domain else None
        # Only a grid needs the least weight, and finding it takes a pass.
        lightest = 1.0 if target else rows.lightest
        return Lattice(
            request, change, pairs, mirrors, layers, source, target, design.tail, rows.total_weight, lightest
        )

    @property
    def single(self) -> bool:
        return self.source.single or bool(self.target and self.target.single)

    @functools.cached_property
    def reach(self) -> float:
        """The distance in bandwidths past which a pair is only known to weigh little."""
        frames, h = filter(None, (self.source, self.target)), self.request.window.bandwidth
        designs = {f: Design(window_tolerance(self.request), f.sharpness, f.footprint, 0.0, f.single) for f in frames}
        return min(FULL_REACH, *(design.reach(design.ratio_of(h, frame)) for frame, design in designs.items()))

    def blurred(self, backend: Backend, spread: Spread) -> Blurred:
        assert self.target
        axes, terms = self._axes(backend.xp, [self.target] * len(self.source.steps), self.reach), self.request.terms
        fields = blur(self._mixed(backend.xp, spread), axes, terms).reshape(len(terms), *self.target.stacked)
        return Blurred(
            Fields({0: fields.astype(np.float32 if self.single else np.float64, order="C", copy=False)}), spread.rest
        )

    def at_points(
        self,
        backend: Backend,
        blurred: Blurred,
        queries: Queries,
        left_out: Sample | None = None,
        placed: Sketch | None = None,
        all_rows: Sample | None = None,
    ) -> Sums:
        """Return a fast pass. Excluded rows are among ``left_out``. ``placed`` is the queries after `change`.

        Queries outside the target are left to the careful pass, unless ``all_rows`` are at hand for a fast one.
        """
        xp, request, target = backend.xp, self.request, self.target
        if blurred.rest is None or target is None or not len(queries):
            return Sums.unknown(xp, len(request.terms), len(queries))
        placed = placed or Sketch(
            backend, self.change.place(xp, queries.coordinates) if self.change else queries.coordinates
        )
        x, floor = placed.coordinates, self._floor(0.0) + self.copies * self.pairs.count * self._underflow
        scaled = backend.gather(x, blurred.fields[0], target, self.layers.numbers(queries.keys, queries.groups))
        inside, left_out = target.holds(placed.extent), None if self.layers.groups else left_out
        plain = inside and not (blurred.rest or left_out is not None or self.change or request.keeps_digits)
        if plain and floor <= float(scaled[0].min()) * (
            ACCEPTED_SHARE * request.rtol - relative_error(request, self.single)
        ):
            return Sums(xp.zeros(len(x)), scaled)
        sums, outside = self._estimated(backend, scaled, 0.0, floor), None if inside else target.outside(x, xp)
        at = Queries(x, keys=queries.keys, groups=queries.groups if self.layers.groups else None)
        self._add_rest(blurred.rest, sums, None, at, outside)
        if left_out is not None:
            Leaving(request, self.change, self.pairs.geometry, self.reach).subtract(sums, queries, left_out)
        if self.change:
            self._add_drift(sums, abs(x).max(axis=1))
        if outside is not None and len(outside := xp.flatnonzero(outside)):
            sums.error[outside] = math.inf  # type: ignore[index]
            if all_rows is not None and not self.change:
                sums.put(outside, self.pairs.fast(all_rows, queries.take(outside), [request])[0])
        return sums

    def on_grid(self, backend: Backend, spread: Spread, nodes: Nodes) -> Sums:
        xp, request, change, log_scale = backend.xp, self.request, self.change, -GRID_BOOST * len(nodes.axes)
        h, margin = float(request.window.bandwidth[0]), GRID_BOOST
        if change:
            first, *later = (grid_lines(change, nodes.axes, k) for k in range(len(nodes.axes)))
            axes = [AxisBlur(xp, self.source, first[0], 0, h, self.reach, self.tail, GRID_BOOST, None)]
            axes += [
                ShearedBlur(xp, self.source, lines, k, h, self.reach, self.tail, GRID_BOOST)
                for k, lines in enumerate(later, 1)
            ]
            margin -= split_exponent(change, nodes.axes, self.source, h)
        else:
            axes = self._axes(xp, nodes.axes, self.reach, GRID_BOOST)
        fields = self._mixed(xp, spread)
        if (wanted := self.layers.numbers(nodes.keys)) is not None:
            fields = fields.mapped(
                lambda field: field.reshape(*self.source.shape, -1).take(xp.asarray(wanted), axis=-1)
            )
        scaled = blur(fields, axes, request.terms).reshape(len(request.terms), -1)
        floor = self._floor(log_scale) + self.copies * self.total_weight * 1e-300 * math.exp(-log_scale - margin)
        # A light point's window underflows where a far node needs it most.
        if self.lightest * request.window.magnitudes.least < (1e-10 if self.single else 1e-200):
            floor += self.copies * self.pairs.count * self._underflow * math.exp(-log_scale)
        sums = self._estimated(backend, scaled, log_scale, floor)
        for numbers, queries in nodes.batches() if spread.rest else ():
            self._add_rest(spread.rest, sums, numbers, change.queries(xp, queries) if change else queries, None)
        if change:
            self._add_drift(
                sums, float(np.abs(change.extent(*np.transpose([axis[[0, -1]] for axis in nodes.axes]))).max())
            )
        return sums

    def over_pairs(self, backend: Backend, spread: Spread) -> float:
        """The spread is its own gather."""
        axes = self._axes(backend.xp, [self.source] * len(self.source.steps), min(self.reach, 12.0))
        [field] = blur(spread.fields, axes, self.request.terms)
        return float(backend.xp.vdot(spread.fields[0], field))

    @property
    def _underflow(self) -> float:
        """What a point's window can lose."""
        return 1e-32 if self.single else 1e-290

    @property
    def copies(self) -> int:
        return self.mirrors.copies if self.mirrors else 1

    def _floor(self, log_scale: float) -> float:
        """Return the most that pairs beyond the reach can weigh."""
        each = math.exp(-0.5 * self.reach**2 - log_scale) * max(self.reach, 1) ** self.request.order
        return self.copies * self.total_weight * each

    def _mixed(self, xp: Any, spread: Spread) -> Fields:
        """Return the fields with their layers mixed as queries see them, and moved behind the lattice's axes."""
        fields = Fields({term.value: spread.fields[term.value] for term in self.request.terms})
        for affinity in (
            *self.request.window.affinities,
            *[Affinity.apart(self.layers.groups)] * bool(self.layers.groups),
        ):
            fields = fields.mapped(functools.partial((Affinity(1) if affinity.is_pooled else affinity).mixed, xp))
        return fields

    def _axes(self, xp: Any, targets: Sequence[Any], reach: float, boost: float = 0.0) -> list[AxisBlur]:
        return [
            AxisBlur(xp, self.source, target, k, float(h), reach, self.tail, boost, self.mirrors)
            for k, (target, h) in enumerate(zip(targets, self.request.window.bandwidth, strict=True))
        ]

    def _add_drift(self, sums: Sums, farthest: Array | float) -> None:
        sums.error += abs(sums.total) * (farthest * (DRIFT * self.reach / float(self.request.window.bandwidth[0])))

    def _estimated(self, backend: Backend, scaled: Array, log_scale: float, floor: float) -> Sums:
        xp, request = backend.xp, self.request
        sums = Sums(xp.full(scaled.shape[1], log_scale), scaled, scaled[0] * relative_error(request, self.single))
        with np.errstate(over="ignore"):
            sums.error += floor / known_magnitudes(xp, sums, request, request.window.magnitudes.least)
        return sums

    def _add_rest(self, parts: Gathered, sums: Sums, index: Array | None, at: Queries, skipped: Array | None) -> None:
        """Add the rows outside the spread. No mirror brings one nearer to a query, though a period may."""
        if not parts:
            return
        rest, domain, reach = (
            Sample.joined(parts),
            self.pairs.geometry.domain,
            self.reach * self.request.window.bandwidth,
        )
        x, xp, wraps = at.coordinates, rest.xp, domain.periodic if domain else np.zeros(len(reach), bool)
        near = xp.ones(len(x), dtype=bool) if wraps.any() else self.source.outside(x, xp, reach)
        for k in np.flatnonzero(~wraps).tolist():
            near &= (x[:, k] > rest.low[k] - reach[k]) & (x[:, k] < rest.high[k] + reach[k])
        if len(near := xp.flatnonzero(near if skipped is None else near & ~skipped)):
            known = sums.take(index := near if index is None else index[near])
            queries = replace(at.take(near), log_floor=known.log_total(xp) + math.log(FLOOR_SHARE if domain else 1))
            [more] = replace(self.pairs, count=len(rest)).fast(rest, queries, [self.request])
            sums.put(index, known.plus(as_part(xp, more, self.request)))
