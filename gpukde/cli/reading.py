"""The named columns of a file as arrays, with nothing guessed that the file leaves open."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from gpukde.cli import cells, labels
from gpukde.cli.cells import Kind, Reading
from gpukde.cli.database import literal
from gpukde.cli.names import locate
from gpukde.cli.sources import Source, open_source

Role = Literal["x", "level", "y", "label", "weights", "groups", "by"]
"""An x column is read as a "level" if it is a factor of labels."""

LABELLED = ("level", "label", "groups", "by")
# Amounts with a unit or a currency, and dates in an unknown form, must not pass for names.
NUMBER_LIKE = re.compile(r"\W*\d|[a-z]{1,3}\W+\d+[.,]\d|(mon|tue|wed|thu|fri|sat|sun)\w*\W+(\w+\W+){2}\d")

EXAMPLE_CELLS = 2000
MOST_GAPS = 5
LAST_ROWS = 12
SUMMARY = re.compile(r"\b((sub)?tota+l[es]?|sum(m?[ae])?|somme|gesamt\w*|mean|average|median|min|max)(imum)?\b", re.I)


class Forms(NamedTuple):
    """What the user has said of how cells are written, and then what the training file has shown."""

    decimal: str | None = None
    date_format: str | None = None
    exact_labels: bool = False
    separator: str = ""
    shown_decimal: str | None = None
    shown_order: int | None = None


@dataclass(frozen=True, eq=False)
class Column:
    """``values`` are float64, NaN where missing. For labels they are positions in ``classes``.

    A column that is only passed on holds its cells as text, and has an ``sql_type``. ``scale`` is the library's.
    """

    name: str
    values: np.ndarray
    kind: Kind = "number"
    classes: Sequence[str] | None = None
    role: Role = "x"
    sql_type: str | None = None
    scale: str = "linear"

    @property
    def is_factor(self) -> bool:
        return self.scale in ("nominal", "ordinal")

    def take(self, rows: np.ndarray | slice) -> "Column":
        return replace(self, values=self.values[rows])


@dataclass
class _Wanted:
    """``examples`` are some of the column's cells that are not missing."""

    name: str
    position: int
    role: Role
    examples: list[str] = field(default_factory=list)
    may_be_text: bool = False

    @property
    def is_labelled(self) -> bool:
        return self.role in LABELLED or (self.may_be_text and _are_names(self.examples))

    @property
    def cell(self) -> str:
        return f"c{self.position}"


class Contents(NamedTuple):
    """``gaps`` says where the first rows that miss a value are."""

    columns: list[Column]
    others: list[Column]
    forms: Forms
    gaps: str


def read_columns(
    path: Path,
    names: Sequence[tuple[str, Role]],
    forms: Forms,
    whole: bool = False,
    levels: Mapping[str, bool] | None = None,
    with_others: bool = False,
) -> Contents:
    """Return the named columns without the empty rows; or the ``whole`` table, without those at the end.

    ``levels`` says of some x columns whether they hold labels. Of the others in a training file, their cells do.
    """
    with open_source(path, [name for name, _ in names]) as source:
        wanted = [_Wanted(*found, role) for name, role in names for found in locate(name, source.header, path)]
        said = {
            position: is_level
            for name, is_level in (levels or {}).items()
            for _, position in locate(name, source.header, path)
        }
        for w in (w for w in wanted if w.role == "x"):
            w.role, w.may_be_text = "level" if said.get(w.position) else "x", not whole and w.position not in said
        places = [(w.position, w.role if w.role in ("weights", "groups") else "") for w in wanted]
        if twice := [w.name for k, w in enumerate(wanted) if places[k] in places[:k]]:
            raise ValueError(f"The column {twice[0]!r} is named twice. Each of -x and -y needs a column of its own.")
        reader, others = _Reader(source, wanted, forms), []
        columns = reader.read()
        if not whole:
            _refuse_summaries(source, columns)
        rest = [k for k, name in enumerate(source.header) if name.strip() and (k, "") not in places]
        if rest and (whole or with_others):
            texts = zip(rest, source.select([f"coalesce(c{k}::VARCHAR, '')" for k in rest]), strict=True)
            others = [Column(source.header[k].strip(), text, sql_type=source.types[k]) for k, text in texts]
        gaps = ~complete_rows(columns)
        if source.separator and gaps.any():
            [filled] = source.select([f"trim(concat({', '.join(f'c{k}' for k in range(len(source.header)))})) != ''"])
            kept = np.logical_or.accumulate(filled[::-1])[::-1] if whole else filled
            columns, others = ([column.take(kept) for column in part] for part in (columns, others))
            gaps &= kept
        lines = [str(source.lines[row]) for row in np.flatnonzero(gaps)[: MOST_GAPS + 1]]
        listed = (
            f"{source.unit}{'s' * (len(lines) > 1)} {', '.join(lines[:MOST_GAPS])}{', ...' * (len(lines) > MOST_GAPS)}"
        )
        return Contents(columns, others, reader.forms, listed)


