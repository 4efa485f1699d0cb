"""Values and lengths along a column as users type and read them: ``3d``, ``2024-01-31``, ``06:30``."""

import datetime
import math
import re

from gpukde.cli.cells import Kind
from gpukde.times import DAY, HOUR, microseconds

MICROSECONDS = {"w": 7 * DAY, "d": DAY, "h": HOUR, "min": 6e7, "s": 1e6, "ms": 1e3}
KILOMETRES = {"km": 1.0, "m": 1e-3, "mi": 1.609344}
WITH_UNIT = re.compile(r"\s*([-+.\de]+)\s*([a-z]+)\s*")


def number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{text!r} is not a number")
    return value


def in_km(text: str) -> str:
    parts = WITH_UNIT.fullmatch(text)
    return repr(number(parts[1]) * KILOMETRES[parts[2]]) if parts and parts[2] in KILOMETRES else text


def length(text: str, kind: Kind) -> float | datetime.timedelta:
    parts = WITH_UNIT.fullmatch(text)
    if kind == "number":
        if parts and parts[2] in KILOMETRES:
            raise ValueError(
                f"{text!r} is a distance. For longitude and latitude add --metric sphere, or drop the unit"
            )
        if parts and parts[2] in MICROSECONDS:
            raise ValueError(f"{text!r} is a time, but the column holds plain numbers, not dates. Leave the unit out")
        return number(text)
    if not parts or parts[2] not in MICROSECONDS:
        raise ValueError(f"{text!r} needs a unit of time ({', '.join(MICROSECONDS)}), as in 3d or 90min")
    if abs(count := number(parts[1]) * MICROSECONDS[parts[2]]) > microseconds(datetime.timedelta.max):
        raise ValueError(f"{text!r} is too long a time")
    return datetime.timedelta(microseconds=count)


def length_text(value: float, microseconds_each: float) -> str:
    if microseconds_each == 1:
        return f"{value:.9g}"
    value *= microseconds_each
    unit = next((unit for unit in ("d", "h", "min", "s") if value >= MICROSECONDS[unit]), "ms")
    return f"{value / MICROSECONDS[unit]:.9g}{unit}"


def position(text: str, kind: Kind) -> float:
    if kind == "number":
        return number(text)
    text = text.strip()
    if kind == "clock":
        if not re.fullmatch(r"\d\d?(:[0-5]\d){1,2}", text):
            raise ValueError(f"{text!r} is not a time of day like 06:30")
        return sum(int(part) * 60 ** (2 - k) * 1e6 for k, part in enumerate(text.split(":")))
    try:
        moment = datetime.datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a date like 2024-01-31 or 2024-01-31T06:30") from None
    return microseconds(moment)
