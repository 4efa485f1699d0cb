"""What estimators and selectors ask of their data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gpukde.backends.protocol import Backend
from gpukde.backends.values import TOTAL, Array, Points, Queries, Sums, Term
from gpukde.bandwidth import Window
from gpukde.progress import progress
from gpukde.sums.nodes import Nodes

if TYPE_CHECKING:
    from gpukde.sums.sample import Sample

Score = Callable[[Any, Sums, Points, Window], Sequence[Array]]
"""From an array namespace, some rows' leave-one-out sums, those rows and the window, to numbers for each row."""


def weighted_totals(columns: Sequence[Array], rows: Points) -> np.ndarray:
    """Return each column's sum, with the rows' weights."""
    return np.array([float((column if rows.weights is None else column * rows.weights).sum()) for column in columns])


class Summable(ABC):
    """Weighted rows over which kernel sums can be taken. Only `sums` is needed; the rest may be made faster.

    `Sample` is the plain case. Others wrap one, to change how its rows weigh at a query.
    """

    backend: Backend
    xp: Any
    points: Points

    @property
    def slowdown(self) -> float:
        """About how many times as long a sum takes as over the plain rows."""
        domain = getattr(self, "domain", None)
        return 1.0 if domain is None else 3.0 ** len(domain.columns)

    @property
    @abstractmethod
    def plain(self) -> "Sample":
        """The rows as a plain sample, for statistics such as a spread. Data too large for that give a seeded share."""

    @abstractmethod
    def like(self, sample: "Sample") -> "Summable":
        """Return other rows, such as a share of these, summed in the way that these are."""

    @abstractmethod
    def sums(self, queries: Queries, window: Window, rtol: float, terms: Sequence[Term] = TOTAL) -> Sums:
        """Return the terms at each query, each within ``rtol`` times the total weight there.

        Under a matrix bandwidth the terms' axes are those of `gpukde.bandwidth.whitening`.
        """

    def __len__(self) -> int:
        return len(self.points)

    @property
    def held_rows(self) -> int:
        """How many of the rows lie on the backend."""
        return len(self)

    @property
    def total_weight(self) -> float:
        return self.points.total_weight

    @property
    def effective_size(self) -> float:
        """``(Σw)² / Σw²``."""
        return self.plain.effective_size

    def whole(self, purpose: str) -> "Summable":
        """Return these rows all in memory. Where they cannot be, raise an error that names ``purpose``."""
        return self

    def row_means(self, numbers: Callable[[Any, Points], Sequence[Array]]) -> np.ndarray:
        """Return the weighted means of ``numbers(xp, rows)`` over all the plain rows, which it may see in parts."""
        rows = self.plain.points
        return weighted_totals(numbers(self.xp, rows), rows) / self.total_weight

    def total_of(self, task: Callable[["Sample"], Array]) -> Array:
        """Return the sum of ``task`` over parts of the rows that fit in memory, without their images."""
        return task(self.plain)

    def own_queries(self, leave_out: bool) -> Queries:
        """Return the points as queries, each leaving its own row out if asked."""
        return Queries(self.points.coordinates, self.xp.arange(len(self)) if leave_out else None)

    def leaving_out(self, rows: Points) -> Queries:
        """Return the rows that a `Score` was given as queries, each leaving its own row out."""
        return self.own_queries(leave_out=True)

    def scan(
        self, queries: Queries, windows: Sequence[Window], rtol: float, terms: Sequence[Term] = TOTAL
    ) -> Iterator[tuple[int, Sums]]:
        """Yield ``(index, sums)`` for each window, in any order."""
        for index, window in enumerate(windows):
            yield index, self.sums(queries, window, rtol, terms)

    def grid_sums(
        self,
        axes: Sequence[np.ndarray],
        window: Window,
        rtol: float,
        terms: Sequence[Term] = TOTAL,
        log_floor: float | None = None,
    ) -> Sums:
        """Return `sums` at the nodes of a product grid, in C order."""
        nodes = Nodes(self.xp, axes)
        empty = Sums(self.xp.empty(nodes.count), self.xp.empty((len(terms), nodes.count)))
        return nodes.fill(empty, lambda queries: self.sums(queries, window, rtol, terms), log_floor, None)

    def loo_means(self, windows: Sequence[Window], rtol: float, terms: Sequence[Term], score: Score) -> np.ndarray:
        """Return the weighted means over the rows of what ``score`` makes of their leave-one-out sums.

        The result has a row for each window.
        """
        means = {}
        with progress(len(windows)) as advance:
            for index, sums in self.scan(self.own_queries(leave_out=True), windows, rtol, terms):
                scores = score(self.xp, sums, self.points, windows[index])
                means[index] = weighted_totals(scores, self.points) / self.total_weight
                advance()
        return np.array([means[index] for index in range(len(windows))])

    def pair_totals(self, window: Window, rtol: float, terms: Sequence[Term] = TOTAL) -> np.ndarray:
        """Return each term's sum over all ordered pairs, weighted by both points, a point with itself included.

        The terms have no value column and an even order. Errors are within ``rtol`` of the first total.
        """
        return self.totals_at(self, window, rtol, terms)

    def totals_at(self, others: "Summable", window: Window, rtol: float, terms: Sequence[Term]) -> np.ndarray:
        """Return each term's weighted sum over the rows of ``others`` as queries."""
        sums = self.sums(others.own_queries(leave_out=False), window, rtol, terms)
        return self.backend.to_host(
            (sums.scaled * (self.xp.exp(sums.log_scale) * others.points.amounts(0))).sum(axis=1)
        )
