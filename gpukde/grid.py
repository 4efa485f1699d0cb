"""Values on a product grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Grid:
    """``values[i, j]`` belongs to the point ``(axes[0][i], axes[1][j])``.

    ``axes`` are NumPy arrays and ``names`` their columns' names. ``values`` has one further, last axis where there
    are several responses.
    """

    axes: tuple[np.ndarray, ...]
    values: Any
    names: tuple[str, ...]

    def to_xarray(self) -> Any:
        """Return an ``xarray.DataArray`` on the host, with one named coordinate per axis."""
        import xarray

        on_host = isinstance(self.values, np.ndarray)
        values = self.values if on_host else np.from_dlpack(self.values, device="cpu")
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
        axes = tuple(np.array(a.tolist() if hasattr(a, "tolist") else a, dtype=np.float64) for a in given)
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
    """Return each column's range without its far outliers, which would leave no node for the rest of the data.

    A value is far if it lies outside the central 98% of ``probe`` by more than three times their span.
    """
    ordered, skipped = np.sort(probe, axis=0), -(-len(probe) // 100) if len(probe) >= 20 else 0
    first, last = ordered[skipped], ordered[-1 - skipped]
    span = np.where(last > first, last - first, np.inf)
    near = (probe >= first - 3 * span) & (probe <= last + 3 * span)
    inner_low, inner_high = np.where(near, probe, np.inf).min(axis=0), np.where(near, probe, -np.inf).max(axis=0)
    return np.where(low < first - 3 * span, inner_low - span / 4, low), np.where(
        high > last + 3 * span, inner_high + span / 4, high
    )
