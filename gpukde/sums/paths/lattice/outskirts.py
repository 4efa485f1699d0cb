"""The few rows that matter to queries far from the bulk of the data.

Measure in bandwidths, and let the sum S at a node g be at least τ. By Jensen's inequality ``|∇ log S(g)| ≤ G``, where
``G² = 2 log(Σw / τ)``, and ``log S + |q|² / 2`` is convex, so ``S(q) ≥ τ exp(−G s − s² / 2)`` at a distance s from g.
Call a row interior if all the nodes within ``M + δ`` of it are that heavy, δ being half a cell's diagonal. On the way
from it to any query beyond M lies such a node, and so all interior rows together hold less than ε of that query's sum
once ``M² = (G + δ)² − 2 log ε``. The other rows are the outskirts.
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
        low, high = np.array([spread.frame.nodes(k)[[0, -1]] for k in range(len(h))]).T
        spacing = max(1.0, float(np.prod((high - low) / h) / MOST_NODES) ** (1 / len(h)))
        if spacing > WIDEST_SPACING or total <= HEAVY:
            return None
        steps, slack = spacing * h, spacing * math.sqrt(len(h)) / 2
        axes = [
            a + step * np.arange(math.ceil((b - a) / step) + 1) for a, b, step in zip(low, high, steps, strict=True)
        ]
        totals = replace(lattice, request=replace(request, terms=TOTAL), change=None)
        sums = totals.on_grid(backend, spread._replace(rest=()), Nodes(backend.xp, axes))
        # One more than τ, for a row that the query leaves out.
        heavy = backend.to_host((sums.total - sums.error) * backend.xp.exp(sums.log_scale) >= HEAVY + 1)
        heavy = heavy.reshape([len(axis) for axis in axes])
        heavy = np.pad(heavy[(slice(1, -1),) * len(h)], 1)
        depth = math.sqrt((math.sqrt(2 * math.log(total / HEAVY)) + slack) ** 2 - 2 * math.log(request.skip_share / 8))
        interior = minimum_filter(heavy, 2 * math.ceil((depth + 2 * slack) / spacing) + 1, mode="constant")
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
    found = (
        _outskirts(path, request)
        if queries.radii is None and queries.groups is None and not path.pairs.geometry.domain
        else None
    )
    if not found:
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
