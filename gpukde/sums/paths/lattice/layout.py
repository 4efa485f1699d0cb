"""Where a lattice lies. Outliers, heavy tails and gaps must not size it: it takes the dense parts only."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpukde.backends.values import CELL, Frame
from gpukde.rows.sketch import Sketch
from gpukde.sums.paths.lattice.design import Design

MOST_RUNS = 16
MOST_NODES = 2**28
# Beyond this many cells from zero a node's coordinate is no longer exact.
FARTHEST_CELL = 2.0**42
# The gaps, in cells beyond a footprint, at which runs may be split.
GAPS = (1, 12, 48, 192, 2048)


class Layout(NamedTuple):
    """``covers`` is whether every point is inside; ``cost`` is for the nodes and for the points left outside."""

    frame: Frame
    covers: bool
    cost: float


def whole(sketch: Sketch, design: Design, steps: np.ndarray, node_cost: float) -> Layout | None:
    """Return the lattice over the sketch's whole extent, if there can be one."""
    first, last = np.floor(sketch.low / (CELL * steps)), np.floor(sketch.high / (CELL * steps))
    if max(-first.min(), last.max()) > FARTHEST_CELL:
        return None
    runs = [np.array([[a, b - a + 1]], dtype=np.int64) for a, b in zip(first, last, strict=True)]
    return _priced(design.frame(steps, runs), True, node_cost, 0.0)


def dense_parts(
    sketch: Sketch, design: Design, steps: np.ndarray, node_cost: float, outside_cost: Callable[[np.ndarray], float]
) -> Layout | None:
    """Return the cheapest lattice over the runs that the probe fills. ``outside_cost`` prices a mask of the probe."""
    cells = np.clip(np.floor(sketch.probe / (CELL * steps)), -FARTHEST_CELL, FARTHEST_CELL).T
    order = np.argsort(cells, axis=1)
    cells = np.take_along_axis(cells, order, axis=1)
    limits = np.clip(
        np.floor(np.stack([sketch.low, sketch.high], 1) / (CELL * steps[:, None])), -FARTHEST_CELL, FARTHEST_CELL
    )
    layouts = []
    for gap in (design.footprint // CELL + extra for extra in GAPS):
        runs, outside = [], np.zeros(cells.shape[1], dtype=bool)
        for axis_cells, axis_order, axis_limits in zip(cells, order, limits, strict=True):
            axis_runs, missed = _runs(
                axis_cells, gap, min(gap // 3, (gap - design.footprint // CELL) // 2), axis_limits
            )
            runs.append(axis_runs)
            outside[axis_order[missed]] = True
        if all(len(axis_runs) for axis_runs in runs):
            # The probe misses the thinnest tails, which a wider margin is likelier to take in.
            layouts.append(_priced(design.frame(steps, runs), False, node_cost, outside_cost(outside) * (1 + 4 / gap)))
    return min(filter(None, layouts), key=lambda layout: layout.cost, default=None)


def _runs(cells: np.ndarray, gap: int, margin: int, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return runs of the sorted cells, split at gaps, and the probe points that stand for data outside them."""
    distances = np.diff(cells, prepend=-np.inf, append=np.inf)
    bounds = np.flatnonzero(distances > gap)
    counts = np.diff(bounds)
    kept = (counts >= min(3, len(cells))) & (np.abs(cells[bounds[:-1]]) < FARTHEST_CELL)
    kept[np.argsort(counts)[:-MOST_RUNS]] = False
    first = np.maximum(cells[bounds[:-1][kept]] - margin, limits[0])
    last = np.minimum(cells[bounds[1:][kept] - 1] + margin, limits[1])
    # A point that only its own presence brings inside stands for the unseen ones like it.
    lonely = np.minimum(distances[:-1], distances[1:]) > margin
    return np.stack([first, last - first + 1], axis=1).astype(np.int64), np.repeat(~kept, counts) | lonely


def _priced(frame: Frame, covers: bool, node_cost: float, other_cost: float) -> Layout | None:
    nodes = math.prod(frame.shape)
    return Layout(frame, covers, nodes * node_cost + other_cost) if nodes <= MOST_NODES else None
