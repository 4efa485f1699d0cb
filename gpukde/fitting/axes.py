"""The axes of a model's grid."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpukde.backends import HOST
from gpukde.bandwidth import Window, column_widths
from gpukde.columns import given_columns
from gpukde.fitting.model import Model
from gpukde.geometry import Domain, Geometry
from gpukde.geometry.refusals import refuse
from gpukde.geometry.scale import Scale
from gpukde.geometry.scales import Scales
from gpukde.geometry.sphere import DEGREE, check_latitudes, in_degrees
from gpukde.grid import asked_axes, check_axis, default_nodes, is_count, occupied_range
from gpukde.limits import require_memory
from gpukde.names import by_label
from gpukde.rows import Sample
from gpukde.sums import Array, Nodes, Plan
from gpukde.times import DAY

MOST_NODES = 2**29
MOST_AXES = 30
# With the tails of the kernels, picked axes then hold 99% of the weight.
MOST_CROPPED = 0.008
# A map of more longitudes than this shows the whole circle.
MOST_DEGREES = 320


class Axes(NamedTuple):
    """An axis for each of X's columns: ``placed`` as coordinates or level numbers, and ``shown`` as users' values.

    ``picked`` is whether the library chose all that are numeric.
    """

    placed: tuple[np.ndarray, ...]
    shown: tuple[np.ndarray, ...]
    picked: bool


def scales_of(model: Model) -> Scales:
    return model.plan.geometry.scales or Scales((Scale(),) * model.columns.size)


def grid_axes(model: Model, grid: Any, numbers: int = 1, margins: Any = 0.0) -> Axes:
    """Return a grid's axes, having checked that so many numbers a node fit.

    Axes asked for by count span the data and ``margins`` more. They stop at the bounds, and cover each period once.
    A factor's axis holds all its levels, unless some are listed. Along a column with a margin, the result is a
    density, so nodes may lie outside its scale.
    """
    refuse("grid", model.plan.geometry.kind)
    if (d := model.columns.size) > MOST_AXES:
        raise ValueError(f"A grid has at most {MOST_AXES} axes, and X has {d} columns. Evaluate at chosen points.")
    entries, scales = asked_axes(by_label(grid, model.columns.names, "grid"), d), scales_of(model)
    is_density = np.zeros(d, bool)
    is_density[scales.sources] = np.broadcast_to(margins, len(scales.along))[: len(scales.sources)] > 0
    listed = {
        k: _listed(scales, k, entry, is_density[k])
        for k, entry in enumerate(entries)
        if not (entry is None or is_count(entry))
    }
    listed |= {k: (np.arange(len(levels := scales.columns[k].levels)), levels) for k in scales.keyed if k not in listed}  # type: ignore[arg-type, misc]
    usual = default_nodes(len(scales.numeric) or 1)
    counts = [len(listed[k][0]) if k in listed else usual if entries[k] is None else int(entries[k]) for k in range(d)]
    if any(count < 2 for k, count in enumerate(counts) if k not in listed):
        raise ValueError(f"grid needs at least 2 nodes along each axis, got {grid!r}.")
    nodes = math.prod(counts)
    asked, remedy = f"grid has {nodes:,} nodes", "Use fewer nodes, or evaluate at chosen points."
    if nodes > MOST_NODES:
        raise ValueError(f"{asked}, and the limit is {MOST_NODES:,}. {remedy}")
    # The result is held twice while its slabs are joined.
    require_memory(model.backend if model.columns.library.on_device else HOST, 16 * nodes * numbers, asked, remedy)
    picked = [k for k in scales.numeric if k not in listed]
    if picked:
        even = dict(
            zip(scales.numeric, _even_axes(model.plan, [counts[k] for k in scales.numeric], margins), strict=True)
        )
        listed |= {k: own_axis(scales.columns[k], even[k]) for k in picked}
    placed, shown = zip(*(listed[k] for k in range(d)), strict=True)
    return Axes(placed, shown, bool(picked) and picked == scales.numeric)


def reach_of(plan: Plan, window: Window) -> np.ndarray:
    """Return how far past the rows a density's axes go along each coordinate. A few wide windows hold little mass."""
    widths = plan.rows.share.widths
    usual = 1.0 if widths is None else float(plan.xp.sort(widths)[int(0.98 * len(widths))])
    return column_widths(window.bandwidth) * (usual * (1 if window.profile.compact else 4))


def picked_axis(model: Model, k: int, count: int) -> np.ndarray:
    """Return the shown axis that a grid would have along numeric column k."""
    scales = scales_of(model)
    return own_axis(
        scales.columns[k], _even_axes(model.plan, [count] * len(scales.numeric), 0.0)[scales.numeric.index(k)]
    )[1]


