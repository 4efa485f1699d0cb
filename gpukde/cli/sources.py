"""A file as a DuckDB view, ``cells``, with columns ``c0``, ``c1`` and so on."""

import re
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import duckdb
import numpy as np

from gpukde.cli.database import Connection, database, literal, local_file
from gpukde.cli.delimited import Layout, find_layout, is_gzipped

OTHER_FORMATS = (".xlsx", ".xlsm", ".xls", ".ods", ".npz", ".zip", ".bz2", ".xz", ".zst", ".json", ".feather", ".h5")
TOTAL = re.compile(r"\b(totals?|totale|totaal|sum|summe|suma|somme|gesamt\w*)\b", re.IGNORECASE)


class Source:
    """``header`` holds the columns' names, and ``types`` their SQL types."""

    separator = ""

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

    def place(self, row: int, column: int) -> str:
        """Return where a user finds this cell, the first in its column with its text."""
        return f"{self.path}, row {row + 1}"

    def empty_rows(self) -> np.ndarray | None:
        """Return which rows hold nothing in any column, where the format has such rows for layout's sake."""
        return None

    def totals_row(self) -> str | None:
        """Return the place of the last row if it calls itself a total."""
        return None

    def _show(self, table: str) -> None:
        columns = ", ".join(f"c{k}" for k in range(len(self.header)))
        self.connection.execute(f"CREATE OR REPLACE VIEW cells AS FROM {table} AS t({columns})")


class TextSource(Source):
    """Every cell is read as text, so that no type is guessed from a sample of the rows."""

    def __init__(self, layout: Layout, connection: Connection, scratch: Path) -> None:
        self.layout, self.separator, self.tidy = layout, layout.separator, scratch / "tidy.csv"
        if not layout.plain_top:
            layout.write_tidy(self.tidy)
        table = self._table(self.tidy, 0) if self.tidy.exists() else self._table(layout.path, layout.end)
        super().__init__(layout.path, connection, table, layout.header)

    def select(self, expressions: Sequence[str], clause: str = "") -> list[np.ndarray]:
        try:
            return super().select(expressions, clause)
        except (duckdb.InvalidInputException, duckdb.IOException):
            if self.tidy.exists():
                raise
        self.layout.write_tidy(self.tidy)
        self._show(self._table(self.tidy, 0))
        return super().select(expressions, clause)

    def place(self, row: int, column: int) -> str:
        words = self.cell(row, column).split()
        line = next((line for line, cells in self.layout.rows() if cells[column].split() == words), None)
        return f"{self.path}, line {line}" if line else super().place(row, column)

    def empty_rows(self) -> np.ndarray:
        joined = ", ".join(f"c{k}" for k in range(len(self.header)))
        return self.select([f"trim(concat({joined})) = ''"])[0]

    def totals_row(self) -> str | None:
        [(line, cells)] = deque((row for row in self.layout.rows() if "".join(row[1]).strip()), maxlen=1)
        return f"{self.path}, line {line}" if TOTAL.search(" ".join(cells)) else None

    def _table(self, path: Path, skipped: int) -> str:
        columns = ", ".join(f"c{k}: 'VARCHAR'" for k in range(len(self.layout.header)))
        file = local_file(path, self.tidy.parent)
        return (
            f"read_csv({file}, columns = {{{columns}}}, delim = {literal(self.separator)}, "
            f"skip = {skipped}, compression = '{'gzip' if is_gzipped(path) else 'none'}', quote = '\"', "
            "escape = '\"', header = false, auto_detect = false, strict_mode = true, hive_partitioning = false)"
        )


@contextmanager
def open_source(path: Path, wanted: Sequence[str]) -> Iterator[Source]:
    """Open a local file by its suffix. ``wanted`` are the columns by which a text file's header is found."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file." if path.exists() else f"{path}: no such file.")
    if suffix in OTHER_FORMATS:
        raise ValueError(f"{path}: {suffix} files are not read. Save the table as CSV, TSV, Parquet or npy.")
    with database(f"{path} cannot be read") as connection, tempfile.TemporaryDirectory() as scratch:
        if suffix in (".parquet", ".pq"):
            file = local_file(path, Path(scratch))
            yield Source(path, connection, f"read_parquet({file}, hive_partitioning = false)")
        elif suffix == ".npy":
            columns = _array_columns(path)
            connection.register("loaded", {f"c{k}": column for k, column in enumerate(columns.values())})
            yield Source(path, connection, "loaded", list(columns))
        else:
            yield TextSource(find_layout(path, wanted), connection, Path(scratch))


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
