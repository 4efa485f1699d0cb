"""Whether a lattice beats tiles, and which lattice."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from gpukde.backends.values import CELL, Frame, Request, probe_rows
from gpukde.factors import MOST_MULTIPLIED
from gpukde.geometry.whitening import Whitening
from gpukde.rows import Rows
from gpukde.rows.sizes import CHUNK_BYTES
from gpukde.rows.sketch import Sketch
from gpukde.sums.paths.lattice import layout
from gpukde.sums.paths.lattice.blur import BLOCK, is_banded
from gpukde.sums.paths.lattice.design import FULL_REACH, Design, design, usual_reach
from gpukde.sums.paths.lattice.layout import Layout
from gpukde.sums.paths.lattice.run import Layers, Spread
from gpukde.sums.paths.lattice.shear import LARGEST_EXPONENT, split_exponent

# The side, in bandwidths, of the box of points that a query meets on the tiled path, and the least it ever meets.
TILE_BOX = 13.0
LEAST_PAIRS = 1500
ROOM = 6.0
DIRECT_SLOWDOWN = 8


class Choice(NamedTuple):
    """``source`` is an earlier spread to use again, or where to make one. ``target`` is for queries at points."""

    design: Design
    source: Spread | Layout
    target: Frame | None
    cost: float


class Pricing:
    """Tiles meet the queries once for each chunk of rows, and each chunk fills a lattice of its own.

    ``extra`` is what a lattice's sums cost afterwards.
    """

    def __init__(
        self, rows: Rows, earlier: Spread | None, request: Request, layers: Layers, extra: float = 0.0
    ) -> None:
        self.layers, self.extra = math.prod(layers.shape), extra
        self.mixing = sum(min(size, MOST_MULTIPLIED) * rows.backend.costs.multiply_add for size in layers.shape)
        self.points, self.total_weight, self.earlier, self.request = rows.sketch, rows.total_weight, earlier, request
        self.costs, self.h, self.chunks = (
            rows.backend.costs,
            request.window.bandwidth,
            0 if rows.resident else rows.parts,
        )
        self.d, self.terms = len(self.h), len(request.terms)
        self.columns = {term.value for term in request.terms}
        self.slowdown = 1.0 if request.single else 2.0 * self.costs.double
        pair = self.costs.pair * (1.0 if request.single else 2.0 * self.slowdown)
        self.pair_cost = pair * (0.8 + 0.2 * self.terms + 0.4 * len(layers.shape))
        self._node_cost = (
            self.layers * self.terms * (self.costs.lattice_node + 4 * BLOCK * self.d * self.costs.multiply_add)
        )
        self.usual = design(request, usual_reach(request, self.total_weight))
        if request.far:
            self.usual = design(request, FULL_REACH, self.usual.footprint)

    def at_points(self, queries: Sketch) -> Choice | None:
        m = len(queries)
        gathering = self._window_cost(m, self.usual, self.terms)
        spreading = 0.0 if self.earlier else self._window_cost(len(self.points), self.usual, len(self.columns))
        if gathering + spreading + 3 * self.costs.call > self._tile_cost(m, 1.0):
            return None
        target = self._layout(queries, self.usual, self.usual.steps(self.h), len(self.points), gathering)
        if target is None or not self._fits(target):
            return None
        if target.covers:
            # Room about these queries and the rows lets the next call's queries use the same fields.
            ends = (
                np.minimum(queries.low, self.points.low) - ROOM * self.h,
                np.maximum(queries.high, self.points.high) + ROOM * self.h,
            )
            roomy = layout.whole(
                Sketch(queries.backend, queries.coordinates, ends), self.usual, target.frame.steps, self._node_cost
            )
            if roomy and roomy.cost < target.cost + max(self.costs.call / 4, gathering / 20):
                target = self._layered(roomy)
        choice = self._choice(self.usual, m, target.frame.shape, target, gathering + target.cost)
        return self._if_worthwhile(choice, m)

    def on_grid(self, axes: Sequence[np.ndarray], change: Whitening | None) -> Choice | None:
        """Most nodes of a grid can lie far from the data. A finer lattice reaches them for less than a careful pass."""
        shape = tuple(len(axis) for axis in axes)
        m = math.prod(shape)
        choice = self._if_worthwhile(self._choice(self.usual, m, shape, None, 0.0), m)
        # The outskirts of rows in chunks serve far nodes cheaply, so a finer lattice is not worth a second spread.
        if choice is not None and not (self.chunks and choice.source is self.earlier):
            careful = self.costs.ordered_point * (len(self.points) + m) + 5 * self.costs.call
            far = self._choice(design(self.request, FULL_REACH, self.usual.footprint), m, shape, None, 0.0)
            if far is None or far.cost > choice.cost + 1e-3:
                reach = usual_reach(self.request, self.total_weight, self._farthest_node(axes, change))
                designs = (design(self.request, reach, self.usual.footprint + wider) for wider in (0, CELL))
                options = filter(None, (self._choice(each, m, shape, None, 0.0) for each in designs))
                far = min(options, key=lambda option: option.cost, default=None)
            if far is not None and far.cost < choice.cost + careful and self._merging_bytes(far.source) <= CHUNK_BYTES:
                choice = far
        if choice and change and split_exponent(change, axes, choice.source.frame, self.h[0]) > LARGEST_EXPONENT:
            return None
        return choice

    def over_pairs(self) -> Choice | None:
        """For a sum over all pairs of the sample, the spread is its own gather."""
        return self._if_worthwhile(self._choice(self.usual, len(self.points), None, None, 0.0), len(self.points))

    def by_tiles(self, m: int, spacing: Any = 0.0) -> float:
        """A tile of queries that lie far apart meets more points."""
        return self._tile_cost(m, float(self.points.crowding(TILE_BOX * self.h + spacing / 2).mean()))

    def _farthest_node(self, axes: Sequence[np.ndarray], change: Whitening | None) -> float:
        ticks = [axis[np.linspace(0, len(axis) - 1, 7).astype(int)] for axis in axes]
        nodes = np.stack(np.meshgrid(*ticks), axis=-1).reshape(-1, self.d)
        probe = self.points.probe[probe_rows(len(self.points.probe), 512)]
        return float(cdist((change.place(np, nodes) if change else nodes) / self.h, probe / self.h).min(axis=1).max())

    def _choice(
        self, wanted: Design, m: int, shape: tuple[int, ...] | None, target: Layout | None, cost: float
    ) -> Choice | None:
        n, cost = len(self.points), cost + 3 * self.costs.call + self.extra
        spreading = self._window_cost(n, wanted, len(self.columns))
        choices, frame = [], target.frame if target else None
        if (earlier := self.earlier) and earlier.design.serves(wanted) and self.columns <= earlier.fields.keys():
            ratio = earlier.design.ratio_of(self.h, earlier.frame)
            if ratio >= earlier.design.ratio and earlier.design.reach(ratio) >= wanted.reach(wanted.ratio) * 0.85:
                choices.append(Choice(earlier.design, earlier, frame, cost + self._blur_cost(earlier.frame, shape)))
                if choices[0].cost < cost + spreading:
                    return choices[0]
        source = self._layout(self.points, wanted, wanted.steps(self.h), m, spreading)
        if source and earlier and source.cost * 1.5**self.d < spreading:
            # A second spread means a search is on: leave it room to try narrower bandwidths.
            source = self._layout(self.points, wanted, wanted.steps(self.h / 1.4), m, spreading)
        if source and self._fits(source, target):
            cells = min(n, math.prod(source.frame.stacked) / CELL**self.d / 2)
            spreading += cells * wanted.footprint**self.d * self.costs.cell_node * len(self.columns)
            spreading += self.chunks * len(self.columns) * math.prod(source.frame.stacked) * self.costs.lattice_node
            choices.append(
                Choice(wanted, source, frame, cost + spreading + source.cost + self._blur_cost(source.frame, shape))
            )
        return min(choices, key=lambda choice: choice.cost, default=None)

    def _fits(self, *layouts: Layout | None) -> bool:
        nodes = [math.prod(option.frame.stacked) for option in layouts if option]
        if max(nodes) > layout.MOST_NODES:
            return False
        size, merging = 8 * (self.terms + 3) * sum(nodes), self._merging_bytes(*layouts)
        return self._has_room(size) and (merging <= 2**24 or merging <= self.points.backend.free_memory() / 2)

    def _has_room(self, size: float) -> bool:
        return size <= 2**26 or size <= self.points.backend.free_memory() * 0.75

    def _merging_bytes(self, *layouts: Layout | Spread | None) -> int:
        """The total so far and one chunk's part are held at once."""
        nodes = sum(math.prod(option.frame.stacked) for option in layouts if option)
        return 16 * len(self.columns) * nodes * bool(self.chunks)

    def _if_worthwhile(self, choice: Choice | None, m: int) -> Choice | None:
        if choice is None:
            return None
        box = TILE_BOX * self.h
        if choice.cost < self._tile_cost(m, self.points.least_crowding(box)):
            return choice
        return choice if choice.cost < self.by_tiles(m) else None

    def _layout(self, sketch: Sketch, wanted: Design, steps: np.ndarray, others: int, modest: float) -> Layout | None:
        """Return the whole extent if its cost is ``modest``, else the cheaper of it and the dense parts."""
        whole = layout.whole(sketch, wanted, steps, self._node_cost)
        if whole and whole.cost <= modest + self.costs.call:
            return self._layered(whole)
        pairs = sketch.crowding(TILE_BOX * self.h) * others + LEAST_PAIRS
        ordering = 3 * self.costs.call + self.costs.ordered_point * others / 4

        def outside_cost(outside: np.ndarray) -> float:
            return ordering + len(sketch) * float(
                np.mean(outside * (pairs * self.pair_cost + 4 * self.costs.ordered_point))
            )

        parts = layout.dense_parts(sketch, wanted, steps, self._node_cost, outside_cost)
        return min(map(self._layered, filter(None, (whole, parts))), key=lambda option: option.cost, default=None)

    def _layered(self, option: Layout) -> Layout:
        return option._replace(frame=replace(option.frame, layers=self.layers)) if self.layers > 1 else option

    def _window_cost(self, count: int, wanted: Design, columns: int) -> float:
        per_column = wanted.footprint**self.d * self.costs.window_node * self.slowdown
        return count * (self.costs.lattice_point + columns * per_column)

    def _blur_cost(self, source: Frame, shape: tuple[int, ...] | None) -> float:
        sizes = [*source.shape, self.layers]
        cost = len(self.columns) * math.prod(sizes) * (self.mixing + self.costs.lattice_node * bool(self.mixing))
        for k, count in enumerate(shape or source.shape):
            length = 2 * self.usual.reach(self.usual.ratio) * self.h[k] / source.steps[k] + BLOCK * sizes[k] / count
            length = length if is_banded(sizes[k], int(length)) else sizes[k]
            sizes[k] = count
            # A long axis has more numbers in its matrices than in the fields.
            if not self._has_room(8 * (3 + self.request.order) * count * length):
                return math.inf
            products = math.prod(sizes) * length * self.costs.multiply_add
            cost += self.terms * (products + math.prod(sizes) * self.costs.lattice_node / 2)
            cost += 2 * count * length * self.costs.lattice_node
        return cost

    def _tile_cost(self, m: int, crowding: float) -> float:
        n, costs = len(self.points), self.costs
        if n * m <= costs.direct_pairs:
            return costs.call + n * m * costs.pair * DIRECT_SLOWDOWN
        ordered = (
            costs.ordered_point * (n + m)
            + m * min(n, n * crowding * costs.overreach**self.d + LEAST_PAIRS) * self.pair_cost
        )
        overhead = costs.tiles_handicap + costs.call + self.chunks * (costs.call + m * costs.ordered_point)
        return overhead + min(ordered + costs.call, n * m * self.pair_cost)
