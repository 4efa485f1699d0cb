"""Users' tables a column at a time, for those that hold more than numbers: text, categories and times."""

import sys
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from gpukde.frames import as_frame, frame_numbers, refuse_period
from gpukde.inputs import check_dimensions, is_dask, is_foreign, on_host, read_numbers
from gpukde.times import Time, has_zone, microseconds, time_of


class Given(NamedTuple):
    """A Narwhals series, or a 1-D NumPy array."""

    values: Any

    @property
    def time(self) -> Time | None:
        if isinstance(self.values, nw.Series) and self.values.dtype not in (nw.Object, nw.Unknown):
            kinds: dict[Any, Time] = {nw.Date: "date", nw.Datetime: "date", nw.Duration: "duration", nw.Time: "clock"}
            return next((time for kind, time in kinds.items() if self.values.dtype == kind), None)
        values = self._array()
        return time_of(np.zeros((), values.dtype)[()] if values.dtype.kind in "Mm" else self._first())

    @property
    def factor(self) -> str | None:
        """The scale that a frame's own type implies, if that of a factor."""
        if not isinstance(self.values, nw.Series):
            return None
        if self.values.dtype in (nw.Categorical, nw.Enum):
            return "ordinal" if self.declared is not None else "nominal"
        is_text = self.values.dtype == nw.String or (self.values.dtype == nw.Object and isinstance(self._first(), str))
        return "nominal" if is_text else None

    @property
    def declared(self) -> list[Any] | None:
        """The categories of an ordered column."""
        if not isinstance(series := self.values, nw.Series) or not self.is_categorical:
            return None
        if hasattr(getattr(series.to_native(), "dtype", None), "pyarrow_dtype"):
            series = nw.from_native(series.to_native().array.__arrow_array__(), series_only=True)
        if not nw.is_ordered_categorical(series):
            return None
        return series.cat.get_categories().to_list()

    @property
    def is_categorical(self) -> bool:
        return isinstance(self.values, nw.Series) and self.values.dtype in (nw.Categorical, nw.Enum)

    @property
    def example(self) -> Any:
        """The first value that is not missing, or None if the column's type is one of numbers."""
        return None if is_numeric(self.values) else self._first()

    def zones(self) -> set[bool]:
        """Return whether the column's times have a zone: both answers if they differ, and none if all are missing."""
        if isinstance(self.values, nw.Series) and self.values.dtype == nw.Datetime:
            return {self.values.dtype.time_zone is not None}  # type: ignore[attr-defined]
        if (values := self._array()).dtype.kind != "O":
            return {False}
        return {has_zone(value) for value in values if time_of(value) and value == value}

    def numbers(self, name: str) -> np.ndarray:
        """Return numbers, or times as microseconds."""
        if self.time is None:
            is_series = isinstance(self.values, nw.Series)
            return frame_numbers(self.values, name) if is_series else read_numbers(self.values, name, allow_empty=True)
        if getattr(self.values.dtype, "time_zone", None):
            return microseconds(self.values.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy())
        return microseconds(self._array())

    def distinct(self) -> tuple[list[Any], np.ndarray]:
        """Return the distinct values, and each row's place among them: −1 where it is missing."""
        native = self.values.to_native() if isinstance(self.values, nw.Series) else None
        if hasattr(native, "factorize"):
            places, found = native.factorize()  # type: ignore[union-attr]
            return found.tolist(), on_host(places)
        if native is not None and self.factor and self.values.dtype != nw.Object:
            texts = self.values.cast(nw.String)
            found = texts.drop_nulls().unique().to_list()
            if found and not texts.null_count():
                return found, texts.replace_strict(found, list(range(len(found))), return_dtype=nw.Int32).to_numpy()
        values = self._array()
        if values.dtype.kind != "O":
            found, places = np.unique(values, return_inverse=True)
            known = found == found
            found = found.astype("M8[us]") if found.dtype.kind == "M" else found
            return found[known].tolist(), np.where(known[places], places, -1)
        seen: dict[Any, int] = {}
        places = [-1 if _is_missing(value) else seen.setdefault(value, len(seen)) for value in values]
        return [v.item() if isinstance(v, np.number | np.str_) else v for v in seen], np.array(places, dtype=np.int64)

    def _array(self) -> np.ndarray:
        return self.values.to_numpy() if isinstance(self.values, nw.Series) else self.values

    def _first(self) -> Any:
        return next((value for value in self._array() if not _is_missing(value)), None)


def is_numeric(X: Any) -> bool:
    """Whether X is known by its type to hold numbers only."""
    if (frame := as_frame(X)) is not None:
        dtypes = [frame.dtype] if isinstance(frame, nw.Series) else frame.schema.values()
        return all(dtype.is_numeric() or dtype == nw.Boolean for dtype in dtypes)
    return is_foreign(X) or is_dask(X) or getattr(getattr(X, "dtype", None), "kind", "O") in "fiubc"


def given_columns(X: Any, name: str) -> tuple[list[Given], bool] | None:
    """Return a table's columns and whether it came as 1-D, or None for what is no table."""
    if (frame := as_frame(X)) is not None:
        return (
            ([Given(frame)], True) if isinstance(frame, nw.Series) else (list(map(Given, frame.iter_columns())), False)
        )
    if hasattr(X, "categories") or (getattr(X, "tz", None) is not None and hasattr(X, "tz_convert")):
        return given_columns(sys.modules["pandas"].Series(X), name)
    refuse_period(X, name)
    if not (isinstance(X, list | tuple | str) or hasattr(X, "__array__") or is_foreign(X) or time_of(X)):
        return None
    # Among text, NumPy would turn a list's numbers into text too.
    array = np.array(on_host(X, name), dtype=object if isinstance(X, list | tuple) else None, ndmin=1, copy=None)
    check_dimensions(array, name)
    return [Given(column) for column in (array[:, None] if array.ndim == 1 else array).T], array.ndim == 1


def as_levels(values: list[Any]) -> np.ndarray:
    """Return an array of numbers if float64 holds them all exactly, and else one of objects."""
    if values and all(isinstance(value, int | float) and abs(value) <= 2**53 for value in values):
        return np.array(values)
    return np.fromiter(values, object, len(values))


def in_order(values: list[Any]) -> list[Any]:
    try:
        return sorted(values)
    except TypeError:
        return sorted(values, key=repr)


def _is_missing(value: Any) -> bool:
    # pandas's NA is neither equal nor unequal to itself.
    return value is None or type(value).__name__ == "NAType" or bool(np.any(value != value))
