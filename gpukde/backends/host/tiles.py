"""Kernel sums in cache-sized blocks of (points, queries)."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from gpukde.backends.host.distance import differences, fold, norm
from gpukde.backends.host.threads import run_all, thread_count
from gpukde.backends.host.tree import Tree, split_evenly, split_in_space
from gpukde.backends.values import Queries, Request, Sums
from gpukde.kernels import Power

BLOCK_BYTES = 2**19
# exp is slow where it underflows, so exponents stop here. The error estimate counts what that adds.
LEAST_EXPONENT: dict[type, float] = {np.float32: -80.0, np.float64: -700.0}


def block_sums(tree: Tree, queries: Queries, request: Request, stretches: Sequence[float], careful: bool) -> list[Sums]:
    """Return the sums at each stretch of the window: with error estimates, or else ``careful`` and exact."""
    m, d = queries.coordinates.shape
    size = 64 if careful and d <= 4 and tree.ordered else 256
    if m * len(tree.points) > 2**18:
        size = min(size, -(-m // thread_count()))
    spatial = tree.ordered or not careful
    tiles = split_in_space(queries.coordinates, request.window.bandwidth, size) if spatial else split_evenly(m, size)
    results = [
        Sums(np.empty(m), np.empty((len(request.terms), m)), None if careful else np.empty(m)) for _ in stretches
    ]

    def work(rows: np.ndarray) -> None:
        rows = rows[rows < m]
        if len(rows):
            for result, part in zip(
                results, _Tile(tree, queries.take(rows), request, stretches, careful).sums(), strict=True
            ):
                result.put(rows, part)

    run_all(work, list(tiles))
    return results


class _Tile:
    """The running sums of a tile of queries.

    Squared Euclidean distances come from one matrix product, ``|q|² + |x|² − 2 q·x`` about the tile's centre, in the
    narrowest type whose cancellation the tolerance can bear. Where none can, they come from the plain formula.
    """

    def __init__(
        self, tree: Tree, queries: Queries, request: Request, stretches: Sequence[float], careful: bool
    ) -> None:
        self.tree, self.queries, self.request, self.stretches = tree, queries, request, stretches
        self.window = window = request.window
        self.q = np.ascontiguousarray(queries.coordinates.T)
        self.low, self.high = self.q.min(axis=1, keepdims=True), self.q.max(axis=1, keepdims=True)
        self.centre = self.low / 2 + self.high / 2
        self.centred = (self.q - self.centre) / window.bandwidth[:, None]
        self.offsets = np.sqrt(np.einsum("km,km->m", self.centred, self.centred))
        self.radii = 1.0 if queries.radii is None else queries.radii
        self.dtype, self.by_product = self._arithmetic(careful)
        self.shifted = not window.profile.compact and self.dtype is np.float64
        shape = (len(stretches), len(queries))
        self.log_scale = np.full(shape, -np.inf if self.shifted else 0.0)
        self.scaled = np.zeros((len(stretches), len(request.terms), len(queries)))
        self.visited_weight = 0.0
        self.careful = careful

    def _arithmetic(self, careful: bool) -> tuple[type, bool]:
        profile, rtol = self.window.profile, self.request.rtol
        if self.window.p != 2 or profile.has_step or self.queries.radii is not None or self.request.has_slopes:
            return np.float64, False
        if careful and (profile.compact or len(self.q) <= 4):
            return np.float64, False
        typical = np.partition(self.offsets, len(self.offsets) * 3 // 4)[len(self.offsets) * 3 // 4]
        radius = 1.0 if profile.compact else 2.5 + math.sqrt(len(self.q)) / 2
        if careful:
            # No check follows, so allow for the farthest point there is.
            span = np.maximum(self.tree.points.high - self.centre[:, 0], self.centre[:, 0] - self.tree.points.low)
            typical, radius = self.offsets.max(), float(np.linalg.norm(span / self.window.bandwidth))
        single = self.request.single and not careful and not profile.compact
        for dtype in (np.float32, np.float64) if single else (np.float64,):
            if (
                self._cancellation(dtype, typical, radius, min(self.stretches)) * (30 if profile.compact else 1)
                < 0.6 * rtol
            ):
                return dtype, True
        return np.float64, False

    def _cancellation(
        self, dtype: type, offset: np.ndarray | float, radius: np.ndarray | float, stretch: float
    ) -> np.ndarray:
        """Return the error of a weight computed by the matrix product, for pairs at about ``radius``."""
        error = np.finfo(dtype).eps / 4 * (2 * offset / stretch + radius) ** 2 * math.sqrt(0.8 + len(self.q) / 16)
        profile = self.window.profile
        if isinstance(profile, Power) and profile.inner == 2:
            return 4 * profile.outer * error
        # A profile with a tip magnifies the error of a squared distance near zero.
        return np.sqrt(4 * error) if profile.compact else error

    def sums(self) -> list[Sums]:
        loose = len(self.q) <= 4 and self.offsets.max() > (1.0 if self.window.profile.compact else 3.0) * np.min(
            self.radii
        )
        low, high = (self.q, self.q) if loose else (self.low, self.high)
        for leaves in self.tree.near(low, high, self.window.bandwidth, self.window.p, self._reach):
            self._add(leaves)
        self.log_scale[np.isinf(self.log_scale)] = 0.0
        parts = [Sums(log_scale, scaled) for log_scale, scaled in zip(self.log_scale, self.scaled, strict=True)]
        if not self.careful:
            for part, stretch in zip(parts, self.stretches, strict=True):
                part.error = self._error(part, stretch)
        return parts

    def _reach(self) -> np.ndarray:
        """Return the distance past which all the points together weigh too little to matter."""
        if self.window.profile.compact:
            return np.broadcast_to(self.radii, len(self.queries))
        log_known = np.log(self.scaled[:, 0]) + self.log_scale
        if self.queries.log_floor is not None:
            log_known = np.maximum(log_known, self.queries.log_floor)
        exponent = np.maximum(math.log(self.tree.points.total_weight / self.request.skip_share) - log_known, 0)
        if not self.shifted and self.visited_weight:
            exponent = np.minimum(exponent, -LEAST_EXPONENT[np.float32])
        return (np.sqrt(2 * exponent) * np.array(self.stretches)[:, None]).max(axis=0) * self.radii

    def _error(self, part: Sums, stretch: float) -> np.ndarray:
        if not self.by_product:
            # The plain formula is exact, but a stretched window's edge is rounded.
            rounded_edge = self.window.profile.compact and stretch != 1
            return np.full(len(self.queries), 1e-15 * self.visited_weight * rounded_edge)
        if self.window.profile.compact:
            return self.visited_weight * self._cancellation(self.dtype, self.offsets, 1.0, stretch)
        # By Jensen's inequality the weighted mean of the exponents is at most log(weight / total).
        radius = np.sqrt(2 * np.clip(np.log(self.visited_weight) - part.log_total(np), 0, 1e100))
        rounding = self._cancellation(self.dtype, self.offsets, radius, stretch) + 10 * np.finfo(self.dtype).eps
        floor = 0.0 if self.shifted else len(self.tree.points) * math.exp(LEAST_EXPONENT[np.float32])
        # Past a percent the total is no guide to its own error.
        reliable = self._cancellation(self.dtype, self.offsets, 12.0, stretch) < 0.01
        return np.where(reliable, np.nan_to_num(part.total * (rounding + self.request.skip_share)) + floor, np.inf)

    def _add(self, leaves: np.ndarray) -> None:
        tree, size = self.tree, self.tree.rows.shape[1]
        x = tree.coordinates.take(leaves, axis=1).reshape(len(self.q), -1)
        weights, values = tree.weights.take(leaves, axis=0), tree.values.take(leaves, axis=0)
        self.visited_weight += float(weights.sum())
        columns = values if self.shifted else (values * weights[:, None]).astype(self.dtype, copy=False)
        log_weights = tree.log_weights.take(leaves, axis=0).reshape(-1, 1) if self.shifted else None
        factors = self._factors(x) if self.by_product else None
        excluded = self._excluded(leaves)
        arrays = 1 if self.by_product and not self.request.order else 2 + min(len(self.q), 6) * bool(self.request.order)
        step = max(1, BLOCK_BYTES // (np.dtype(self.dtype).itemsize * len(self.queries) * size * arrays))
        step = max(step, min(len(self.q) // 16, 8))
        for start in range(0, len(leaves), step):
            span = slice(start * size, (start + step) * size)
            measure = self._measure(x[:, span], None if factors is None else factors[:, span])
            if excluded is not None:
                here = (excluded[0] >= span.start) & (excluded[0] < span.stop)
                measure[excluded[0][here] - span.start, excluded[1][here]] = (
                    np.inf if self.window.profile.compact else -np.inf
                )
            for b, stretch in enumerate(self.stretches):
                last = b == len(self.stretches) - 1 and not self.request.has_slopes
                kernel = self._kernel(
                    b, measure if last else measure.copy(), None if log_weights is None else log_weights[span]
                )
                self._reduce(b, kernel, measure, x[:, span], columns[start : start + step], stretch)

    @functools.cached_property
    def _query_factors(self) -> np.ndarray:
        """The right side of a product that gives −r²/2 for the Gaussian and r² otherwise."""
        rows = np.vstack([self.centred, np.full(len(self.queries), -0.5), -0.5 * self.offsets**2])
        return (-2 * rows if self.window.profile.compact else rows).astype(self.dtype)

    def _factors(self, x: np.ndarray) -> np.ndarray:
        centred = x - self.centre
        centred /= self.window.bandwidth[:, None]
        limit = 1e15 if self.dtype is np.float32 else 1e150
        np.clip(centred, -limit, limit, out=centred)
        factors: np.ndarray = np.empty((len(x) + 2, x.shape[1]), self.dtype)
        factors[:-2], factors[-2], factors[-1] = centred, np.einsum("kn,kn->n", centred, centred), 1
        return factors

    def _excluded(self, leaves: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the (point, query) positions of the left-out pairs among these leaves."""
        if self.queries.exclude is None:
            return None
        leaf, offset = np.divmod(self.tree.positions[self.queries.exclude], self.tree.rows.shape[1])
        slot, query = np.nonzero(leaves[:, None] == leaf)
        return (slot * self.tree.rows.shape[1] + offset[query], query) if len(slot) else None

    def _measure(self, x: np.ndarray, factors: np.ndarray | None) -> np.ndarray:
        """Return −r²/2 for the Gaussian; for compact kernels r² from a product and r from the plain formula."""
        if factors is not None:
            return factors.T @ self._query_factors
        divisors, radius = self.window.divisors_and_radius()
        components = differences(x, self.q, divisors)
        if self.window.profile.compact:
            r = norm(components, self.window.p)
            r /= radius * self.radii
            return r
        squares = fold(components, 2) if self.window.p == 2 else norm(components, self.window.p) ** 2
        squares *= -0.5 / (radius * self.radii) ** 2
        return squares

    def _kernel(self, b: int, measure: np.ndarray, log_weights: np.ndarray | None) -> np.ndarray:
        profile, stretch = self.window.profile, self.stretches[b]
        if stretch != 1:
            measure *= stretch ** (-1 if profile.compact and not self.by_product else -2)
        if profile.compact:
            if not self.by_product:
                return profile(measure)
            if not (isinstance(profile, Power) and profile.inner == 2):
                return profile(np.sqrt(np.abs(measure, out=measure), out=measure))
            np.maximum(np.subtract(1, measure, out=measure), 0, out=measure)
            return measure if profile.outer == 1 else measure**profile.outer
        if log_weights is not None:
            measure += log_weights
            top = np.maximum(self.log_scale[b], measure.max(axis=0))
            shift = np.where(np.isinf(top), 0.0, top)
            self.scaled[b] *= np.exp(self.log_scale[b] - shift)
            self.log_scale[b] = top
            measure -= shift
        np.maximum(measure, self.dtype(LEAST_EXPONENT[self.dtype]), out=measure)
        np.exp(measure, out=measure)
        if log_weights is not None:
            measure[:, np.isinf(top)] = 0.0
        return measure

    def _reduce(
        self, b: int, kernel: np.ndarray, measure: np.ndarray, x: np.ndarray, columns: np.ndarray, stretch: float
    ) -> None:
        """Add the block to the sums. Each leaf is summed alone and added in float64, so rounding does not pile up."""
        products: dict[tuple[int | None, tuple[int, ...]], np.ndarray] = {(None, ()): kernel}
        u: list[np.ndarray] = []
        if self.request.order:
            origins = self.q if self.queries.origins is None else self.queries.origins.T
            lengths = stretch * self.radii
            u = [
                (part / lengths).astype(self.dtype, copy=False)
                for part in differences(x, origins, self.window.bandwidth)
            ]

        for (slope, axes), (terms, values) in self._term_groups.items():
            if (slope, ()) not in products:
                products[slope, ()] = self._slope(kernel, measure, u, slope)
            weight = products[slope, ()]
            for count, axis in enumerate(axes, 1):
                known = products.get((slope, axes[:count]))
                weight = weight * u[axis] if known is None else known
                if count < self.request.order:
                    products[slope, axes[:count]] = weight
            chosen = columns if values is None else columns[:, values]
            by_leaf = chosen @ weight.reshape(len(columns), -1, len(self.queries))
            self.scaled[b, terms] += by_leaf.sum(axis=0, dtype=np.float64)

    @functools.cached_property
    def _term_groups(self) -> dict[tuple[int | None, tuple[int, ...]], tuple[list[int], list[int] | None]]:
        """The terms that share a weight, and their value columns (None for all)."""
        groups: dict[tuple[int | None, tuple[int, ...]], list[int]] = {}
        for index, term in enumerate(self.request.terms):
            groups.setdefault((term.slope, term.axes), []).append(index)
        every = list(range(self.tree.values.shape[1]))
        chosen = {key: [self.request.terms[index].value for index in terms] for key, terms in groups.items()}
        return {key: (terms, None if chosen[key] == every else chosen[key]) for key, terms in groups.items()}

    def _slope(self, kernel: np.ndarray, measure: np.ndarray, u: list[np.ndarray], axis: int | None) -> np.ndarray:
        """Return ``−K′(r) ∂r/∂u``, the weight's derivative with respect to the query."""
        assert axis is not None
        profile, p = self.window.profile, self.window.p
        r = norm((part.copy() for part in u), p)
        descent = profile.descent(measure) if isinstance(profile, Power) else kernel * r
        share = np.abs(u[axis]) / np.where(r > 0, r, 1)
        return descent * np.sign(u[axis]) * (share == 1 if p == math.inf else share ** (p - 1))
