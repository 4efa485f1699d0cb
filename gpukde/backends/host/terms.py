"""Adding a block of kernel weights into the requested terms."""

import math

import numpy as np

from gpukde.backends.host.blocks import Geometry
from gpukde.backends.host.distance import differences, norm
from gpukde.backends.values import Queries, Request
from gpukde.kernels import Power

# From this dimension on, moments up to the second order come from one matrix product for each query.
MANY_DIMS = 5


class TermSums:
    def __init__(self, request: Request, queries: Queries, geometry: Geometry) -> None:
        self.request, self.geometry, self.order = request, geometry, request.order
        self.origins = geometry.q if queries.origins is None else np.ascontiguousarray(queries.origins.T)
        self.by_products = len(geometry.q) >= MANY_DIMS and 0 < self.order <= 2 and not request.has_slopes
        # The terms that share a weight: (slope, axes) -> their positions and their value columns.
        self.groups: dict[tuple[int | None, tuple[int, ...]], tuple[list[int], list[int]]] = {}
        for index, term in enumerate(request.terms):
            positions, values = self.groups.setdefault((term.slope, term.axes), ([], []))
            positions.append(index)
            values.append(term.value)
        if self.by_products:
            self.table = np.array([(t.value, *(k + 1 for k in t.axes), 0, 0)[:3] for t in request.terms]).T

    def add(
        self, sums: np.ndarray, kernel: np.ndarray, x: np.ndarray, columns: np.ndarray, stretch: float, left_out: tuple
    ) -> None:
        """Add to ``sums`` (terms, queries). ``kernel`` is (points, queries) and ``columns`` (leaves, values, L).

        Each leaf is summed alone and added in float64, so that rounding does not pile up.
        """
        scales = self.request.window.bandwidth * stretch
        if self.by_products:
            sums += self._by_products(kernel, x, columns, scales)
            return
        products: dict[tuple[int | None, tuple[int, ...]], np.ndarray] = {(None, ()): kernel}
        u = []
        if self.order:
            u = [
                np.divide(part, self.geometry.radii, out=part).astype(kernel.dtype, copy=False)
                for part in differences(x, self.origins, scales)
            ]
        if self.request.has_slopes:
            products |= self._slopes(kernel, x, u, left_out)
        for (slope, axes), (positions, values) in self.groups.items():
            weight = products[slope, ()]
            for count, axis in enumerate(axes, 1):
                known = products.get((slope, axes[:count]))
                weight = weight * u[axis] if known is None else known
                if count < self.order:
                    products[slope, axes[:count]] = weight
            chosen = columns if values == list(range(columns.shape[1])) else columns[:, values]
            by_leaf = chosen @ weight.reshape(len(columns), -1, kernel.shape[1])
            sums[positions if len(self.groups) > 1 else slice(None)] += by_leaf.sum(axis=0, dtype=np.float64)

    def _by_products(self, kernel: np.ndarray, x: np.ndarray, columns: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """For each query, ``(1, u)ᵀ diag(K v) (1, u)`` holds every moment up to the second."""
        sums = np.empty((self.table.shape[1], kernel.shape[1]))
        values = columns.transpose(1, 0, 2).reshape(columns.shape[1], -1)
        radii = np.broadcast_to(self.geometry.radii, kernel.shape[1])
        step = max(1, 2**16 // x.size)
        for start in range(0, kernel.shape[1], step):
            some = slice(start, start + step)
            u = np.ones((len(radii[some]), 1 + len(x), x.shape[1]))
            np.subtract(x, self.origins.T[some, :, None], out=u[:, 1:])
            u[:, 1:] *= 1 / (scales[:, None] * radii[some, None, None])
            for column in np.unique(self.table[0]):
                here = self.table[0] == column
                first, second = self.table[1:, here]
                weighted = u[:, : 1 + second.max()] * (kernel.T[some] * values[column])[:, None]
                sums[here, some] = (u @ weighted.transpose(0, 2, 1))[:, first, second].T
        return sums

    def _slopes(
        self, kernel: np.ndarray, x: np.ndarray, u: list[np.ndarray], left_out: tuple
    ) -> dict[tuple[int | None, tuple[int, ...]], np.ndarray]:
        """Return ``−K′(r) ∂r/∂u_k``, the weight's derivative with respect to the query, for each axis asked for."""
        profile, p = self.request.window.profile, self.request.window.p
        r = norm((part.copy() for part in u), p)
        descent = profile.descent(self.geometry.distances(x)) if isinstance(profile, Power) else kernel * r
        descent[left_out] = 0
        r[r == 0] = 1
        shares = {k: np.abs(u[k]) / r for k, _ in self.groups if k is not None}
        return {
            (k, ()): descent * np.sign(u[k]) * (s == 1 if p == math.inf else s ** (p - 1)) for k, s in shares.items()
        }
