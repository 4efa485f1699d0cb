"""A model along one column, with the others held: the panels of `effects`, and a curve for each level of a factor."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from gpukde.columns import Given
from gpukde.fitting.axes import grid_axes, picked_axis
from gpukde.fitting.estimator import on_own_device
from gpukde.plot import drawing
from gpukde.plot.drawing import CURVE_NODES, MOST_DOTS
from gpukde.plot.models import as_drawn, check_model, column_names, on_host, quietly, responses_of, rows_of, scales_in
from gpukde.plot.ticks import set_scales

PANEL_NODES = 128
PANEL_INCHES = (3.3, 2.7)
MOST_PANELS, MOST_ACROSS = 30, 4
MOST_CURVES = 10
MOST_TICKS = 300
# A panel leaves out this share of the rows at either end, where the band would set the view.
THIN_TAIL = 0.005
CONDITIONAL_LEVELS = (0.1, 0.5, 0.9)


class Profile(NamedTuple):
    """The (m, outputs) estimates at some rows, and a band's ends if there is one."""

    values: np.ndarray
    band: tuple[np.ndarray, np.ndarray] | None = None

    @staticmethod
    def of(model: Any, rows: np.ndarray, level: float | None, simultaneous: bool = False) -> "Profile":
        def shaped(found: Any) -> np.ndarray:
            return on_host(model, found).reshape(len(rows), -1)

        with quietly():
            if hasattr(model, "ppf") and not hasattr(model, "level"):
                if rows.shape[1] > model.n_features_in_:
                    return Profile(shaped(model.pdf(rows[:, :-1], rows[:, -1])))
                return Profile(shaped(model.ppf(rows, CONDITIONAL_LEVELS)))
            method = next(filter(None, (getattr(model, name, None) for name in ("predict_proba", "predict", "pdf"))))
            if level is None or not hasattr(model, "confidence_band"):
                return Profile(shaped(method(rows)))
            lower, upper = map(shaped, model.confidence_band(rows, level, simultaneous))
            return Profile(shaped(method(rows)), (lower, upper))

    def draw(self, ax: Axes, x: np.ndarray, output: int, is_factor: bool, style: dict[str, Any]) -> Artist:
        usual = (
            {"marker": "o", "markersize": 5 if len(x) < 30 else 1.5, "linestyle": "none"}
            if is_factor
            else {"linewidth": 1.8}
        )
        [line] = ax.plot(x, self.values[:, output], **{**usual, "zorder": 3, **style})
        if self.band:
            shade: Any = ax.vlines if is_factor else ax.fill_between
            options: Any = {"linewidth": 5 if len(x) < 30 else 1} if is_factor else {"linewidth": 0}
            shade(x, *(end[:, output] for end in self.band), color=line.get_color(), alpha=0.25, zorder=2, **options)
        return line


