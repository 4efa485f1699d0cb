"""The blur to a grid under a matrix bandwidth.

After a triangular whitening the window is round, and a grid's lines along axis k differ only by a shift that the
earlier axes give them. Whole steps of it move the field. What is left, δ, splits off the Gaussian, since
``G(a − t − δ) = G(a − t) exp(δ a) exp(−δ t − δ² / 2)``. So one matrix still serves all the lines.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpukde.backends.values import CELL, Array, Frame
from gpukde.geometry.whitening import Whitening
from gpukde.sums.paths.lattice.blur import AxisBlur
from gpukde.sums.paths.lattice.design import FULL_REACH

# The split factors may use up most of a grid's boost.
LARGEST_EXPONENT = 80.0
MOST_NODES = 2**22


def grid_lines(change: Whitening, axes: Sequence[np.ndarray], k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a grid's coordinates along lattice axis k, and their shifts, in the shape of the earlier axes."""
    *earlier, own = ((axes[j] - change.centre[j]) * change.matrix[j, k] for j in range(k + 1))
    return own, functools.reduce(np.add.outer, earlier, np.zeros(()))


def split_exponent(change: Whitening, axes: Sequence[np.ndarray], source: Frame, h: float) -> float:
    """Return a bound on the logarithms of the split factors: infinite if the source has too wide a gap."""
    spans = np.array([np.ptp(grid_lines(change, axes, k)[0]) / 2 + 1.3 * FULL_REACH * h for k in range(1, len(axes))])
    stored = max(CELL * int(runs[-1].sum() - runs[0, 0]) for runs in source.runs[1:])
    return 0.6 * float((spans * source.steps[1:]).max()) / h**2 if stored <= MOST_NODES else math.inf


class ShearedBlur(AxisBlur):
    """Serves no moments. ``lines`` are as from `grid_lines`."""

    def __init__(
        self,
        xp: Any,
        source: Frame,
        lines: tuple[np.ndarray, np.ndarray],
        k: int,
        h: float,
        reach: float,
        tail: float,
        boost: float,
    ) -> None:
        (targets, shifts), step, stored = lines, float(source.steps[k]), source.nodes(k)
        whole, band = np.rint(shifts / step), (reach + tail) * h
        low, high = max(targets[0] - band, stored[0] - shifts.max()), min(targets[-1] + band, stored[-1] - shifts.min())
        first = math.floor(min(low, targets[-1]) / (CELL * step))
        run = np.array([[first, max(math.ceil(high / (CELL * step)) - first, 1) if high > low else 1]])
        moving = replace(source, runs=(*source.runs[:k], run, *source.runs[k + 1 :]))
        super().__init__(xp, moving, targets, k, h, reach, tail, boost, None)
        # Entries past the band stand for no weight, and the split factors would raise them.
        self.matrices[0] *= abs(self.t) < self.cut
        nodes, middle, b = moving.nodes(k), targets[0] / 2 + targets[-1] / 2, h / self.widening
        places = np.full(round((stored[-1] - stored[0]) / step) + 3, len(stored))
        places[np.rint((stored - stored[0]) / step).astype(np.int64) + 1] = np.arange(len(stored))
        spread_out = (-1, *[1] * (len(source.steps) - 1))
        numbers = xp.asarray(np.rint((nodes - stored[0]) / step).astype(np.int64) + 1).reshape(spread_out)
        self.places = xp.asarray(places).take(xp.clip(numbers + xp.asarray(whole.astype(np.int64)), 0, len(places) - 1))
        delta = xp.asarray((shifts - whole * step) / b)
        self.before = xp.exp(xp.clip(xp.asarray((nodes - middle) / b).reshape(spread_out) * delta, -700, 700))
        self.after = xp.exp(-delta[..., None] * (xp.asarray((targets - middle) / b) + delta[..., None] / 2))

    def __call__(self, field: Array, power: int) -> Array:
        moved = self.xp.take_along_axis(
            self.xp.concatenate([field, self.xp.zeros_like(field[:1])]), self.places, axis=0
        )
        moved *= self.before
        blurred = super().__call__(moved, 0)
        blurred *= self.after
        return blurred