def at_nodes(axes: Sequence[Column]) -> list[Column]:
    """Return a grid's axes as columns with a row for each node, the last changing fastest."""
    nodes = np.meshgrid(*(axis.values for axis in axes), indexing="ij")
    return [replace(axis, values=values.ravel()) for axis, values in zip(axes, nodes, strict=True)]


def complete_rows(columns: Sequence[Column]) -> np.ndarray:
    return ~np.logical_or.reduce([np.isnan(column.values) for column in columns])


class _Reader:
    """Learns how cells are written from the first rows, and from a later cell if those rows do not tell."""

    def __init__(self, source: Source, wanted: list[_Wanted], forms: Forms) -> None:
        # A lone column shows no separator, and a file with another one may well have another decimal mark.
        separator = source.separator if len(source.header) > 1 else forms.separator or source.separator
        self.inherited = forms.shown_decimal if separator == forms.separator else None
        # Where semicolons separate cells, points usually separate thousands.
        self.usual = forms.decimal or self.inherited or ("," if separator == ";" or forms.shown_decimal == "," else ".")
        self.source, self.wanted, self.forms = source, wanted, forms._replace(separator=separator)
        texts = [
            w for w in wanted if w.role not in LABELLED and not cells.typed_reading(w.cell, source.types[w.position])
        ]
        if texts:
            limit = f"LIMIT {max(EXAMPLE_CELLS // len(texts), 50)}"
            for w, head in zip(
                texts, source.select([f"coalesce({w.cell}::VARCHAR, '')" for w in texts], limit), strict=True
            ):
                w.examples = [text for text in head if text.strip().lower() not in cells.MISSING]

    def read(self) -> list[Column]:
        readings = self._readings()
        while True:
            arrays = iter(self.source.select([reading.sql for ways in readings for reading in ways]))
            results = [[next(arrays) for _ in ways] for ways in readings]
            guessed = [(w, r[0]) for w, r in zip(self.wanted, results, strict=True) if w.may_be_text and w.is_labelled]
            if mistaken := [w for w, texts in guessed if not _are_names(texts.tolist())]:
                # Only the first rows held words.
                for w in mistaken:
                    w.may_be_text = False
                readings = self._readings()
                continue
            faults = [None if w.is_labelled else _first_fault(r) for w, r in zip(self.wanted, results, strict=True)]
            if not any(faults):
                return [self._column(*each) for each in zip(self.wanted, readings, results, strict=True)]
            row, way, k = min((*fault, k) for k, fault in enumerate(faults) if fault)
            text = self.source.cell(row, self.wanted[k].position)
            # A column that began with numbers holds numbers, and one whose first cells were empty is still open.
            self.wanted[k].may_be_text &= not self.wanted[k].examples
            unread = f"WHERE isinf({readings[k][way].sql}) LIMIT 1000"
            self.wanted[k].examples += list(self.source.select([f"{self.wanted[k].cell}::VARCHAR"], unread)[0])
            if (learnt := self._readings()) == readings:
                raise ValueError(self._unreadable(self.wanted[k], row, text, readings[k][way]))
            readings = learnt

    def _readings(self) -> list[list[Reading]]:
        """The first cell that is a number under one decimal mark only settles the mark."""
        marks = (cells.possible_marks(text) for w in self.wanted if not w.is_labelled for text in w.examples)
        mark = self.forms.decimal or next((found[0] for found in marks if len(found) == 1), self.inherited)
        self.forms = self.forms._replace(shown_decimal=mark)
        return [self._ways(wanted, mark) for wanted in self.wanted]

    def _ways(self, wanted: _Wanted, mark: str | None) -> list[Reading]:
        cell, sql_type = wanted.cell, self.source.types[wanted.position]
        if wanted.is_labelled:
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
                trial = f"SELECT isfinite({given.sql}) FROM (SELECT {literal(wanted.examples[0])} AS {wanted.cell})"
                if len(ways) > 1 or self.source.connection.sql(trial).fetchall()[0][0]:
                    return [given]
            if ways:
                return ways
        return [cells.number_reading(cell, mark, self.usual)]

    def _column(self, wanted: _Wanted, readings: list[Reading], results: list[np.ndarray]) -> Column:
        if wanted.is_labelled:
            return self._labels(wanted, results[0])
        ways = [way for way, values in enumerate(results) if len(results) == 1 or not np.isinf(values).any()]
        if len(results) > len(ways):
            self.forms = self.forms._replace(shown_order=ways[0])
        whole = [results[way] for way in ways if len(ways) == 1 or self.forms.shown_order in (None, way)]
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
                f"{classes[usual]!r}. Spell them alike, or pass --exact-labels if they are two "
                f"{'classes' if wanted.role == 'label' else 'names'}."
            )
        role, scale = ("x", "nominal") if wanted.role in ("x", "level") else (wanted.role, "linear")
        return Column(wanted.name, codes, classes=classes, role=role, scale=scale)  # type: ignore[arg-type]

    def _place(self, wanted: _Wanted, row: int) -> str:
        return f"{self.source.place(row)}, column {wanted.name!r}"

    def _unreadable(self, wanted: _Wanted, row: int, text: str, reading: Reading) -> str:
        start = f"{self._place(wanted, row)}: {text[:60]!r}"
        if reading.kind == "number" and len(cells.possible_marks(text)) == 2:
            return f"{start} may have a decimal mark or a thousands mark. Pass --decimal point or --decimal comma."
        if wanted.role == "x" and re.match(r"\s*\w+([-/. ])\w+,?\1\d", text) and text == wanted.examples[0]:
            return f"{start} is not {reading.expected}. If it is a date, give its form, as in --date-format %d/%m/%y."
        scale, is_first = f"--scale {wanted.name}=", wanted.role == "x" and wanted.examples[:1] == [text]
        hint = f" If the column holds names, pass {scale}nominal, or {scale}ordinal:LOW,HIGH." * is_first
        return f"{start} is not {reading.expected}. Correct or empty the cell, or remove the row.{hint}"


