"""The distances between a tile of queries and a block of points, by the cheapest means that is exact enough."""

import math

import numpy as np
from scipy.spatial.distance import cdist

from gpukde.backends.host.distance import differences, fold, norm
from gpukde.backends.values import Queries
from gpukde.bandwidth import Window

SCIPY_METRICS = {1.0: "cityblock", 2.0: "sqeuclidean", math.inf: "chebyshev"}


class Geometry:
    """A tile of queries, centred on its box. Its methods return blocks of shape (points, queries).

    ``offsets`` holds each query's distance from the centre, in its own window's radii.
    """

    def __init__(self, queries: Queries, window: Window) -> None:
        self.window = window
        self.q = np.ascontiguousarray(queries.coordinates.T)
        self.low, self.high = self.q.min(axis=1, keepdims=True), self.q.max(axis=1, keepdims=True)
        self.centre = self.low / 2 + self.high / 2
        self.radii = np.ones(1) if queries.radii is None else queries.radii
        self.unit_radii = queries.radii is None
        self.centred = self.centring(self.q)
        self.lengths = np.sqrt(np.einsum("km,km->m", self.centred, self.centred))
        self.offsets = self.lengths / self.radii
        self.divisors, self.radius = window.divisors_and_radius()
        self._right_sides: dict[np.dtype, np.ndarray] = {}

    def centring(self, x: np.ndarray) -> np.ndarray:
        centred = np.subtract(x, self.centre, out=np.empty_like(x))
        centred /= self.window.bandwidth[:, None]
        return centred

    def farthest(self, low: np.ndarray, high: np.ndarray) -> float:
        """Return the distance from the centre to the farthest corner of a box, in bandwidths."""
        return float(np.linalg.norm(np.abs(self.centring(np.stack([low, high], axis=1))).max(axis=1), self.window.p))

    def factors(self, x: np.ndarray, dtype: type) -> np.ndarray:
        """Return the points' side of `by_product`."""
        centred, limit = self.centring(x), 1e15 if dtype is np.float32 else 1e150
        np.clip(centred, -limit, limit, out=centred)
        factors: np.ndarray = np.empty_like(centred, dtype, shape=(len(x) + 2, x.shape[1]))
        factors[0], factors[1:-1], factors[-1] = 1, centred, np.einsum("kn,kn->n", centred, centred)
        return factors

    def by_product(self, factors: np.ndarray) -> np.ndarray:
        """Return ``−r² / 2`` as ``−|q|² / 2 + q·x − |x|² / 2``. In that order the running sum stays small."""
        if self.window.p != 2:
            return self._by_axes(factors)
        if factors.dtype not in self._right_sides:
            rows = np.vstack([-0.5 * self.lengths**2, self.centred, np.full(len(self.lengths), -0.5)])
            self._right_sides[factors.dtype] = (rows / self.radii**2).astype(factors.dtype)
        return factors.T @ self._right_sides[factors.dtype]

    def _by_axes(self, factors: np.ndarray) -> np.ndarray:
        """Return ``−r² / 2`` under another norm. A product of rank two is faster than NumPy's outer difference."""
        if factors.dtype not in self._right_sides:
            rows = np.stack([-self.centred, np.ones_like(self.centred)], axis=1)
            self._right_sides[factors.dtype] = (rows / self.radii).astype(factors.dtype)
        components = (factors[: k + 1 : k].T @ right for k, right in enumerate(self._right_sides[factors.dtype], 1))
        found = norm(components, self.window.p)
        found *= found
        found *= -0.5
        return found

    def product_error(self, dtype: type, offsets: np.ndarray, distance: np.ndarray | float) -> np.ndarray:
        """Return the error of `by_product` for pairs at about this distance."""
        d = len(self.q)
        if self.window.p != 2:
            return np.finfo(dtype).eps * distance * (offsets + distance)
        squares = 4 * offsets**2 + 4 * offsets * distance / math.sqrt(d) + distance**2
        return np.finfo(dtype).eps / 4 * squares * math.sqrt(0.8 + d / 24)

    def _cdist(self, centred: np.ndarray) -> np.ndarray:
        p = self.window.p
        settings = {"metric": SCIPY_METRICS[p]} if p in SCIPY_METRICS else {"metric": "minkowski", "p": p}
        return cdist(np.ascontiguousarray(centred.T), np.ascontiguousarray(self.centred.T), **settings)

    def lengths_by_scipy(self, centred: np.ndarray) -> np.ndarray:
        """Return r from centred points, under any norm but the Euclidean."""
        found = self._cdist(centred)
        return found if self.unit_radii else np.divide(found, self.radii, out=found)

    def by_scipy(self, centred: np.ndarray) -> np.ndarray:
        """Return ``−r² / 2`` from centred points, under any norm. Only the centring is rounded."""
        found = self._cdist(centred)
        if self.window.p != 2:
            found *= found
        found *= -0.5 / self.radii**2
        return found

    def scipy_error(self, offsets: np.ndarray, distance: np.ndarray | float) -> np.ndarray:
        return 2e-16 * len(self.q) * distance * (2 * offsets + distance)

    def by_formula(self, x: np.ndarray) -> np.ndarray:
        """Return ``−r² / 2`` from the differences of the user's own numbers."""
        components, p = differences(x, self.q, self.divisors), self.window.p
        squares = fold(components, p) if p == 2 else norm(components, p) ** 2
        squares *= -0.5 / (self.radius * self.radii) ** 2
        return squares

    def distances(self, x: np.ndarray) -> np.ndarray:
        """Return r, as a window's edge is decided."""
        r = norm(differences(x, self.q, self.divisors), self.window.p)
        r /= self.radius * self.radii
        return r

    def pair_distances(self, x: np.ndarray, points: np.ndarray, queries: np.ndarray) -> np.ndarray:
        """Return `distances` for the listed pairs alone."""
        components = (x[:, points] - self.q[:, queries]) / self.divisors[:, None]
        return norm(components, self.window.p) / (
            self.radius * (self.radii[queries] if len(self.radii) > 1 else self.radii)
        )
