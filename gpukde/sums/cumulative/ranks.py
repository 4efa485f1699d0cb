"""One column in increasing order, and the weight between any two of its ranks."""

import math
from typing import Any

import numpy as np

from gpukde.backends.values import Array
from gpukde.rows import Sample

MANY = 2**14


def ranked(sample: Sample) -> Sample:
    """Return a one-column sample in increasing order. With weights, its two value columns add up to the running weight.

    They are in units of a power of two. The first holds multiples of a quantum, which add up without rounding, and the
    second what is left. So a share is right to about 1e-28, however much weight comes before it.
    """
    xp, points = sample.xp, sample.points
    x, extent = points.coordinates.ravel(), (points.low, points.high)
    if points.weights is None:
        return Sample(sample.backend, xp.sort(x)[:, None], extent=extent)
    order = xp.argsort(x)
    weights = points.weights[order]
    shares, running = weights / 2.0 ** math.ceil(math.log2(points.total_weight)), xp.empty((2, len(x)))
    # Adding one rounds a share to a multiple of 2⁻⁵².
    coarse = shares + 1
    coarse -= 1
    shares -= coarse
    xp.cumsum(coarse, out=running[0])
    xp.cumsum(shares, out=running[1])
    return Sample(sample.backend, x[order][:, None], weights, running, extent=extent)


def count_up_to(sample: Sample, x: Array, closed: bool = True) -> Array:
    """Return how many rows of a `ranked` sample lie below each x, or at it too if ``closed``."""
    return search_sorted(sample.xp, sample.points.coordinates.ravel(), x, "right" if closed else "left")


def search_sorted(xp: Any, values: Array, x: Array, side: str) -> Array:
    """Return ``searchsorted``, which is several times faster among few distinct values, or with x in order."""
    if min(len(x), len(values)) < MANY or len(values) > 16 * len(x):
        return xp.searchsorted(values, x, side=side)
    counts = xp.concatenate([xp.zeros(1, np.int64), xp.flatnonzero(values[1:] != values[:-1]) + 1])
    if len(counts) < MANY:
        return xp.append(counts, len(values))[xp.searchsorted(values[counts], x, side=side)]
    order, found = xp.argsort(x), xp.empty(len(x), np.int64)
    found[order] = xp.searchsorted(values, x[order], side=side)
    return found


def share_between(sample: Sample, start: Array | None, stop: Array) -> Array:
    """Return the share of the weight in rows ``start`` (None for the first) to ``stop − 1`` of a `ranked` sample."""
    xp, running = sample.xp, sample.points.values
    if running is None:
        return (stop if start is None else stop - start) / float(len(sample))

    def before(rows: Array | None, column: Array) -> Array | float:
        return 0.0 if rows is None else column[rows - 1] * (rows > 0)

    coarse, fine = (before(stop, column) - before(start, column) for column in running)
    return xp.clip((coarse + fine) / (running[0, -1] + running[1, -1]), 0, 1)


def value_at_share(sample: Sample, shares: Array) -> Array:
    """Return the least value of a `ranked` sample at which the running weight reaches each share, to rounding."""
    xp, n, running = sample.xp, len(sample), sample.points.values
    wanted = shares * (1 - 4 * np.finfo(float).eps)
    if running is None:
        rows = xp.ceil(wanted * n).astype(np.int64) - 1
    else:
        rows = xp.searchsorted(running[0] + running[1], wanted * (running[0, -1] + running[1, -1]))
    return sample.points.coordinates.ravel()[xp.where(shares < 1, xp.clip(rows, 0, n - 1), n - 1)]
