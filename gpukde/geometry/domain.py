"""Where data can lie: bounds and periods for each column, and the symmetries that they bring."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from gpukde.names import as_lists
from gpukde.times import time_of

MOST_COLUMNS = 10
"""The most columns with a bound or a period. Each can multiply the work by three."""

MOST_SPANS = 10
"""The widest bandwidth, in periods or distances between bounds. The work grows with it, and the estimate is flat."""


@dataclass(frozen=True, eq=False)
class Domain:
    """Column k lies from ``low[k]`` to ``high[k]``. If ``periodic[k]`` the two ends meet; else finite ends reflect."""

    low: np.ndarray
    high: np.ndarray
    periodic: np.ndarray

    @property
    def spans(self) -> np.ndarray:
        return self.high - self.low

    @property
    def repeats(self) -> np.ndarray:
        """The distance after which the images repeat along each column; infinite where they do not."""
        return np.where(self.periodic, 1, 2) * self.spans

    @property
    def columns(self) -> list[int]:
        """The columns that have a bound or a period."""
        return np.flatnonzero(np.isfinite(self.low) | np.isfinite(self.high)).tolist()

    @property
    def mirrored(self) -> list[int]:
        """The columns that have a bound."""
        return [k for k in self.columns if not self.periodic[k]]

    @property
    def settings(self) -> str:
        """The parameters that made this domain, for messages."""
        return " and ".join(sorted({"periods" if self.periodic[k] else "bounds" for k in self.columns}))

    def around(self, low: np.ndarray, high: np.ndarray) -> "Domain":
        """Return the domain with each period centred on zero if data of this extent are written that way."""
        half = np.where(self.periodic, self.spans / 2, 0)
        shift = np.where((low < 0) & (low >= -half) & (high <= half), half, 0)
        return replace(self, low=self.low - shift, high=self.high - shift)

    def images(self, k: int, reach: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the maps ``x → sign * x + offset``, but for the identity, that stay within reach along column k."""
        low, high, repeat = self.low[k], self.high[k], self.repeats[k]
        if repeat == math.inf:
            return np.array([-1.0]), np.array([2 * (low if np.isfinite(low) else high)])
        steps = np.arange(1, int(reach / self.spans[k]) + 2)
        if self.periodic[k]:
            return np.ones(2 * len(steps)), np.concatenate([steps, -steps]) * repeat
        # Every other copy of the interval is a mirror image.
        mirrored, turns = steps % 2 == 1, steps // 2 * repeat
        offsets = [np.where(mirrored, 2 * high, 0) + turns, np.where(mirrored, 2 * low, 0) - turns]
        return np.tile(np.where(mirrored, -1.0, 1.0), 2), np.concatenate(offsets)

    def fold(self, xp: Any, x: Any, k: int) -> Any:
        """Return the image inside the domain of each value of column k. Values inside it are not rounded."""
        low, high, repeat = float(self.low[k]), float(self.high[k]), float(self.repeats[k])
        if repeat < math.inf:
            x = x - xp.floor((x - low) / repeat) * repeat
        if not self.periodic[k]:
            x = xp.where(x < low, 2 * low - x, xp.where(x > high, 2 * high - x, x))
        return xp.clip(x, low, high)

    def place(self, xp: Any, coordinates: Any) -> Any:
        """Return rows, which lie within their bounds, in this domain's own periods."""
        coordinates = coordinates.copy()
        for k in np.flatnonzero(self.periodic).tolist():
            coordinates[:, k] = self.fold(xp, coordinates[:, k], k)
        return coordinates

    def extent(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the extent of rows after `place`."""
        strays = self.periodic & ((low < self.low) | (high > self.high))
        return np.where(strays, self.low, low), np.where(strays, self.high, high)

    def only(self, periodic: bool) -> "Domain":
        """Return the domain of the periods alone, or of the bounds alone."""
        kept = self.periodic == periodic
        return Domain(np.where(kept, self.low, -math.inf), np.where(kept, self.high, math.inf), self.periodic & kept)

    def check_rows(
        self,
        low: np.ndarray,
        high: np.ndarray,
        labels: Sequence[str],
        shown: Sequence[Callable[..., Any]] | None = None,
    ) -> None:
        """``shown`` gives each column's numbers as users know them."""
        for k in np.flatnonzero(~self.periodic & ((low < self.low) | (high > self.high))).tolist():
            numbers = float(low[k] if low[k] < self.low[k] else high[k]), self.low[k], self.high[k]
            value, *ends = (shown[k](x) if shown and math.isfinite(x) else x for x in numbers)
            first, last = (f"{end:g}" if isinstance(end, float) else end for end in ends)
            raise ValueError(
                f"X has {value} in {labels[k]}, outside its bounds ({first}, {last}). Widen the bounds or drop "
                "such rows."
            )

    def check_widths(self, widths: np.ndarray, described: Sequence[tuple[str, float]] | None = None) -> None:
        """``described`` holds each column's label, and the unit of users' bandwidths."""
        for k in np.flatnonzero(widths > MOST_SPANS * self.spans).tolist():
            label, unit = described[k] if described else (f"column {k}", 1.0)
            raise ValueError(
                f"bandwidth {widths[k] / unit:g} of {label} is over {MOST_SPANS} times its "
                f"{'period' if self.periodic[k] else 'distance between bounds'}, {self.spans[k] / unit:g}. Use "
                "a narrower one."
            )


def read_domain(bounds: Any, periods: Any, labels: Sequence[str]) -> Domain | None:
    """Return the domain of columns described by ``labels``, or None if it is all of space."""
    d = len(labels)
    low, high, periodic = np.full(d, -math.inf), np.full(d, math.inf), np.zeros(d, dtype=bool)
    bounds, periods = listed_settings(bounds, periods, d)
    for k, pair in _entries(bounds):
        if isinstance(pair, list) and len(pair) == 2 and all(map(_is_end, pair)):
            low[k], high[k] = -math.inf if pair[0] is None else pair[0], math.inf if pair[1] is None else pair[1]
            if low[k] < high[k]:
                continue
        raise ValueError(f"bounds of {labels[k]} must be (low, high), low < high, None for an open end; got {pair!r}.")
    for k, period in _entries(periods):
        if isinstance(period, bool | np.timedelta64) or not (isinstance(period, Real) and 0 < float(period) < math.inf):
            raise ValueError(f"periods: that of {labels[k]} must be a positive number or None, got {period!r}.")
        if np.isfinite([low[k], high[k]]).any():
            raise ValueError(f"bounds and periods are both set for {labels[k]}. Set one of them to None there.")
        low[k], high[k], periodic[k] = 0.0, period, True
    domain = Domain(low, high, periodic)
    if len(domain.columns) > MOST_COLUMNS:
        raise ValueError(
            f"{domain.settings} can be set for at most {MOST_COLUMNS} columns, got {len(domain.columns)}. "
            "Keep those near whose ends the data lie, or transform the columns, such as by a logarithm."
        )
    return domain if domain.columns else None


def listed_settings(bounds: Any, periods: Any, d: int) -> tuple[list[Any], list[Any]]:
    """Return both settings as new lists, with an entry for each column."""
    bounds, periods = _listed(bounds), _listed(periods)
    if d == 1 and isinstance(bounds, list) and len(bounds) == 2 and all(_is_end(end) or time_of(end) for end in bounds):
        bounds = [bounds]
    if d == 1 and (isinstance(periods, Real) or time_of(periods)):
        periods = [periods]
    for setting, name, form in ((bounds, "bounds", "(low, high)"), (periods, "periods", "positive number")):
        if setting is not None and not (isinstance(setting, list) and len(setting) == d):
            raise ValueError(f"{name} must list one {form} or None for each of the {d} columns, got {setting!r}.")
    return bounds or [None] * d, periods or [None] * d


def _listed(setting: Any) -> Any:
    setting = as_lists(setting)
    return [_listed(entry) for entry in setting] if isinstance(setting, list | tuple) else setting


def _is_end(end: Any) -> bool:
    return end is None or (isinstance(end, Real) and not time_of(end))


def _entries(setting: list[Any]) -> list[tuple[int, Any]]:
    return [(k, entry) for k, entry in enumerate(setting) if entry is not None]
