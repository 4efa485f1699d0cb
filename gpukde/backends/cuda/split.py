"""Coordinates in two float32 parts, for the Euclidean searches that need no float64."""

from typing import Any, NamedTuple

import numpy as np

from gpukde.backends.cuda import structs
from gpukde.backends.cuda.device import Device, blocks
from gpukde.backends.cuda.tree import Tree
from gpukde.backends.values import Array, Queries
from gpukde.bandwidth import Window

# The high parts have this many steps to a unit, and are exact within a few spans of the centre.
STEPS, SPAN = 64, 2.0**16
# In float64, one query's search can cost as much as splitting this many points.
POINTS_A_QUERY = 2**15


class Split(NamedTuple):
    x: Array | None = None
    q: Array | None = None
    boxes: tuple[Any, ...] = structs.levels_struct([])
    unit: float = 1.0


def pays(tree: Tree, queries: Queries, window: Window) -> bool:
    return window.p == 2 and len(tree.points) < min(POINTS_A_QUERY * len(queries), 2**32)


def spanning_unit(tree: Tree, window: Window) -> float | None:
    """Return the unit that resolves distances of any size among the points, if float64 holds their squares."""
    half_width = float(((tree.points.high / 2 - tree.points.low / 2) / window.divisors_and_radius()[0]).max())
    return SPAN / half_width if 1e-100 < half_width < 1e100 else None


def split_of(tree: Tree, queries: Queries, window: Window, unit: float) -> Split:
    scale = unit / window.divisors_and_radius()[0]
    x, boxes = points_and_boxes(tree, scale)
    return Split(
        x, rows(tree.device, queries.coordinates, len(queries), (tree.dims, 1), tree.centre, scale), boxes, unit
    )


def points_and_boxes(tree: Tree, scale: np.ndarray) -> tuple[Array, tuple[Any, ...]]:
    device, (points, boxes), corners = tree.device, tree.arranged, (np.r_[tree.centre, -tree.centre], np.tile(scale, 2))
    levels = structs.levels_struct([rows(device, box, box.shape[1], (1, box.shape[1]), *corners) for box in boxes])
    return rows(device, points.x, points.size, (points.row_step, points.axis_step), tree.centre, scale), levels


def rows(device: Device, x: Array, count: int, steps: tuple[int, int], centre: np.ndarray, scale: np.ndarray) -> Array:
    """Return the (columns, count, 2) parts of ``(x − centre) * scale``."""
    out, both = device.xp.empty((len(centre), count, 2), np.float32), structs.constant(device, np.r_[centre, scale])
    fields = x, count, len(centre), steps, both, both[len(centre) :], out
    device.launch("split.cu", "split_rows<0>", (blocks(count, 256),), 256, *fields)
    return out
