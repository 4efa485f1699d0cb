"""The layout of a CSV or TSV file: its separator, its header, and the line that each row is on."""

import csv
import gzip
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

from gpukde.cli.names import found_count

# Commas come last, since they also stand in names and numbers.
SEPARATORS = "\t;|,"
HEADER_WITHIN_LINES = 200
LONGEST_CELL = 2**21
WORD = re.compile(r"\s*[^\s\d+.−-]")


@dataclass(frozen=True)
class Layout:
    """``header`` ends on line ``end``. ``plain_top`` is whether DuckDB would count those lines as we do."""

    path: Path
    separator: str
    header: list[str]
    end: int
    plain_top: bool

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row below the header with the line that it starts on. Refuse a row that does not fit."""
        width = len(self.header)
        named = max(k for k, name in enumerate(self.header) if name.strip()) + 1
        with open_text(self.path) as file:
            reader, line = _reader(islice(file, self.end, None), self.separator, strict=True), self.end + 1
            try:
                for cells in reader:
                    if (len(cells) < named and "".join(cells).strip()) or "".join(cells[width:]).strip():
                        raise ValueError(
                            f"{self.path}, line {line}: the header has {width} cells, and the row "
                            f"{self.separator.join(cells)[:60]!r} has {len(cells)}. Mend or remove it; a cell that "
                            f"holds {self.separator!r} needs quotes."
                        )
                    if len(cells) > 1 or width == 1 or named == 1:
                        yield line, (cells + [""] * width)[:width]
                    line = self.end + reader.line_num + 1
            except csv.Error as failure:
                raise ValueError(f"{self.path}, line {line}: a quote is not closed properly ({failure}).") from None

    def write_tidy(self, target: Path) -> None:
        """Write the rows alone as standard CSV, for a file that DuckDB's strict reader refuses or miscounts."""
        with target.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=self.separator, lineterminator="\n").writerows(cells for _, cells in self.rows())


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with (gzip.open if is_gzipped(path) else open)(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8' or as Parquet.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as failure:
        raise ValueError(f"{path} is not a whole gzip file: {failure}.") from None


def find_layout(path: Path, wanted: Sequence[str]) -> Layout:
    """Return the layout whose header holds most of the wanted columns; of several, the one with most words."""
    with open_text(path) as file:
        lines = list(islice(file, HEADER_WITHIN_LINES))
        mixed_ends = isinstance(file.newlines, tuple)
    filled = [number for number, line in enumerate(lines) if line.strip(SEPARATORS + ' \n"')]
    if not filled:
        raise ValueError(f"{path} is empty.")
    layouts = []
    for place, above in enumerate(filled):
        separator = _separator(lines[above], [lines[number] for number in filled[place + 1 : place + 4]])
        reader = _reader(iter(lines[above:]), separator)
        try:
            cells = next(reader)
        except csv.Error:
            continue
        if _word_count(cells) or cells == [str(k) for k in range(len(cells))]:
            plain = not (
                mixed_ends or reader.line_num > 1 or any('"' in line or line == "\n" for line in lines[:above])
            )
            layouts.append(Layout(path, separator, cells, above + reader.line_num, plain))
    if not layouts:
        raise ValueError(f"{path} has no header. Add a first line that names the columns.")
    return max(layouts, key=lambda layout: (found_count(wanted, layout.header), _word_count(layout.header)))


def _separator(line: str, following: Sequence[str]) -> str:
    """Return the separator that this line shares with the next. A lone column gets one that no number holds."""
    unquoted = re.sub(r'"[^"]*"', "", line)
    shared = (s for s in SEPARATORS if s in unquoted and (not following or any(s in other for other in following)))
    return next(shared, "\t")


def _word_count(cells: Sequence[str]) -> int:
    return sum(bool(WORD.match(cell)) for cell in cells)


def _reader(lines: Iterator[str], separator: str, strict: bool = False) -> "csv._reader":  # type: ignore[name-defined]
    csv.field_size_limit(LONGEST_CELL)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
