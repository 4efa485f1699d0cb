"""Points cut into boxed leaves, and the walk that finds the leaves near a tile of queries."""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from gpukde.backends.host.distance import box_gaps
from gpukde.backends.values import Points

LEAF = 64
BATCH_POINTS = 2**14


def split_evenly(n: int, size: int) -> np.ndarray:
    """Return row numbers in equal tiles of at most ``size``. Numbers from n up pad the last tile."""
    tiles = -(-n // size)
    return np.arange(tiles * -(-n // tiles)).reshape(tiles, -1)


def split_in_space(points: np.ndarray, scales: np.ndarray, size: int) -> np.ndarray:
    """Return row numbers in equal tiles of at most ``size``, by median splits along each cell's widest axis.

    Numbers from n up are padding, and stand for row ``number % n``.
    """
    n, d = points.shape
    levels = max(0, math.ceil(math.log2(n / size)))
    rows = np.arange(-(-n // 2**levels) << levels)[None]
    if levels == 0:
        return rows
    flat = points.take(rows[0], axis=0, mode="wrap").ravel() if rows.size > n else points.ravel()
    if d == 1:
        return np.argsort(flat).reshape(2**levels, -1)
    for _ in range(levels):
        cells, count = rows.shape
        probe = flat.reshape(-1, d).take(rows[:, :: max(1, count // 16)].T, axis=0)
        axis = (np.ptp(probe, axis=0) / scales).argmax(axis=1)
        order = np.argpartition(flat.take(rows * d + axis[:, None]), count // 2, axis=1)
        order += np.arange(0, rows.size, count)[:, None]
        rows = rows.take(order).reshape(2 * cells, -1)
    return rows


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
        return np.stack([self.coordinates.min(axis=2), self.coordinates.max(axis=2)])

    @functools.cached_property
    def groups(self) -> np.ndarray:
        return np.arange(len(self.rows)).reshape(2 ** (len(self.rows).bit_length() // 2), -1)

    @functools.cached_property
    def group_boxes(self) -> np.ndarray:
        grouped = self.boxes.reshape(*self.boxes.shape[:2], *self.groups.shape)
        return np.stack([grouped[0].min(axis=2), grouped[1].max(axis=2)])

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
        self, low: np.ndarray, high: np.ndarray, scales: np.ndarray, p: float, reach: Callable[[], np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Yield batches of the leaves within ``reach()`` of any box ``low``, ``high`` (d, m), nearest first.

        The reach, in units of ``scales``, is asked anew after each batch: it shrinks as the caller's sums grow.
        """
        batch = max(1, BATCH_POINTS // max(1, len(low) // 16) // self.rows.shape[1])
        if not self.ordered:
            yield from np.array_split(np.arange(len(self.rows)), -(-len(self.rows) // batch))
            return

        def within(gaps: np.ndarray) -> np.ndarray:
            limit = reach() * (1 + 1e-12)
            return (gaps <= (limit[:, None] if len(gaps) > 1 else limit.max())).any(axis=0)

        group_gaps = box_gaps(low, high, self.group_boxes, scales, p)
        pending = np.ones(len(self.rows), dtype=bool)
        if np.isinf(reach()).any():
            leaves = self.groups[np.unique(group_gaps.argmin(axis=1))].ravel()
            gaps = box_gaps(low, high, self.boxes[..., leaves], scales, p)
            seeds = leaves[np.unique(gaps.argmin(axis=1)) if len(gaps) > 1 else np.argsort(gaps[0])[:16]]
            pending[seeds] = False
            yield seeds
        leaves = self.groups[within(group_gaps)].ravel()
        leaves = leaves[pending[leaves]]
        if not len(leaves):
            return
        gaps = box_gaps(low, high, self.boxes[..., leaves], scales, p)
        queue = np.argsort((gaps - gaps.min(axis=1, keepdims=True)).min(axis=0))
        while len(queue := queue[within(gaps[:, queue])]):
            yield leaves[queue[:batch]]
            queue = queue[batch:]
