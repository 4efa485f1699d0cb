"""The axes of a model's grid."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpukde.backends import HOST
from gpukde.fitting.model import Model
from gpukde.geometry.refusals import refuse
from gpukde.grid import check_axes, default_nodes, node_counts, occupied_range
from gpukde.limits import require_memory
from gpukde.names import by_label
from gpukde.sums import Plan

MOST_NODES = 2**29
MOST_AXES = 30
# With the tails of the kernels, picked axes then hold 99% of the weight.
MOST_CROPPED = 0.008


def grid_axes(model: Model, grid: Any, numbers: int = 1, margins: Any = 0.0) -> tuple[tuple[np.ndarray, ...], bool]:
    """Return a grid's axes and whether the library picked them, having checked that so many numbers a node fit.

    Axes asked for by count span the data and ``margins`` more. They stop at the bounds, and cover each period once.
    """
    refuse("grid", model.plan.geometry.kind)
    if (d := model.columns.size) > MOST_AXES:
        raise ValueError(f"A grid has at most {MOST_AXES} axes, and X has {d} columns. Evaluate at chosen points.")
    grid = by_label(grid, model.columns.names, "grid")
    counts = node_counts(default_nodes(d) if grid is None else grid, d)
    axes = () if counts else check_axes(grid, d)
    nodes = math.prod(counts or map(len, axes))
    asked, remedy = f"grid has {nodes:,} nodes", "Use fewer nodes, or evaluate at chosen points."
    if nodes > MOST_NODES:
        raise ValueError(f"{asked}, and the limit is {MOST_NODES:,}. {remedy}")
    # The result is held twice while its slabs are joined.
    require_memory(model.backend if model.columns.library.on_device else HOST, 16 * nodes * numbers, asked, remedy)
    return (_even_axes(model.plan, counts, margins), True) if counts else (axes, False)


def _even_axes(plan: Plan, counts: Sequence[int], margins: Any) -> tuple[np.ndarray, ...]:
    low, high = _held_range(plan)
    low, high = low - margins, high + margins
    if domain := plan.geometry.domain:
        low = np.where(domain.periodic, domain.low, np.maximum(low, domain.low))
        high = np.where(domain.periodic, domain.high, np.minimum(high, domain.high))
    widening = np.where(low < high, 0, np.maximum(abs(low) * 1e-6, 0.5))
    return tuple(np.linspace(a, b, count) for a, b, count in zip(low - widening, high + widening, counts, strict=True))


def _held_range(plan: Plan) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns' occupied ranges, stretched until the rows left outside weigh little."""
    rows, xp, extent = plan.unwrapped.share, plan.xp, plan.unwrapped.sketch.extent
    low, high = occupied_range(rows.sketch.probe, *extent)
    if np.array_equal((low, high), extent):
        return low, high
    # How far each row lies outside, in units of the range.
    beyond = xp.zeros(len(rows))
    for k in np.flatnonzero((low > extent[0]) | (high < extent[1])).tolist():
        x, a, b = rows.coordinates[:, k], float(low[k]), float(high[k])
        beyond = xp.maximum(beyond, xp.maximum(a - x, x - b) / (b - a))
    outside = xp.flatnonzero(beyond)
    outside = outside[xp.argsort(-beyond[outside])]
    kept = outside[xp.cumsum(xp.ones(len(outside)) * rows.amounts(0, outside)) > MOST_CROPPED * rows.total_weight]
    ends = plan.backend.extent(rows.coordinates[kept]) if len(kept) else (low, high)
    return np.minimum(low, ends[0]), np.maximum(high, ends[1])
