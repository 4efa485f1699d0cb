"""Densities and distribution functions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, PowerNorm
from matplotlib.lines import Line2D

from gpukde.bandwidth import column_widths
from gpukde.plot import drawing
from gpukde.plot.drawing import CURVE_NODES, MOST_DOTS
from gpukde.plot.models import check_model, column_names, on_host, quietly, rows_of

MOST_TICKS = 500
CONTOUR_COLOUR = "#d9480f"
DASHES = ("solid", "dashed", "dotted", "dashdot")
SHADES = LinearSegmentedColormap.from_list("density", ["white", *colormaps["Blues"](np.linspace(0.12, 1, 8))])


def density(
    model: Any,
    ax: Axes | None = None,
    *,
    grid: Any = None,
    data: bool = True,
    masses: Sequence[float] = (0.5, 0.9),
    names: Sequence[str] | None = None,
    **style: Any,
) -> Axes:
    """Draw a `KernelDensity`, `Histogram` or `NaiveDensity`.

    One column gives a curve over the data: a tick for each row, or a histogram of many. Two give a map, coloured by
    the density's square root so that thin parts show, with the contours that hold each of ``masses``.
    ``grid`` is as for ``pdf_grid``. ``style`` goes to Matplotlib's ``plot``, ``stairs`` or ``pcolormesh``.
    """
    check_model(model, "density", "pdf", "density")
    columns, ax = column_names(model, names), drawing.axes_or_current(ax)
    if hasattr(model, "edges_"):
        ax.stairs(model.density_, model.edges_, **{"linewidth": 1.5, **style})
    elif len(columns) == 1:
        _curve(model, ax, grid, data, style)
    else:
        _map(model, ax, grid, data, masses, style)
    drawing.label(ax, *[*columns, "density"][:2])
    return ax


def cdf(
    model: Any,
    ax: Axes | None = None,
    *,
    grid: Any = None,
    level: float | None = 0.95,
    names: Sequence[str] | None = None,
    **style: Any,
) -> Axes:
    """Draw the distribution function of a one-column `KernelDensity`, or an `ECDF` with its band at ``level``."""
    check_model(model, "cdf", "cdf", "ECDF or KernelDensity", most_columns=1)
    [name], ax = column_names(model, names), drawing.axes_or_current(ax)
    if hasattr(model, "pdf_grid"):
        x = model.pdf_grid(CURVE_NODES if grid is None else grid).axes[0]
    else:
        [x] = model._read_axes(CURVE_NODES if grid is None else grid, 1, _padding(model) if grid is None else 0.0)
        jumps = model._sample.cloud.probe.T
        x, style = np.union1d(x, jumps[0, drawing.within(jumps, [x])]), {"drawstyle": "steps-post", **style}
    with quietly():
        [line] = ax.plot(x, model.cdf(x), **style)
        if level is not None and hasattr(model, "confidence_band"):
            lower, upper = model.confidence_band(x, level)
            ax.fill_between(x, lower, upper, step="post", color=line.get_color(), alpha=0.2, linewidth=0)
    ax.set_xmargin(0)
    drawing.label(ax, name, "share at or below")
    return ax


def _padding(model: Any) -> float:
    return 0.04 * float(np.ptp(model._read_axes(2, 1)[0]))


def _curve(model: Any, ax: Axes, grid: Any, data: bool, style: dict[str, Any]) -> None:
    grid, width = 2 * CURVE_NODES if grid is None else grid, float(column_widths(model.bandwidth_)[0])
    if hasattr(model, "pdf_grid"):
        found = model.pdf_grid(grid)
        [x], heights = found.axes, on_host(model, found.values)
    else:
        [x] = model._read_axes(grid, 1, 1.1 * width)
        with quietly():
            heights = model.pdf(x)
    [line] = ax.plot(x, heights, **{"linewidth": 1.8, **style})
    line.sticky_edges.y.append(0.0)
    ax.update_datalim([(x[0], 0.0)])
    ax.set_xmargin(0)
    rows = rows_of(model, [x]) if data else None
    if rows is not None and rows.x.size > MOST_TICKS:
        count = int(np.clip(min(rows.x.size**0.5, (x[-1] - x[0]) / width), 20, 250))
        edges = drawing.bin_edges(rows.x[0], x[0], x[-1], count)
        total = rows.x.size if rows.weights is None else rows.weights.sum()
        bars = drawing.cell_weights(rows.x, rows.weights, [edges]) / (total * np.diff(edges))
        ax.stairs(bars, edges, fill=True, color=line.get_color(), alpha=0.22, linewidth=0)
        return
    ax.fill_between(x, heights, color=line.get_color(), alpha=0.15, linewidth=0)
    if rows is not None:
        drawing.rug(ax, rows.x[0, drawing.within(rows.x, [x])], line.get_color())


def _map(model: Any, ax: Axes, grid: Any, data: bool, masses: Sequence[float], style: dict[str, Any]) -> None:
    masses = sorted(np.ravel(masses).tolist())
    levels: list[float] = model.level(masses).tolist() if masses else []
    found = model.pdf_grid(grid)
    heights = on_host(model, found.values)
    scale = {} if style.keys() & {"norm", "vmin", "vmax"} else {"norm": PowerNorm(0.5, 0, heights.max() or 1)}
    mesh = drawing.colour_map(ax, found.axes, heights, **{"cmap": SHADES, **scale, **style})
    drawing.colour_bar(ax, mesh, "density", "neither")
    points = rows_of(model, found.axes, MOST_DOTS).x
    if data and len(model._sample) <= drawing.MOST_MAP_DOTS:
        drawing.dots(ax, points, 0.5, color="0.1")
    elif grid is None:
        # Many rows reach far into tails that are too thin to show.
        seen = heights >= min([heights.max() / 1000, *(level / 30 for level in levels)])
        ax.set(xlim=found.axes[0][seen.any(axis=1)][[0, -1]], ylim=found.axes[1][seen.any(axis=0)][[0, -1]])
    entries = []
    for k, (mass, level) in enumerate(zip(masses, levels, strict=True)):
        dashes: Any = DASHES[k % len(DASHES)]
        if heights.min() < level < heights.max():
            ax.contour(*found.axes, heights.T, [level], colors=CONTOUR_COLOUR, linewidths=1.2, linestyles=[dashes])
            key = Line2D([], [], color=CONTOUR_COLOUR, linewidth=1.2, linestyle=dashes)
            entries.append((key, f"{drawing.percent(mass)} of the mass"))
    if entries:
        drawing.legend(ax, entries, points)
