"""Where a statistic is wanted: at listed queries, or at a grid's nodes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpukde.bandwidth import Window
from gpukde.sums import Array, Queries, Summable, Sums, Term
from gpukde.sums.nodes import Nodes


class AtPoints(NamedTuple):
    queries: Queries

    def sums(self, sample: Summable, window: Window, rtol: float, terms: Sequence[Term]) -> Sums:
        return sample.sums(self.queries, window, rtol, terms)

    def take(self, xp: Any, index: Array) -> Queries:
        # All of them stay the same object, by which a sample knows its own rows.
        return self.queries if len(index) == len(self.queries) else self.queries.take(index)


class OnGrid(NamedTuple):
    axes: Sequence[np.ndarray]

    def sums(self, sample: Summable, window: Window, rtol: float, terms: Sequence[Term]) -> Sums:
        return sample.grid_sums(self.axes, window, rtol, terms)

    def take(self, xp: Any, index: Array) -> Queries:
        return Queries(Nodes(xp, self.axes)(index))


Places = AtPoints | OnGrid
