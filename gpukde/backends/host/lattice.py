"""Spreading onto a lattice and gathering from it, as batches of small matrix products."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from gpukde.backends.host.threads import run_all
from gpukde.backends.values import CELL, Frame, Points

BATCH_NUMBERS = 2**20
PIECE_POINTS = 2**16


class _Groups:
    """The points in the frame, sorted by cell and cut into groups of one length that each lie in one cell.

    ``rows`` (groups, length) holds row numbers, with n where a cell's last group is short. ``corners`` is the cell
    of each group, flattened. ``offsets`` (n + 1, d) is each point's distance from its cell's middle, in steps.
    """

    def __init__(self, points: np.ndarray, frame: Frame, layers: np.ndarray | None) -> None:
        n, d = points.shape
        self.frame, self.dtype = frame, np.float32 if frame.single else np.float64
        self.cell_shape = tuple(length // CELL for length in frame.stacked)
        cell_count = math.prod(self.cell_shape)
        keys = np.empty(n, np.int64)
        self.offsets = np.empty((n + 1, d), self.dtype)
        # The padding lies where its window is zero.
        self.offsets[n] = np.inf

        def locate(start: int) -> None:
            span = slice(start, min(start + PIECE_POINTS, n))
            key = np.zeros(span.stop - start) if layers is None else layers[span].astype(np.float64)
            for k, x in enumerate(np.ascontiguousarray(points[span].T)):
                cell = frame.cells(x, k)
                self.offsets[span, k] = (x - cell * (CELL * frame.steps[k])) / frame.steps[k] - CELL / 2
                firsts, counts = frame.runs[k].T
                run = 0 if len(firsts) == 1 else np.maximum(np.searchsorted(firsts, cell, side="right") - 1, 0)
                cell -= firsts[run]
                key *= frame.shape[k] // CELL
                key += cell + frame.offsets[k][run]
                key[(cell < 0) | (cell >= counts[run])] = np.inf
            keys[span] = np.fmin(key, cell_count)

        run_all(locate, range(0, n, PIECE_POINTS))
        counts = np.bincount(keys, minlength=cell_count + 1)[:-1]
        cells = np.flatnonzero(counts)
        counts = counts[cells]
        self.length = self._best_length(counts, d)
        groups = -(-counts // self.length)
        self.corners = np.repeat(cells, groups)
        padding = groups * self.length - counts
        slots = np.arange(counts.sum()) + np.repeat(np.cumsum(padding) - padding, counts)
        self.rows = np.full((len(self.corners), self.length), n)
        self.rows.ravel()[slots] = _order(keys)[: len(slots)]
        size = frame.footprint
        numbers = self.length * max(size * d, size ** (d - 1)) + size**d
        step = max(1, BATCH_NUMBERS // numbers)
        self.batches = [slice(start, start + step) for start in range(0, len(self.corners), step)]

    def _best_length(self, counts: np.ndarray, d: int) -> int:
        """Long groups waste work on padding, short ones on their footprints. Float32 sums stay short."""
        size = self.frame.footprint
        per_point, per_group = 2 * d * size + size ** (d - 1) + size**d / 30, size**d + 100
        return min(
            (4, 8, 16, 32, 64, 128), key=lambda length: (-(-counts // length)).sum() * (length * per_point + per_group)
        )

    def windows(self, rows: np.ndarray) -> list[np.ndarray]:
        """Return the windows along each axis, (groups, footprint, length) each."""
        size = self.frame.footprint
        scale = self.dtype(math.sqrt(0.5) / self.frame.sharpness)
        nodes = ((np.arange(size) - (size - 1) / 2) * math.sqrt(0.5) / self.frame.sharpness).astype(self.dtype)
        windows = []
        for offsets in self.offsets.take(rows.ravel(), axis=0).T:
            t = nodes[:, None] - offsets * scale
            np.square(t, out=t)
            np.exp(np.negative(t, out=t), out=t)
            windows.append(t.reshape(size, *rows.shape).transpose(1, 0, 2))
        return windows


def _order(keys: np.ndarray) -> np.ndarray:
    """Keys sort faster with their row numbers packed beneath them. This overwrites them."""
    keys <<= 32
    keys |= np.arange(len(keys))
    keys.sort()
    keys &= 0xFFFFFFFF
    return keys


def _trailing(windows: list[np.ndarray]) -> np.ndarray:
    """Return the product of the windows of all axes but the first, (groups, nodes, length)."""
    groups, _, length = windows[0].shape
    if len(windows) == 1:
        return np.ones((groups, 1, length), windows[0].dtype)
    if len(windows) == 2:
        return windows[1]
    return (np.ascontiguousarray(windows[1])[:, :, None] * np.ascontiguousarray(windows[2])[:, None]).reshape(
        groups, -1, length
    )


def spread(points: Points, columns: Sequence[int], frame: Frame, layers: np.ndarray | None = None) -> np.ndarray:
    groups = _Groups(points.coordinates, frame, layers)
    d = points.coordinates.shape[1]
    amounts = [np.asarray(points.amounts(column), groups.dtype) for column in columns]
    fields = np.zeros((len(columns), *frame.stacked))
    footprint_shape = (frame.footprint,) * d
    # Overlapping views of the fields, one for each cell's footprint.
    footprints: Any = np.lib.stride_tricks.sliding_window_view(
        fields, footprint_shape, axis=tuple(range(1, d + 1)), writeable=True
    )
    footprints = footprints[(slice(None), *[slice(None, None, CELL)] * d)]

    def work(batch: slice) -> tuple[np.ndarray, np.ndarray]:
        rows, corners = groups.rows[batch], groups.corners[batch]
        windows = groups.windows(rows)
        trailing = _trailing(windows).transpose(0, 2, 1)
        bounds = np.flatnonzero(np.diff(corners, prepend=-1, append=-1))
        by_cell = csr_array((np.ones(len(corners)), np.arange(len(corners)), bounds))
        patches = np.empty((len(amounts), len(bounds) - 1, frame.footprint**d))
        for patch, amount in zip(patches, amounts, strict=True):
            leading = windows[0] * amount.take(rows, mode="clip")[:, None] if amount.ndim else windows[0]
            patch[:] = by_cell @ (leading @ trailing).reshape(len(rows), -1)
        return corners[bounds[:-1]], patches.reshape(len(amounts), -1, *footprint_shape)

    def combine(result: tuple[np.ndarray, np.ndarray]) -> None:
        cells, patches = np.unravel_index(result[0], groups.cell_shape), result[1]
        period = frame.footprint // CELL
        if len(result[0]) <= 4 * period**d:
            for index, cell in enumerate(zip(*cells, strict=True)):
                footprints[:, *cell] += patches[:, index]
            return
        # Footprints of cells that are a whole period apart do not overlap, so they can be added at once.
        colours = np.ravel_multi_index([cell % period for cell in cells], (period,) * d)
        order = np.argsort(colours, kind="stable")
        for start, stop in itertools.pairwise(np.flatnonzero(np.diff(colours[order], prepend=-1, append=-1))):
            chosen = order[start:stop]
            footprints[:, *(cell[chosen] for cell in cells)] += patches[:, chosen]

    run_all(work, groups.batches, combine)
    return fields


def gather(queries: np.ndarray, fields: np.ndarray, frame: Frame, layers: np.ndarray | None = None) -> np.ndarray:
    groups = _Groups(queries, frame, layers)
    m, d = queries.shape
    size = frame.footprint
    footprints = np.lib.stride_tricks.sliding_window_view(
        fields.astype(groups.dtype, copy=False), (size,) * d, axis=tuple(range(1, d + 1))
    )
    sums = np.zeros((len(fields), m + 1))

    def work(batch: slice) -> None:
        rows = groups.rows[batch]
        windows = groups.windows(rows)
        corners = tuple(cell * CELL for cell in np.unravel_index(groups.corners[batch], groups.cell_shape))
        for total, field in zip(sums, footprints, strict=True):
            partial = field[corners].reshape(len(rows), -1, size) @ windows[-1]
            for window in reversed(windows[:-1]):
                partial = np.einsum("gikl,gkl->gil", partial.reshape(len(rows), -1, size, groups.length), window)
            total[rows] = partial[:, 0]

    run_all(work, groups.batches)
    return sums[:, :m]
