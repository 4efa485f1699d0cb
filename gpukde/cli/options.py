"""The options' texts as an estimator's parameters, and the chosen bandwidth as a text to pass back."""

import datetime
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

import gpukde
from gpukde.cli import units
from gpukde.cli.reading import Column
from gpukde.fitting.axes import scales_of
from gpukde.geometry.scale import KINDS, Scale

Item = TypeVar("Item")
Axis = int | tuple[float, float, int] | None

EXTRAS = ("log", "cdf", "std", "gradient", "band", "simultaneous", "intensity")
NONE = ("", "none")
SEMI_METRICS = {"l2": ("L2", 0), "derivative": ("Derivative", 2), "pca": ("PCA", 1), "pls": ("PLS", 1)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def estimator_class(command: str, given: dict[str, Any]) -> Any:
    """Return the class for this command and these parameters, having refused those that it has no use for."""
    if command == "conditional":
        if "quantile" in given and (extra := next((name for name in EXTRAS if name in given), None)):
            raise ValueError(f"{flag(extra)} has no meaning with --quantile. Leave one of them out.")
        return gpukde.ConditionalDensity
    reason = next((name for name in ("n_neighbors", "quantile") if name in given), None)
    chosen = getattr(
        gpukde,
        {
            ("density", None): "KernelDensity",
            ("regress", None): "KernelRegression",
            ("regress", "quantile"): "KernelQuantileRegression",
            ("regress", "n_neighbors"): "KNeighborsRegressor",
            ("classify", None): "KernelClassifier",
            ("classify", "n_neighbors"): "KNeighborsClassifier",
        }[command, reason],
    )
    accepted = {*inspect.signature(chosen).parameters, *(() if reason else EXTRAS)}
    if unused := [name for name in given if name not in accepted]:
        raise ValueError(f"{flag(unused[0])} has no meaning with {flag(str(reason))}. Leave one of them out.")
    return chosen


def parameters(given: dict[str, Any], x: Sequence[Column], last: Sequence[Column]) -> dict[str, Any]:
    """Return the parameters that the options stand for. Those that are not texts to parse pass through.

    ``last`` is a response that has a bandwidth and a scale too.
    """
    parsers: dict[str, Callable[[str], Any]] = {
        "bandwidth": lambda text: _bandwidth(_in_km(text, len(x)) if on_sphere(given) else text, [*x, *last]),
        "bounds": lambda text: _each(text, x, _bound, broadcast=False),
        "periods": lambda text: _each(text, x, _period, broadcast=False),
        "metric": _metric,
        "quantile": _quantiles,
        "loss": _matrix,
        "n_neighbors": _count_or_cv,
    }
    parsed = dict(given)
    for name in given.keys() & parsers.keys():
        with _reading(name, given[name]):
            parsed[name] = parsers[name](given[name])
    if any(column.scale != "linear" or column.kind != "number" for column in (*x, *last)):
        parsed["scales"] = [_scale(column) for column in (*x, *last)]
    return parsed


def on_sphere(given: dict[str, Any]) -> bool:
    return given.get("metric") == "sphere"


def masses(text: str) -> list[float]:
    with _reading("region", text):
        found = _quantiles(text)
        if not all(0 < mass < 1 for mass in found):
            raise ValueError("each mass must lie between 0 and 1, as in 0.5,0.95")
        return found


def asked_scales(texts: Sequence[str]) -> dict[str, tuple[str, list[str]]]:
    """Return each named column's scale, and any levels that it lists."""
    asked = {}
    for text in texts:
        with _reading("scale", text):
            if not (parts := re.fullmatch(f"(.+)=({'|'.join(KINDS)})((?<=ordinal):.+)?", text)):
                raise ValueError(f"write COLUMN=SCALE, with one of {', '.join(KINDS)}")
            asked[parts[1]] = parts[2], [level.strip() for level in (parts[3] or ":")[1:].split(",") if level]
    return asked


def _scale(column: Column) -> Scale:
    """The library gets labels as their numbers, and times as microseconds."""
    time = None if column.kind == "number" or column.is_factor else column.kind
    levels = None if column.classes is None else np.arange(len(column.classes))
    return Scale(column.scale, time, f"column {column.name!r}", levels, tick=1.0)


def along_axes(x: Sequence[Column], periods: Sequence[Any]) -> list[Column]:
    """Return the columns as a grid has them: dates that repeat each day are times of day."""
    daily = [k for k, period in enumerate(periods) if period == datetime.timedelta(days=1)]
    return [replace(column, kind="clock") if k in daily else column for k, column in enumerate(x)]


def grid_axes(text: str, x: Sequence[Column]) -> list[Axis]:
    """Return for each column a node count; the first node, the last node and a count; or None for a factor."""
    with _reading("grid", text):
        return _each(text, x, _axis)


def chosen_text(model: Any) -> tuple[str, str]:
    """Return the option that sets how far the model smooths, and the text that gives the same fit again."""
    if hasattr(model, "n_neighbors_"):
        return "n-neighbors", str(model.n_neighbors_)
    if isinstance(model.bandwidth_, gpukde.Nearest):
        return "bandwidth", f"nearest:{model.bandwidth_.k}"
    bandwidth = np.asarray(model.bandwidth_)
    if bandwidth.ndim == 2:
        return "bandwidth", "/".join(",".join(f"{v:.12g}" for v in row) for row in bandwidth)
    scales = scales_of(model.model_)
    texts = [units.length_text(h, scale.width_unit) for h, scale in zip(bandwidth.flat, scales.columns, strict=False)]
    return "bandwidth", ",".join([f"{texts[0]}km", *texts[2:]] if scales.sphere else texts)


@contextmanager
def _reading(name: str, text: str) -> Iterator[None]:
    try:
        yield
    except ValueError as mistake:
        raise ValueError(f"{flag(name)} {text}: {str(mistake).rstrip('.')}.") from None


def _each(text: str, x: Sequence[Column], parse: Callable[[str, Column], Item], broadcast: bool = True) -> list[Item]:
    parts = text.split(",")
    if len(parts) == 1 and broadcast:
        parts *= len(x)
    if len(parts) != len(x):
        # A comma in the wrong place makes too many entries, never too few.
        if len(parts) > len(x):
            hint = "Write each as LOW..HIGH" if parse is _bound else "Write decimals with a point"
        else:
            hint = "" if broadcast else "Write none for a column without one"
        raise ValueError(f"give one entry for each of the {len(x)} x column(s), not {len(parts)}. {hint}".strip())
    parsed = []
    for part, column in zip(parts, x, strict=True):
        try:
            parsed.append(parse(part.strip(), column))
        except ValueError as mistake:
            raise ValueError(f"for column {column.name!r}, {mistake}") from None
    return parsed


def _in_km(text: str, columns: int) -> str:
    """On a sphere one length serves longitude and latitude."""
    parts = text.split(",")
    parts = parts[:1] * (len(parts) == columns - 1 and text[:1] in "0123456789.") + parts
    return ",".join([*map(units.in_km, parts[:2]), *parts[2:]])


def _bandwidth(text: str, x: Sequence[Column]) -> Any:
    if text.startswith("nearest:"):
        return gpukde.Nearest(_count_or_cv(text.removeprefix("nearest:")))
    if re.fullmatch(r"[A-Za-z_]+", text):
        return text
    if "/" in text:
        if (matrix := _matrix(text)).shape != (len(x), len(x)):
            raise ValueError(f"a matrix needs {len(x)} rows of {len(x)} numbers")
        return matrix
    widths = _each(text, x, lambda part, column: units.length(part, "number" if column.is_factor else column.kind))
    if any(width <= 0 * width for width, column in zip(widths, x, strict=True) if not column.is_factor):  # type: ignore[operator]
        raise ValueError("a bandwidth must be positive")
    return widths if "," in text else widths[0]


def _matrix(text: str) -> np.ndarray:
    rows = [[units.number(cell) for cell in row.split(",")] for row in text.split("/")]
    if any(len(row) != len(rows) for row in rows):
        raise ValueError("a matrix must be square, with commas within a row and / between rows")
    return np.array(rows)


def _range(text: str, column: Column) -> tuple[float | None, float | None]:
    if text.count("..") != 1 or "..." in text:
        raise ValueError(f"{text!r} is not of the form LOW..HIGH")
    low, high = (None if end in NONE else units.position(end, column.kind) for end in text.split(".."))
    if low is not None and high is not None and low >= high:
        raise ValueError(f"{text!r} must run from low to high")
    return low, high


def _bound(text: str, column: Column) -> tuple[float | None, float | None]:
    low, high = (None, None) if text.lower() in NONE else _range(text, column)
    # The library would report a time as a count of microseconds.
    if column.kind != "number" and (
        (low is not None and column.values.min() < low) or (high is not None and column.values.max() > high)
    ):
        raise ValueError("some rows lie outside the bounds. Widen them, or remove those rows")
    return low, high


def _period(text: str, column: Column) -> Any:
    return None if text.lower() in NONE else units.length(text, column.kind)


def _axis(text: str, column: Column) -> Axis:
    if column.is_factor:
        return None
    span, _, count = text.rpartition(":")
    low, high = _range(span, column) if span else (0.0, 0.0)
    if not count.isdecimal() or int(count) < 2 or low is None or high is None:
        raise ValueError(f"{text!r} is not N or LOW..HIGH:N, with N at least 2")
    return (low, high, int(count)) if span else int(count)


def _count_or_cv(text: str) -> int | str:
    if text != "cv" and not text.isdecimal():
        raise ValueError(f"{text!r} is neither a whole number nor cv")
    return text if text == "cv" else int(text)


def _quantiles(text: str) -> list[float]:
    levels = [units.number(part) for part in text.split(",")]
    if levels[0] == 0 and max(levels) > 1:
        raise ValueError("write decimals with a point, as in 0.5")
    return levels


def _metric(text: str) -> Any:
    name, *numbers = text.lower().split(":")
    if name == "minkowski" and len(numbers) == 1:
        return gpukde.Minkowski(units.number(numbers[0]))
    if name in SEMI_METRICS and len(numbers) <= SEMI_METRICS[name][1] and all(map(str.isdecimal, numbers)):
        return getattr(gpukde.curves, SEMI_METRICS[name][0])(*map(int, numbers))
    if text == "sphere":
        return gpukde.Sphere()
    if text == "haversine":
        raise ValueError("use sphere, with longitude as the first -x column and latitude as the second")
    if text not in ("euclidean", "manhattan", "chebyshev"):
        raise ValueError(
            "use euclidean, manhattan, chebyshev, minkowski:P, sphere, l2, derivative:ORDER[:KNOTS], pca:N or pls:N"
        )
    return text
