"""A file as a DuckDB view, ``cells``, with columns ``c0``, ``c1`` and so on."""

import csv
import gzip
import io
import math
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import charset_normalizer
import duckdb
import numpy as np
from python_calamine import CalamineError, CalamineWorkbook

from gpukde.cli.database import Connection, database, literal, local_file
from gpukde.cli.delimited import HEADER_WITHIN_LINES, find_dialect, numbered_rows
from gpukde.cli.names import found_count

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
OTHER_FORMATS = (".npz", ".zip", ".bz2", ".xz", ".zst", ".json", ".feather", ".h5")


class Source:
    """``header`` holds the columns' names, and ``types`` their SQL types. Row k is a user's ``unit`` ``lines[k]``."""

    separator, unit, ending = "", "row", ""
    lines: Sequence[int] = range(1, 2**62)

    def __init__(self, path: Path, connection: Connection, table: str, header: Sequence[str] | None = None) -> None:
        self.path, self.connection = path, connection
        relation = connection.sql(f"FROM {table}")
        self.header, self.types = list(header or relation.columns), [str(kind) for kind in relation.types]
        self._show(table)

    def select(self, expressions: Sequence[str], clause: str = "") -> list[np.ndarray]:
        """Return each expression's value in each row, in the file's order."""
        listed = ", ".join(f"{expression} AS v{k}" for k, expression in enumerate(expressions))
        return list(self.connection.sql(f"SELECT {listed} FROM cells {clause}").fetchnumpy().values())

    def cell(self, row: int, column: int) -> str:
        return str(self.select([f"c{column}::VARCHAR"], f"LIMIT 1 OFFSET {row}")[0][0])

    def place(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.lines[row]}"

    def _show(self, table: str) -> None:
        columns = ", ".join(f"c{k}" for k in range(len(self.header)))
        self.connection.execute(f"CREATE OR REPLACE VIEW cells AS FROM {table} AS t({columns})")


class TextSource(Source):
    """Every cell is read as text. DuckDB reads a file with one row on each line; any other is tidied for it first."""

    unit = "line"

    def __init__(self, path: Path, connection: Connection, wanted: Sequence[str], scratch: Path) -> None:
        text, file = _workbook_text(path, wanted) if path.suffix.lower() in WORKBOOKS else _text(path)
        self.text, self.dialect, self.tidy = text, find_dialect(path, text, wanted), scratch / "tidy.csv"
        self.separator, self.ending = self.dialect.separator, text[-4000:]
        if file is None:
            (file := scratch / "text.csv").write_text(text, encoding="utf-8", newline="")
        last = text.count("\n") + 1 - (len(self.ending) - len(self.ending.rstrip("\n")))
        self.lines = range(self.dialect.above + 1, last + 1)
        super().__init__(path, connection, self._table(file, self.dialect.above), self.dialect.header)

    def select(self, expressions: Sequence[str], clause: str = "") -> list[np.ndarray]:
        if not self.tidy.exists():
            with suppress(duckdb.InvalidInputException):
                found = super().select(expressions, clause)
                if clause or len(found[0]) == len(self.lines):
                    return found
            self.lines = []
            with self.tidy.open("w", encoding="utf-8", newline="") as file:
                writer = csv.writer(file, delimiter=self.separator, lineterminator="\n")
                for line, cells in numbered_rows(self.path, self.text, self.dialect):
                    self.lines.append(line)
                    writer.writerow(cells)
            self._show(self._table(self.tidy, 0))
        return super().select(expressions, clause)

    def _table(self, path: Path, skipped: int) -> str:
        columns = ", ".join(f"c{k}: 'VARCHAR'" for k in range(len(self.dialect.header)))
        return (
            f"read_csv({local_file(path, self.tidy.parent)}, columns = {{{columns}}}, skip = {skipped}, "
            f"delim = {literal(self.separator)}, compression = 'none', quote = '\"', escape = '\"', header = false, "
            "auto_detect = false, strict_mode = true, hive_partitioning = false)"
        )


@contextmanager
def open_source(path: Path, wanted: Sequence[str]) -> Iterator[Source]:
    """Open a local file by its suffix. ``wanted`` are the columns by which a header is found."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file." if path.exists() else f"{path}: no such file.")
    if suffix in OTHER_FORMATS:
        raise ValueError(f"{path}: {suffix} files are not read. Save the table as CSV, xlsx, Parquet or npy.")
    with tempfile.TemporaryDirectory() as scratch, database(f"{path} cannot be read") as connection:
        if suffix in (".parquet", ".pq"):
            file = local_file(path, Path(scratch))
            yield Source(path, connection, f"read_parquet({file}, hive_partitioning = false)")
        elif suffix == ".npy":
            columns = _array_columns(path)
            connection.register("loaded", {f"c{k}": column for k, column in enumerate(columns.values())})
            yield Source(path, connection, "loaded", list(columns))
        else:
            yield TextSource(path, connection, wanted, Path(scratch))


def _text(path: Path) -> tuple[str, Path | None]:
    """Return a file's text with plain line ends, and the file itself if that is just what it holds."""
    packed = path.suffix.lower() == ".gz"
    try:
        content = gzip.decompress(path.read_bytes()) if packed else path.read_bytes()
    except (gzip.BadGzipFile, EOFError, zlib.error) as failure:
        raise ValueError(f"{path} is not a whole gzip file: {failure}.") from None
    matches = charset_normalizer.from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=math.inf)
    # Its own ranking can put Windows-1252 above valid UTF-8, which comes last by name.
    if (match := max(matches, key=lambda match: match.encoding, default=None)) is None:
        raise ValueError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as 'CSV UTF-8'.")
    if "\r" in (text := str(match)):
        return text.replace("\r\n", "\n").replace("\r", "\n"), None
    return text, None if packed or match.encoding != "utf_8" else path


def _workbook_text(path: Path, wanted: Sequence[str]) -> tuple[str, None]:
    """Return the first sheet that has the columns, with a line for each of its rows."""
    try:
        book = CalamineWorkbook.from_path(path)
        sheets = [book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names]
    except CalamineError as failure:
        raise ValueError(f"{path} cannot be read: {failure}") from None
    rows = max(
        sheets, key=lambda rows: found_count(wanted, [str(c) for row in rows[:HEADER_WITHIN_LINES] for c in row])
    )
    shown = (
        [f"{c!r}".removesuffix(".0") if isinstance(c, float) else " ".join(str(c).split()) for c in r] for r in rows
    )
    csv.writer(text := io.StringIO(), delimiter="\t", lineterminator="\n").writerows(shown)
    return text.getvalue(), None


def _array_columns(path: Path) -> dict[str, np.ndarray]:
    """Return a record array's fields, or a plain array's columns under the names 0, 1 and so on."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as failure:
        raise ValueError(f"{path} is not an npy file of numbers: {failure}") from None
    if array.dtype.names:
        columns = {name: array[name] for name in array.dtype.names}
    else:
        columns = {str(k): column for k, column in enumerate(np.atleast_2d(array.T))}
    kinds = {"f": "f8", "i": "i8", "u": "u8", "b": "?", "M": "M8[us]", "U": "U", "S": "U"}
    if not array.size or any(column.ndim != 1 or column.dtype.kind not in kinds for column in columns.values()):
        raise ValueError(f"{path} must hold a 1-D or 2-D array of real numbers, not {array.dtype} {array.shape}.")
    return {name: np.ascontiguousarray(column, kinds[column.dtype.kind]) for name, column in columns.items()}
