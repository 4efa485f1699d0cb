"""The few rows that matter to queries far from the bulk of the data.

Measure in bandwidths, and let the sum S at a node g be at least τ. By Jensen's inequality ``|∇ log S(g)| ≤ G``, where
``G² = 2 log(Σw / τ)``, and ``log S + |q|² / 2`` is convex, so ``S(q) ≥ τ exp(−G s − s² / 2)`` at a distance s from g.
Call a row interior if all the nodes within ``M + δ`` of it are that heavy, δ being half a cell's diagonal. On the way
from it to any query beyond M lies such a node, and so all interior rows together hold less than ε of that query's sum
once ``M² = (G + δ)² − 2 log ε``. The other rows are the fringe.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.ndimage import minimum_filter

from gpukde.backends.protocol import Backend
from gpukde.backends.values import TOTAL, Array, Request
from gpukde.sums.chunked import shared
from gpukde.sums.chunked.chunk import Chunk
from gpukde.sums.chunked.shared import Lattice, View
from gpukde.sums.chunked.tasks import Gathered

HEAVY = 100.0
MOST_NODES = 2**20
WIDEST_SPACING = 8.0


@dataclass(frozen=True, eq=False)
class Bulk:
    """Which nodes of an even grid are ``heavy``, and which have only ``interior`` rows nearest to them."""

    view: View
    origin: np.ndarray
    steps: np.ndarray
    heavy: np.ndarray
    interior: np.ndarray

    @staticmethod
    def of(backend: Backend, lattice: Lattice, request: Request) -> "Bulk | None":
        """Return the bulk of the lattice's data, or None if a grid of modest size shows none."""
        h, total = lattice.view.request(request).window.bandwidth, lattice.view.outline.total_weight
        low, high = np.array([lattice.spread.frame.nodes(k)[[0, -1]] for k in range(len(h))]).T
        spacing = max(1.0, float(np.prod((high - low) / h) / MOST_NODES) ** (1 / len(h)))
        if spacing > WIDEST_SPACING or total <= HEAVY:
            return None
        steps, slack = spacing * h, spacing * math.sqrt(len(h)) / 2
        axes = [
            a + step * np.arange(math.ceil((b - a) / step) + 1) for a, b, step in zip(low, high, steps, strict=True)
        ]
        sums = shared.on_grid(backend, lattice._replace(rest=()), axes, Request(request.window, TOTAL, request.rtol))
        # One more than τ, for a row that the query leaves out.
        heavy = backend.to_host((sums.total - sums.error) * backend.xp.exp(sums.log_scale) >= HEAVY + 1)
        heavy = heavy.reshape([len(axis) for axis in axes])
        heavy = np.pad(heavy[(slice(1, -1),) * len(h)], 1)
        depth = math.sqrt((math.sqrt(2 * math.log(total / HEAVY)) + slack) ** 2 - 2 * math.log(request.skip_share / 8))
        interior = minimum_filter(heavy, 2 * math.ceil((depth + 2 * slack) / spacing) + 1, mode="constant")
        return Bulk(lattice.view, low, steps, heavy, interior) if interior.any() else None

    def is_remote(self, xp: Any, coordinates: Array) -> Array:
        """Return which queries the fringe alone serves."""
        return ~xp.asarray(self.heavy.ravel())[self._nearest(xp, coordinates)]

    def is_fringe(self, xp: Any, coordinates: Array) -> Array:
        return ~xp.asarray(self.interior.ravel())[self._nearest(xp, coordinates)]

    def _nearest(self, xp: Any, coordinates: Array) -> Array:
        coordinates, node = self.view.place(xp, coordinates), xp.zeros(len(coordinates))
        for k, count in enumerate(self.heavy.shape):
            node *= count
            node += xp.clip(xp.rint((coordinates[:, k] - float(self.origin[k])) / float(self.steps[k])), 0, count - 1)
        return node.astype(np.int64)


def fringe_rows(chunk: Chunk, bulk: Bulk) -> Gathered:
    return (chunk.kept.take(chunk.xp, chunk.xp.flatnonzero(bulk.is_fringe(chunk.xp, chunk.kept.coordinates))),)
