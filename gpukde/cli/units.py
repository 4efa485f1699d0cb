"""Values and lengths along a column as users type and read them: ``3d``, ``2024-01-31``, ``06:30``."""

import datetime
import math
import re
from collections.abc import Sequence

import numpy as np

from gpukde.cli.cells import Kind

MICROSECONDS = {"w": 6.048e11, "d": 8.64e10, "h": 3.6e9, "min": 6e7, "s": 1e6, "ms": 1e3}
DAY = MICROSECONDS["d"]
# What a density is per, and what a bandwidth matrix is in: the column's own unit, days or hours.
UNIT = {"number": 1.0, "date": DAY, "clock": MICROSECONDS["h"]}
UNIT_NAMES = {"date": "day", "clock": "hour"}
EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


def number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{text!r} is not a number")
    return value


def length(text: str, kind: Kind) -> float:
    parts = re.fullmatch(r"\s*([-+.\de]+)\s*([a-z]+)\s*", text)
    if kind == "number":
        if parts and parts[2] in MICROSECONDS:
            raise ValueError(f"{text!r} is a time, but the column holds plain numbers, not dates. Leave the unit out")
        return number(text)
    if not parts or parts[2] not in MICROSECONDS:
        raise ValueError(f"{text!r} needs a unit of time ({', '.join(MICROSECONDS)}), as in 3d or 90min")
    # 1.1 hours are a whole number of microseconds, which the product of two floats may miss.
    return round(number(parts[1]) * MICROSECONDS[parts[2]], 3)


def length_text(value: float, kind: Kind) -> str:
    if kind == "number":
        return f"{value:.9g}"
    unit = next((unit for unit in ("d", "h", "min", "s") if value >= MICROSECONDS[unit]), "ms")
    return f"{value / MICROSECONDS[unit]:.9g}{unit}"


def position(text: str, kind: Kind) -> float:
    if kind == "number":
        return number(text)
    text = text.strip()
    if kind == "clock":
        if not re.fullmatch(r"\d\d?:\d\d(:\d\d)?", text):
            raise ValueError(f"{text!r} is not a time like 06:30")
        return sum(int(part) * 60 ** (2 - k) * 1e6 for k, part in enumerate(text.split(":")))
    try:
        moment = datetime.datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a date like 2024-01-31 or 2024-01-31T06:30") from None
    return float((moment.replace(tzinfo=moment.tzinfo or datetime.UTC) - EPOCH) // datetime.timedelta(microseconds=1))


def as_times(values: np.ndarray, kind: Kind) -> np.ndarray:
    """Return a column's values in NumPy's type for them."""
    return values if kind == "number" else np.rint(values).astype("M8[us]" if kind == "date" else "m8[us]")


def volume(kinds: Sequence[Kind]) -> float:
    """Return what turns a density per microsecond into one per day or hour."""
    return math.prod(UNIT[kind] for kind in kinds)


def per_text(kinds: Sequence[Kind]) -> str:
    return " ".join(f"per {UNIT_NAMES[kind]}" for kind in kinds if kind != "number")
