"""The mass that Gaussians about the rows put in each cell of a product grid.

Along one axis a row's mass in a cell is a difference of Φ, and the axes multiply. So a block of rows adds one matrix
product to the cells that it reaches. Rows are split in space until their blocks reach few cells that they do not need.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from gpukde.backends.protocol import Backend
from gpukde.backends.values import Array
from gpukde.progress import progress
from gpukde.rows import Sample
from gpukde.sums.cumulative.line import gaussian_reach
from gpukde.sums.cumulative.pairs import FACTOR_COST, block_numbers


class _Axis:
    """Links rows to ``count`` slots: the cells themselves, or, where those are far finer than h, fewer nodes.

    Half of the variance then goes from the rows to the nodes, and half from the nodes to the cells.
    """

    def __init__(self, backend: Backend, edges: np.ndarray, h: float, tolerance: float) -> None:
        self.backend, self.xp, self.edges, self.reach = backend, backend.xp, edges, gaussian_reach(tolerance) * h
        self.step, self.h = h * math.pi / math.sqrt(2 * math.log(8 / tolerance)), h
        nodes = (edges[-1] - edges[0] + 2 * self.reach) / self.step + 2
        self.by_nodes = nodes < len(edges) and max(-edges[0], edges[-1]) * 1e-15 < tolerance * h
        self.marks = edges[0] - self.reach + self.step * np.arange(int(nodes)) if self.by_nodes else edges
        self.count = len(self.marks) - (not self.by_nodes)

    def reached(self, low: float, high: float) -> slice:
        first, last = np.searchsorted(self.marks, [low - self.reach, high + self.reach]).tolist()
        return slice(max(first - 1, 0), min(last, self.count))

    def between(self, low: float, high: float) -> np.ndarray:
        """Return the marks at which rows of this extent can be split."""
        return self.marks[slice(*np.searchsorted(self.marks, [low, high], side="right"))]

    def factors(self, x: Array, slots: slice) -> Array:
        """Return the (rows, slots) shares."""
        if not self.by_nodes:
            return self._masses(x, self.edges[slots.start : slots.stop + 1], self.h)
        gaps = (self.xp.asarray(self.marks[slots]) - x[:, None]) / self.h
        # The floor keeps products clear of subnormal numbers, which are slow.
        return self.xp.exp(-(gaps * gaps).clip(0, 64)) * (self.step / self.h / math.sqrt(math.pi))

    def finished(self, field: Array) -> Array:
        """Turn the first axis of a field from slots into cells, and make it the last."""
        flat = field.reshape(self.count, -1).T
        if self.by_nodes:
            flat = flat @ self._masses(self.xp.asarray(self.marks), self.edges, self.h * math.sqrt(0.5))
        return flat.reshape(*field.shape[1:], -1)

    def _masses(self, x: Array, edges: np.ndarray, h: float) -> Array:
        below = self.backend.ndtr(((self.xp.asarray(edges) - x[:, None]) / h).clip(-9, 9))
        return below[:, 1:] - below[:, :-1]


def normal_cell_masses(sample: Sample, edges: Sequence[np.ndarray], h: np.ndarray, tolerance: float) -> Array:
    """Return ``Σ_j w_j Π_k`` (row j's normal mass in the cell along axis k), each mass within ``tolerance``."""
    backend, xp, costs, d = sample.backend, sample.xp, sample.backend.costs, len(edges)
    axes = [_Axis(backend, edge, float(width), tolerance) for edge, width in zip(edges, h, strict=True)]
    field = xp.zeros([axis.count for axis in axes])
    pending = [(sample.points.coordinates, xp.ones(len(sample)) * sample.points.amounts(0))]
    with progress(len(sample)) as advance:
        while pending:
            rows, weights = pending.pop()
            low, high = backend.extent(rows)
            box = tuple(axis.reached(a, b) for axis, a, b in zip(axes, low, high, strict=True))
            sizes = np.array([span.stop - span.start for span in box])
            cost = len(rows) * (sizes.prod(dtype=float) * costs.multiply_add + sizes.sum() * FACTOR_COST * costs.pair)
            between = [axis.between(a, b) for axis, a, b in zip(axes, low, high, strict=True)]
            k = int(np.argmax([len(marks) / max(size, 1) for marks, size in zip(between, sizes, strict=True)]))
            if sizes.min() > 0 and 3 * len(between[k]) > sizes[k] and cost > 4 * d * costs.call:
                below = rows[:, k] < float(between[k][len(between[k]) // 2])
                pending += [(rows[part], weights[part]) for part in map(xp.flatnonzero, (below, ~below))]
                continue
            if sizes.min() > 0:
                field[box] += _block(sample, axes, box, rows, weights).reshape(sizes.tolist())
            advance(len(rows))
    for axis in axes:
        field = axis.finished(field)
    return field


def _block(sample: Sample, axes: Sequence[_Axis], box: tuple[slice, ...], rows: Array, weights: Array) -> Array:
    """Return ``Lᵀ R``, where L and R hold each row's products over half of the axes."""

    def product(first: Array, second: Array) -> Array:
        return (first[:, :, None] * second[:, None]).reshape(len(first), -1)

    sizes, half, total = [span.stop - span.start for span in box], len(axes) // 2, 0.0
    step = max(64, 4 * block_numbers(sample) // (math.prod(sizes[:half]) + math.prod(sizes[half:])))
    for start in range(0, len(rows), step):
        some = slice(start, start + step)
        factors = [axis.factors(rows[some, k], box[k]) for k, axis in enumerate(axes)]
        left = functools.reduce(product, factors[:half], weights[some, None])
        total = total + left.T @ functools.reduce(product, factors[half:])
    return total