def _are_names(texts: Sequence[str]) -> bool:
    """Whether most of the distinct cells are words, and not numbers, times or truth values."""
    distinct = {text.strip().lower() for text in set(texts)}.difference(cells.MISSING)
    others = (NUMBER_LIKE.match(t) or t in ("true", "false") or cells.NAMED_DATE.match(t) for t in distinct)
    return 2 * sum(map(bool, others)) < len(distinct)


def _first_fault(results: Sequence[np.ndarray]) -> tuple[int, int] | None:
    """Return the row at which the longest-lasting reading fails, and that reading; None if one never does."""
    unread = [np.isinf(values) for values in results]
    if not all(rows.any() for rows in unread):
        return None
    return max((int(rows.argmax()), way) for way, rows in enumerate(unread))


def _refuse_summaries(source: Source, columns: Sequence[Column]) -> None:
    """Refuse a row near the end that calls itself a total or a mean, and holds that of the rows above."""
    count, numbers = len(columns[0].values), [c.values for c in columns if c.kind == "number" and c.classes is None]
    for row in range(max(count - LAST_ROWS, 2), count) if SUMMARY.search(source.ending) else ():
        line = source.ending.rstrip("\n").split("\n")[source.lines[row] - source.lines[-1] - 1 :][0]
        for values in numbers if SUMMARY.search(line) else ():
            if len(above := values[:row][~np.isnan(values[:row])]) and values[row]:
                figures = above.sum(), above.sum() / 2, above.mean(), np.median(above), above.min(), above.max()
                if np.isclose(figures, values[row], rtol=0.005, atol=0).any():
                    raise ValueError(f"{source.place(row)} is a row of totals, not an observation. Remove it.")
