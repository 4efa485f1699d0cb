"""An axis that shows its column's scale: logarithmic, in dates or times of day, or by levels."""

from typing import Any

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import AsinhLocator, FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from gpukde.geometry.scale import Scale
from gpukde.plot.drawing import PLAIN

MOST_NAMED_LEVELS = 40
# The characters that fit side by side along an inch of axis.
CHARACTERS_AN_INCH = 13
CLOCK_STEPS = (1, 5, 15, 60, 300, 900, 1800, 3600, 10800, 21600, 43200)


def set_scales(ax: Axes, *scales: Scale) -> None:
    """Call this before drawing. Times are then drawn as days or hours, and levels at their numbers."""
    for axis, set_scale, scale in zip((ax.xaxis, ax.yaxis), (ax.set_xscale, ax.set_yscale), scales, strict=False):
        if scale.is_curved:
            set_scale(scale.kind, **({"linear_width": scale.divisor / scale.unit} if scale.kind == "asinh" else {}))
            axis.set(major_formatter=FuncFormatter(lambda x, _: f"{x:,.10g}"), minor_formatter=NullFormatter())
            axis.set_major_locator(
                _Decades() if scale.kind == "log" else AsinhLocator(scale.divisor / scale.unit, 7, base=0)
            )
        elif scale.shown_time == "date":
            axis.axis_date()
            axis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=9))
            axis.set_major_formatter(dates.ConciseDateFormatter(locator))
        elif scale.shown_time == "clock":
            axis.set(major_locator=_Hours(), major_formatter=FuncFormatter(lambda hours, _: _clock(hours)))
        elif scale.levels is not None:
            _name_levels(ax, axis, [str(level) for level in scale.levels.tolist()])


class _Decades(LogLocator):
    """Ticks at 1, 2 and 5 where the decades are few, and evenly spaced within less than one."""

    def tick_values(self, vmin: float, vmax: float) -> Any:
        if vmax < 6 * vmin:
            return MaxNLocator(5).tick_values(vmin, vmax)
        return np.asarray(LogLocator(subs=(1, 2, 5) if vmax < 300 * vmin else (1,), numticks=9).tick_values(vmin, vmax))


class _Hours(MaxNLocator):
    def tick_values(self, vmin: float, vmax: float) -> Any:
        step = next((s for s in CLOCK_STEPS if (vmax - vmin) * 3600 < 9 * s), CLOCK_STEPS[-1]) / 3600
        return np.arange(vmin // step, vmax // step + 1) * step


def _clock(hours: float) -> str:
    seconds = round(hours * 3600)
    return f"{seconds // 3600 % 24:02}:{seconds // 60 % 60:02}" + (f":{seconds % 60:02}" if seconds % 60 else "")


def _name_levels(ax: Axes, axis: Axis, names: list[str]) -> None:
    places = range(0, len(names), -(-len(names) // MOST_NAMED_LEVELS))
    inches = ax.get_window_extent().width / ax.figure.dpi
    crowded = (
        axis is ax.xaxis
        and len(places) * (1 + max(map(len, names)) / 2) + sum(map(len, names)) / 2 > CHARACTERS_AN_INCH * inches
    )
    slant: Any = {"rotation": 50, "ha": "right", "rotation_mode": "anchor", "fontsize": "small"} if crowded else {}
    axis.set_ticks(places, [names[k] for k in places], **PLAIN, **slant)
