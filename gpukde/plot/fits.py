"""Regression curves and surfaces."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.ticker import MaxNLocator

from gpukde.fitting.estimator import on_own_device
from gpukde.grid import occupied_range
from gpukde.plot import drawing
from gpukde.plot.drawing import CURVE_NODES, DATA_COLOUR, DATA_SHADES, MOST_DOTS
from gpukde.plot.maps import set_shape
from gpukde.plot.models import (
    as_drawn,
    check_model,
    column_names,
    on_host,
    quietly,
    remoteness,
    responses_of,
    rows_of,
    scales_in,
)
from gpukde.plot.profiles import by_level, output_names
from gpukde.plot.ticks import set_scales

MAP_NODES = 256
DATA_CELLS = (200, 130)


@on_own_device
def fit(
    model: Any,
    ax: Axes | None = None,
    *,
    grid: Any = None,
    data: bool = True,
    level: float | None = 0.95,
    simultaneous: bool = False,
    response: int | None = None,
    names: Sequence[str] | None = None,
    **style: Any,
) -> Axes:
    """Draw a `KernelRegression`, `KernelQuantileRegression` or `KNeighborsRegressor`.

    One column gives a curve for each response and quantile over the data: dots, or shades of grey for many rows.
    A `KernelRegression` has its confidence band at ``level``; None leaves it out. Two columns
    give a map with contours, faded far from the data, or a curve for each level if one is a factor.
    ``response`` picks one of several curves or maps by its
    place in a row of ``predict``. ``grid`` is as for ``predict_grid``. ``style`` goes to Matplotlib's ``plot`` or
    ``pcolormesh``.
    """
    if hasattr(model, "predict_proba"):
        raise TypeError("plot.fit draws a regression. For a classifier use plot.regions.")
    check_model(model, "fit", "predict_grid", "regression")
    d, ax = model.n_features_in_, drawing.axes_or_current(ax)
    quantiles = [] if getattr(model, "quantile", None) is None else np.ravel(model.quantile).tolist()
    each, scales = len(quantiles) or 1, scales_in(model)
    columns = column_names(
        model, names, 1 if hasattr(model, "cv_scores") and quantiles else len(model.model_.responses.scale)
    )
    outputs = output_names(columns[d:], quantiles)
    if any(scale.is_factor for scale in scales):
        [output] = _chosen_outputs(response, len(outputs), 2)
        along = by_level(model, ax, grid, data, (level, simultaneous), output, style)
        drawing.label(ax, columns[along], outputs[output])
        return ax
    model = as_drawn(model)
    set_scales(ax, *scales)
    with quietly():
        found = model.predict_grid((CURVE_NODES if d == 1 else MAP_NODES) if grid is None else grid)
    axes = found.axes
    values = on_host(model, found.values).reshape(*map(len, axes), -1)
    chosen = _chosen_outputs(response, len(outputs), d)
    if d == 2:
        _map(model, ax, axes, values[..., chosen[0]], outputs[chosen[0]], chosen[0] // each if data else None, style)
        drawing.label(ax, *columns[:2])
        set_shape(ax, model)
        return ax

    banded = level is not None and hasattr(model, "confidence_band")
    entries: list[tuple[Artist, str]] = []
    for k in chosen:
        [line] = ax.plot(axes[0], values[:, k], **{"linewidth": 1.8, "zorder": 3, **style})
        entries.append((line, outputs[k]))
    lines, responses = ax.lines[-len(chosen) :], sorted({k // each for k in chosen})
    rows = rows_of(model, axes)
    y, shown = responses_of(model, rows)[responses], values[:, chosen]
    if banded:
        with quietly():
            ends = model.confidence_band(axes[0], level=level, simultaneous=simultaneous)
        lower, upper = (np.reshape(end, values.shape)[:, chosen] for end in ends)
        for line, low, high in zip(lines, lower.T, upper.T, strict=True):
            band = ax.fill_between(axes[0], low, high, color=line.get_color(), alpha=0.25, linewidth=0, zorder=2)
        if len(chosen) == 1 and level is not None:
            entries = [(lines[0], "estimate"), (band, f"{drawing.percent(level)} {'simultaneous ' * simultaneous}band")]
        shown = np.concatenate([shown, lower, upper])
    limits = _height_limits(y, shown, data)
    if data:
        colours = [DATA_COLOUR] if len(responses) == 1 else [line.get_color() for line in lines[::each]]
        for heights, colour in zip(y, colours, strict=True):
            _draw_data(ax, np.stack([rows.x[0], heights]), rows.weights, (axes[0], limits), colour, len(y) == 1)
    _widen(ax, axes[0], limits)
    drawing.label(ax, columns[0], ", ".join(columns[1 + k] for k in responses))
    if (len(entries) > 1 or quantiles) and "label" not in style:
        thinned = slice(None, None, y.shape[1] // MOST_DOTS + 1)
        drawing.legend(ax, entries, np.stack([rows.x[0, thinned], y[0, thinned]]))
    return ax


def _chosen_outputs(response: int | None, count: int, d: int) -> list[int]:
    if response is None and (d == 1 or count == 1):
        return list(range(count))
    if response not in range(count):
        raise ValueError(f"response must pick one of the model's {count} outputs, 0 to {count - 1}, got {response!r}.")
    return [response]  # type: ignore[list-item]


def _height_limits(y: np.ndarray, shown: np.ndarray, data: bool) -> np.ndarray:
    """Return a range that holds the curves and the bulk of the data, and not a wild stretch of band or an outlier."""
    probe = y[:, :: y.shape[1] // 4096 + 1].T
    low, high = (ends.tolist() for ends in occupied_range(probe, y.min(axis=1), y.max(axis=1)))
    low, high = min(low), max(high)
    reach = max(high - low, np.ptp(y)) / 4
    near = np.clip(shown[np.isfinite(shown)], y.min() - reach, y.max() + reach)
    ends = np.concatenate([near, [low, high] if data or not len(near) else []])
    padding = 0.04 * np.ptp(ends) or max(abs(ends[0]) * 0.04, 0.5)
    return np.array([ends.min() - padding, ends.max() + padding])


def _widen(ax: Axes, x: np.ndarray, limits: np.ndarray) -> None:
    """Set the view, keeping that of an earlier fit on the same axes."""
    ends = (even := ax.xaxis.get_transform()).transform(x[[0, -1]])
    views = np.array([even.inverted().transform(ends + np.array([-0.015, 0.015]) * np.ptp(ends)), limits])
    for k, (free, view) in enumerate(
        [(ax.get_autoscalex_on(), ax.get_xlim()), (ax.get_autoscaley_on(), ax.get_ylim())]
    ):
        if not free:
            views[k] = min(*view, views[k, 0]), max(*view, views[k, 1])
    ax.set(xlim=views[0], ylim=views[1])


def _draw_data(
    ax: Axes, points: np.ndarray, weights: np.ndarray | None, ranges: Sequence[np.ndarray], colour: Any, alone: bool
) -> None:
    n = points.shape[1]
    if n <= MOST_DOTS or not alone:
        drawing.dots(ax, points[:, :: -(-n // MOST_DOTS)], color=colour, zorder=1)
        return
    even = ax.xaxis.get_transform()
    points, ranges = np.stack([even.transform(points[0]), points[1]]), [even.transform(ranges[0]), ranges[1]]
    fineness = min(1.0, (n / 1e5) ** 0.25)
    edges = [
        drawing.bin_edges(v, span[0], span[-1], int(count * fineness))
        for v, span, count in zip(points, ranges, DATA_CELLS, strict=True)
    ]
    counts = np.ma.masked_equal(drawing.cell_weights(points, weights, edges), 0)
    if counts.count():
        norm = PowerNorm(0.6, 0, np.quantile(counts.compressed(), 0.995))
        ax.pcolormesh(
            even.inverted().transform(edges[0]),
            edges[1],
            counts.T,
            cmap=DATA_SHADES,
            norm=norm,
            rasterized=True,
            zorder=1,
        )


def _map(
    model: Any,
    ax: Axes,
    axes: Sequence[np.ndarray],
    values: np.ndarray,
    name: str,
    response: int | None,
    style: dict[str, Any],
) -> None:
    """Draw the map, and few rows as dots in the colour of ``response``.

    The colours span the estimates where the data are, since far from them a local line can run anywhere.
    """
    rows = rows_of(model, axes, 30 * MOST_DOTS)
    inside = drawing.within(rows.x, axes)
    points = rows.x[:, inside]
    at_data = values[tuple(np.searchsorted(axis, x) for axis, x in zip(axes, points, strict=True))]
    known = next((v[np.isfinite(v)] for v in (at_data, values) if np.isfinite(v).any()), np.zeros(1))
    low, high = known.min(), known.max()
    scale = {} if "norm" in style else {"vmin": low, "vmax": high}
    mesh = drawing.colour_map(ax, axes, values, **{"cmap": "viridis", **scale, **style})
    slack = 0.02 * (high - low)
    beyond = bool((values < mesh.norm.vmin - slack).any()), bool((values > mesh.norm.vmax + slack).any())
    drawing.colour_bar(ax, mesh, name, (("neither", "max"), ("min", "both"))[beyond[0]][beyond[1]])
    # The estimates of quantiles and neighbours move in steps, along which contours pile up.
    if high > low and hasattr(model, "confidence_band") and min(values.shape) > 1:
        levels = [tick for tick in MaxNLocator(8).tick_values(low, high) if low < tick < high]
        ax.contour(*axes, values.T, levels, colors="white", linewidths=0.6, alpha=0.6, linestyles="solid")
    drawing.veil(ax, axes, remoteness(model, axes))
    if response is not None and len(inside) <= drawing.MOST_MAP_DOTS:
        drawing.coloured_dots(ax, points, c=responses_of(model, rows)[response, inside], cmap=mesh.cmap, norm=mesh.norm)
