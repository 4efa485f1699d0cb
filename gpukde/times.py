"""Dates, durations and times of day as microseconds.

Those are whole numbers, so a row that is exactly one bandwidth away stays exactly there. Dates count from 1970 in UTC.
"""

import datetime
from typing import Any, Literal

import numpy as np

Time = Literal["date", "duration", "clock"]

HOUR, DAY = 3.6e9, 8.64e10
EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
WORDS = {"date": "dates", "duration": "durations", "clock": "times of day", None: "numbers"}
TYPES: dict[Time, tuple[type, ...]] = {
    "date": (datetime.date, np.datetime64),
    "duration": (datetime.timedelta, np.timedelta64),
    "clock": (datetime.time,),
}


def time_of(value: Any) -> Time | None:
    return next((time for time, types in TYPES.items() if isinstance(value, types)), None)


def has_zone(value: Any) -> bool:
    return isinstance(value, datetime.datetime | datetime.time) and value.utcoffset() is not None


def microseconds(values: Any) -> Any:
    """Return one time, or a NumPy array of them, as floats: NaN where one is missing."""
    if isinstance(values, np.ndarray) and values.dtype.kind == "O":
        return np.array([np.nan if value is None or value != value else microseconds(value) for value in values])
    if isinstance(values, np.ndarray | np.generic):
        if values.dtype.name.startswith("timedelta") and values.dtype.name.endswith(("M]", "Y]")):
            raise ValueError("Months and years have no fixed length. Give the duration in days.")
        zero: Any = np.datetime64(0, "us") if values.dtype.kind == "M" else np.timedelta64(0, "us")
        return (values - zero) / np.timedelta64(1, "us")
    if isinstance(values, datetime.time):
        zone = values.tzinfo if has_zone(values) else datetime.UTC
        return microseconds(datetime.datetime.combine(EPOCH, values, zone)) % DAY
    if isinstance(values, datetime.date):
        moment = values if isinstance(values, datetime.datetime) else datetime.datetime.combine(values, datetime.time())
        values = moment.replace(tzinfo=moment.tzinfo or datetime.UTC) - EPOCH
    if not isinstance(values, datetime.timedelta):
        raise ValueError(f"{values!r} is no date or time, as others in its column are.")
    return values / datetime.timedelta(microseconds=1)


def as_times(counts: np.ndarray, time: Time, zoned: bool = False) -> np.ndarray:
    """Return microseconds in NumPy's type for them. A time of day is the duration since midnight.

    That type has no zone, so ``zoned`` dates are Python's, in UTC, and None where there is no such date.
    """
    times = np.where(np.isfinite(counts), np.rint(counts), np.nan).astype("M8[us]" if time == "date" else "m8[us]")
    return np.vectorize(_in_utc, [object])(times.astype(object)) if zoned and time == "date" else times


def _in_utc(moment: Any) -> datetime.datetime | None:
    return moment.replace(tzinfo=datetime.UTC) if isinstance(moment, datetime.datetime) else None
