"""A factor's λ in a search. It stands after the columns' widths as one more, b, whose square is λ's odds.

So widening pools, narrowing separates, and one search chooses all together.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from gpukde.factors import Factors
from gpukde.geometry.scales import Scales
from gpukde.selection.problem import POOLED_WIDTH, Problem, Selection, split_widths
from gpukde.selection.space import Space

# At this width a nominal factor's λ is 0.7.
FLAT_WIDTH = 1.5
# The least weight of all other levels together, beside that of a row's own.
LEAST_POOLED = 1e-4


class WithFactors(Space):
    """A space with an axis for each factor, after those of ``inner``."""

    def __init__(self, inner: Space, factors: Factors) -> None:
        sizes, ordered = np.array(factors.sizes), np.array(factors.ordered)
        # An ordinal window is about as many levels wide as its odds.
        others, span = np.where(ordered, 2, sizes), np.sqrt(np.where(ordered, sizes, 1))
        self.inner, self.widths = inner, np.sqrt(span / others) / 2
        floors, ceilings, flat = np.sqrt(LEAST_POOLED / others), np.full(len(sizes), POOLED_WIDTH), FLAT_WIDTH * span
        self.floors, self.ceilings = np.r_[inner.floors, floors], np.r_[inner.ceilings, ceilings]
        self.flat_widths = np.r_[np.broadcast_to(inner.flat_widths, len(inner.floors)), flat]
        self.low, self.high, self.flat = (
            np.insert(known, inner.axes, np.log(more / self.widths))
            for known, more in ((inner.low, floors), (inner.high, ceilings), (inner.flat, flat))
        )
        self.axes, self.size = inner.axes + len(sizes), inner.size + len(sizes)
        self.factor_axes = list(range(inner.axes, self.axes))
        self.reference = self.bandwidth(np.zeros(self.size))

    def bandwidth(self, point: np.ndarray) -> np.ndarray:
        own, widths = (
            self.inner.bandwidth(np.delete(point, self.factor_axes)),
            self.widths * np.exp(point[self.factor_axes]),
        )
        return np.r_[own, widths] if own.ndim == 1 else block_diag(own, np.diag(widths**2))

    def on_floor(self, point: np.ndarray) -> np.ndarray:
        """Separate fits are a sound choice, so no factor counts as on its floor."""
        return np.r_[self.inner.on_floor(np.delete(point, self.factor_axes)), np.zeros(len(self.widths), bool)]


def with_factors(problem: Problem, space: Space) -> Space:
    return WithFactors(space, factors) if (factors := problem.factors) else space


def as_given(selection: Selection, scales: Scales) -> Selection:
    """Return a record with its bandwidths as users give them."""

    def convert(bandwidth: np.ndarray) -> np.ndarray:
        return scales.joined_bandwidth(*split_widths(bandwidth, len(scales.along)))

    return replace(
        selection, bandwidth=convert(selection.bandwidth), candidates=np.array(list(map(convert, selection.candidates)))
    )
