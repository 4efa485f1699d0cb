"""Points ordered along a Hilbert curve, in leaves of 32, under a 32-ary tree of boxes."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpukde.backends.cuda.device import Device, blocks, instance
from gpukde.backends.cuda.pacing import Slots, paced, paced_walks
from gpukde.backends.cuda.structs import LEAF, PointsStruct
from gpukde.backends.values import Array, Points, Queries

# Above this dimension boxes prune nothing, and a query no longer fits a thread's registers.
MOST_BOXED_DIMS = 12


def extent(device: Device, points: Array) -> tuple[np.ndarray, np.ndarray]:
    d = points.shape[1]
    low, high, count = points, points, points.size
    while count > 4096 and count > 2 * d:
        width = d * max(1, count // (128 * d))
        extremes = device.xp.empty((2, width))
        device.launch("tree.cu", "extent<0>", (blocks(width, 128),), 128, low, high, count, width, extremes)
        (low, high), count = extremes, width
    table = device.to_host(points if low is points else extremes).reshape(-1, d)
    columns = np.ascontiguousarray(table.T)
    return columns.min(axis=1), columns.max(axis=1)


def minima(device: Device, table: Array, sign: float = 1.0, out: Array | None = None) -> Array:
    """Return the least of ``sign * table`` over each 32 columns."""
    rows, columns = table.shape
    if out is None:
        out = device.xp.empty((rows, blocks(columns, LEAF)), table.dtype)
    kernel = instance("minima", "float" if table.dtype == np.float32 else "double")
    device.launch("tree.cu", kernel, (blocks(out.size, 8),), 256, table, rows, columns, sign, out)
    return out


def levels_above(device: Device, leaves: Array) -> list[Array]:
    levels = [leaves]
    while levels[-1].shape[1] > LEAF:
        levels.append(minima(device, levels[-1]))
    return levels


def curve_order(device: Device, points: Array, scales: np.ndarray) -> Array:
    """Return the rows in their order along a Hilbert curve through ``points / scales``."""
    n, d = points.shape
    probe = np.sort(device.to_host(points[:: max(1, n // 255) | 1]), axis=0)
    centre, tenth = probe[len(probe) // 2], len(probe) // 10
    width = ((probe[-1 - tenth] - probe[tenth]) / scales).max() or ((probe[-1] - probe[0]) / scales).max() or 1.0
    keys = device.xp.empty(n, np.uint64)
    fields = points, n, centre.tolist(), (1 / (width * scales)).tolist(), keys
    device.launch("tree.cu", instance("curve_keys", d), (blocks(n, 256),), 256, *fields)
    return device.xp.argsort(keys)


class Arrangement(NamedTuple):
    """The points as a kernel reads them, and their boxes, if any."""

    points: PointsStruct
    boxes: list[Array]


class Tree:
    """The arrangements of a sample, each made when first needed. ``scales`` is None if ordering would not pay."""

    def __init__(self, device: Device, points: Points, scales: np.ndarray | None) -> None:
        self.device, self.xp, self.points, self.scales = device, device.xp, points, scales
        self.dims = points.coordinates.shape[1]
        self.boxed = scales is not None and self.dims <= MOST_BOXED_DIMS

    @functools.cached_property
    def as_given(self) -> PointsStruct:
        points = self.points
        log_weights = None if points.weights is None else self.xp.log(points.weights)
        shape = len(points), self.dims, self.dims, 1
        return PointsStruct(
            points.coordinates, *shape, points.weights, log_weights, points.values, None, points.total_weight
        )

    @functools.cached_property
    def arranged(self) -> Arrangement:
        xp, given = self.xp, self.as_given
        if self.scales is None:
            return Arrangement(given, [])
        by_axis = given._replace(row_step=1, axis_step=given.size)
        if not self.boxed:
            arrangement = Arrangement(by_axis._replace(x=xp.ascontiguousarray(given.x.T)), [])
        else:
            rows = curve_order(self.device, given.x, self.scales)
            x = xp.ascontiguousarray(given.x[rows].T)
            weights, log_weights, values = (
                None if array is None else array.take(rows, axis=-1)
                for array in (given.weights, given.log_weights, given.values)
            )
            leaves = xp.empty((2 * self.dims, blocks(given.size, LEAF)))
            minima(self.device, x, 1.0, leaves[: self.dims])
            minima(self.device, x, -1.0, leaves[self.dims :])
            ordered = by_axis._replace(x=x, weights=weights, log_weights=log_weights, values=values, rows=rows)
            arrangement = Arrangement(ordered, levels_above(self.device, leaves))
        self.device.synchronize()
        return arrangement

    @functools.cached_property
    def centre(self) -> np.ndarray:
        """A place among most of the points, wherever outliers lie."""
        x = self.points.coordinates
        probe = self.device.to_host(x[:: max(1, len(x) // 63)][:63])
        return np.partition(probe, len(probe) // 2, axis=0)[len(probe) // 2]

    @functools.cached_property
    def positions(self) -> Array:
        positions = self.xp.empty(len(self.points), np.int64)
        positions[self.arranged.points.rows] = self.xp.arange(len(self.points))
        self.device.synchronize()
        return positions

    def launches(
        self,
        count: int,
        pair_instructions: float,
        multiple: int,
        order: Array | None = None,
        forget: Callable[[Array], None] = lambda queries: None,
    ) -> Iterator[Slots]:
        """Cut ``count`` queries into launches, a ``multiple`` at a time. ``forget`` is that of `paced_walks`."""
        leaves, each = blocks(len(self.points), LEAF), LEAF * pair_instructions
        if self.boxed:
            return paced_walks(self.device, count, order, leaves, each, multiple, forget)
        return (Slots(*span, order) for span in paced(self.device, count, leaves * each, multiple))

    def renumbered(self, queries: Queries) -> Queries:
        """Return the queries with their excluded rows counted in the arrangement's order."""
        if queries.exclude is None or not self.boxed:
            return queries
        return replace(queries, exclude=self.positions[queries.exclude])

    def order_of(self, queries: Queries, scales: np.ndarray) -> Array:
        if self.boxed and queries.own:
            return self.arranged.points.rows
        return curve_order(self.device, queries.coordinates, scales)
