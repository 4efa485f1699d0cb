"""`Scales`: from users' tables and settings to the coordinates and keys that are summed over, and back."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from gpukde.backends.values import Array, Extent
from gpukde.bandwidth import check_bandwidth, column_widths
from gpukde.columns import Given, given_columns, is_numeric
from gpukde.factors import Factors, Mixing
from gpukde.geometry.domain import Domain, listed_settings, read_domain
from gpukde.geometry.refusals import refuse
from gpukde.geometry.scale import Scale
from gpukde.geometry.sphere import DEGREE, check_latitudes, east_and_north, in_degrees, placed
from gpukde.names import LeftOut, as_lists
from gpukde.times import DAY, time_of


@dataclass(frozen=True, eq=False)
class Scales:
    """A scale for each of X's columns. The coordinates are those of the `numeric` ones, in their order.

    ``normalised`` is that of `Factors`. On a ``sphere`` of that radius, the first two columns take three coordinates.
    """

    columns: tuple[Scale, ...]
    normalised: bool = False
    sphere: float = 0.0

    @property
    def numeric(self) -> list[int]:
        return [k for k, scale in enumerate(self.columns) if not scale.is_factor]

    @property
    def keyed(self) -> list[int]:
        return [k for k, scale in enumerate(self.columns) if scale.is_factor]

    @property
    def sources(self) -> list[int]:
        """The column of each coordinate."""
        return [0] * bool(self.sphere) + self.numeric

    @property
    def along(self) -> list[Scale]:
        """The scale of each coordinate."""
        return [self.columns[k] for k in self.sources] or [Scale()]

    @functools.cached_property
    def factors(self) -> Factors | None:
        scales = [self.columns[k] for k in self.keyed]
        sizes, ordered = tuple(len(s.levels) for s in scales), tuple(s.kind == "ordinal" for s in scales)  # type: ignore[arg-type]
        return Factors(sizes, ordered, self.normalised, not self.numeric) if scales else None

    def read(self, X: Any, name: str) -> Any:
        """Return users' rows as plain numbers. A table of another width is left for its reader to refuse."""
        if (is_numeric(X) and all(scale.takes_numbers for scale in self.columns)) or not (
            found := given_columns(X, name)
        ):
            return X
        columns, flat = found
        if len(columns) != len(self.columns):
            return np.zeros(len(columns[0].values) if flat else (len(X), len(columns)))
        numbers = [scale.read(column, name) for scale, column in zip(self.columns, columns, strict=True)]
        return numbers[0] if flat else np.stack(numbers, axis=1)

    def check_least(self, low: np.ndarray, name: str) -> None:
        for scale, least in zip(self.columns, low.tolist(), strict=True):
            scale.check_least(least, name)

    def check_places(self, low: np.ndarray, high: np.ndarray, name: str) -> None:
        if self.sphere:
            check_latitudes(low[1], high[1], self.columns[1].label, name)

    def split(self, xp: Any, table: Array, name: str = "X") -> tuple[Array, Array | None]:
        """Return the coordinates and the keys of rows of plain numbers."""
        coordinates = xp.zeros((len(table), len(self.numeric) or 1))
        for j, k in enumerate(self.numeric):
            coordinates[:, j] = self.columns[k].forward(xp, table[:, k])
        coordinates = placed(xp, self.sphere, coordinates) if self.sphere else coordinates
        levels = [self.columns[k].level_numbers(xp, table[:, k], name) for k in self.keyed]
        return coordinates, self.factors.keys(xp, levels) if self.factors else None

    def extent(self, low: np.ndarray, high: np.ndarray) -> Extent:
        """Return the extent of the coordinates. A device's logarithms may round another way."""
        ends = np.zeros((2, len(self.along)))
        for j, k in enumerate(self.sources):
            ends[:, j] = self.columns[k].forward(np, np.array([low[k], high[k]]))
            ends[:, j] += np.array([-4, 4]) * abs(np.spacing(ends[:, j])) * self.columns[k].is_curved
        if self.sphere:
            ends[:, :3] = np.array([[-1], [1]]) * self.sphere * (1 + 1e-15)
        return ends[0], ends[1]

    def shown(self, coordinates: np.ndarray, keys: np.ndarray | None) -> list[np.ndarray]:
        """Undo `split` and `read`, on the host, a column at a time."""
        found = dict(zip(self.keyed, self.factors.levels(keys) if self.factors else (), strict=True))
        coordinates = in_degrees(np, coordinates) if self.sphere else coordinates
        found |= {k: self.columns[k].backward(np, coordinates[:, j]) for j, k in enumerate(self.numeric)}
        return [scale.shown(found[k]) for k, scale in enumerate(self.columns)]

    def log_slopes(self, xp: Any, targets: Any, first: int = 0) -> Array:
        """Return what turns a log density of the coordinates from ``first`` on into one of users' values."""
        along = list(enumerate(self.along))[first:]
        return sum(scale.log_slope(xp, targets.column(j) if scale.is_curved else None) for j, scale in along)

    def gradients(self, xp: Any, coordinates: Array, slopes: Array) -> Array:
        """Return (C, d, m) slopes along the coordinates as (m, C, columns) along users' values: NaN along a factor."""
        result = xp.full((len(coordinates), len(slopes), len(self.columns)), np.nan)
        for j, k in enumerate(self.sources):
            scale = self.columns[k]
            result[:, :, k] = (
                slopes[:, j] * (xp.exp(scale.log_slope(xp, coordinates[:, j])) if scale.is_curved else scale.unit)
            ).T
        if self.sphere:
            radii = xp.hypot(coordinates[:, 0], coordinates[:, 1]), self.sphere
            for k, direction in enumerate(east_and_north(xp, coordinates)):
                result[:, :, k] = ((slopes[:, :3] * direction.T).sum(axis=1) * (radii[k] * DEGREE)).T
        return result

    def checked_bandwidth(self, given: Any) -> np.ndarray:
        """Return `check_bandwidth`, with durations as days or hours, and each factor's λ from 0 to 1."""
        d = len(self.columns)
        entries = [given] * d if time_of(given) or isinstance(given, Real) else as_lists(given)
        if self.sphere and isinstance(entries, list | tuple) and len(entries) in (d - 1, d) and len(entries):
            refuse("sphere", np.ndim(entries[0]) > 0 and "matrix")
            pair = [e for e in entries[: len(entries) - d + 2] if not isinstance(e, LeftOut | None)] or entries[:1]
            if pair[0] != pair[-1]:
                raise ValueError(f"On a sphere, longitude and latitude share one bandwidth, got {pair}.")
            entries = [pair[0], pair[0], *entries[len(entries) - d + 2 :]]
        if not (isinstance(entries, list | tuple) and len(entries) == d):
            return check_bandwidth(given, d)
        if np.ndim(entries[0]):
            entries = np.array(as_lists(entries), dtype=object)
            if entries.shape != (d, d):
                return check_bandwidth(given, d)
            if np.count_nonzero((entries - np.diag(entries.diagonal()))[self.keyed]):
                raise ValueError(
                    "In a bandwidth matrix, a factor's row holds its λ on the diagonal and zeros elsewhere."
                )
            places: list[Any] = [(k, k) for k in self.keyed]
        else:
            entries, places = [s.length(e, "bandwidth") for s, e in zip(self.columns, entries, strict=True)], self.keyed
        smoothing = [entries[place] for place in places]
        for k, place, value in zip(self.keyed, places, smoothing, strict=True):
            if isinstance(value, bool) or not (isinstance(value, Real) and 0 <= float(value) <= 1):
                raise ValueError(
                    f"bandwidth of {self.columns[k].label}, a factor, must be a number from 0 (separate fits) to 1 "
                    f"(pooled), got {value!r}. Give one bandwidth for each column."
                )
            entries[place] = 1.0
        checked = check_bandwidth(entries, d)
        for place, value in zip(places, smoothing, strict=True):
            checked[place] = value
        return checked

    def window_parts(self, bandwidth: np.ndarray) -> tuple[np.ndarray, Mixing | None]:
        """Return a checked bandwidth as that of the coordinates, and the factors' part of its window."""
        entries = bandwidth.diagonal() if bandwidth.ndim == 2 else bandwidth
        mixing = Mixing(self.factors, tuple(entries[self.keyed].tolist())) if self.factors else None
        if not self.numeric:
            return np.ones(1), mixing
        units = np.array([scale.width_unit for scale in self.along])
        if bandwidth.ndim == 2:
            return bandwidth[np.ix_(self.numeric, self.numeric)] * np.outer(units, units), mixing
        return _whole(bandwidth[self.sources] * units, units > 1), mixing

    def joined_bandwidth(self, widths: np.ndarray, smoothing: Sequence[float]) -> np.ndarray:
        """Undo `window_parts`."""
        joined, units = np.zeros(len(self.columns)), np.array([scale.width_unit for scale in self.along])
        joined[self.keyed] = smoothing
        if widths.ndim == 1 or not self.numeric:
            joined[self.sources] = (column_widths(widths) / units)[: len(self.sources)]
            return joined
        matrix = np.diag(joined)
        matrix[np.ix_(self.numeric, self.numeric)] = widths / np.outer(units, units)
        return matrix

    def domain(self, bounds: Any, periods: Any, low: np.ndarray, high: np.ndarray) -> Domain | None:
        """Return the coordinates' domain, having checked that plain numbers of this extent lie in it."""
        bounds, periods = listed_settings(bounds, periods, len(self.columns))
        for k, scale in enumerate(self.columns):
            if (scale.is_factor and bounds[k] not in (None, [None, None])) or (scale.kind != "linear" and periods[k]):
                which = "periods" if periods[k] else "bounds"
                raise ValueError(f"{which} cannot be set for {scale.label}, which has a {scale.kind} scale.")
            if self.sphere and k < 2 and (periods[k] or bounds[k] not in (None, [None, None])):
                raise ValueError(f"bounds and periods cannot be set for {scale.label}, which lies on the sphere.")
            if scale.time and periods[k] is not None:
                # A date's period is in days, even where it makes the column one of hours.
                factor = DAY if scale.time == "date" and not time_of(periods[k]) else scale.unit
                length = scale.length(periods[k], "periods")
                periods[k] = float(_whole(length * factor, True)) if isinstance(length, Real) else length
            periods[k] = scale.length(periods[k], "periods")
            if scale.time and isinstance(bounds[k], list):
                given = (None if end is None else Given(np.array([end], dtype=object)) for end in bounds[k])
                bounds[k] = [end and float(scale.read(end, "bounds")[0]) for end in given]
        labels, numeric = [scale.label for scale in self.along], self.sources
        if not (
            numeric and (domain := read_domain([bounds[k] for k in numeric], [periods[k] for k in numeric], labels))
        ):
            return None
        shown = [lambda x, scale=scale: scale.shown(np.array([x]))[0] for scale in self.along]
        domain.check_rows(low[numeric], high[numeric], labels, shown)
        ends = np.array(
            [
                scale.forward(np, np.array(pair))
                for scale, *pair in zip(self.along, domain.low, domain.high, strict=True)
            ]
        ).T
        is_log = np.array([scale.kind == "log" for scale in self.along])
        domain = Domain(np.where(is_log & (domain.low <= 0), -np.inf, ends[0]), ends[1], domain.periodic)
        return domain if domain.columns else None


def _whole(lengths: Any, of_times: Any) -> Any:
    """An hour is a whole number of microseconds, which 1/24 times those of a day may miss."""
    return np.where(of_times & (abs(np.rint(lengths) - lengths) < 1e-15 * lengths), np.rint(lengths), lengths)
