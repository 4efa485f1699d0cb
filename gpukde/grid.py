"""Values on a product grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from gpukde.dlpack import host_array
from gpukde.names import as_lists

CLUSTER_VALUES = 5


@dataclass(frozen=True, eq=False)
class Grid:
    """``values[i, j]`` belongs to the point ``(axes[0][i], axes[1][j])``.

    ``axes`` are NumPy arrays and ``names`` their columns' names. ``values`` has one further, last axis where there
    are several responses. If ``averaged``, each is a density's mean over the cell about that point.
    """

    axes: tuple[np.ndarray, ...]
    values: Any
    names: tuple[str, ...]
    averaged: bool = False

    def __repr__(self) -> str:
        spans = (f"{name}: {axis[0]:g} to {axis[-1]:g}" for name, axis in zip(self.names, self.axes, strict=True))
        return f"Grid({', '.join(spans)}, shape={tuple(self.values.shape)}{', averaged' * self.averaged})"

    def to_xarray(self) -> Any:
        """Return an ``xarray.DataArray`` on the host, with one named coordinate per axis."""
        import xarray

        values = host_array(self.values)
        dims = (*self.names, "output")[: values.ndim]
        return xarray.DataArray(values, coords=dict(zip(self.names, self.axes, strict=True)), dims=dims)


def node_counts(grid: Any, d: int) -> list[int] | None:
    """Return the nodes along each axis if ``grid`` asks for even axes by count, else None."""
    counts = [grid] * d if isinstance(grid, Integral) else grid
    if not (isinstance(counts, tuple | list) and len(counts) == d and all(isinstance(c, Integral) for c in counts)):
        return None
    if min(counts) < 2:
        raise ValueError(f"grid needs at least 2 nodes along each axis, got {grid!r}.")
    return [int(count) for count in counts]


def check_axes(grid: Any, d: int) -> tuple[np.ndarray, ...]:
    """Return ``d`` increasing axes as float64 arrays. One column's axis may come without the enclosing list."""
    expected = f"grid must be a node count or a list of {d} increasing axes, one per column"
    try:
        given: Sequence[Any] = [grid] if d == 1 and np.ndim(next(iter(grid))) == 0 else grid
        axes = tuple(np.array(as_lists(a), dtype=np.float64) for a in given)
    except (TypeError, ValueError, StopIteration):
        raise ValueError(f"{expected}, got {grid!r}.") from None
    if len(axes) != d:
        raise ValueError(f"{expected}, got {len(axes)}.")
    for k, axis in enumerate(axes):
        if axis.ndim != 1 or axis.size == 0 or not np.isfinite(axis).all() or (np.diff(axis) <= 0).any():
            raise ValueError(f"{expected}; axis {k} is not a finite, strictly increasing 1-D sequence.")
    return axes


def default_nodes(d: int) -> int:
    """Return the nodes along each axis of a grid that is fine enough to draw."""
    return min(512, max(2, round(2 ** (18 / d))))


def occupied_range(probe: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's range without its far outliers, which would leave no node for the rest of the data."""
    lows, highs = np.transpose([_occupied(*column) for column in zip(probe.T, low, high, strict=True)])
    return lows, highs


def _occupied(probe: np.ndarray, low: float, high: float) -> tuple[float, float]:
    """A value is far if it lies over three spans of the central 98% beyond that part and beyond every cluster."""
    ordered, skipped = np.sort(probe), -(-len(probe) // 100) if len(probe) >= 20 else 0
    first, last = ordered[skipped], ordered[-1 - skipped]
    if (span := last - first) == 0:
        return low, high
    # Repeats of one value, such as a code for "missing", are no cluster.
    distinct = np.unique(ordered)
    starts, ends = distinct[: 1 - CLUSTER_VALUES], distinct[CLUSTER_VALUES - 1 :]
    tight = ends - starts < span / 2
    first, last = starts[tight].min(initial=first) - 3 * span, ends[tight].max(initial=last) + 3 * span
    near = ordered[(ordered >= first) & (ordered <= last)]
    return near[0] - span / 4 if low < first else low, near[-1] + span / 4 if high > last else high
