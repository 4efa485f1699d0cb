"""Values on a product grid."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from gpukde.dlpack import host_array
from gpukde.names import as_lists
from gpukde.raster import write_raster

CLUSTER_VALUES = 5


@dataclass(frozen=True, eq=False)
class Grid:
    """``values[i, j]`` belongs to the point ``(axes[0][i], axes[1][j])``.

    ``axes`` are NumPy arrays of numbers, times or levels, and ``names`` their columns' names. ``values`` has one
    further, last axis where there are several responses. If ``averaged``, each is a density's mean over the cell
    about that point. If ``on_sphere``, the first two axes are longitude and latitude.
    """

    axes: tuple[np.ndarray, ...]
    values: Any
    names: tuple[str, ...]
    averaged: bool = False
    on_sphere: bool = False

    def __repr__(self) -> str:
        ends = ([f"{end:g}" if isinstance(end, float) else str(end) for end in axis[[0, -1]]] for axis in self.axes)
        spans = (f"{name}: {' to '.join(pair)}" for name, pair in zip(self.names, ends, strict=True))
        return f"Grid({', '.join(spans)}, shape={tuple(self.values.shape)}{', averaged' * self.averaged})"

    def to_raster(self, path: Any, crs: Any = None) -> None:
        """Write a GeoTIFF whose pixels are centred on the first two axes, with a band for each entry along any others.

        ``crs`` names their coordinate system, such as "EPSG:32736". On a sphere it is EPSG:4326.
        """
        write_raster(path, self.axes[:2], host_array(self.values), crs, self.on_sphere)

    def to_xarray(self) -> Any:
        """Return an ``xarray.DataArray`` on the host, with one named coordinate per axis."""
        import xarray

        values = host_array(self.values)
        dims = (*self.names, "output")[: values.ndim]
        return xarray.DataArray(values, coords=dict(zip(self.names, self.axes, strict=True)), dims=dims)


def asked_axes(grid: Any, d: int) -> list[Any]:
    """Return for each column a node count, None, or its axis. One column's axis may come without the enclosing list."""
    if grid is None or isinstance(grid, Integral):
        asked = [grid] * d
    else:
        try:
            first = next(iter(grid))
            is_list = isinstance(grid, tuple | list) and len(grid) == 1 and (first is None or is_count(first))
            asked = [grid] if d == 1 and np.ndim(first) == 0 and not is_list else list(grid)
        except (TypeError, ValueError, StopIteration):
            raise ValueError(f"{_expected(d)}, got {grid!r}.") from None
    if len(asked) != d:
        raise ValueError(f"{_expected(d)}, got {len(asked)}.")
    return asked


def is_count(entry: Any) -> bool:
    return isinstance(entry, Integral) and not isinstance(entry, np.timedelta64)


def check_axis(given: Any, k: int, d: int) -> np.ndarray:
    """Return an increasing axis as a float64 array."""
    try:
        axis = (
            np.array(as_lists(given), dtype=np.float64) if np.asarray(as_lists(given)).dtype.kind not in "Mm" else None
        )
    except (TypeError, ValueError):
        axis = None
    if axis is None or axis.ndim != 1 or axis.size == 0 or not np.isfinite(axis).all() or (np.diff(axis) <= 0).any():
        raise ValueError(f"{_expected(d)}; axis {k} is not a finite, strictly increasing 1-D sequence of numbers.")
    return axis


def _expected(d: int) -> str:
    return f"grid must be a node count or a list of {d} increasing axes, one per column"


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
