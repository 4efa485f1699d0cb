"""The named columns of a file as arrays, with nothing guessed that the file leaves open."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from gpukde.cli import cells, labels
from gpukde.cli.cells import Kind, Reading
from gpukde.cli.names import locate
from gpukde.cli.sources import Source, open_source

Role = Literal["x", "y", "label", "weights"]

EXAMPLE_CELLS = 2000


class Forms(NamedTuple):
    """What the user has said of how cells are written."""

    decimal: str | None = None
    date_format: str | None = None
    exact_labels: bool = False


@dataclass(frozen=True, eq=False)
class Column:
    """``values`` are float64, NaN where missing. For labels they are positions in ``classes``."""

    name: str
    values: np.ndarray
    kind: Kind = "number"
    classes: Sequence[str] | None = None
    role: Role = "x"

    @cached_property
    def total(self) -> float:
        """NaN if a value is missing, which spares a whole column further passes."""
        with np.errstate(over="ignore", invalid="ignore"):
            return float(self.values.sum())

    def take(self, rows: np.ndarray | slice) -> "Column":
        return replace(self, values=self.values[rows])


@dataclass
class _Wanted:
    """``examples`` are some of the column's cells that are not missing."""

    name: str
    position: int
    role: Role
    examples: list[str] = field(default_factory=list)

    @property
    def cell(self) -> str:
        return f"c{self.position}"


def read_columns(
    path: Path, names: Sequence[tuple[str, Role]], forms: Forms, keep_places: bool = False
) -> list[Column]:
    """Return the named columns. Wholly empty rows are dropped; with ``keep_places``, only those at the end."""
    with open_source(path, [name for name, _ in names]) as source:
        wanted = [_Wanted(*found, role) for name, role in names for found in locate(name, source.header, path)]
        _refuse_repeats(wanted)
        columns = _Reader(source, wanted, forms).read()
        if np.isnan(columns[0].total) and _all_missing(columns).any():
            empty = source.empty_rows()
            if empty is not None:
                kept = np.logical_or.accumulate(~empty[::-1])[::-1] if keep_places else ~empty
                columns = [column.take(kept) for column in columns]
        if any(map(_ends_in_its_sum, columns)) and (place := source.totals_row()):
            raise ValueError(f"{place} is a row of totals, not an observation. Remove it.")
        return columns


def _all_missing(columns: Sequence[Column]) -> np.ndarray:
    return np.logical_and.reduce([np.isnan(column.values) for column in columns])


def complete_rows(columns: Sequence[Column]) -> np.ndarray:
    complete = np.ones(len(columns[0].values), dtype=bool)
    for column in columns:
        if np.isnan(column.total):
            complete &= ~np.isnan(column.values)
    return complete


