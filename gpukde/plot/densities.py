"""Densities and distribution functions."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, PowerNorm
from matplotlib.lines import Line2D
from matplotlib.path import Path
from matplotlib.ticker import StrMethodFormatter

from gpukde.bandwidth import column_widths
from gpukde.fitting.axes import grid_axes, scales_of
from gpukde.fitting.estimator import on_own_device
from gpukde.geometry.scale import Scale
from gpukde.metrics import Sphere
from gpukde.plot import drawing
from gpukde.plot.drawing import CURVE_NODES, MOST_DOTS
from gpukde.plot.maps import set_shape
from gpukde.plot.models import as_drawn, check_model, column_names, on_host, quietly, rows_of, scales_in
from gpukde.plot.profiles import by_level, stretches
from gpukde.plot.ticks import set_scales

MOST_TICKS = 500
VISIBLE_CELLS = 128
# The colour scale is bent until the region with this mass has at least this shade. Lone cells need a stronger one.
SHOWN_MASS, FAINTEST_SHADE, LONE_SHADE = 0.99, 0.1, 0.25
# In shares of the view. A contour around anything thinner would cover it.
THINNEST_OUTLINE = 0.018
OUTLINE = "outline"
CONTOUR_COLOUR = "#d9480f"
DASHES = ("solid", "dashed", "dotted", "dashdot")
SHADES = LinearSegmentedColormap.from_list("density", ["white", *colormaps["Blues"](np.linspace(0.12, 1, 8))])


@on_own_device
def density(
    model: Any,
    ax: Axes | None = None,
    *,
    grid: Any = None,
    data: bool = True,
    masses: Sequence[float] = (0.5, 0.9),
    fill: bool = True,
    names: Sequence[str] | None = None,
    **style: Any,
) -> Axes:
    """Draw a `KernelDensity`, `Histogram` or `NaiveDensity`.

    One column gives a curve over the data: a tick for each row, or a histogram of many. Two give a map, coloured by
    a root of the density so that thin parts show, with the contours that hold each of ``masses``. A factor gives a
    curve for each level. Along a log or asinh axis the density is that of the logarithm, so that areas show mass.
    Without ``fill`` a map has only the contours, so that several models, each with a ``label``, share the axes.
    ``grid`` is as for ``pdf_grid``. ``style`` goes to Matplotlib's ``plot``, ``stairs`` or ``pcolormesh``.
    """
    if hasattr(model, "pdf_grid") and not hasattr(model, "level"):
        raise TypeError("plot.density draws a joint density. For a ConditionalDensity use plot.conditional.")
    check_model(model, "density", "pdf", "density")
    columns, ax, scales = column_names(model, names), drawing.axes_or_current(ax), scales_in(model)
    if any(scale.is_factor for scale in scales):
        drawing.label(ax, columns[by_level(model, ax, grid, data, (None, False), 0, style)], density_label(scales))
        return ax
    model = as_drawn(model)
    set_scales(ax, *scales)
    if hasattr(model, "edges_"):
        ax.stairs(model.density_, model.edges_, **{"linewidth": 1.5, **style})
        _leave_out_tails(ax, model.edges_, model.density_)
    elif len(columns) == 1:
        _curve(model, ax, grid, data, style)
    else:
        masses = sorted(np.ravel(masses).tolist())
        if any(not 0 <= mass <= 1 for mass in masses):
            raise ValueError(f"masses must be numbers from 0 to 1, got {masses}.")
        if fill:
            _map(model, ax, grid, data, masses, style)
        else:
            _outlines(model, ax, data, masses, style)
        set_shape(ax, model)
    drawing.label(ax, *[*columns, density_label(scales)][:2])
    return ax


@on_own_device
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
    model = as_drawn(model)
    set_scales(ax, *scales_in(model))
    if hasattr(model, "pdf_grid"):
        x = model.pdf_grid(CURVE_NODES if grid is None else grid, average=False).axes[0]
    else:
        [x], *_ = grid_axes(
            model.model_, CURVE_NODES if grid is None else grid, 1, _padding(model) if grid is None else 0.0
        )
        jumps = model.model_.plan.rows.sketch.probe.T
        x, style = np.union1d(x, jumps[0, drawing.within(jumps, [x])]), {"drawstyle": "steps-post", **style}
    with quietly():
        [line] = ax.plot(x, model.cdf(x), **style)
        if level is not None and hasattr(model, "confidence_band"):
            lower, upper = model.confidence_band(x, level)
            ax.fill_between(x, lower, upper, step="post", color=line.get_color(), alpha=0.2, linewidth=0)
    ax.set_xmargin(0)
    drawing.label(ax, name, "share at or below")
    return ax


def density_label(scales: Sequence[Scale]) -> str:
    kinds = sorted({scale.kind for scale in scales if scale.is_curved})
    curved = [f"on the {' and '.join(kinds)} scale"] * bool(kinds)
    per = [f"per {scale.unit_name}" for scale in scales if scale.time and not scale.is_curved]
    return " ".join(["density" if any(not scale.is_factor for scale in scales) else "probability", *per, *curved])


def _leave_out_tails(ax: Axes, edges: np.ndarray, heights: np.ndarray) -> None:
    """Far outliers would squeeze a histogram into one line."""
    held = np.cumsum(heights * np.diff(edges))
    first, last = np.searchsorted(held, np.array([1 - SHOWN_MASS, 1 + SHOWN_MASS]) / 2 * held[-1])
    if (span := edges[last + 1] - edges[first]) < (edges[-1] - edges[0]) / 4:
        ax.set_xlim(edges[first] - span / 20, edges[last + 1] + span / 20)


def _padding(model: Any) -> float:
    return 0.04 * float(np.ptp(grid_axes(model.model_, 2)[0][0]))


def _curve(model: Any, ax: Axes, grid: Any, data: bool, style: dict[str, Any]) -> None:
    grid, width = 2 * CURVE_NODES if grid is None else grid, float(column_widths(model.bandwidth_)[0])
    if hasattr(model, "pdf_grid"):
        found = model.pdf_grid(grid)
        [x], heights = found.axes, on_host(model, found.values)
    else:
        [x], *_ = grid_axes(model.model_, grid, 1, 1.1 * width)
        with quietly():
            heights = model.pdf(x)
    [scale] = scales_in(model)
    heights = heights * stretches(scale, x)
    [line] = ax.plot(x, heights, **{"linewidth": 1.8, **style})
    line.sticky_edges.y.append(0.0)
    ax.update_datalim([(x[0], 0.0)])
    ax.set_xmargin(0)
    rows = rows_of(model, [x]) if data else None
    if rows is not None and rows.x.size > MOST_TICKS:
        even, ends = (scale.forward(np, v * scale.unit) / scale.width_unit for v in (rows.x, x[[0, -1]]))
        edges = drawing.bin_edges(
            even[0], ends[0], ends[1], int(np.clip(min(even.size**0.5, np.ptp(ends) / width), 20, 250))
        )
        total = rows.x.size if rows.weights is None else rows.weights.sum()
        bars = drawing.cell_weights(even, rows.weights, [edges]) / (total * np.diff(edges))
        edges = scale.backward(np, edges * scale.width_unit) / scale.unit
        ax.stairs(bars, edges, fill=True, color=line.get_color(), alpha=0.22, linewidth=0)
        return
    ax.fill_between(x, heights, color=line.get_color(), alpha=0.15, linewidth=0)
    if rows is not None:
        drawing.rug(ax, rows.x[0, drawing.within(rows.x, [x])], line.get_color())


def _map(model: Any, ax: Axes, grid: Any, data: bool, masses: Sequence[float], style: dict[str, Any]) -> None:
    found = model.pdf_grid(grid)
    if grid is None and found.averaged:
        # A cluster within one cell of so fine a grid could fall between the pixels.
        found = model.pdf_grid(VISIBLE_CELLS, average=True)
    scales = scales_in(model)
    heights = on_host(model, found.values) * np.outer(*map(stretches, scales, found.axes))
    even = [scale.forward(np, axis * scale.unit) for scale, axis in zip(scales, found.axes, strict=True)]
    if found.on_sphere:
        even[1] = np.sin(np.radians(even[1]))
    *levels, faintest = _levels(even, heights, [*masses, SHOWN_MASS])
    if masses and grid is not None and not found.averaged and not any(scale.is_curved for scale in scales):
        levels = model.level(masses).tolist()
    peak, shade = heights.max() or 1.0, LONE_SHADE if found.averaged else FAINTEST_SHADE
    power = np.log(shade) / np.log(np.clip(faintest / peak, 1e-12, shade**2))
    scale = {} if style.keys() & {"norm", "vmin", "vmax"} else {"norm": PowerNorm(power, 0, peak)}
    mesh = drawing.colour_map(ax, found.axes, heights, **{"cmap": SHADES, **scale, **style})
    bar = drawing.colour_bar(ax, mesh, density_label(scales) + _per_area(model), "neither")
    if scale:
        # Even steps of density would crowd at the dark end.
        bar.set_ticks([float(f"{height:.0e}") for height in peak * np.linspace(0, 0.9, 6) ** (1 / power)])
        bar.formatter = StrMethodFormatter("{x:g}")
    points = rows_of(model, found.axes, MOST_DOTS).x
    if data and len(model.model_.plan) <= drawing.MOST_MAP_DOTS:
        drawing.dots(ax, points, 0.5, color="0.1")
    elif grid is None:
        # Many rows reach far into tails that are too thin to show.
        seen = heights >= faintest / 30
        ax.set(xlim=_around(found.axes[0], seen.any(axis=1)), ylim=_around(found.axes[1], seen.any(axis=0)))
    entries: list[tuple[Artist, str]] = []
    for k, (mass, level) in enumerate(zip(masses, levels, strict=True)):
        dashes: Any = DASHES[k % len(DASHES)]
        if min(heights.shape) > 1 and heights.min() < level < heights.max():
            contour = ax.contour(
                *found.axes, heights.T, [level], colors=CONTOUR_COLOUR, linewidths=1.2, linestyles=[dashes]
            )
            pieces = _wide_pieces(ax, contour.allsegs[0])
            contour.set_paths([Path.make_compound_path(*map(Path, pieces))])
            key = Line2D([], [], color=CONTOUR_COLOUR, linewidth=1.2, linestyle=dashes)
            entries += [(key, f"{drawing.percent(mass)} of the mass")] * bool(pieces)
    if entries:
        drawing.legend(ax, entries, points)


def _per_area(model: Any) -> str:
    return " per km²" if model.metric == Sphere() else ""


def _outlines(model: Any, ax: Axes, data: bool, masses: Sequence[float], style: dict[str, Any]) -> None:
    """Draw the regions' own outlines. The legend gathers those of every model on the axes."""
    label, middle = style.pop("label", None), np.mean(grid_axes(model.model_, 16).shown[0])
    if on_sphere := scales_of(model.model_).sphere:
        middle = np.mean(ax.get_xlim()) if ax.has_data() else middle
    for k, mass in enumerate(masses):
        rings = [np.array(ring) for rings in model.region(mass).__geo_interface__["coordinates"] for ring in rings]
        for ring in rings if on_sphere else ():
            # An edge along the date line is a cut, and no part of the outline.
            cut = abs(ring[:, 0]) == 180
            ring[:, 0] += 360 * np.rint((middle - ring[:, 0].mean()) / 360)
            ring[cut & np.roll(cut, 1) & np.roll(cut, -1)] = np.nan
        path = np.concatenate([np.empty((0, 2)), *(np.vstack([ring, [np.nan, np.nan]]) for ring in rings)])
        [line] = ax.plot(*path.T, **{"linewidth": 1.3, "linestyle": DASHES[k % len(DASHES)], **style})
        style = style | {"color": line.get_color()}
        if k == 0 and label is not None:
            line.set(label=str(label), gid=OUTLINE)
    if data and len(model.model_.plan) <= drawing.MOST_MAP_DOTS:
        axes = [np.array([middle])] if on_sphere else grid_axes(model.model_, 2).shown
        drawing.dots(ax, rows_of(model, axes).x, 0.4, color=style.get("color"))
    entries: list[tuple[Artist, str]] = [(a, str(a.get_label())) for a in ax.lines if a.get_gid() == OUTLINE]
    for k, mass in enumerate(masses):
        dashes: Any = DASHES[k % len(DASHES)]
        entries.append((Line2D([], [], color="0.3", linestyle=dashes), f"{drawing.percent(mass)} of the mass"))
    drawing.legend(ax, entries)


