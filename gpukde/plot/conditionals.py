"""A conditional density."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm

from gpukde.fitting.axes import grid_axes
from gpukde.fitting.estimator import on_own_device
from gpukde.plot import drawing
from gpukde.plot.densities import CONTOUR_COLOUR, SHADES, density_label
from gpukde.plot.models import as_drawn, check_model, column_names, on_host, quietly, rows_of, scales_in
from gpukde.plot.profiles import CONDITIONAL_LEVELS, by_level, output_names, stretches
from gpukde.plot.ticks import set_scales
from gpukde.sums import Nodes
from gpukde.sums.marginal import marginal_plan, marginal_window

MAP_NODES = 256
# The map fades where a window weighs less than this many rows.
ENOUGH_ROWS = 8


@on_own_device
def conditional(
    model: Any,
    ax: Axes | None = None,
    *,
    grid: Any = None,
    data: bool = True,
    quantiles: Sequence[float] = CONDITIONAL_LEVELS,
    names: Sequence[str] | None = None,
    **style: Any,
) -> Axes:
    """Draw a `ConditionalDensity` given one column: a map of the density with curves at its ``quantiles``.

    It fades where rows are few. Given a factor, it is a curve for each level. ``grid`` is as for ``pdf_grid``.
    ``style`` goes to Matplotlib's ``pcolormesh`` or ``plot``.
    """
    if hasattr(model, "level"):
        raise TypeError("plot.conditional draws a ConditionalDensity. For a KernelDensity use plot.density.")
    check_model(model, "conditional", "pdf_grid", "ConditionalDensity", most_columns=1)
    columns, ax, scales = column_names(model, names), drawing.axes_or_current(ax), scales_in(model)
    if scales[0].is_factor:
        by_level(model, ax, grid, data, (None, False), 0, style)
        drawing.label(ax, columns[1], density_label(scales[1:]))
        return ax
    model, quantiles = as_drawn(model), [] if quantiles is None else np.ravel(quantiles).tolist()
    with quietly():
        found = model.pdf_grid(MAP_NODES if grid is None else grid)
        curves: Any = on_host(model, model.ppf(found.axes[0], quantiles)).T if len(quantiles) else []
    heights = on_host(model, found.values) * stretches(scales[1], found.axes[1])
    set_scales(ax, *scales)
    faded = _thinness(model, found.axes)
    peak = np.nanmax(heights[faded <= faded.min()])
    scale = {} if style.keys() & {"norm", "vmin", "vmax"} else {"norm": PowerNorm(0.7, 0, peak)}
    mesh = drawing.colour_map(ax, found.axes, heights, **{"cmap": SHADES, **scale, **style})
    drawing.colour_bar(ax, mesh, density_label(scales[1:]), "max" if (heights > peak).any() else "neither")
    drawing.veil(ax, found.axes, np.broadcast_to(faded[:, None], heights.shape))
    points = rows_of(model, found.axes, drawing.MOST_MAP_DOTS).x
    if data:
        drawing.dots(ax, points, 0.5, color="0.1")
    entries = []
    for level, curve, name in zip(quantiles, curves, output_names([""], quantiles), strict=False):
        [line] = ax.plot(
            found.axes[0], curve, color=CONTOUR_COLOUR, linewidth=1.4, linestyle="solid" if level == 0.5 else "dashed"
        )
        entries.append((line, name.removeprefix(", ")))
    if entries:
        drawing.legend(ax, entries[::-1], points)
    drawing.label(ax, *columns)
    return ax


def _thinness(model: Any, axes: Sequence[np.ndarray]) -> np.ndarray:
    """Return for each node along x a number from 0, where its window holds enough rows, to 1 where it holds one."""
    plan, window = marginal_plan(model.model_.plan), marginal_window(model.model_.window(model.bandwidth_))
    sums = plan.sums(Nodes(plan.xp, grid_axes(model.model_, list(axes), 1, np.r_[0, 1]).placed[:1]), window, 1e-2)
    logs = plan.backend.to_host(sums.log_total(plan.xp)) + np.log(len(plan) / plan.rows.total_weight)
    return np.clip(1 - logs / np.log(ENOUGH_ROWS), 0, 1)
