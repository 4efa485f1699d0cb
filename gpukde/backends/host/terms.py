"""Adding blocks of kernel weights into the requested terms, by the cheapest means that is exact enough."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from gpukde.backends.host.blocks import Geometry
from gpukde.backends.host.distance import differences, norm
from gpukde.backends.values import Points, Queries, Request, Term
from gpukde.kernels import Power

# From this dimension on, moments about each query come from one matrix product for each.
MANY_DIMS = 5
# Under a compact window that holds less than this share of a block, the pairs inside are listed.
LISTED_SHARE = 1 / 8


def term_sums(request: Request, queries: Queries, geometry: Geometry, points: Points) -> "TermSums":
    if 0 < request.order <= 2 and not request.has_slopes:
        shifted = _Shifted(request, queries, geometry)
        # Shifting cancels the more, the farther an origin lies from the tile's centre. Squares must not overflow.
        lever = np.abs(shifted.shifts / geometry.radii).max()
        exact = 1e-15 * (1 + lever) ** request.order < request.rtol / 16
        if exact and geometry.farthest(points.low, points.high) < 1e100 and geometry.radii.min() > 1e-100:
            return shifted
        if len(geometry.q) >= MANY_DIMS:
            return _ByQuery(request, queries, geometry)
    return _ByTerm(request, queries, geometry)


class TermSums(ABC):
    """Blocks add up to ``rows`` running sums for each query, from which `finished` makes the terms."""

    def __init__(self, request: Request, queries: Queries, geometry: Geometry) -> None:
        self.request, self.geometry, self.rows = request, geometry, len(request.terms)
        self.origins = geometry.q if queries.origins is None else np.ascontiguousarray(queries.origins.T)

    @abstractmethod
    def add(self, sums: np.ndarray, kernel: np.ndarray, x: np.ndarray, columns: np.ndarray, stretch: float) -> None:
        """Add to ``sums`` (rows, queries). ``kernel`` is (points, queries) and ``columns`` (leaves, values, L)."""

    def finished(self, sums: np.ndarray, stretch: float) -> np.ndarray:
        return sums


class _ByTerm(TermSums):
    """Any term, from each pair's own differences."""

    def __init__(self, request: Request, queries: Queries, geometry: Geometry) -> None:
        super().__init__(request, queries, geometry)
        self.order, self.groups = request.order, _groups(request.terms)

    def add(self, sums: np.ndarray, kernel: np.ndarray, x: np.ndarray, columns: np.ndarray, stretch: float) -> None:
        geometry, (_, m), pairs, u = self.geometry, kernel.shape, None, []
        scales = self.request.window.bandwidth * stretch
        if self.order and self.request.window.profile.compact and (inside := kernel != 0).mean() < LISTED_SHARE:
            pairs = points, queries = np.divmod(np.flatnonzero(inside), m)
            kernel, listed = kernel[pairs], by_column(columns).take(points, axis=1)
            u = list((x.take(points, axis=1) - self.origins.take(queries, axis=1)) / scales[:, None])
        elif self.order:
            u = list(differences(x, self.origins, scales))
        if not geometry.unit_radii:
            radii = geometry.radii if pairs is None else geometry.radii[queries]
            u = [np.divide(part, radii, out=part) for part in u]
        u = [part.astype(kernel.dtype, copy=False) for part in u]
        products: dict[tuple[int | None, tuple[int, ...]], np.ndarray] = {(None, ()): kernel}
        slopes = self._slopes(kernel, x, u, pairs) if self.request.has_slopes else None
        for (slope, axes), (positions, values) in self.groups.items():
            weight = kernel if slope is None or slopes is None else slopes(u[slope])
            for count, axis in enumerate(axes, 1):
                known = products.get((slope, axes[:count]))
                weight = weight * u[axis] if known is None else known
                if count < self.order:
                    products[slope, axes[:count]] = weight
            if pairs is not None:
                sums[positions] += [np.bincount(queries, weight * listed[value], m) for value in values]
                continue
            # Each leaf is summed alone and added in float64, so that rounding does not pile up.
            chosen = columns if values == list(range(columns.shape[1])) else columns[:, values]
            by_leaf = chosen @ weight.reshape(len(columns), -1, m)
            sums[positions if len(self.groups) > 1 else slice(None)] += by_leaf.sum(axis=0, dtype=np.float64)

    def _slopes(
        self, kernel: np.ndarray, x: np.ndarray, u: list[np.ndarray], pairs: tuple | None
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Return the function from ``u_k`` to ``−K′(r) ∂r/∂u_k``, the weight's derivative with respect to the query."""
        profile, p = self.request.window.profile, self.request.window.p
        r = norm((part.copy() for part in u), p)
        if isinstance(profile, Power):
            exact = self.geometry.distances(x) if pairs is None else self.geometry.pair_distances(x, *pairs)
            # Beside its profile, a pair's weight holds that of its keys.
            descent = profile.descent(exact) * (kernel / np.maximum(profile(exact), 1e-300))
        else:
            descent = kernel * r
        if p == 1:
            return lambda part: descent * np.sign(part)
        r[r == 0] = 1
        if p not in (2, math.inf):
            return lambda part: descent * np.copysign((np.abs(part) / r) ** (p - 1), part)
        descent /= r
        return lambda part: descent * (part if p == 2 else part * (np.abs(part) == r))


class _ByQuery(TermSums):
    """For each query, ``(1, u)ᵀ diag(K v) (1, u)`` holds every moment up to the second."""

    def add(self, sums: np.ndarray, kernel: np.ndarray, x: np.ndarray, columns: np.ndarray, stretch: float) -> None:
        table, values, scales = _table(self.request.terms), by_column(columns), self.request.window.bandwidth * stretch
        radii = np.broadcast_to(self.geometry.radii, kernel.shape[1])
        step = max(1, 2**16 // x.size)
        for start in range(0, kernel.shape[1], step):
            some = slice(start, start + step)
            u = np.ones((len(radii[some]), 1 + len(x), x.shape[1]))
            np.subtract(x, self.origins.T[some, :, None], out=u[:, 1:])
            u[:, 1:] *= 1 / (scales[:, None] * radii[some, None, None])
            for column in np.unique(table[0]):
                here = table[0] == column
                first, second = table[1:, here]
                weighted = u[:, : 1 + second.max()] * (kernel.T[some] * values[column])[:, None]
                sums[here, some] += (u @ weighted.transpose(0, 2, 1))[:, first, second].T


class _Shifted(TermSums):
    """Moments up to the second about the tile's centre, from one product for all queries, then moved to each origin."""

    def __init__(self, request: Request, queries: Queries, geometry: Geometry) -> None:
        super().__init__(request, queries, geometry)
        self.shifts, self.table = geometry.centring(self.origins), _table(request.terms)
        self.monomials, self.sources = _monomials(request.terms)
        self.rows = self.monomials.shape[1]

    def add(self, sums: np.ndarray, kernel: np.ndarray, x: np.ndarray, columns: np.ndarray, stretch: float) -> None:
        factors = np.ones((1 + len(x), x.shape[1]))
        factors[1:] = self.geometry.centring(x)
        monomials = by_column(columns).astype(np.float64, copy=False).take(self.monomials[0], axis=0)
        for axes in self.monomials[1 : 1 + self.request.order]:
            monomials *= factors.take(axes, axis=0)
        sums += monomials @ kernel.astype(np.float64, copy=False)

    def finished(self, sums: np.ndarray, stretch: float) -> np.ndarray:
        """``Σ K (a − s)(b − t) = Σ K ab − t Σ K a − s (Σ K b − t Σ K)``, where a missing axis has a = 1 and s = 0."""
        both, first, second, neither = sums[self.sources]
        s, t = np.vstack([np.zeros(sums.shape[1]), self.shifts])[self.table[1:]]
        terms = both - t * first - s * (second - t * neither)
        for axes in self.table[1:]:
            terms[axes > 0] /= self.geometry.radii * stretch
        return terms


def by_column(columns: np.ndarray) -> np.ndarray:
    """Return (leaves, values, L) columns as (values, points)."""
    return columns.transpose(1, 0, 2).reshape(columns.shape[1], -1)


@functools.lru_cache(maxsize=32)
def _groups(terms: tuple[Term, ...]) -> dict[tuple[int | None, tuple[int, ...]], tuple[list[int], list[int]]]:
    """Return the terms that share a weight: (slope, axes) -> their positions and their value columns."""
    groups: dict[tuple[int | None, tuple[int, ...]], tuple[list[int], list[int]]] = {}
    for index, term in enumerate(terms):
        positions, values = groups.setdefault((term.slope, term.axes), ([], []))
        positions.append(index)
        values.append(term.value)
    return groups


@functools.lru_cache(maxsize=32)
def _table(terms: tuple[Term, ...]) -> np.ndarray:
    """Return (3, terms): the value column and two axes, counted from 1, with 0 for none."""
    return np.array([(term.value, *(k + 1 for k in term.axes), 0, 0)[:3] for term in terms]).T


@functools.lru_cache(maxsize=32)
def _monomials(terms: tuple[Term, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return a `_table` of the terms and their factors, the total first, and (4, terms) where each finds its own."""
    value, a, b = _table(terms)
    wanted = np.hstack([(value, a, b), (value, a, 0 * b), (value, b, 0 * a), (value, 0 * a, 0 * b)])
    monomials, sources = np.unique(wanted, axis=1, return_inverse=True)
    return monomials, sources.reshape(4, -1)
