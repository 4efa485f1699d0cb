"""The few rows that matter to queries far from the bulk of the data.

Measure in bandwidths, and let the sum S at a node g be at least τ. By Jensen's inequality ``|∇ log S(g)| ≤ G``, where
``G² = 2 log(Σw / τ)``, and ``log S + |q|² / 2`` is convex, so ``S(q) ≥ τ exp(−G s − s² / 2)`` at a distance s from g.
Call a row interior if all the nodes within ``M + δ`` of it are that heavy, δ being half a cell's diagonal. On the way
from it to any query beyond M lies such a node, and so all interior rows together hold less than ε of that query's sum
once ``M² = (G + δ)² − 2 log ε``. The other rows are the outskirts.

Under bounds S takes in the images, and the way from a row to a query stays inside. No image is nearer than its row.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.ndimage import minimum_filter

from gpukde.backends.protocol import Backend
from gpukde.backends.values import TOTAL, Array, Queries, Request, Sums
from gpukde.geometry.whitening import Whitening
from gpukde.rows import Sample
from gpukde.rows.sample import Gathered, gathered
from gpukde.sums.nodes import Nodes
from gpukde.sums.paths.lattice.path import LatticePath
from gpukde.sums.paths.lattice.run import Lattice, Spread

log = logging.getLogger("gpukde.sums")

HEAVY = 100.0
MOST_NODES = 2**20
WIDEST_SPACING = 8.0


@dataclass(frozen=True, eq=False)
class Bulk:
    """Which nodes of an even grid are ``heavy``, and which have only ``interior`` rows nearest to them."""

    change: Whitening | None
    origin: np.ndarray
    steps: np.ndarray
    heavy: np.ndarray
    interior: np.ndarray

    @staticmethod
    def of(backend: Backend, lattice: Lattice, spread: Spread) -> "Bulk | None":
        """Return the bulk of the lattice's data, or None if a grid of modest size shows none."""
        request, h, total = lattice.request, lattice.request.window.bandwidth, lattice.total_weight
        ends = np.array([spread.frame.nodes(k)[[0, -1]] for k in range(len(h))]).T
        low, high = ends.clip(domain.low, domain.high) if (domain := lattice.pairs.geometry.domain) else ends
        spacing = max(1.0, float(np.prod((high - low) / h) / MOST_NODES) ** (1 / len(h)))
        if spacing > WIDEST_SPACING or total <= HEAVY:
            return None
        cells, slack = np.ceil((high - low) / (spacing * h)).astype(int), spacing * math.sqrt(len(h)) / 2
        axes, steps = list(map(np.linspace, low, high, cells + 1)), (high - low) / cells
        totals = replace(lattice, request=replace(request, terms=TOTAL), change=None)
        sums = totals.on_grid(backend, spread._replace(rest=()), Nodes(backend.xp, axes))
        # More than τ by a row that the query leaves out.
        heavy = backend.to_host((sums.total - sums.error) * backend.xp.exp(sums.log_scale) >= HEAVY + lattice.copies)
        heavy, open_ends = heavy.reshape(cells + 1), np.transpose(ends == (low, high)).astype(int)
        heavy = np.pad(heavy[tuple(slice(a, -b or None) for a, b in open_ends)], open_ends)
        slope, share = math.sqrt(2 * math.log(lattice.copies * total / HEAVY)), request.skip_share / 8 / lattice.copies
        depth = math.sqrt((slope + slack) ** 2 - 2 * math.log(share)) + 2 * slack
        interior = minimum_filter(heavy, 2 * np.ceil(depth * h / steps).astype(int) + 1, mode="nearest")
        return Bulk(lattice.change, low, steps, heavy, interior) if interior.any() else None

    def is_remote(self, xp: Any, coordinates: Array) -> Array:
        """Return which queries the outskirts alone serve."""
        return ~xp.asarray(self.heavy.ravel())[self._nearest(xp, coordinates)]

    def is_outer(self, xp: Any, coordinates: Array) -> Array:
        return ~xp.asarray(self.interior.ravel())[self._nearest(xp, coordinates)]

    def _nearest(self, xp: Any, coordinates: Array) -> Array:
        coordinates, node = (
            self.change.place(xp, coordinates) if self.change else coordinates,
            xp.zeros(len(coordinates)),
        )
        for k, count in enumerate(self.heavy.shape):
            node *= count
            node += xp.clip(xp.rint((coordinates[:, k] - float(self.origin[k])) / float(self.steps[k])), 0, count - 1)
        return node.astype(np.int64)


def sums(path: LatticePath, queries: Queries, request: Request, elsewhere: Callable[[Queries], Sums]) -> Sums:
    """Return careful sums over rows in chunks: from the outskirts where they serve, with no pass over the chunks."""
    wraps = (domain := path.pairs.geometry.domain) and domain.periodic.any()
    if wraps or queries.radii is not None or queries.groups is not None or not (found := _outskirts(path, request)):
        return elsewhere(queries)
    (bulk, rows), xp = found, path.rows.xp
    is_remote, result = bulk.is_remote(xp, queries.coordinates), Sums.zeros(xp, len(request.terms), len(queries))
    if len(remote := xp.flatnonzero(is_remote)):
        log.debug("outskirts")
        result.put(remote, replace(path.pairs, count=len(rows)).careful(rows, queries.take(remote), request))
    if len(near := xp.flatnonzero(~is_remote)):
        result.put(near, elsewhere(queries.take(near)))
    return result


def _outskirts(path: LatticePath, request: Request) -> tuple[Bulk, Sample] | None:
    rows = path.rows
    if not (path.applies(request, len(rows)) and (kept := path.kept_lattice(request))):
        return None

    def find() -> tuple[Request, Any]:
        bulk, most = Bulk.of(rows.backend, *kept), path.most_rows
        if not bulk or len(rows) * float(bulk.is_outer(rows.xp, rows.share.coordinates).mean()) >= most:
            return request, None
        parts = rows.reduce(partial(gathered, most), _outer_rows, bulk)
        return request, (bulk, Sample.joined(parts)) if parts and any(map(len, parts)) else None

    def serves(known: tuple[Request, Any]) -> bool:
        return known[0].skip_share <= request.skip_share and np.array_equal(
            known[0].window.bandwidth, request.window.bandwidth
        )

    return rows.keep("outskirts", find, serves)[1]


def _outer_rows(part: Sample, bulk: Bulk) -> Gathered:
    return (part.take(part.xp.flatnonzero(bulk.is_outer(part.xp, part.coordinates))),)