def _around(axis: np.ndarray, seen: Any) -> np.ndarray:
    first, last = np.flatnonzero(seen)[[0, -1]]
    return axis[[max(first - 1, 0), min(last + 1, len(axis) - 1)]]


def _levels(axes: Sequence[np.ndarray], heights: np.ndarray, masses: Sequence[float]) -> list[float]:
    """Return the heights above which the grid holds these shares of its own mass."""
    order = np.argsort(-heights.ravel())
    across, up = (np.gradient(axis) if len(axis) > 1 else np.ones(1) for axis in axes)
    held = np.cumsum((heights * np.outer(across, up)).ravel()[order])
    return heights.ravel()[order[np.searchsorted(held, np.multiply(masses, held[-1]))]].tolist()


def _wide_pieces(ax: Axes, pieces: list[np.ndarray]) -> list[np.ndarray]:
    """Return a contour's pieces that leave their inside visible, if they hold most of its area."""
    areas, wide = [], []
    for piece in pieces:
        x, y = drawing.in_view(ax, piece).T
        areas.append(abs(x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2)
        length, is_open = np.hypot(np.diff(x), np.diff(y)).sum(), (piece[0] != piece[-1]).any()
        wide.append((length / 4 if is_open else 2 * areas[-1] / length) > THINNEST_OUTLINE)
    return list(compress(pieces, wide)) if np.dot(areas, wide) >= sum(areas) / 2 else []
