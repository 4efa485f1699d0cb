"""Learning the columns' scales from the ``scales`` setting, a frame's own types, and the training rows."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from gpukde.backends.protocol import Backend
from gpukde.columns import Given, as_levels, given_columns, in_order, is_numeric
from gpukde.factors import MOST_ORDINAL_LEVELS
from gpukde.frames import as_frame, column_names, refuse_period
from gpukde.geometry.domain import listed_settings
from gpukde.geometry.scale import KINDS, Scale
from gpukde.geometry.scales import Scales
from gpukde.inputs import check_same_rows, read_numbers, read_table
from gpukde.names import as_lists, by_label, describe_column, with_response
from gpukde.times import DAY, WORDS, microseconds, time_of

AMOUNT_OR_DATE = re.compile(r"\W*\d+[.,]\d+([eE][-+]?\d+)?\W*$|\d{4}-\d\d-\d\d")


def read_scales(X: Any, setting: Any, periods: Any, names: Sequence[str] | None) -> tuple[list[Scale], Any]:
    """Return a draft of each column's scale, and X as plain numbers. There are none if all are plain and linear.

    Only `completed` knows the levels of a numeric table, which may lie on a device or in chunks.
    """
    # Float64 would merge identifiers of over 53 bits.
    may_name = setting is not None and (as_frame(X) is not None or (type(X) is np.ndarray and X.dtype.kind in "iu"))
    if (is_numeric(X) and not may_name) or not (found := given_columns(X, "X")):
        if setting is None:
            return [], X
        scales, numbers = _asked(setting, _width(X, "X"), names), X
        drafts = [_of_numbers(scale or Scale(), describe_column(k, names)) for k, scale in enumerate(scales)]
    else:
        (columns, flat), asked = found, _asked(setting, len(found[0]), names)
        for k, (column, scale) in enumerate(zip(columns, asked, strict=True)):
            if not (column.factor or (scale and scale.is_factor)):
                refuse_period(column.example, describe_column(k, names))
        if not any(asked) and not any(column.factor or column.time for column in columns):
            return [], X
        pairs = [
            _of_column(c, scale, describe_column(k, names))
            for k, (c, scale) in enumerate(zip(columns, asked, strict=True))
        ]
        drafts, numbers = (
            [scale for scale, _ in pairs],
            pairs[0][1] if flat else np.stack([x for _, x in pairs], axis=1),
        )
    if all(scale.kind == "linear" and not scale.time for scale in drafts):
        return [], numbers
    periods = listed_settings(None, by_label(periods, names, "periods"), len(drafts))[1]
    return [replace(s, daily=s.time == "date" and _is_a_day(p)) for s, p in zip(drafts, periods, strict=True)], numbers


def completed(drafts: Sequence[Scale], every: Any, share: Any, low: np.ndarray, normalised: bool) -> Scales:
    """Return the scales of ``every``, `Rows` of plain numbers. ``share`` is a sample of those that have weight."""
    scales, xp = list(drafts), share.xp
    if open_ := [k for k, scale in enumerate(scales) if scale.is_factor and scale.levels is None]:
        for k, levels in zip(open_, every.reduce(_united, _distinct, open_), strict=True):
            whole = (levels == np.floor(levels)).all() and abs(levels).max() <= 2**53
            scales[k] = replace(scales[k], levels=levels.astype(np.int64) if whole else levels)
    for k, scale in enumerate(scales):
        scale.check_least(float(low[k]), "X")
        if scale.kind == "ordinal" and len(scale.levels) > MOST_ORDINAL_LEVELS:  # type: ignore[arg-type]
            raise ValueError(
                f"X has {len(scale.levels):,} levels in {scale.label}, and an ordinal factor takes at most "  # type: ignore[arg-type]
                f"{MOST_ORDINAL_LEVELS:,}. Give it as numbers, on a linear scale."
            )
        if scale.kind == "asinh" and len(sizes := xp.sort(abs((x := share.coordinates[:, k])[x != 0]))):
            scales[k] = replace(scale, divisor=float(sizes[len(sizes) // 2] / 2 + sizes[(len(sizes) - 1) // 2] / 2))
    return Scales(tuple(scales), normalised)


def _width(X: Any, name: str) -> int:
    if not hasattr(X, "shape") and (found := given_columns(X, name)):
        return len(found[0])
    shape = (X if hasattr(X, "shape") else read_numbers(X, name)).shape
    return shape[1] if len(shape) > 1 else 1


def _asked(setting: Any, d: int, names: Sequence[str] | None) -> list[Scale | None]:
    entries = as_lists(by_label(setting, names, "scales"))
    entries = [entries] * d if entries is None or isinstance(entries, str) else entries
    if not (isinstance(entries, list | tuple) and len(entries) == d):
        raise ValueError(f"scales must be one name, or list one for each of the {d} columns, got {setting!r}.")
    if wrong := [entry for entry in entries if not (entry is None or isinstance(entry, Scale) or entry in KINDS)]:
        raise ValueError(f"scales must be among {list(KINDS)}, got {wrong[0]!r}.")
    return [Scale(entry) if isinstance(entry, str) else entry for entry in entries]


def _of_numbers(scale: Scale, label: str) -> Scale:
    if scale.is_curved and scale.time in ("date", "clock"):
        raise ValueError(f"A {scale.kind} scale is for amounts, and {label} holds {WORDS[scale.time]}.")
    return replace(scale, label=scale.label or label, divisor=scale.unit if scale.is_curved else 1.0)


def _of_column(column: Given, asked: Scale | None, label: str) -> tuple[Scale, np.ndarray]:
    scale = asked or Scale(column.factor or "linear")
    if not scale.is_factor:
        if len(zones := column.zones() if column.time in ("date", "clock") else set()) > 1:
            raise ValueError(f"Some times in {label} have a zone, and others have none. Give them all their zone.")
        scale = replace(scale, time=column.time or scale.time, zoned=next(iter(zones), None))
        return _of_numbers(scale, label), column.numbers("X")
    (found, places), declared = column.distinct(), column.declared
    misread = [v for v in found[:1000] if isinstance(v, str) and AMOUNT_OR_DATE.match(v)]
    if asked is None and not column.is_categorical and 2 * len(misread) > len(found[:1000]):
        raise ValueError(
            f"X has text such as {misread[0]!r} in {label}. Convert it to numbers or dates, or if these are "
            "names, make it nominal in scales."
        )
    # An ordinal level that no row has still lies between its neighbours.
    if declared is not None and scale.kind == "nominal":
        declared = list(filter(set(found).__contains__, declared))
    scale = replace(scale, label=label, levels=as_levels(in_order(found) if declared is None else declared))
    return scale, scale.marks(found, places, "X")


def _is_a_day(period: Any) -> bool:
    return microseconds(period) == DAY if time_of(period) == "duration" else isinstance(period, Real) and period == 1


def _distinct(part: Any, columns: Sequence[int]) -> list[np.ndarray]:
    return [part.backend.to_host(part.xp.unique(part.coordinates[:, k])) for k in columns]


def _united(first: list[np.ndarray], second: list[np.ndarray]) -> list[np.ndarray]:
    return list(map(np.union1d, first, second))


def read_with_last(
    X: Any, y: Any, setting: Any, periods: Any, names: Sequence[str] | None, backend: Backend
) -> tuple[list[Scale], Any, list[str], list[Any]]:
    """Return `read_scales` of X with y as a last column, the names of them all, and their periods."""
    d = _width(X, "X")
    if (width := _width(y, "y")) != 1:
        raise ValueError(f"y must be one column, and it has {width}.")
    own = (column_names(y) or ["y"])[0]
    every = [*(names or [f"x{k}" for k in range(d)]), own + "_" * (own in (names or ()))]
    if isinstance(setting, Mapping) and own in setting and own in (names or ()):
        raise ValueError(
            f"scales names {own!r}, which is both a column of X and the response. Rename one, or give a list."
        )
    asked = as_lists(by_label(with_response(setting, every, "scales"), every, "scales"))
    asked = _asked([*asked, None] if isinstance(asked, list | tuple) and len(asked) == d else asked, d + 1, every)
    drafts, tables = [], []
    for table, name, scales, labels in ((X, "X", asked[:-1], names), (y, "y", asked[-1:], every[-1:])):
        found, numbers = read_scales(table, scales, periods if name == "X" else None, labels)
        drafts += found or [Scale(label=describe_column(k, labels)) for k in range(len(scales))]
        tables.append(read_table(numbers, name, backend, names=column_names(table)).array)
    check_same_rows("y", len(tables[1]), len(tables[0]))
    if drafts[-1].is_factor:
        raise ValueError("y must hold numbers or times. For the probabilities of levels, use KernelClassifier.")
    periods = listed_settings(None, by_label(periods, names, "periods"), d)[1]
    return drafts, backend.xp.concatenate(tables, axis=1), every, [*periods, None]


def on_sphere(drafts: list[Scale], X: Any, names: Sequence[str] | None) -> list[Scale]:
    """Return a draft for every column, having checked that the first two can be longitude and latitude."""
    drafts = drafts or [Scale(label=describe_column(k, names)) for k in range(_width(X, "X"))]
    if len(drafts) < 2 or any(scale.kind != "linear" or scale.time for scale in drafts[:2]):
        raise ValueError(
            "On a sphere, the first two columns of X are longitude and latitude: plain numbers, in degrees."
        )
    return drafts
