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
    """``coordinates`` (d, leaves, L), ``weights`` (leaves, L) and ``values`` (leaves, 1 + C, L), ones first.

    Padding has weight zero. An ordered tree has ``boxes`` (2, d, leaves), and boxes around groups of leaves.
    """

    def __init__(self, points: Points, scales: np.ndarray | None) -> None:
        n = len(points)
        self.points = points
        self.rows = split_evenly(n, LEAF) if scales is None else split_in_space(points.coordinates, scales, LEAF)
        self.coordinates = np.ascontiguousarray(
            points.coordinates.take(self.rows, axis=0, mode="wrap").transpose(2, 0, 1)
        )
        self.weights = (self.rows < n).astype(np.float64)
        if points.weights is not None:
            self.weights *= points.weights.take(self.rows, mode="wrap")
        leaves, size = self.rows.shape
        self.values = np.ones((leaves, 1 + (0 if points.values is None else len(points.values)), size))
        if points.values is not None:
            self.values[:, 1:] = points.values.take(self.rows, axis=1, mode="wrap").transpose(1, 0, 2)
        self.ordered = scales is not None and leaves > 1
        if self.ordered:
            self.boxes = np.stack([self.coordinates.min(axis=2), self.coordinates.max(axis=2)])
            self.groups = np.arange(leaves).reshape(2 ** (leaves.bit_length() // 2), -1)
            grouped = self.boxes.reshape(*self.boxes.shape[:2], *self.groups.shape)
            self.group_boxes = np.stack([grouped[0].min(axis=2), grouped[1].max(axis=2)])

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
