"""The picture of a command's models."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from gpukde import plot
from gpukde.cli.reading import Column
from gpukde.plot import drawing
from gpukde.plot.models import scales_in, with_scales
from gpukde.plot.profiles import MOST_CURVES, MOST_PANELS, new_panels


def by_effects(command: str, x: Sequence[Column]) -> bool:
    """Whether the model gets a panel for each column."""
    crowded = len(x) == 2 and min(len(np.unique(c.values)) if c.is_factor else np.inf for c in x) > MOST_CURVES
    has_factor = any(column.is_factor for column in x)
    if command == "conditional":
        return len(x) > 1
    return command != "density" and (len(x) > 2 or (has_factor and (command == "classify" or crowded)))


def check_picture(command: str, x: Sequence[Column], outputs: int, parts: int) -> None:
    """Refuse, before any fit, what no picture shows."""
    if by_effects(command, x):
        if len(x) > MOST_PANELS or (parts > 1 and (parts > MOST_CURVES or outputs > 1)):
            raise ValueError(
                f"--plot draws up to {MOST_PANELS} x columns, and with --by one curve for each of up to "
                f"{MOST_CURVES} labels."
            )
    elif len(x) > 2 or (command == "regress" and outputs > 1 and (len(x) == 2 or x[0].is_factor)):
        raise ValueError("--plot draws curves over one x column, or one surface over two.")
    elif parts > MOST_PANELS:
        raise ValueError(f"--plot draws up to {MOST_PANELS} labels of --by, and there are {parts:,}.")


def save_picture(
    path: Path,
    command: str,
    models: Mapping[str, Any],
    x: Sequence[Column],
    y: Sequence[Column],
    grid: Any,
    extras: dict[str, Any],
) -> None:
    """``models`` go by their label of ``--by``. A figure made without pyplot needs no display."""
    figure = Figure(
        figsize=(8, 5 if len(x) == 1 else 6.2), dpi=150, layout="compressed" if len(models) == 1 else "constrained"
    )
    named = {label: _with_level_names(model, x) for label, model in models.items()}
    first = next(iter(named.values()))
    options: dict[str, Any] = {"names": [column.name for column in (*x, *y) if column.role != "label"]}
    if command == "regress":
        options["level"] = extras.get("band", 0.95)
    one_curve = command == "density" or (
        command == "regress" and len(y) == 1 and np.size(getattr(first, "quantile", 0)) == 1
    )
    effects = by_effects(command, x)
    outlined = "masses" in extras and len(x) == 2
    fits_one_panel = (outlined or (one_curve and len(x) == 1)) and not any(column.is_factor for column in x)
    overlaid = len(named) > 1 and (effects or (fits_one_panel and len(named) <= MOST_CURVES))
    options |= {"masses": extras["masses"], "fill": not overlaid} if outlined else {}
    if effects:
        panels = new_panels(len(x), figure)
    else:
        panels = [figure.subplots()] if overlaid or len(named) == 1 else new_panels(len(named), figure, share_y=False)
        options |= {"grid": grid} | (
            {"simultaneous": extras.get("simultaneous", False)} if command == "regress" else {}
        )
        options |= {"quantiles": extras["quantile"]} if "quantile" in extras else {}
    draw: Any = {
        "density": plot.density,
        "regress": plot.fit,
        "classify": plot.regions,
        "conditional": plot.conditional,
    }[command]
    draw = plot.effects if effects else draw
    entries = []
    for k, (label, model) in enumerate(named.items()):
        own = {"classes": [y[0].classes[code] for code in model.classes_]} if command == "classify" else {}  # type: ignore[index]
        style = {"color": f"C{k}", "label": label, "data": False} if overlaid else {}
        ax = panels[0 if overlaid else k]
        draw(model, panels if effects else ax, **options, **own, **style)
        if extras["is_map"] and not model.model_.plan.geometry.sphere:
            ax.set_aspect("equal")
        if overlaid and not outlined:
            entries.append((Line2D([], [], color=f"C{k}"), label))
        elif label and not overlaid:
            ax.set_title(label, **drawing.PLAIN)
    if entries:
        drawing.legend(panels[0], entries)
    figure.savefig(path)


def _with_level_names(model: Any, x: Sequence[Column]) -> Any:
    scales = list(scales_in(model))
    for k, column in enumerate(x):
        if column.classes is not None:
            scales[k] = replace(scales[k], levels=np.array(column.classes, dtype=object))
    return with_scales(model, scales) if model.model_.plan.geometry.scales else model
