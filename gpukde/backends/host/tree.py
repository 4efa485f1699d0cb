"""Points cut into boxed leaves, and the walk that finds the leaves near a tile of queries."""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from gpukde.backends.host.distance import box_gaps
from gpukde.backends.values import Points

LEAF = 64
NARROW = 12
FANOUT = 16
BATCH_POINTS = 2**14


def split_evenly(n: int, size: int) -> np.ndarray:
    """Return row numbers in equal tiles of at most ``size``. Numbers from n up pad the last tile."""
    tiles = -(-n // size)
    return np.arange(tiles * -(-n // tiles)).reshape(tiles, -1)


def split_in_space(points: np.ndarray, scales: np.ndarray, size: int, groups: int = 1) -> np.ndarray:
    """Return row numbers in equal tiles of at most ``size``, by median splits along each cell's widest axis.

    Numbers from n up are padding, and stand for row ``number % n``. The splits go on within each tile, until it is
    a sequence of up to ``groups`` cells, a power of two.
    """
    n, d = points.shape
    tiles = 2 ** max(0, math.ceil(math.log2(n / size)))
    levels = int(math.log2(min(tiles * groups, max(tiles, n // 8))))
    rows = np.arange(-(-n // 2**levels) << levels)[None]
    if levels == 0:
        return rows
    flat = points.take(rows[0], axis=0, mode="wrap").ravel() if rows.size > n else points.ravel()
    if d == 1:
        return np.argsort(flat).reshape(tiles, -1)
    for _ in range(levels):
        cells, count = rows.shape
        probe = flat.reshape(-1, d).take(rows[:, :: max(1, count // 16)].T, axis=0)
        axis = (np.ptp(probe, axis=0) / scales).argmax(axis=1)
        order = np.argpartition(flat.take(rows * d + axis[:, None]), count // 2, axis=1)
        order += np.arange(0, rows.size, count)[:, None]
        rows = rows.take(order).reshape(2 * cells, -1)
    return rows.reshape(tiles, -1)


class Tree:
    """The points in leaves of L, padded with weight zero. Each part is made when first needed.

    An ``ordered`` tree has boxes around its leaves, and around groups of them.
    """

    def __init__(self, points: Points, scales: np.ndarray | None) -> None:
        self.points, self.scales = points, scales
        self.ordered = scales is not None and len(points) > LEAF

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """(leaves, L) row numbers."""
        if self.scales is None:
            return split_evenly(len(self.points), LEAF)
        return split_in_space(self.points.coordinates, self.scales, LEAF)

    @functools.cached_property
    def coordinates(self) -> np.ndarray:
        """(d, leaves, L)."""
        return np.ascontiguousarray(self.points.coordinates.take(self.rows, axis=0, mode="wrap").transpose(2, 0, 1))

    def block(self, leaves: np.ndarray) -> np.ndarray:
        """Return the (d, points) coordinates of these leaves, stored along whichever axis NumPy runs faster."""
        d = self.points.coordinates.shape[1]
        if d <= NARROW:
            return self.coordinates.take(leaves, axis=1).reshape(d, -1)
        return self.points.coordinates.take(self.rows[leaves].ravel(), axis=0, mode="wrap").T

    @functools.cached_property
    def weights(self) -> np.ndarray:
        """(leaves, L)."""
        real = (self.rows < len(self.points)).astype(np.float64)
        return real if self.points.weights is None else real * self.points.weights.take(self.rows, mode="wrap")

    @functools.cached_property
    def values(self) -> np.ndarray:
        """(leaves, 1 + C, L), ones first."""
        given = self.points.values
        values = np.ones((len(self.rows), 1 + (0 if given is None else len(given)), self.rows.shape[1]))
        if given is not None:
            values[:, 1:] = given.take(self.rows, axis=1, mode="wrap").transpose(1, 0, 2)
        return values

    @functools.cached_property
    def boxes(self) -> np.ndarray:
        """(2, d, leaves): the low corners, then the high ones."""
        if self.points.coordinates.shape[1] > NARROW:
            leaves = self.points.coordinates.take(self.rows, axis=0, mode="wrap")
            return np.stack([leaves.min(axis=1).T, leaves.max(axis=1).T])
        return np.stack([self.coordinates.min(axis=2), self.coordinates.max(axis=2)])

    @functools.cached_property
    def levels(self) -> list[np.ndarray]:
        """Boxes around ever smaller groups of leaves, each level splitting the last FANOUT ways."""
        levels = [self.boxes]
        while levels[0].shape[2] > 2 * FANOUT:
            grouped = levels[0].reshape(*levels[0].shape[:2], -1, FANOUT)
            levels.insert(0, np.stack([grouped[0].min(axis=2), grouped[1].max(axis=2)]))
        return levels

    @functools.cached_property
    def log_weights(self) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(self.weights)

    @functools.cached_property
    def positions(self) -> np.ndarray:
        """Where each row stands among the leaves' points."""
        positions = np.empty(self.rows.size, dtype=np.intp)
        positions[self.rows.ravel()] = np.arange(self.rows.size)
        return positions

    def near(
        self,
        low: np.ndarray,
        high: np.ndarray,
        scales: np.ndarray,
        p: float,
        reach: Callable[[], np.ndarray],
        first: int = BATCH_POINTS,
    ) -> Iterator[np.ndarray]:
        """Yield batches of the leaves within ``reach()`` of any box ``low``, ``high`` (d, m), nearest first.

        The reach, in units of ``scales``, is asked anew after each batch: it shrinks as the caller's sums grow.
        Batches grow too, from about ``first`` points.
        """
        batch = max(1, BATCH_POINTS // max(1, len(low) // 16) // self.rows.shape[1])
        if not self.ordered:
            yield from np.array_split(np.arange(len(self.rows)), -(-len(self.rows) // batch))
            return

        around = low.min(axis=1, keepdims=True), high.max(axis=1, keepdims=True)

        def descend(choose: Callable[[np.ndarray], np.ndarray], limit: float) -> tuple[np.ndarray, np.ndarray]:
            """Return the leaves that ``choose`` keeps, level by level, and their gaps."""
            nodes = np.arange(self.levels[0].shape[2])
            for boxes in self.levels:
                if boxes is not self.levels[0]:
                    nodes = (nodes[:, None] * FANOUT + np.arange(FANOUT)).ravel()
                if low.size * len(nodes) > 2**12 and low.shape[1] > 1 and limit < np.inf:
                    nodes = nodes[box_gaps(*around, boxes[..., nodes], scales, p)[0] <= limit]
                gaps = box_gaps(low, high, boxes[..., nodes], scales, p)
                kept = choose(gaps)
                nodes, gaps = nodes[kept], gaps[:, kept]
                if not len(nodes):
                    break
            return nodes, gaps

        def closest(gaps: np.ndarray) -> np.ndarray:
            return np.unique(gaps.argmin(axis=1)) if len(gaps) > 1 else np.argsort(gaps[0])[: 2 ** min(len(low) - 1, 4)]

        def within(gaps: np.ndarray) -> np.ndarray:
            return (gaps <= (limits[:, None] if len(gaps) > 1 else limits.max())).any(axis=0)

        seeds, limits = np.arange(0), reach() * (1 + 1e-12)
        if np.isinf(limits).any():
            seeds, _ = descend(closest, np.inf)
            yield seeds
            limits = reach() * (1 + 1e-12)
        leaves, gaps = descend(within, limits.max())
        queue = np.argsort((gaps - gaps.min(axis=1, keepdims=True, initial=np.inf)).min(axis=0))
        queue = queue[(leaves[queue] != seeds[:, None]).all(axis=0)] if len(seeds) else queue
        count = min(batch, max(2, first // self.rows.shape[1]))
        while len(queue):
            yield leaves[queue[:count]]
            queue, count = queue[count:], min(batch, 4 * count)
            if len(queue) and ((shorter := reach() * (1 + 1e-12)) < limits).any():
                limits = shorter
                queue = queue[within(gaps[:, queue])]
