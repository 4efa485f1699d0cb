"""A command's rows: the training file's by role, and those of ``--at`` in the same terms."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpukde.cli.names import listing, locate
from gpukde.cli.reading import Column, Forms, Role, complete_rows, read_columns

KIND_NAMES = {"number": "numbers", "date": "dates", "clock": "times of day"}
SINGLE: tuple[Role, ...] = ("weights", "groups", "by")


class Data(NamedTuple):
    """The complete rows, how their cells were written, and a word on the other rows.

    ``table`` has every row and column, if they were asked for. ``rows`` are the places of the complete ones in it.
    """

    columns: list[Column]
    forms: Forms
    left_out: str
    table: list[Column]
    rows: np.ndarray

    def of(self, *roles: Role) -> list[Column]:
        return [column for column in self.columns if column.role in roles]

    def one(self, role: Role) -> Column | None:
        return next(iter(self.of(role)), None)

    def parts(self) -> Iterator[tuple[int | None, "Data"]]:
        """Yield the number of each label of the ``by`` column with its rows; or None, with all."""
        if (by := self.one("by")) is None:
            yield None, self
            return
        order = np.argsort(by.values, kind="stable")
        for number, rows in enumerate(np.split(order, np.flatnonzero(np.diff(by.values[order])) + 1)):
            yield number, self._replace(columns=[column.take(rows) for column in self.columns], rows=self.rows[rows])


def read_training_rows(
    path: Path,
    names: Sequence[tuple[str, Role]],
    forms: Forms,
    scales: Mapping[str, tuple[str, list[str]]],
    with_others: bool = False,
) -> Data:
    levels = {name: kind == "nominal" or bool(listed) for name, (kind, listed) in scales.items()}
    columns, others, forms, gaps = read_columns(path, names, forms, levels=levels, with_others=with_others)
    complete, table = complete_rows(columns), [*(c for c in columns if c.role not in ("weights", "groups")), *others]
    if not len(complete):
        raise ValueError(f"{path} has no rows below its header.")
    if not complete.any():
        empty = [f"Column {column.name!r} is empty." for column in columns if np.isnan(column.values).all()]
        raise ValueError(" ".join([f"{path} has no row with a value in every used column.", *empty[:1]]))
    if left_out := len(complete) - int(np.count_nonzero(complete)):
        columns = [_with_present_labels(column.take(complete)) for column in columns]
    for role in SINGLE:
        if (count := sum(column.role == role for column in columns)) > 1:
            raise ValueError(f"--{role} takes one column, not {count}.")
    return Data(
        _scaled(columns, scales, path),
        forms,
        f", {left_out:,} left out for a missing value ({gaps})" if left_out else "",
        table if with_others else [],
        np.flatnonzero(complete),
    )


def read_like(path: Path, fitted: Sequence[Column], forms: Forms, source: Path) -> tuple[list[Column], list[Column]]:
    """Return a file's columns that have the names of these from ``source``, and then its others."""
    names: list[tuple[str, Role]] = [(column.name, "x" if column.classes is None else "level") for column in fitted]
    columns, others, *_ = read_columns(path, names, forms, whole=True)
    for k, (found, known) in enumerate(zip(columns, fitted, strict=True)):
        if found.kind != known.kind and not np.isnan(found.values).all():
            raise ValueError(
                f"Column {found.name!r} holds {KIND_NAMES[known.kind]} in {source} but {KIND_NAMES[found.kind]} "
                f"in {path}."
            )
        found = (
            found
            if known.classes is None
            else _relabelled(found, known.classes, f"{path} has", f"which {source} lacks")
        )
        columns[k] = replace(known, name=found.name, values=found.values)
    return columns, others


def _scaled(columns: list[Column], scales: Mapping[str, tuple[str, list[str]]], path: Path) -> list[Column]:
    open_ = [k for k, column in enumerate(columns) if column.role in ("x", "y")]
    for name, (kind, listed) in scales.items():
        try:
            places = [open_[k] for _, k in locate(name, [columns[k].name for k in open_], path)]
        except ValueError:
            raise ValueError(f"--scale names {name!r}, which is not one of the x columns.") from None
        for k in places:
            column = (
                _relabelled(columns[k], listed, f"{path} has", "which --scale does not list") if listed else columns[k]
            )
            columns[k] = replace(column, scale=kind)
    return columns


def _relabelled(column: Column, classes: Sequence[str], start: str, end: str) -> Column:
    numbers, own = {label: k for k, label in enumerate(classes)}, column.classes or []
    if unknown := [label for label in own if label not in numbers]:
        raise ValueError(f"{start} {unknown[0]!r} in column {column.name!r}, {end}. The levels are {listing(classes)}.")
    table = np.array([*map(numbers.__getitem__, own), np.nan])
    return replace(column, values=table[np.nan_to_num(column.values, nan=-1).astype(np.int64)], classes=classes)


def _with_present_labels(column: Column) -> Column:
    if column.classes is None:
        return column
    present, values = np.unique(column.values, return_inverse=True)
    return replace(column, values=values.astype(np.float64), classes=[column.classes[int(k)] for k in present])
