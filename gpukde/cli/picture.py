"""The picture of a command's model, with its times shown as times."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gpukde import plot
from gpukde.cli import units
from gpukde.cli.cells import Kind
from gpukde.cli.estimates import shown_kinds
from gpukde.cli.reading import Column


def save_picture(
    path: Path, command: str, model: Any, x: Sequence[Column], y: Sequence[Column], grid: Any, extras: dict[str, Any]
) -> None:
    """``grid`` is the table's, if the user chose it. A figure made without pyplot needs no display."""
    figure = Figure(figsize=(8, 5 if len(x) == 1 else 6.2), dpi=150, layout="constrained")
    ax, names, kinds = figure.subplots(), [column.name for column in x], shown_kinds(model, x)
    if command == "density":
        plot.density(model, ax, grid=grid, names=names)
        _show_density_unit(ax, kinds)
    elif command == "regress":
        band = {"level": extras.get("band", 0.95), "simultaneous": extras.get("simultaneous", False)}
        plot.fit(model, ax, grid=grid, names=names + [column.name for column in y], **band)
    else:
        classes = y[0].classes or []
        plot.regions(model, ax, grid=grid, names=names, classes=[classes[code] for code in model.classes_])
    for axis, kind in zip((ax.xaxis, ax.yaxis), kinds, strict=False):
        if kind != "number":
            (_show_dates if kind == "date" else _show_clock)(axis)
    figure.savefig(path)


def _set_ticks(axis: Axis, places: np.ndarray, labels: Sequence[str]) -> None:
    low, high = axis.get_view_interval()
    kept = np.flatnonzero((places >= low) & (places <= high)).tolist()
    axis.set_ticks(places[kept], [labels[k] for k in kept])


def _show_dates(axis: Axis) -> None:
    locator, epoch = dates.AutoDateLocator(maxticks=9), dates.date2num(units.EPOCH)
    days = locator.tick_values(*dates.num2date(np.array(axis.get_view_interval()) / units.DAY + epoch))
    formatter = dates.ConciseDateFormatter(locator)
    _set_ticks(axis, (np.array(days) - epoch) * units.DAY, formatter.format_ticks(list(days)))
    if period := formatter.get_offset():
        axis.label.set_text(f"{axis.label.get_text()} ({period})")


def _show_clock(axis: Axis) -> None:
    low, high = np.array(axis.get_view_interval()) / 1e6
    step = next((s for s in (1, 5, 15, 60, 300, 900, 1800, 3600, 10800) if high - low < 10 * s), 21600)
    seconds = np.arange(low // step, high // step + 1).astype(int) * step
    labels = [f"{s // 3600 % 24:02}:{s // 60 % 60:02}" + (f":{s % 60:02}" if step < 60 else "") for s in seconds]
    _set_ticks(axis, seconds * 1e6, labels)


def _show_density_unit(ax: Axes, kinds: Sequence[Kind]) -> None:
    """The model's density is per microsecond."""
    if (unit := units.volume(kinds)) != 1:
        axis = ax.figure.axes[-1].yaxis
        ticks = np.array(MaxNLocator(6).tick_values(*np.array(axis.get_view_interval()) * unit))
        _set_ticks(axis, ticks / unit, [f"{tick:g}" for tick in ticks])
        axis.label.set_text(f"density {units.per_text(kinds)}")
