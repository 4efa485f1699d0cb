"""A classifier's regions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from gpukde.fitting.estimator import on_own_device
from gpukde.plot import drawing
from gpukde.plot.drawing import CURVE_NODES
from gpukde.plot.maps import set_shape
from gpukde.plot.models import (
    as_drawn,
    check_model,
    classes_of,
    column_names,
    on_host,
    quietly,
    remoteness,
    rows_of,
    scales_in,
)
from gpukde.plot.ticks import set_scales
from gpukde.statistics.decision import bayes_decision, check_loss

MAP_NODES = 256
MOST_NAMED_CLASSES = 20


@on_own_device
def regions(
    model: Any,
    ax: Axes | None = None,
    *,
    grid: Any = None,
    data: bool = True,
    names: Sequence[str] | None = None,
    classes: Sequence[str] | None = None,
) -> Axes:
    """Draw where a `KernelClassifier` or `KNeighborsClassifier` says each class, under its loss.

    Two columns give a map, stronger in colour where the class is more probable. One gives each class's probability
    over the regions. ``classes`` names the entries of ``classes_``. ``grid`` is as for ``predict_grid``.
    """
    check_model(model, "regions", "predict_proba_grid", "classifier")
    columns, ax, count = column_names(model, names), drawing.axes_or_current(ax), len(model.classes_)
    labels = [str(name) for name in (model.classes_ if classes is None else classes)]
    if len(labels) != count:
        raise ValueError(f"classes must hold one name for each of the model's {count} classes, got {len(labels)}.")
    if any(scale.is_factor for scale in scales_in(model)):
        raise ValueError("plot.regions draws numeric columns. For a model with a factor, use plot.effects.")
    model = as_drawn(model)
    set_scales(ax, *scales_in(model))
    with quietly():
        found = model.predict_proba_grid((CURVE_NODES if len(columns) == 1 else MAP_NODES) if grid is None else grid)
    axes, shares = found.axes, np.moveaxis(on_host(model, found.values), -1, 0)
    loss, colours = check_loss(model.loss, model.classes_), _colours(count)
    decided = bayes_decision(np, shares, loss)
    rows = rows_of(model, axes, drawing.MOST_MAP_DOTS)
    inside = drawing.within(rows.x, axes)
    points, truth = rows.x[:, inside], classes_of(model, rows)[inside]

    if len(columns) == 1:
        drawing.colour_map(ax, [axes[0], np.array([-0.1, 1.1])], 1 - 0.14 * (1 - colours[decided, None].repeat(2, 1)))
        for k, colour in enumerate(colours):
            ax.plot(axes[0], shares[k], color=colour, linewidth=1.8)
            if data and count <= 4:
                drawing.rug(ax, points[0, truth == k], colour, 0.03 * k)
        ax.set_ylim(-0.03 - (0.035 * count if data and count <= 4 else 0), 1.03)
        ax.set_yticks(np.linspace(0, 1, 6))
        points = np.stack([np.tile(axes[0], count), shares.ravel()])
    else:
        strength = 0.08 + 0.34 * np.take_along_axis(shares, decided[None], 0)[0] ** 2
        drawing.colour_map(ax, axes, np.clip(1 - strength[..., None] * (1 - colours[decided]), 0, 1))
        if 1 < count <= MOST_NAMED_CLASSES and min(decided.shape) > 1:
            _boundaries(ax, axes, -shares if loss is None else np.tensordot(loss, shares, (0, 0)))
        drawing.veil(ax, axes, remoteness(model, axes))
        if data:
            drawing.coloured_dots(ax, points, c=colours[truth])
    drawing.label(ax, *[*columns, "probability"][:2])
    if len(columns) == 2:
        set_shape(ax, model)
    if count <= MOST_NAMED_CLASSES:
        drawing.legend(ax, [(Patch(color=colour), name) for colour, name in zip(colours, labels, strict=True)], points)
    return ax


def _colours(count: int) -> np.ndarray:
    if count <= 10:
        return colormaps["tab10"](np.arange(count))[:, :3]
    if count <= 20:
        return colormaps["tab20"](np.r_[0:20:2, 1:20:2][:count])[:, :3]
    return colormaps["turbo"](np.arange(count) * 0.618034 % 1)[:, :3]


def _boundaries(ax: Axes, axes: Sequence[np.ndarray], risks: np.ndarray) -> None:
    """Trace where each class's risk meets the least of the others', which is smooth between the nodes."""
    for k in range(len(risks) - 1):
        # Equal risks go to the first class.
        ties = np.sign(np.arange(len(risks)) - k)[:, None, None] * 1e-12
        lead = np.delete(risks + ties, k, axis=0).min(axis=0) - risks[k]
        if lead.min() < 0 < lead.max():
            ax.contour(*axes, lead.T, [0], colors="0.25", linewidths=0.8)