def own_axis(scale: Scale, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a picked axis, placed and shown. Times move to whole seconds if that is little of a step."""
    if scale.time and not scale.is_curved and (step := coordinates[1] - coordinates[0]) > 2:
        coordinates = np.round(coordinates, -6 if step > 2e7 else 0)
    return coordinates, scale.shown(scale.backward(np, coordinates))


def as_nodes(model: Model, placed: Sequence[np.ndarray], log_floor: float | None = None) -> Nodes:
    """Return the nodes of these axes, in the order of `in_grid_shape`."""
    scales = scales_of(model)
    cells = [mesh.ravel() for mesh in np.meshgrid(*(placed[k] for k in scales.keyed), indexing="ij")]
    keys = scales.factors.keys(np, cells) if scales.factors else None
    return Nodes(model.xp, [placed[k] for k in scales.numeric] or [np.zeros(1)], log_floor, keys, scales.sphere)


def in_grid_shape(model: Model, placed: Sequence[np.ndarray], values: Array) -> Array:
    """Return results at the nodes, (nodes, ...), with an axis for each of X's columns."""
    scales = scales_of(model)
    order = [*scales.keyed, *scales.numeric]
    shaped = values.reshape(*(len(placed[k]) for k in order), *values.shape[1:])
    return shaped.transpose(*np.argsort(order).tolist(), *range(len(order), shaped.ndim)) if scales.keyed else shaped


def _listed(scales: Scales, k: int, given: Any, is_density: bool) -> tuple[np.ndarray, np.ndarray]:
    scale, d, dated = scales.columns[k], len(scales.columns), False
    if scale.is_factor or scale.time:
        columns, flat = given_columns(given, "grid") or ([], False)
        given, dated = (scale.read(columns[0], "grid"), columns[0].time == "date") if flat else (None, False)
    if scale.is_factor:
        if given is None or not len(given) or np.isnan(given).any():
            raise ValueError(f"grid must list some levels for {scale.label}, or give None for all of them.")
        return (numbers := scale.level_numbers(np, given, "grid")), scale.shown(numbers)
    axis = check_axis(given, k, d)
    if scale.daily and dated:
        # The axis shows times of day, which count from the first date's midnight.
        axis = axis - axis[0] // DAY * DAY
    if scales.sphere and k == 1:
        check_latitudes(axis[0], axis[-1], scale.label, "grid")
    if not is_density:
        scale.check_least(axis[0], "grid")
    return scale.forward(np, axis), scale.shown(axis)


def _even_axes(plan: Plan, counts: Sequence[int], margins: Any) -> tuple[np.ndarray, ...]:
    if plan.geometry.sphere:
        return _map_axes(plan, counts, np.broadcast_to(margins, len(counts) + 1))
    low, high = _held_range(plan)
    low, high = low - margins, high + margins
    if domain := plan.geometry.domain:
        low = np.where(domain.periodic, domain.low, np.maximum(low, domain.low))
        high = np.where(domain.periodic, domain.high, np.minimum(high, domain.high))
    widening = np.where(low < high, 0, np.maximum(abs(low) * 1e-6, 0.5))
    return tuple(np.linspace(a, b, count) for a, b, count in zip(low - widening, high + widening, counts, strict=True))


def _map_axes(plan: Plan, counts: Sequence[int], margins: np.ndarray) -> tuple[np.ndarray, ...]:
    """Longitudes hold the places in one piece, so they may pass 180. Their cells would tile the circle."""
    rows, domain = plan.rows.share, plan.geometry.domain
    degrees = Sample(rows.backend, in_degrees(rows.xp, rows.coordinates), rows.weights)
    circle = Domain(np.array([-180.0, -np.inf]), np.array([180.0, np.inf]), np.array([True, False]))
    (west, south), (east, north) = _held_range(
        Plan(degrees.replaced(coordinates=degrees.coordinates[:, :2].copy()), Geometry(domain=circle))
    )
    margin = max(margins[0] / (plan.geometry.sphere * DEGREE), 0.0 if west < east and south < north else 0.5)
    south, north = max(south - margin, -90), min(north + margin, 90)
    margin /= max(math.cos(max(-south, north) * DEGREE), 1e-9)
    west, span = (west - margin + 180) % 360 - 180, east - west + 2 * margin
    cells, first = counts[0], 0
    if span < MOST_DEGREES:
        cells = max(int(360 * (counts[0] - 1) / span), cells)
        first = int((west + 180) * cells / 360)
    longitudes = (first + np.arange(counts[0]) + 0.5) * (360 / cells) - 180
    latitudes = south + (np.arange(counts[1]) + 0.5) * ((north - south) / counts[1])
    if len(counts) == 2:
        return longitudes, latitudes
    domain = domain and Domain(domain.low[3:], domain.high[3:], domain.periodic[3:])
    others = Plan(degrees.replaced(coordinates=degrees.coordinates[:, 2:].copy()), Geometry(domain=domain))
    return longitudes, latitudes, *_even_axes(others, counts[2:], margins[3:])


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
