"""Sums of a kernel's distribution function on a line, in n log n: whole weights below the window, moments within."""

import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import Polynomial
from scipy.special import eval_hermitenorm, factorial, ndtr, ndtri

from gpukde.backends.values import Array
from gpukde.kernels import Kernel, Power
from gpukde.rows import Sample
from gpukde.sums.paths.intervals import Line, Moments

BATCH_CELLS = 2**14
BLOCK_PAIRS = 2**18
# Past this many bandwidths from the data's middle, rounding hides a point's place in its cell.
FARTHEST = 1e11

Cumulative = Callable[[Array], Array]


def gaussian_reach(tolerance: float) -> float:
    """Return the bandwidths past which the normal distribution function is 0 or 1, to a tenth of the tolerance."""
    return float(-ndtri(tolerance / 10))


def line_cumulative(sample: Sample, kernel: Kernel, h: float, tolerance: float) -> Cumulative:
    """Return the function from (m,) queries to ``Σ w_j ∫K`` up to ``(q − x_j) / h``, K having unit mass.

    Its error is within ``tolerance`` times the total weight.
    """
    if not isinstance(kernel, Power):
        return _GaussianCells(sample, h, tolerance)
    points, xp = sample.points, sample.xp
    if max(-points.low[0], points.high[0]) < FARTHEST * h:
        return _compact(sample, kernel, h)
    middle = float(np.sort(sample.sketch.probe[:, 0])[len(sample.sketch.probe) // 2])
    centred = points.coordinates - middle
    far = xp.abs(centred[:, 0]) >= FARTHEST * h
    moved = Sample(sample.backend, centred, points.weights)
    near, rest = _compact(moved.take(xp.flatnonzero(~far)), kernel, h), xp.flatnonzero(far)
    x, weights = points.coordinates[rest, 0], points.amounts(0, rest)
    step = max(1, BLOCK_PAIRS // max(1, len(rest)))

    def cumulative(q: Array) -> Array:
        total = near(q - middle)
        for start in range(0, len(q), step):
            u = xp.clip((x - q[start : start + step, None]) / h, -1, 1)
            beyond = sum(float(c) * xp.abs(u) ** k for k, c in enumerate(_share_below(kernel, 1)))
            total[start : start + step] += (xp.where(u < 0, 1 - beyond, beyond) * weights).sum(axis=1)
        return total

    return cumulative


def _share_below(kernel: Power, side: int) -> np.ndarray:
    """Return the share of a point's kernel below the query, as a polynomial in ``u = (x − q) / h`` of this sign."""
    integral = kernel.polynomial()(Polynomial([0.0, side])).integ()
    return (0.5 - integral / (2 * abs(integral(side)))).coef


def _compact(sample: Sample, kernel: Power, h: float) -> Cumulative:
    xp, line = sample.xp, Line.of(sample)
    moments = Moments(line, h, exact=True)

    def cumulative(q: Array) -> Array:
        # Binary searches are several times faster in order.
        order = xp.argsort(q)
        q = q[order]
        start, stop = xp.searchsorted(line.x, q - h), xp.searchsorted(line.x, q + h)
        sides = {1: (start, stop)}
        if kernel.inner == 1:
            middle = xp.searchsorted(line.x, q)
            sides = {-1: (start, middle), 1: (middle, stop)}
        total = xp.empty(len(q))
        total[order] = moments.between(0, 0, xp.stack([xp.zeros_like(start), start]))[0] + sum(
            moments.polynomial_sum(_share_below(kernel, side), 0, moments.pieces(q, *rows))
            for side, rows in sides.items()
        )
        return total

    return cumulative


class _GaussianCells:
    """Each occupied cell's moments pass, by Taylor's formula, to a polynomial on each cell that holds a query.

    Cells are a power of two wide, between h / 4 and h / 2, so a point's offset from its cell's middle is exact.
    """

    def __init__(self, sample: Sample, h: float, tolerance: float) -> None:
        xp, line = sample.xp, Line.of(sample)
        self.xp, self.width = xp, 2.0 ** math.floor(math.log2(h / 2))
        size = self.width / h
        self.order = next(k for k in range(2, 30) if (size / 2) ** k / math.sqrt(math.factorial(k)) < tolerance / 4)
        self.reach = math.ceil(gaussian_reach(tolerance) / size)
        cells, offsets = self._located(line.x)
        lasts = xp.concatenate([xp.flatnonzero(cells[1:] != cells[:-1]), xp.full(1, len(cells) - 1)])
        self.cells = cells[lasts]
        addends = xp.ones(len(cells)) * line.points.amounts(0, line.order)
        prefixes = xp.zeros((len(lasts) + 1, self.order))
        for k in range(self.order):
            prefixes[1:, k] = xp.cumsum(addends)[lasts]
            addends *= offsets
        self.below = prefixes[:, 0].copy()
        self.moments = prefixes[1:] - prefixes[:-1]
        self.transfer = xp.asarray(self._transfer(size))

    def _located(self, x: Array) -> tuple[Array, Array]:
        position = self.xp.clip(x, -1e300 * min(self.width, 1), 1e300 * min(self.width, 1)) / self.width
        cells = self.xp.floor(position)
        return cells, position - cells - 0.5

    def _transfer(self, size: float) -> np.ndarray:
        """Return, for each step to a point's cell and power of its offset, the factor on each power of the query's."""
        z, powers = -size * np.arange(-self.reach, self.reach + 1)[:, None], np.arange(self.order)
        later = np.arange(2 * self.order - 2)
        density = np.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
        derivatives = np.hstack([ndtr(z), (-1.0) ** later * eval_hermitenorm(later, z) * density])
        factors = size**powers / factorial(powers)
        terms = derivatives[:, powers[:, None] + powers] * np.outer(factors * (-1.0) ** powers, factors)
        return terms.reshape(-1, self.order)

    def __call__(self, q: Array) -> Array:
        xp, steps = self.xp, self.xp.arange(-self.reach, self.reach + 1)
        cells, offsets = self._located(q)
        cells, which = xp.unique(cells, return_inverse=True)
        polynomials = xp.empty((self.order, len(cells)))
        for start in range(0, len(cells), BATCH_CELLS):
            own = cells[start : start + BATCH_CELLS, None]
            found = xp.searchsorted(self.cells, own + steps)
            index = xp.minimum(found, len(self.cells) - 1)
            moments = self.moments.take(index, axis=0) * (self.cells.take(index) - own == steps)[:, :, None]
            polynomials[:, start : start + BATCH_CELLS] = (moments.reshape(len(own), -1) @ self.transfer).T
            polynomials[0, start : start + BATCH_CELLS] += self.below.take(found[:, 0])
        total = polynomials[-1].take(which)
        for k in reversed(range(self.order - 1)):
            total *= offsets
            total += polynomials[k].take(which)
        return total
