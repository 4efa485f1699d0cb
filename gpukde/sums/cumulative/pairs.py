"""Sums of the normal distribution function over every pair, with few evaluations of Φ.

Along an axis, Φ is a narrower Φ blurred by a Gaussian. The trapezoid rule on evenly spaced nodes turns that into
``Φ((q − x) / h) = Σ_t Φ(√2 (q − t) / h) G(t − x)``, so that a block of pairs is one matrix product.
"""

import math

import numpy as np

from gpukde.backends.values import Array
from gpukde.progress import progress
from gpukde.rows import Sample
from gpukde.sums.cumulative.line import gaussian_reach

# One value of Φ, and one of G, cost about as much as this many pairs of a kernel sum.
FACTOR_COST = 40
WINDOW_COST = 5
WINDOW_NUMBERS = 2**23


def block_numbers(sample: Sample) -> int:
    """Return the size of a block of elementwise work: within a CPU's cache, or long beside a device's launches."""
    costs = sample.backend.costs
    return int(np.clip(costs.call / costs.pair / 8, 2**16, 2**24))


class _Axis:
    """The factors ``Φ((q − x) / h)`` along one axis: through nodes where that costs less, or else directly."""

    def __init__(self, sample: Sample, k: int, queries: Array, h: float, tolerance: float, span: np.ndarray) -> None:
        xp, costs, points = sample.xp, sample.backend.costs, sample.points
        self.backend, self.h, self.x, self.q = sample.backend, h, points.coordinates[:, k], queries[:, k]
        # Farther from the queries than this, a point's factors no longer change.
        reach = gaussian_reach(tolerance / 4)
        low, high = np.clip([points.low[k], points.high[k]], span[0] - reach * h, span[1] + reach * h).tolist()
        self.step, margin = math.pi / math.sqrt(2 * math.log(8 / tolerance)), reach * math.sqrt(0.5)
        count = ((high - low) / h + 2 * margin) / self.step + 2
        node_cost = costs.multiply_add / costs.pair + FACTOR_COST / len(points) + WINDOW_COST / len(queries)
        # Rounding must move neither the ends nor a point by more than the tolerance allows.
        exact = max(-low, high) < 1e12 * h and 1e-15 * count < tolerance
        self.count = int(count) if exact and count * node_cost < FACTOR_COST else 0
        self.low, self.high, self.nodes = low, high, self.step * xp.arange(self.count) - margin

    def of_queries(self, rows: slice) -> Array:
        if not self.count:
            return self.q[rows, None]
        # The floors keep products clear of subnormal numbers, which are slow.
        gaps = ((self.q[rows, None] - self.low) / self.h - self.nodes).clip(-8, 8)
        return self.backend.ndtr(gaps * math.sqrt(2)) * (self.step / math.sqrt(math.pi))

    def of_points(self, rows: slice) -> Array:
        if not self.count:
            return self.x[rows]
        gaps = (self.x[rows].clip(self.low, self.high) - self.low) / self.h - self.nodes[:, None]
        gaps *= gaps
        return self.backend.xp.exp(-gaps.clip(0, 64))

    def factors(self, of_queries: Array, of_points: Array) -> Array:
        return of_queries @ of_points if self.count else self.backend.ndtr((of_queries - of_points) / self.h)


def pair_cumulative(sample: Sample, queries: Array, h: np.ndarray, tolerance: float) -> Array:
    """Return ``Σ_j w_j Π_k Φ((q_k − x_jk) / h_k)`` at (m, d) queries, within ``tolerance`` times the total weight."""
    xp, n, (m, d) = sample.xp, len(sample), queries.shape
    spans = np.stack(sample.backend.extent(queries), axis=1)
    axes = [_Axis(sample, k, queries, float(h[k]), tolerance / (2 * d), spans[k]) for k in range(d)]
    pairs = block_numbers(sample)
    nodes = max(1, sum(axis.count for axis in axes))
    height = max(1, WINDOW_NUMBERS // nodes)
    width = min(n, height, max(2 * math.isqrt(pairs), pairs // m))
    step, total, weights = max(1, pairs // width), xp.zeros(m), xp.ones(n) * sample.points.amounts(0)
    with progress(-(-m // height) * -(-n // width)) as advance:
        for top in range(0, m, height):
            totals, left = total[top : top + height], [axis.of_queries(slice(top, top + height)) for axis in axes]
            for first in range(0, n, width):
                right = [axis.of_points(slice(first, first + width)) for axis in axes]
                for start in range(0, len(totals), step):
                    rows = slice(start, start + step)
                    product = axes[0].factors(left[0][rows], right[0])
                    for k in range(1, d):
                        product *= axes[k].factors(left[k][rows], right[k])
                    totals[rows] += product @ weights[first : first + width]
                advance()
    return total
