"""Kernel sums in cache-sized blocks of (points, queries)."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from gpukde.backends.host.blocks import Geometry
from gpukde.backends.host.distance import at_least, box_gaps
from gpukde.backends.host.keys import TileKeys
from gpukde.backends.host.terms import by_column, term_sums
from gpukde.backends.host.threads import run_all
from gpukde.backends.host.tiling import BOXED_DIMS, GROUPS, group_boxes, query_tiles, useful_threads
from gpukde.backends.host.tree import Tree
from gpukde.backends.values import Queries, Request, Sums, comparisons
from gpukde.kernels import Power

# Large enough that threads spend little time handing over the interpreter's lock.
BLOCK_BYTES = 2**21
# exp is slow where it underflows, so exponents stop here. The error estimate counts what that adds.
LEAST_EXPONENT: dict[type, float] = {np.float32: -80.0, np.float64: -700.0}
# Up to this dimension the plain formula costs no more than the ways around it.
FEW_DIMS = 3
# Up to this dimension, a float32 product for each axis beats SciPy under the Manhattan and Chebyshev norms.
AXES_DIMS = 8
# The first leaves tell how far a Gaussian matters, so a walk starts with about this many pairs.
FIRST_PAIRS = 2**18
# Testing a point against a box pays where the box stands for this many queries.
SIFTED_FROM = 16


def block_sums(tree: Tree, queries: Queries, request: Request, stretches: Sequence[float], careful: bool) -> list[Sums]:
    """Return the sums at each stretch of the window: with error estimates, or else ``careful`` and exact."""
    m = len(queries)
    results = [
        Sums(np.empty(m), np.empty((len(request.terms), m)), None if careful else np.empty(m)) for _ in stretches
    ]
    # A compact window's slope jumps at its edge, which only the careful pass decides.
    kind = _CarefulTile if careful or (request.has_slopes and request.window.profile.compact) else _FastTile

    def work(rows: np.ndarray) -> None:
        for result, part in zip(results, kind(tree, queries.take(rows), request, stretches).sums(), strict=True):
            result.put(rows, part)

    run_all(work, query_tiles(tree, queries, request, careful), threads=useful_threads(tree, queries))
    return results


class _Tile(ABC):
    """The running sums of a tile of queries, over the leaves that can matter to it.

    ``product_type`` is the type in which a matrix product gives the distances, or None if none can.
    """

    product_type: type | None
    weight_type: type = np.float64
    weights_in_kernel = False

    def __init__(self, tree: Tree, queries: Queries, request: Request, stretches: Sequence[float]) -> None:
        self.tree, self.queries, self.request, self.stretches = tree, queries, request, stretches
        self.window, self.profile, self.order = request.window, request.window.profile, request.order
        self.geometry = Geometry(queries, self.window)
        self.terms = term_sums(request, queries, self.geometry, tree.points)
        self.parts = [Sums(np.zeros(len(queries)), np.zeros((self.terms.rows, len(queries)))) for _ in stretches]
        self.visited_weight = self.visited_distance = 0.0

    @abstractmethod
    def _kernels(
        self, x: np.ndarray, prepared: np.ndarray, left_out: tuple, log_weights: np.ndarray, rows: np.ndarray
    ) -> list[np.ndarray]:
        """Return the block's weights at each stretch. A Gaussian's take in the `keys` of its ``rows``."""

    @functools.cached_property
    def keys(self) -> TileKeys:
        return TileKeys(comparisons(self.tree.points, self.queries, self.window), self.weight_type)

    def sums(self) -> list[Sums]:
        q, m = self.geometry.q, len(self.queries)
        boxed = self.tree.ordered and len(q) <= BOXED_DIMS
        scattered = boxed and self.geometry.offsets.max() > (1.0 if self.profile.compact else 3.0)
        starts, low, high = group_boxes(q, GROUPS if scattered else 1)
        limits = np.full(len(starts), np.inf)

        def reach() -> np.ndarray:
            limits[:] = np.maximum.reduceat(self._reach(), starts)
            return limits

        first = len(self.tree.points) if self.profile.compact else FIRST_PAIRS // m
        for leaves in self.tree.near(low, high, self.window.bandwidth, self.window.p, reach, first):
            x = self.tree.block(leaves)
            self._add(leaves, x, self._wanted(x, low, high, limits) if boxed and m >= SIFTED_FROM else None)
        for part, stretch in zip(self.parts, self.stretches, strict=True):
            part.scaled = self.terms.finished(part.scaled, stretch)
        return self.parts

    def _reach(self) -> np.ndarray:
        """Return the distance past which all the points together weigh too little to matter."""
        if self.profile.compact:
            return np.broadcast_to(self.geometry.radii, len(self.queries))
        log_known = np.array([part.log_total(np) for part in self.parts])
        if self.queries.log_floor is not None:
            log_known = np.maximum(log_known, self.queries.log_floor)
        exponent = np.maximum(math.log(self.tree.points.total_weight / self.request.skip_share) - log_known, 0)
        if self.visited_weight:
            exponent = np.minimum(exponent, -LEAST_EXPONENT[self.weight_type])
        return (np.sqrt(2 * exponent) * np.array(self.stretches)[:, None]).max(axis=0) * self.geometry.radii

    def _wanted(self, x: np.ndarray, low: np.ndarray, high: np.ndarray, limits: np.ndarray) -> np.ndarray | None:
        """Return which points are within the limit of some group's box, or None if too few are not."""
        if len(self.queries) < SIFTED_FROM * len(limits):
            low, high, limits = self.geometry.low, self.geometry.high, limits.max(keepdims=True)
        for some in (x[:, :: max(1, x.shape[1] // 64 | 1)], x):
            gaps = box_gaps(low, high, (some, some), self.window.bandwidth, self.window.p)
            wanted = (gaps <= limits[:, None] * (1 + 1e-12)).any(axis=0)
            if np.count_nonzero(wanted) > 0.8 * len(wanted):
                return None
        return wanted

    def _add(self, leaves: np.ndarray, x: np.ndarray, wanted: np.ndarray | None) -> None:
        tree, size, d = self.tree, self.tree.rows.shape[1], len(x)
        weights = (tree.log_weights if self.weights_in_kernel else tree.weights).take(leaves, axis=0)
        columns, (points, queries) = tree.values.take(leaves, axis=0), self._left_out(leaves)
        rows = (tree.rows.take(leaves, axis=0) if self.keys.compared else leaves[:0]).ravel()
        if wanted is not None:
            if not (count := np.count_nonzero(wanted)):
                return
            # The points kept make up new leaves, and a few others fill the last.
            size = min(size, count)
            wanted[np.flatnonzero(~wanted)[: -count % size]] = True
            kept, still = np.flatnonzero(wanted), wanted[points]
            x, weights = x.take(kept, axis=1), weights.take(kept).reshape(-1, size)
            columns = by_column(columns).take(kept, axis=1).reshape(-1, *weights.shape).transpose(1, 0, 2)
            points, queries = np.searchsorted(kept, points[still]), queries[still]
            rows = rows[kept] if len(rows) else rows
        if not self.weights_in_kernel:
            columns = columns * weights[:, None]
            self.visited_weight += float(columns[:, 0].sum())
            if self.order and not self.profile.compact:
                self.visited_distance = max(self.visited_distance, self.geometry.farthest(x.min(axis=1), x.max(axis=1)))
            columns = columns.astype(self.weight_type, copy=False)
        prepared = self.geometry.factors(x, self.product_type) if self.product_type else self.geometry.centring(x)
        item = np.dtype(self.product_type or np.float64).itemsize * (2 if self.order or not self.product_type else 1)
        step = max(BLOCK_BYTES // (item * len(self.queries) * size), min(d // 16, 8), 1)
        for start in range(0, len(columns), step):
            some, span = slice(start, start + step), slice(start * size, (start + step) * size)
            left_out = points, queries
            if len(points):
                here = (points >= span.start) & (points < span.stop)
                left_out = points[here] - span.start, queries[here]
            kernels = self._kernels(x[:, span], prepared[:, span], left_out, weights[some], rows[span])
            multiples = None
            if self.profile.compact and len(rows):
                multiples = np.exp(self.keys.add(np.zeros(kernels[0].shape), rows[span]))
            for part, kernel, stretch in zip(self.parts, kernels, self.stretches, strict=True):
                self.terms.add(
                    part.scaled, kernel if multiples is None else kernel * multiples, x[:, span], columns[some], stretch
                )

    def _left_out(self, leaves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (point, query) positions of the left-out pairs among these leaves."""
        if self.queries.exclude is None:
            return leaves[:0], leaves[:0]
        leaf, offset = np.divmod(self.tree.positions[self.queries.exclude], self.tree.rows.shape[1])
        slot, query = np.nonzero(leaves[:, None] == leaf)
        return slot * self.tree.rows.shape[1] + offset[query], query

    def _exponents(self, prepared: np.ndarray) -> np.ndarray:
        return self.geometry.by_product(prepared) if self.product_type else self.geometry.by_scipy(prepared)

    def _exponent_error(self, offsets: np.ndarray, distance: np.ndarray | float) -> np.ndarray:
        if self.product_type:
            return self.geometry.product_error(self.product_type, offsets, distance)
        return self.geometry.scipy_error(offsets, distance)

    def _decided(self, x: np.ndarray, doubtful: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the weights, with those of the doubtful pairs taken by the plain formula."""
        positions = np.flatnonzero(doubtful)
        if len(positions) > doubtful.size / 6:
            return self.profile(self.geometry.distances(x))
        if len(positions):
            weights.ravel()[positions] = self.profile(
                self.geometry.pair_distances(x, *np.divmod(positions, len(self.queries)))
            )
        return weights


class _FastTile(_Tile):
    """Weights on a linear scale, in float32 where the tolerance allows, with an error estimate for each query."""

    def __init__(self, tree: Tree, queries: Queries, request: Request, stretches: Sequence[float]) -> None:
        super().__init__(tree, queries, request, stretches)
        single = request.single and not self.profile.compact
        self.weight_type = np.float32 if single else np.float64
        offsets = self.geometry.offsets
        typical = np.partition(offsets, len(offsets) * 7 // 8)[len(offsets) * 7 // 8] / min(stretches)
        distance = 1.0 if self.profile.compact else 2.5 + math.sqrt(len(self.geometry.q)) / 2
        by_axes = self.window.p in (1, math.inf) and len(self.geometry.q) <= AXES_DIMS
        products = {np.float32: single and (by_axes or self.window.p == 2), np.float64: self.window.p == 2, None: True}
        for dtype in (dtype for dtype, possible in products.items() if possible):
            self.product_type = dtype
            if self._weight_error(typical, distance) * (30 if self.profile.compact else 1) < 0.6 * request.rtol:
                break

    def _weight_error(self, offsets: np.ndarray, distance: np.ndarray | float) -> np.ndarray:
        error = self._exponent_error(offsets, distance)
        if isinstance(self.profile, Power) and self.profile.inner == 2:
            return 4 * max(self.profile.outer, 1) * error
        # A profile with a tip magnifies the error of a squared distance near zero.
        return 20 * (np.sqrt(error) if self.product_type else error) if self.profile.compact else error

    def sums(self) -> list[Sums]:
        for part, stretch in zip(super().sums(), self.stretches, strict=True):
            offsets = self.geometry.offsets / stretch
            if self.profile.compact:
                error = 0.0 if self.profile.has_step else self._weight_error(offsets, 1 / stretch)
                part.error = np.full(len(offsets), self.visited_weight) * error
                continue
            # By Jensen's inequality the weighted mean of the exponents is at most log(weight / total).
            exponent = np.nan_to_num(np.clip(np.log(self.visited_weight) - part.log_total(np), 0, 700))
            rounding = self._weight_error(offsets, np.sqrt(2 * exponent))
            rounding += np.finfo(self.weight_type).eps * (8 + exponent / 2) + self.request.skip_share
            # Weights stop at a floor, and moments multiply it by the distance.
            lever = (1 + offsets + self.visited_distance / stretch / self.geometry.radii) ** self.order
            floor = max(len(self.tree.points), self.visited_weight) * math.exp(LEAST_EXPONENT[self.weight_type]) * lever
            floor /= self.window.magnitudes.least
            # Past a percent the total is no guide to its own error.
            part.error = np.where(self._weight_error(offsets, 12.0) < 0.01, part.total * rounding + floor, np.inf)
        return self.parts

    def _kernels(
        self, x: np.ndarray, prepared: np.ndarray, left_out: tuple, log_weights: np.ndarray, rows: np.ndarray
    ) -> list[np.ndarray]:
        by_lengths = self.profile.compact and self.window.p != 2
        found = self.geometry.lengths_by_scipy(prepared) if by_lengths else self._exponents(prepared)
        kernels = []
        for stretch in self.stretches:
            stretched = (
                found * stretch ** (-1 if by_lengths else -2) if len(self.stretches) > 1 or stretch != 1 else found
            )
            if self.profile.has_step:
                kernels.append(self._step(x, stretched, 1.0) if by_lengths else self._step(x, stretched, -0.5))
            elif self.profile.compact:
                kernels.append(self.profile(stretched) if by_lengths else self._compact(stretched))
            else:
                kernels.append(self._gaussian(stretched, rows))
            if len(left_out[0]):
                kernels[-1][left_out] = 0
        return kernels

    def _gaussian(self, exponents: np.ndarray, rows: np.ndarray) -> np.ndarray:
        exponents = self.keys.add(exponents.astype(self.weight_type, copy=False), rows)
        return np.exp(at_least(exponents, LEAST_EXPONENT[self.weight_type]), out=exponents)

    def _step(self, x: np.ndarray, found: np.ndarray, edge: float) -> np.ndarray:
        """Return one where lengths or exponents lie between zero and the edge. The plain formula decides near it."""
        band = 2 * float(self._exponent_error(self.geometry.offsets.max(), 1.0)) + 1e-14
        below, above = found < edge - band, found > edge + band
        return self._decided(x, below == above, (below if edge > 0 else above).astype(np.float64))

    def _compact(self, exponents: np.ndarray) -> np.ndarray:
        exponents *= 2
        if not (isinstance(self.profile, Power) and self.profile.inner == 2):
            return self.profile(np.sqrt(np.abs(exponents, out=exponents), out=exponents))
        base = np.add(exponents, 1, out=exponents)
        at_least(base, 0.0)
        return base if self.profile.outer == 1 else base**self.profile.outer


class _CarefulTile(_Tile):
    """Weights in float64, the Gaussian's relative to the largest so far, so that nothing underflows."""

    def __init__(self, tree: Tree, queries: Queries, request: Request, stretches: Sequence[float]) -> None:
        super().__init__(tree, queries, request, stretches)
        geometry, points = self.geometry, tree.points
        self.weights_in_kernel = not self.profile.compact
        self.product_type = np.float64 if self.window.p == 2 else None
        self.by_formula = len(geometry.q) <= FEW_DIMS
        if self.weights_in_kernel:
            self.parts[0].log_scale[:] = -np.inf
        if self.weights_in_kernel and not self.by_formula:
            # No check follows, so allow for the farthest point there is.
            farthest = geometry.farthest(points.low, points.high) / geometry.radii.min()
            self.by_formula = not self._exponent_error(geometry.offsets.max(), farthest) < request.rtol / 2

    def sums(self) -> list[Sums]:
        [part] = super().sums()
        part.log_scale[np.isinf(part.log_scale)] = 0.0
        return [part]

    def _kernels(
        self, x: np.ndarray, prepared: np.ndarray, left_out: tuple, log_weights: np.ndarray, rows: np.ndarray
    ) -> list[np.ndarray]:
        if self.profile.compact:
            if self.by_formula:
                kernel = self.profile(self.geometry.distances(x))
            else:
                exponents, band = self._exponents(prepared), 2 * self._exponent_error(self.geometry.offsets, 1.0)
                kernel = self._decided(x, ~(exponents < -0.5 - 1e-14 - band), np.zeros_like(exponents))
            kernel[left_out] = 0
            return [kernel]
        [part] = self.parts
        exponents = self.geometry.by_formula(x) if self.by_formula else self._exponents(prepared)
        exponents += log_weights.reshape(-1, 1)
        self.keys.add(exponents, rows)[left_out] = -np.inf
        top = np.maximum(part.log_scale, exponents.max(axis=0))
        shift = np.where(np.isinf(top), 0.0, top)
        part.scaled *= np.exp(part.log_scale - shift)
        part.log_scale = top
        exponents -= shift
        kernel = np.exp(at_least(exponents, LEAST_EXPONENT[np.float64]), out=exponents)
        kernel[:, np.isinf(top)] = 0.0
        return [kernel]
