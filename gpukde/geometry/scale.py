"""`Scale`: what one column's values mean.

Users' values are first read as plain numbers: themselves, microseconds, or the places of levels that are not numbers.
From those come the coordinates, or a factor's level numbers, on the backend.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpukde.backends.values import Array
from gpukde.columns import Given
from gpukde.frames import refuse_period
from gpukde.times import DAY, HOUR, WORDS, Time, as_times, microseconds, time_of

KINDS = ("linear", "log", "asinh", "nominal", "ordinal")
PARSERS: dict[Time, str] = {
    "date": "pandas.to_datetime or numpy.datetime64",
    "duration": "pandas.to_timedelta",
    "clock": "datetime.time.fromisoformat",
}
OUTSIDE = -746.0
"""The coordinate of what has no logarithm. It is below that of every positive number."""


@dataclass(frozen=True, eq=False)
class Scale:
    """``label`` names the column in messages. Log and asinh are taken of the number over ``divisor``.

    A ``daily`` date has a period of one day. With a ``tick``, times come and go as numbers of so many microseconds.
    ``zoned`` is whether the times in fit had a zone, or None if that is unknown.
    """

    kind: str = "linear"
    time: Time | None = None
    label: str = ""
    levels: np.ndarray | None = None
    divisor: float = 1.0
    daily: bool = False
    tick: float = 0.0
    zoned: bool | None = None

    @property
    def is_factor(self) -> bool:
        return self.kind in ("nominal", "ordinal")

    @property
    def is_curved(self) -> bool:
        return self.kind in ("log", "asinh")

    @property
    def takes_numbers(self) -> bool:
        """Whether users' values are the plain numbers already."""
        return self.tick == 1 if self.time else self.levels is None or self.levels.dtype.kind != "O"

    @property
    def shown_time(self) -> Time | None:
        return "clock" if self.daily else self.time

    @property
    def unit(self) -> float:
        """The plain numbers in a day or an hour, which densities and slopes are per."""
        return 1.0 if not self.time else HOUR if self.shown_time == "clock" else DAY

    @property
    def unit_name(self) -> str:
        return "hour" if self.unit == HOUR else "day"

    @property
    def width_unit(self) -> float:
        """The coordinates in a bandwidth of one."""
        return self.unit if self.kind == "linear" else 1.0

    def numbered(self, tick: float) -> "Scale":
        """Return the scale that takes and gives level numbers, and times in ticks."""
        return replace(self, levels=None if self.levels is None else np.arange(len(self.levels)), tick=tick)

    def read(self, column: Given, name: str) -> np.ndarray:
        """Return users' values as plain numbers, with NaN for those that are missing."""
        if self.is_factor:
            return self.marks(*column.distinct(), name)
        if len(column.values) and column.time != self.time:
            refuse_period(example := column.example, self.label)
            if self.time and isinstance(example, str):
                raise ValueError(
                    f"{name} holds text such as {str(example)!r} in {self.label}, and the model was fitted with "
                    f"{WORDS[self.time]}. Convert it, as with {PARSERS[self.time]}."
                )
            if self.tick and not column.time:
                return column.numbers(name) * self.tick
            if not (self.shown_time == "clock" and column.time in ("clock", "duration")):
                raise ValueError(
                    f"{name} holds {WORDS[column.time]} in {self.label}, and the model was fitted with "
                    f"{WORDS[self.time]}."
                )
        # A duration from midnight, as on a grid's axis, can have no zone.
        if len(column.values) and self.zoned is not None and column.time != "duration":
            self._check_zones(column, name)
        return column.numbers(name)

    def marks(self, found: list[Any], places: np.ndarray, name: str) -> np.ndarray:
        """Return `read` of a factor, from its `Given.distinct`."""
        assert self.levels is not None
        marks = self.levels if self.takes_numbers else range(len(self.levels))
        known = dict(zip(self.levels.tolist(), marks, strict=True))
        if unseen := [value for value in found if value not in known]:
            raise self._unseen(unseen[0], name)
        return np.array([*map(known.__getitem__, found), np.nan], dtype=np.float64)[places]

    def level_numbers(self, xp: Any, x: Array, name: str) -> Array:
        assert self.levels is not None
        if not self.takes_numbers:
            return x.astype(np.int32)
        order = np.argsort(self.levels).astype(np.int32)
        marks = xp.asarray(self.levels[order].astype(np.float64))
        places = xp.minimum(xp.searchsorted(marks, xp.ascontiguousarray(x)), len(order) - 1)
        if len(unseen := xp.flatnonzero(marks[places] != x)):
            value = float(x[unseen[0]])
            raise self._unseen(int(value) if value.is_integer() else value, name)
        return xp.asarray(order)[places]

    def check_least(self, least: float, name: str) -> None:
        if self.kind == "log" and least <= 0:
            raise ValueError(
                f"{name} has {least / self.unit:g} in {self.label}, whose log scale takes positive values only. "
                "Drop such rows, or use 'asinh'."
            )

    def forward(self, xp: Any, x: Array) -> Array:
        """Return the coordinates of plain numbers."""
        if self.kind == "log":
            return xp.where(x > 0, xp.log(xp.maximum(x, 5e-324)) - math.log(self.divisor), OUTSIDE)
        return xp.arcsinh(x / self.divisor) if self.kind == "asinh" else x

    def backward(self, xp: Any, t: Array) -> Array:
        with np.errstate(over="ignore"):
            return (xp.exp if self.kind == "log" else xp.sinh)(t) * self.divisor if self.is_curved else t

    def log_slope(self, xp: Any, t: Array) -> Array:
        """Return the logarithm of the coordinate's rise for each `unit`, at coordinates t: −∞ outside the scale."""
        level = math.log(self.unit / self.divisor)
        if self.kind == "log":
            return xp.where(t > OUTSIDE, level - t, -math.inf)
        return level + math.log(2) - xp.logaddexp(t, -t) if self.kind == "asinh" else level

    def shown(self, x: np.ndarray) -> np.ndarray:
        """Return plain numbers, or level numbers, as users' values."""
        if self.levels is not None:
            return self.levels[x.astype(np.int64)]
        if not self.shown_time:
            return x
        return x / self.tick if self.tick else as_times(x, self.shown_time, bool(self.zoned))

    def length(self, given: Any, name: str) -> Any:
        """Return a duration in `unit`, and anything else as it is."""
        if time_of(given) != "duration":
            return given
        if not self.time or self.kind != "linear":
            holds = f"holds {WORDS[None]}" if self.kind == "linear" else f"has a {self.kind} scale"
            raise ValueError(f"{name} is a duration for {self.label}, which {holds}. Give a number.")
        return microseconds(given) / self.unit

    def _check_zones(self, column: Given, name: str) -> None:
        if (not self.zoned) not in column.zones():
            return
        given, fitted, remedy = (
            ("without", "with", "Give them their zone, as pandas's tz_localize(zone) does.")
            if self.zoned
            else ("with", "without", "Convert them to the local time of the rows in fit, and remove the zone.")
        )
        raise ValueError(
            f"{name} holds times {given} a zone in {self.label}, and the model was fitted with times {fitted} one, "
            f"so they may be hours apart. {remedy}"
        )

    def _unseen(self, value: Any, name: str) -> ValueError:
        assert self.levels is not None
        some = ", ".join(map(repr, self.levels[:8].tolist())) + ", ..." * (len(self.levels) > 8)
        return ValueError(f"{name} has {value!r} in {self.label}, a level not seen in fit. Its levels are {some}.")
