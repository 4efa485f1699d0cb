"""A table in text: its separator, its header, and the line that each row is on."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from gpukde.cli.names import found_count

# Commas come late, since they also stand in names and numbers.
SEPARATORS = "\t;|, "
HEADER_WITHIN_LINES = 200
NUMERIC = re.compile(r"\s*[+−-]?[.,]?\d")
csv.field_size_limit(2**21)


class Dialect(NamedTuple):
    """The rows start below line ``above``."""

    separator: str
    header: list[str]
    above: int


def lines_of(text: str) -> Iterator[str]:
    return (line[0] for line in re.finditer(r".*\n|.+", text))


def find_dialect(path: Path, text: str, wanted: Sequence[str]) -> Dialect:
    """Return the dialect of the line that names most of the wanted columns: of equals, the last above any data."""
    lines = list(islice(lines_of(text), HEADER_WITHIN_LINES))
    by_number, best, most, data_below = all(re.fullmatch(r"[\d.]+", name) for name in wanted), None, (-1, 0), False
    for above, line in enumerate(lines):
        present = [s for s in SEPARATORS[:-1] if s in re.sub(r'"[^"]*"', "", line)]
        for separator in [*present, "\t", " "] if line.strip(SEPARATORS + '\n"') else ():
            reader = _reader(iter([line.lstrip("# ") if separator == " " else line, *lines[above + 1 :]]), separator)
            cells = next(reader)
            numeric, found = [bool(NUMERIC.match(cell)) for cell in cells], found_count(wanted, cells)
            is_header = not all(numeric) or cells == [str(k) for k in range(len(cells))]
            if by_number and any(numeric) and line[0] != "#" and max(most[0], found * is_header) < len(wanted):
                separator = next(iter(present), " ")
                return Dialect(separator, [str(k + 1) for k in range(len(_cells(line, separator)))], above)
            # Where a name is mistyped, the message lists the line with most words.
            score = found, 0 if found == len(wanted) or separator == " " else numeric.count(False)
            if is_header and (score > most or (score == most and not data_below and best and best.above <= above)):
                best, most, data_below = Dialect(separator, cells, above + reader.line_num), score, False
        if best and best.above <= above and len(cells := _cells(line, best.separator)) >= len(best.header):
            data_below |= any(re.search(r"\d", cell) for cell in cells)
        if data_below and most[0] == len(wanted):
            break
    if best is None:
        raise ValueError(
            f"{path} has no header. Name its columns by number, as in -x 1." if text.strip() else f"{path} is empty."
        )
    return best


def numbered_rows(path: Path, text: str, dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line and then its cells. Refuse a row that does not fit, or that quotes have swallowed."""
    separator, width, line = dialect.separator, len(dialect.header), dialect.above + 1
    named = max((k for k, name in enumerate(dialect.header) if name.strip()), default=0) + 1
    reader = _reader(islice(lines_of(text), dialect.above, None), separator, strict=True)
    try:
        for cells in reader:
            if (len(cells) < named and "".join(cells).strip()) or "".join(cells[width:]).strip():
                raise ValueError(
                    f"{path}, line {line}: the table has {width} columns, and the row {separator.join(cells)[:60]!r} "
                    f"has {len(cells)}. Mend or remove it; a cell that holds {separator!r} needs quotes."
                )
            last = dialect.above + reader.line_num
            if last > line and sum(_is_row(part, dialect) for part in separator.join(cells).split("\n")) > 1:
                raise csv.Error(f"it takes in the rows down to line {last}")
            if len(cells) > 1 or named == 1:
                yield line, (cells + [""] * width)[:width]
            line = last + 1
    except csv.Error as failure:
        raise ValueError(f"{path}, line {line}: a quote is not closed ({failure}). Remove or double it.") from None


def _is_row(line: str, dialect: Dialect) -> bool:
    cells = line.split(dialect.separator)
    return len(cells) == len(dialect.header) and any(map(NUMERIC.match, cells))


def _cells(line: str, separator: str) -> list[str]:
    return next(_reader(iter([line]), separator), [])


def _reader(lines: Iterator[str], separator: str, strict: bool = False) -> "csv._reader":  # type: ignore[name-defined]
    lines = (line.replace("\t", " ").strip() for line in lines) if separator == " " else lines
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
