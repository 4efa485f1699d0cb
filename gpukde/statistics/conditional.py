"""The distribution of the last coordinate, y, given the others, under a Gaussian window."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpukde.backends.values import value_terms
from gpukde.bandwidth import Window
from gpukde.progress import progress
from gpukde.sums import Array, Plan, Queries
from gpukde.sums.cumulative.line import gaussian_reach
from gpukde.sums.marginal import marginal_plan, marginal_window

# A GPU's tile pass serves seven value columns at a time.
BAND_NODES = 28
MOST_NUMBERS = 2**25


class Mixtures(NamedTuple):
    """For each of m queries, a mixture of normals of variance ½ about ``nodes``, with these (m, nodes) ``shares``.

    ``running`` holds the shares before each node, and then one. Past ``reach`` nodes, one counts wholly or not.
    """

    backend: Any
    nodes: Array
    shares: Array
    running: Array
    reach: int

    def cdf(self, y: Array) -> Array:
        """Return the mass at or below (m, T) values."""
        xp, rows, count = self.backend.xp, self.backend.xp.arange(len(y))[:, None], len(self.nodes)
        first = xp.maximum(xp.searchsorted(self.nodes, y) - self.reach, 0)
        total = self.running[rows, first]
        for step in range(2 * self.reach):
            node = xp.minimum(first + step, count - 1)
            total += (
                self.shares[rows, node]
                * self.backend.ndtr((y - self.nodes[node]) * math.sqrt(2))
                * (first + step < count)
            )
        return xp.minimum(total, 1.0)

    def node_at(self, levels: Array) -> Array:
        """Return the node at which each query's running share reaches each of its (m, T) levels."""
        xp = self.backend.xp
        passed = xp.stack([(self.running[:, 1:-1] < column[:, None]).sum(axis=1) for column in levels.T], axis=1)
        return self.nodes[passed] + 0 * self.running[:, -1:]

    def ppf(self, levels: Array, rtol: float) -> Array:
        """Bisect about the node at each level."""
        xp, step = self.backend.xp, self.reach * float(self.nodes[1] - self.nodes[0])
        y = self.node_at(levels)
        known, y = y == y, xp.nan_to_num(y)
        while (step := step / 2) > rtol / 8:
            y += xp.where(self.cdf(y) < levels, step, -step)
        return xp.where(known, xp.where(levels == 0, -math.inf, xp.where(levels == 1, math.inf, y)), math.nan)


class Conditional:
    """By the trapezoid rule y's kernel is a sum of narrower ones about even nodes, whose shares are kernel sums.

    y is counted in its bandwidths from ``origin``. Only nodes near some row are kept.
    """

    def __init__(self, joint: Plan, window: Window, rtol: float) -> None:
        xp, tolerance, y = joint.xp, max(rtol / 16, 1e-14), joint.sample.coordinates[:, -1]
        self.plan, self.window, self.rtol = marginal_plan(joint), marginal_window(window), rtol / 2
        self.origin, self.width = float(np.median(joint.rows.sketch.probe[:, -1])), float(window.bandwidth[-1])
        self.order = xp.argsort(y)
        self.y = self.standard(y[self.order])
        step = math.pi / math.sqrt(2 * math.log(8 / tolerance))
        self.reach = math.ceil(gaussian_reach(tolerance) * math.sqrt(0.5) / step) + 1
        self.margin, cells = self.reach * step, xp.unique(xp.rint(self.y / step))
        self.nodes = xp.unique((cells[:, None] + xp.arange(-self.reach, self.reach + 1)).ravel()) * step

    def standard(self, y: Array) -> Array:
        return (y - self.origin) / self.width

    def restored(self, y: Array) -> Array:
        return y * self.width + self.origin

    def mixtures(self, queries: Queries) -> Iterator[tuple[slice, Mixtures]]:
        """Yield spans of the queries, which have no y, with their distributions. An empty window's are NaN."""
        xp, step = self.plan.xp, max(1, MOST_NUMBERS // len(self.nodes))
        bands = list(range(0, len(self.nodes), BAND_NODES))
        with progress(len(bands) * -(-len(queries) // step)) as advance:
            for start in range(0, max(len(queries), 1), step):
                some = queries.take(span := slice(start, start + step))
                totals = self.plan.sums(some, self.window, 0.01)
                known = xp.where(totals.total > 0, totals.log_total(xp), 0.0)
                some, shares = (
                    replace(some, log_floor=known - math.log(len(bands))),
                    xp.empty((len(some), len(self.nodes))),
                )
                for first in bands:
                    shares[:, first : first + BAND_NODES] = self._band(
                        some, self.nodes[first : first + BAND_NODES], known
                    )
                    advance()
                running = xp.concatenate([xp.zeros((len(some), 1)), xp.cumsum(shares, axis=1)], axis=1)
                with np.errstate(invalid="ignore"):
                    yield (
                        span,
                        Mixtures(
                            self.plan.backend,
                            self.nodes,
                            shares / running[:, -1:],
                            running / running[:, -1:],
                            self.reach,
                        ),
                    )

    def _band(self, queries: Queries, nodes: Array, log_unit: Array) -> Array:
        xp = self.plan.xp
        first, stop = xp.searchsorted(
            self.y, nodes[xp.asarray([0, -1])] + xp.asarray([-1.01, 1.01]) * self.margin
        ).tolist()
        gaps = xp.clip(self.y[first:stop] - nodes[:, None], -7, 7)
        rows = self.plan.sample.take(self.order[first:stop]).with_values(xp.exp(-gaps * gaps))
        sums = self.plan.over(rows).sums(queries, self.window, self.rtol, value_terms(len(nodes)))
        return (xp.maximum(sums.scaled[1:], 0) * xp.exp(xp.minimum(sums.log_scale - log_unit, 700))).T