@on_own_device
def effects(
    model: Any,
    axes: Sequence[Axes] | None = None,
    *,
    at: Mapping[Any, Any] | None = None,
    level: float | None = 0.95,
    data: bool = True,
    names: Sequence[str] | None = None,
    classes: Sequence[str] | None = None,
    **style: Any,
) -> list[Axes]:
    """Draw a regression, a classifier or a `ConditionalDensity` in any number of columns, with a panel for each.

    In a panel the other columns are held at their median or commonest level, or as ``at`` says by name or number.
    A `KernelRegression` has its confidence band at ``level``. ``axes`` holds one for each column; without them a new
    figure is made. ``style`` goes to Matplotlib's ``plot``.
    """
    method = "ppf" if hasattr(model, "pdf") and not hasattr(model, "level") else "predict_grid"
    check_model(model, "effects", method, "regression, classifier or conditional density", most_columns=math.inf)
    d, scales, twin = model.n_features_in_, scales_in(model), as_drawn(model, number_levels=True)
    if d > MOST_PANELS or model.model_.plan.geometry.kind != "norm":
        raise ValueError(f"plot.effects draws up to {MOST_PANELS} columns, under a norm as metric.")
    if len(panels := new_panels(d) if axes is None else list(np.ravel(axes))) < d:  # type: ignore[arg-type]
        raise ValueError(f"axes must hold one for each of the {d} columns, got {len(panels)}.")
    spans = [twin_axis(twin, k) for k in range(len(scales))]
    rows = rows_of(twin, spans)
    held = _held(model, rows.x[:d], rows.weights, at or {})
    lines = [
        span if s.is_factor else _within_rows(span, x) for s, span, x in zip(scales, spans, rows.x[:d], strict=False)
    ]
    profiles = [Profile.of(twin, _along(held, k, line), level) for k, line in enumerate(lines)]
    columns, (height, outputs) = _names(model, names, classes, profiles[0].values.shape[1])
    for k, (ax, line, profile) in enumerate(zip(panels, lines, profiles, strict=False)):
        set_scales(ax, scales[k], *scales[d:])
        drawn = [profile.draw(ax, line, output, scales[k].is_factor, style) for output in range(len(outputs))]
        if len(ax.lines) == len(outputs):
            ax.axvline(held[k], color="0.6", linewidth=0.8, linestyle="dotted", zorder=1)
        if scales[k].is_factor:
            ax.set_xlim(-0.6, len(line) - 0.4)
        elif data:
            x = rows.x[k, :: -(-rows.x.shape[1] // MOST_TICKS)]
            drawing.rug(ax, x[drawing.within(x[None], [line])], drawing.DATA_COLOUR)
        spec = ax.get_subplotspec()
        drawing.label(ax, columns[k], height if spec is None or spec.is_first_col() else "")
        if k == 0 and 1 < len(outputs) <= MOST_CURVES and "label" not in style:
            drawing.legend(ax, list(zip(drawn, outputs, strict=True)))
    _leave_out_wild_bands(panels[:d], profiles, [])
    return panels[:d]


def _leave_out_wild_bands(panels: Sequence[Axes], profiles: Sequence[Profile], data: Any) -> None:
    """Set the view by the curves, the data and the usual band. Where rows are few, a band would flatten the rest."""
    if not profiles[0].band:
        return
    values, (lower, upper) = (
        np.concatenate([p.values for p in profiles]),
        np.concatenate([p.band for p in profiles], axis=1),
    )
    if not (known := np.isfinite(upper - lower)).any():
        return
    reach, seen = 1.5 * np.median((upper - lower)[known]), np.r_[values[known], data]
    ends = np.r_[seen, np.maximum(lower, values - reach)[known], np.minimum(upper, values + reach)[known]]
    views = [ax.get_ylim() for ax in panels if not ax.get_autoscaley_on()]
    ends = np.r_[ends.min() - 0.04 * np.ptp(ends), ends.max() + 0.04 * np.ptp(ends), np.ravel(views)]
    for ax in panels if np.ptp(ends) else ():
        ax.set_ylim(ends.min(), ends.max())


def new_panels(count: int, figure: Any = None, share_y: bool = True) -> list[Axes]:
    """Return so many panels in this figure or a new one, which is sized to hold them."""
    if figure is None:
        from matplotlib import pyplot

        figure = pyplot.figure(layout="constrained")
    down = -(-count // max(MOST_ACROSS, math.isqrt(count)))
    across = -(-count // down)
    figure.set_size_inches(max(PANEL_INCHES[0] * across, 6), max(PANEL_INCHES[1] * down, 3.4))
    panels = list(figure.subplots(down, across, sharey=share_y, squeeze=False).ravel())
    for ax in panels[count:]:
        ax.remove()
    return panels[:count]


def by_level(
    model: Any, ax: Axes, grid: Any, data: bool, band: tuple[float | None, bool], output: int, style: dict[str, Any]
) -> int:
    """Draw a model in one factor, or in two columns with a curve for each of a factor's levels.

    Return the column that lies along the axis.
    """
    scales, twin = scales_in(model), as_drawn(model, number_levels=True)
    sizes = [math.inf if scale.levels is None else len(scale.levels) for scale in scales]
    k = int(np.argmax(sizes))
    other = None if len(scales) == 1 else 1 - k
    found = grid_axes(as_drawn(model).model_, CURVE_NODES if grid is None else grid, 1, margins_of(model))
    axes = [placed if s.is_factor else shown for s, placed, shown in zip(scales, *found[:2], strict=True)]
    if len(levels := [0] if other is None else axes[other].tolist()) > MOST_CURVES:
        raise ValueError(
            f"A picture has a curve for at most {MOST_CURVES} levels, and here are {len(levels):,}. List some in grid."
        )
    set_scales(ax, scales[k])
    rows, entries, profiles = rows_of(twin, axes, MOST_DOTS), [], []
    y = responses_of(model, rows) if data and rows.values is not None else np.empty((1, 0))
    y = y[output % len(y)]
    for place, level in enumerate(levels):
        profile = Profile.of(twin, _along(np.full(len(scales), level), k, axes[k]), *band)
        if hasattr(model, "pdf"):
            profile = Profile(profile.values * stretches(scales[k], axes[k])[:, None])
        profiles.append(profile)
        dodge = 0.5 * ((place + 0.5) / len(levels) - 0.5) * scales[k].is_factor
        line: Any = profile.draw(ax, axes[k] + dodge, output, scales[k].is_factor, style)
        own = np.flatnonzero(rows.x[other] == level) if other is not None else slice(None)
        if len(y):
            drawing.dots(ax, np.stack([rows.x[k, own] + dodge, y[own]]), 0.6, color=line.get_color(), zorder=1)
        entries += [] if other is None else [(line, str(scales[other].levels[level]))]  # type: ignore[index]
    ax.set_xlim(axes[k][[0, -1]] + np.array([-0.6, 0.6]) * scales[k].is_factor)
    _leave_out_wild_bands([ax], profiles, y)
    if hasattr(model, "pdf"):
        ax.set_ylim(bottom=0)
    if entries and "label" not in style:
        drawing.legend(ax, entries)
    return k


def margins_of(model: Any) -> Any:
    """Return how far past the data a density reaches along each coordinate."""
    if not hasattr(model, "pdf"):
        return 0.0
    window = model.model_.window(model.bandwidth_)
    return window.box * (1 if window.profile.compact else 3.5)


def stretches(scale: Any, x: np.ndarray) -> np.ndarray:
    """Return what turns a density at x into one along the drawn axis, so that areas on a curved scale show mass."""
    return np.exp(-scale.log_slope(np, scale.forward(np, x * scale.unit))) if scale.is_curved else np.ones(len(x))


def twin_axis(twin: Any, k: int) -> np.ndarray:
    """Return the nodes of a panel along column k."""
    scales = scales_in(twin)
    if scales[k].is_factor:
        return np.arange(len(scales[k].levels), dtype=np.float64)  # type: ignore[arg-type]
    return picked_axis(twin.model_, k, PANEL_NODES)


def _within_rows(span: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return the nodes among the bulk of the rows, or the rows' own values if they are few."""
    if len(distinct := np.unique(x)) <= 2:
        return distinct
    low, high = np.quantile(x, [THIN_TAIL, 1 - THIN_TAIL])
    ends: Any = np.interp([low, high] if high > low else distinct[[0, -1]], span, np.arange(len(span)))
    return np.interp(np.linspace(ends[0], ends[1], len(span)), np.arange(len(span)), span)


def _along(held: np.ndarray, k: int, line: np.ndarray) -> np.ndarray:
    rows = np.tile(held.astype(np.float64), (len(line), 1))
    rows[:, k] = line
    return rows


def _held(model: Any, x: np.ndarray, weights: np.ndarray | None, at: Mapping[Any, Any]) -> np.ndarray:
    scales, names, held = scales_in(as_drawn(model)), model.model_.columns.names or [], np.empty(len(x))
    for k, column in enumerate(x):
        if scales[k].is_factor:
            held[k] = np.bincount(column.astype(np.int64), weights).argmax()
        else:
            held[k] = np.quantile(column, 0.5, weights=weights, method="inverted_cdf")
    for key, value in at.items():
        if (k := names.index(key) if key in names else key) not in range(len(x)):
            raise ValueError(f"at has an entry for {key!r}, which is not a column of X.")
        number = scales[k].read(Given(np.array([value], dtype=object)), "at")
        [held[k]] = scales[k].level_numbers(np, number, "at") if scales[k].is_factor else number / scales[k].unit
    return held


def _names(model: Any, names: Any, classes: Any, count: int) -> tuple[list[str], tuple[str, list[str]]]:
    """Return the names of the columns, of the vertical axis, and of the curves."""
    d = model.n_features_in_
    if hasattr(model, "classes_"):
        return column_names(model, names), (
            "probability",
            list(map(str, model.classes_ if classes is None else classes)),
        )
    conditional, quantile = hasattr(model, "ppf"), getattr(model, "quantile", None)
    levels = list(CONDITIONAL_LEVELS) if conditional else [] if quantile is None else np.ravel(quantile).tolist()
    columns = column_names(model, names, 0 if conditional else count // (len(levels) or 1))
    return columns, (", ".join(columns[d:]), output_names(columns[d:], levels))


def output_names(responses: Sequence[str], quantiles: Sequence[float]) -> list[str]:
    levels = ["median" if level == 0.5 else f"{drawing.percent(level)} quantile" for level in quantiles]
    return [f"{name}, {level}" for name in responses for level in levels] or list(responses)
