"""A grid's nodes, made on demand so that their list is never held whole."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpukde.backends.values import Array, Queries, Sums
from gpukde.progress import progress

BATCH_NUMBERS = 2**23


class Nodes:
    """The nodes of a product grid, numbered in C order."""

    def __init__(self, xp: Any, axes: Sequence[np.ndarray]) -> None:
        self.xp, self.axes = xp, axes
        self.count = math.prod(len(axis) for axis in axes)
        self.batch = BATCH_NUMBERS // len(axes)

    def __call__(self, index: Array) -> Array:
        coordinates = self.xp.empty((len(index), len(self.axes)))
        for k in reversed(range(len(self.axes))):
            index, position = self.xp.divmod(index, len(self.axes[k]))
            coordinates[:, k] = self.xp.asarray(self.axes[k])[position]
        return coordinates

    def batches(self, index: Array | None) -> Iterator[tuple[Array, Array]]:
        """Yield node numbers and coordinates, for the given nodes or for all."""
        count = self.count if index is None else len(index)
        for start in range(0, count, self.batch):
            stop = min(start + self.batch, count)
            numbers = self.xp.arange(start, stop) if index is None else index[start:stop]
            yield numbers, self(numbers)

    def settle(self, sums: Sums, rtol: float, redo: Callable[[Queries], Sums], log_floor: float | None) -> Sums:
        """Return a fast pass over all the nodes, with those that miss the tolerance redone."""
        missed = sums.missed(self.xp, rtol, log_floor)
        sums.error = None
        return self.fill(sums, redo, log_floor, missed)

    def fill(
        self, sums: Sums, evaluate: Callable[[Queries], Sums], log_floor: float | None, index: Array | None
    ) -> Sums:
        """Write the sums at the given nodes, or at all, into ``sums``."""
        with progress(math.ceil((self.count if index is None else len(index)) / self.batch)) as advance:
            for numbers, coordinates in self.batches(index):
                floors = None if log_floor is None else self.xp.full(len(numbers), log_floor)
                sums.put(numbers, evaluate(Queries(coordinates, log_floor=floors)))
                advance()
        return sums
