"""The rows that have each label: a group, a level or a cell."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpukde.backends.values import Array


class Members(NamedTuple):
    """``order`` lists the rows by label. Label g has ``sizes[g]`` of them, from ``starts[g]`` on."""

    order: Array
    starts: Array
    sizes: Array

    @staticmethod
    def by(xp: Any, labels: Array, count: int = 0) -> "Members":
        sizes = xp.bincount(labels, minlength=count)
        return Members(xp.argsort(labels), xp.cumsum(sizes) - sizes, sizes)

    def each(self) -> Iterator[Array]:
        return (self.order[a:b] for a, b in itertools.pairwise([*self.starts.tolist(), len(self.order)]))

    def pairs(self, xp: Any, labels: Array, numbers: int) -> Iterator[tuple[Any, Array, Array]]:
        """Yield some queries, a (w, queries) block of the rows with their labels, and which of those are no padding."""
        starts, sizes, done = self.starts[labels], self.sizes[labels], 0
        longest = int(sizes.max())
        while done < longest:
            active = xp.flatnonzero(sizes > done)
            width = min(longest - done, max(8, numbers // len(active)))
            slots, step, done = xp.arange(done, done + width)[:, None], max(1, numbers // width), done + width
            for first in range(0, len(active), step):
                some = active[first : first + step]
                yield some, self.order[xp.minimum(starts[some] + slots, len(self.order) - 1)], slots < sizes[some]