class _Reader:
    """Learns how cells are written from the first rows, and from a later cell if those rows do not tell."""

    def __init__(self, source: Source, wanted: list[_Wanted], forms: Forms) -> None:
        self.source, self.wanted, self.forms = source, wanted, forms
        texts = [w for w in wanted if w.role != "label" and source.types[w.position] == "VARCHAR"]
        if texts:
            limit = f"LIMIT {max(EXAMPLE_CELLS // len(texts), 50)}"
            for w, head in zip(texts, source.select([f"coalesce({w.cell}, '')" for w in texts], limit), strict=True):
                w.examples = [text for text in head if not cells.is_missing(text)]

    def read(self) -> list[Column]:
        readings = self._readings()
        while True:
            arrays = iter(self.source.select([reading.sql for ways in readings for reading in ways]))
            results = [[next(arrays) for _ in ways] for ways in readings]
            faults = [None if w.role == "label" else _first_fault(r) for w, r in zip(self.wanted, results, strict=True)]
            if not any(faults):
                return [self._column(*each) for each in zip(self.wanted, readings, results, strict=True)]
            row, way, k = min((*fault, k) for k, fault in enumerate(faults) if fault)
            text = self.source.cell(row, self.wanted[k].position)
            self.wanted[k].examples += [text, *self._unread(self.wanted[k], readings[k][way])]
            if (learnt := self._readings()) == readings:
                raise ValueError(self._unreadable(self.wanted[k], row, text, readings[k][way]))
            readings = learnt

    def _unread(self, wanted: _Wanted, reading: Reading) -> list[str]:
        """Return cells that might settle a decimal mark which is still open."""
        if self._mark() or reading.kind != "number":
            return []
        return list(self.source.select([f"{wanted.cell}::VARCHAR"], f"WHERE isinf({reading.sql}) LIMIT 1000")[0])

    def _mark(self) -> str | None:
        return self.forms.decimal or cells.decimal_mark(text for w in self.wanted for text in w.examples)

    def _readings(self) -> list[list[Reading]]:
        mark = self._mark()
        return [self._ways(wanted, mark) for wanted in self.wanted]

    def _ways(self, wanted: _Wanted, mark: str | None) -> list[Reading]:
        cell, sql_type = wanted.cell, self.source.types[wanted.position]
        if wanted.role == "label":
            return [Reading("number", f"coalesce({cell}::VARCHAR, '')", "a label")]
        if typed := cells.typed_reading(cell, sql_type):
            if typed.kind != "number" and wanted.role != "x":
                raise ValueError(f"{self.source.path}: column {wanted.name!r} holds times, which serve as -x only.")
            return [typed]
        cell += "" if sql_type == "VARCHAR" else "::VARCHAR"
        if wanted.examples and (truth := cells.truth_reading(cell, wanted.examples[0])):
            return [truth]
        if wanted.role == "x" and wanted.examples:
            ways = cells.time_readings(cell, wanted.examples[0])
            if self.forms.date_format:
                given = cells.format_reading(cell, self.forms.date_format)
                if len(ways) > 1 or self._reads_example(given, wanted):
                    return [given]
            if ways:
                return ways
        # Where semicolons separate cells, points usually separate thousands.
        usual = self.forms.decimal or ("," if self.source.separator == ";" else ".")
        return [cells.number_reading(cell, mark, usual)]

    def _reads_example(self, reading: Reading, wanted: _Wanted) -> bool:
        query = f"SELECT isfinite({reading.sql}) FROM (SELECT ? AS {wanted.cell})"
        return self.source.connection.execute(query, [wanted.examples[0]]).fetchall()[0][0]

    def _column(self, wanted: _Wanted, readings: list[Reading], results: list[np.ndarray]) -> Column:
        if wanted.role == "label":
            return self._labels(wanted, results[0])
        whole = [values for values in results if len(results) == 1 or not np.isinf(values).any()]
        if len(whole) > 1 and len(differing := np.flatnonzero(abs(whole[0] - whole[1]) > 0)):
            text = self.source.cell(differing[0], wanted.position)
            dash = "-" if "-" in text[:3] else "/"
            raise ValueError(
                f"{self._place(wanted, differing[0])}: {text!r} may have the day or the month first. Say which, as in "
                f"--date-format %d{dash}%m{dash}%Y or %m{dash}%d{dash}%Y."
            )
        if wanted.role == "weights" and len(negative := np.flatnonzero(whole[0] < 0)):
            raise ValueError(f"{self._place(wanted, negative[0])}: a weight is negative. Weights must be zero or more.")
        return Column(wanted.name, whole[0], readings[0].kind, role=wanted.role)

    def _labels(self, wanted: _Wanted, texts: np.ndarray) -> Column:
        classes, codes = labels.encode(texts.tolist(), self.forms.exact_labels)
        if not self.forms.exact_labels and (pair := labels.lookalikes(classes)):
            rare, usual = sorted(pair, key=lambda k: np.count_nonzero(codes == k))
            raise ValueError(
                f"{self._place(wanted, int(np.argmax(codes == rare)))}: the label {classes[rare]!r} looks like "
                f"{classes[usual]!r}. Spell them alike, or pass --exact-labels if they are two classes."
            )
        return Column(wanted.name, codes, classes=classes, role="label")

    def _place(self, wanted: _Wanted, row: int) -> str:
        return f"{self.source.place(row, wanted.position)}, column {wanted.name!r}"

    def _unreadable(self, wanted: _Wanted, row: int, text: str, reading: Reading) -> str:
        start = f"{self._place(wanted, row)}: {text[:60]!r}"
        if reading.kind == "number" and len(cells.possible_marks(text)) == 2:
            return f"{start} may have a decimal mark or a thousands mark. Pass --decimal point or --decimal comma."
        if wanted.role == "x" and re.match(r"\s*\w+([-/. ])\w+,?\1\d", text) and text == wanted.examples[0]:
            return f"{start} is not {reading.expected}. If it is a date, give its form, as in --date-format %d/%m/%y."
        return f"{start} is not {reading.expected}. Correct or empty the cell, or remove the row."


def _first_fault(results: Sequence[np.ndarray]) -> tuple[int, int] | None:
    """Return the row at which the longest-lasting reading fails, and that reading; None if one never does."""
    unread = [np.isinf(values) for values in results]
    if not all(rows.any() for rows in unread):
        return None
    return max((int(rows.argmax()), way) for way, rows in enumerate(unread))


def _refuse_repeats(wanted: Sequence[_Wanted]) -> None:
    seen = set()
    for w in wanted:
        if (w.position, w.role == "weights") in seen:
            raise ValueError(f"The column {w.name!r} is named twice. Each of -x and -y needs a column of its own.")
        seen.add((w.position, w.role == "weights"))


def _ends_in_its_sum(column: Column) -> bool:
    values = column.values
    if column.kind != "number" or column.classes is not None or len(values) < 3 or not abs(values[-1]) > 0:
        return False
    total = np.nansum(values) if np.isnan(column.total) else column.total
    return math.isclose(total / 2, values[-1], rel_tol=0.005)
