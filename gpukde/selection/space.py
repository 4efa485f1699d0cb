"""The bandwidths that a search may try, as vectors of parameters."""

import math

import numpy as np

from gpukde.bandwidth import column_widths, whitening

# Past this many columns a matrix keeps the axes of its reference, and only their lengths are searched.
MOST_FREE_COLUMNS = 6


def resized(bandwidth: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Return the bandwidth stretched along each column to these widths."""
    if bandwidth.ndim == 1:
        return widths
    factors = widths / column_widths(bandwidth)
    return bandwidth * np.outer(factors, factors)


def parameter_count(form: str, d: int) -> int:
    return 1 if form == "scalar" else d * (d + 1) // 2 if form == "full" and d <= MOST_FREE_COLUMNS else d


class Space:
    """Bandwidths about a ``reference``, whose width along each column stays between ``floors`` and ``ceilings``.

    The first ``axes`` parameters are logarithms of factors on the reference's axes; a round window has one. A matrix
    is ``B exp(2S) Bᵀ``, where ``B Bᵀ`` is the reference and S is symmetric with the parameters as its entries.
    """

    def __init__(self, form: str, reference: np.ndarray, floors: np.ndarray, ceilings: np.ndarray) -> None:
        d = len(reference)
        self.floors, self.ceilings = floors, np.maximum(ceilings, floors)
        self.reference = resized(reference, np.clip(column_widths(reference), self.floors, self.ceilings))
        self.axes = 1 if form == "scalar" else d
        self.pairs = np.triu_indices(d if reference.ndim == 2 and d <= MOST_FREE_COLUMNS else 0, 1)
        widths = column_widths(self.reference)
        low, high = np.log(self.floors / widths)[: self.axes], np.log(self.ceilings / widths)[: self.axes]
        if reference.ndim == 2:
            self.root = np.linalg.inv(whitening(self.reference) * widths[:, None]) * widths[:, None]
            low, high = np.full(d, low.min()), np.full(d, high.max())
        turn = np.full(len(self.pairs[0]), (high - low).max() / 2)
        self.low, self.high = np.concatenate([low, -turn]), np.concatenate([high, turn])
        self.size = len(self.low)

    def clip(self, point: np.ndarray) -> np.ndarray:
        return np.clip(point, self.low, self.high)

    def widened(self, point: np.ndarray, log_factors: float | np.ndarray) -> np.ndarray:
        moved = point.copy()
        moved[: self.axes] += log_factors
        return self.clip(moved)

    def bandwidth(self, point: np.ndarray) -> np.ndarray:
        if self.reference.ndim == 1:
            return self.reference * np.exp(point)
        logarithm = np.diag(point[: self.axes])
        logarithm[self.pairs] = logarithm[self.pairs[::-1]] = point[self.axes :]
        values, vectors = np.linalg.eigh(logarithm)
        # Axes more unequal than this would leave the matrix singular to rounding.
        factor = self.root @ vectors * np.exp(np.maximum(values, values[-1] - math.log(1e4)))
        matrix = factor @ factor.T
        matrix = (matrix + matrix.T) / 2 + 1e-13 * np.diag(matrix.diagonal())
        return resized(matrix, np.maximum(column_widths(matrix), self.floors))

    def on_floor(self, point: np.ndarray) -> np.ndarray:
        """Return which columns are as narrow as they may be."""
        narrowest = column_widths(self.bandwidth(point)) <= self.floors * (1 + 1e-9)
        return narrowest | (point <= self.low)[: self.axes]
