"""A grid's nodes, made on demand so that their list is never held whole."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpukde.backends.values import Array, Queries
from gpukde.geometry.sphere import placed
from gpukde.progress import progress

BATCH_NUMBERS = 2**23


class Nodes:
    """The nodes of a product grid, numbered in C order. The methods are those of `Queries`.

    With factors, the grid comes once for each row of ``keys``, a host array, as if that were its first axis.
    On a ``sphere`` of that radius, the first two axes are longitude and latitude.
    """

    def __init__(
        self,
        xp: Any,
        axes: Sequence[np.ndarray],
        log_floor: float | None = None,
        keys: np.ndarray | None = None,
        sphere: float = 0.0,
    ) -> None:
        self.xp, self.axes, self.log_floor, self.keys = xp, axes, log_floor, keys
        self.sphere = sphere

    def __len__(self) -> int:
        return math.prod(map(len, self.axes)) * (1 if self.keys is None else len(self.keys))

    def column(self, k: int) -> Array:
        k -= bool(self.sphere)
        later = math.prod(map(len, self.axes[k + 1 :]))
        shape = len(self) // (len(self.axes[k]) * later), len(self.axes[k]), later
        return self.xp.broadcast_to(self.xp.asarray(self.axes[k])[:, None], shape).ravel()

    def subset(self, index: Array) -> Queries:
        coordinates = self.xp.empty((len(index), len(self.axes)))
        for k in reversed(range(len(self.axes))):
            index, position = self.xp.divmod(index, len(self.axes[k]))
            coordinates[:, k] = self.xp.asarray(self.axes[k])[position]
        coordinates = placed(self.xp, self.sphere, coordinates) if self.sphere else coordinates
        keys = None if self.keys is None else self.xp.asarray(self.keys)[index]
        return Queries(coordinates, log_floor=self.log_floor, keys=keys)

    def batches(self, index: Array | None = None) -> Iterator[tuple[Array, Queries]]:
        count, step = len(self if index is None else index), BATCH_NUMBERS // len(self.axes)
        with progress(math.ceil(count / step)) as advance:
            for start in range(0, count, step):
                numbers = (
                    self.xp.arange(start, min(start + step, count)) if index is None else index[start : start + step]
                )
                yield numbers, self.subset(numbers)
                advance()


Targets = Queries | Nodes
