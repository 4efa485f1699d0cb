"""Results to files, each whole or not at all, or to standard output."""

import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpukde.cli.database import database, identifier, literal
from gpukde.cli.labels import NUMBER
from gpukde.cli.reading import Column, at_nodes
from gpukde.times import DAY, as_times

TABLE_FORMATS = {
    ".csv": "FORMAT csv, HEADER",
    ".tsv": "FORMAT csv, HEADER, DELIMITER '\t'",
    ".csv.gz": "FORMAT csv, HEADER, COMPRESSION gzip",
    ".tsv.gz": "FORMAT csv, HEADER, DELIMITER '\t', COMPRESSION gzip",
    ".parquet": "FORMAT parquet",
    ".npz": "",
}
PICTURE_FORMATS = (".png", ".svg", ".pdf", ".jpg")


def check_target(option: str, path: Path, suffixes: Sequence[str], inputs: Sequence[Path] = ()) -> None:
    """Refuse, before any work, a file that cannot or must not be written."""
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise ValueError(f"{option} {path} is an input. Choose another name.")
    if not path.name.lower().endswith(tuple(suffixes)):
        raise ValueError(f"{option} {path}: the name must end in one of {', '.join(suffixes)}.")
    if path.exists() and not path.is_file():
        raise ValueError(f"{option} {path} is not a regular file.")
    folder = path.resolve().parent
    if not folder.is_dir():
        raise ValueError(f"{option} {path}: there is no folder {folder}.")
    if not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise ValueError(f"{option} {path} cannot be written: permission denied.")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a scratch path with the same name, whose file takes the place of ``path`` if all goes well."""
    target = path.resolve()
    with tempfile.TemporaryDirectory(prefix=".gpukde-", dir=target.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def write_table(path: Path, x: Sequence[Column], estimates: Sequence[Column], on_grid: bool) -> None:
    """Write the input's columns and then the estimates. On a grid ``x`` holds the axes, which npz keeps as they are."""
    taken = {column.name.lower() for column in x if column.sql_type}
    estimates = [replace(c, name=f"{c.name}_estimate") if c.name.lower() in taken else c for c in estimates]
    suffix = next(suffix for suffix in TABLE_FORMATS if path.name.lower().endswith(suffix))
    if suffix == ".npz":
        shape = [len(column.values) for column in x] if on_grid else [-1]
        _write_arrays(path, [*x, *(replace(column, values=column.values.reshape(shape)) for column in estimates)])
        return
    x = at_nodes(x) if on_grid else x
    columns, shown = [*x, *estimates], str if suffix == ".parquet" else spreadsheet_text
    names = _distinct([shown(column.name) for column in columns])
    listed = []
    for k, (column, name) in enumerate(zip(columns, names, strict=True)):
        typed = column if column.classes is None else replace(column, classes=list(map(shown, column.classes)))
        if column.sql_type == "VARCHAR":
            columns[k] = replace(column, values=np.array(list(map(shown, column.values)), dtype=object))
        listed.append(f"{_typed(f'c{k}', typed)} AS {identifier(name)}")
    with database(f"{path.name} cannot be written") as connection:
        connection.register("result", {f"c{k}": np.ascontiguousarray(c.values) for k, c in enumerate(columns)})
        connection.execute(
            f"COPY (SELECT {', '.join(listed)} FROM result) TO {literal(path)} ({TABLE_FORMATS[suffix]})"
        )


def print_table(x: Sequence[Column], estimates: Sequence[Column], on_grid: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_table(path := Path(folder, "result.csv"), x, estimates, on_grid)
        with path.open("rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer)
        sys.stdout.buffer.flush()


def spreadsheet_text(text: str) -> str:
    """Put an apostrophe before what a spreadsheet would take for a formula, also after a separator of its own."""
    return text if NUMBER.fullmatch(text) else re.sub(r"(^|[;\t])(?=\s*[=+\-@])", r"\1'", text)


def _typed(cell: str, column: Column) -> str:
    """DuckDB reads NumPy's NaN as NULL, which is written as an empty cell."""
    if column.sql_type:
        return f"nullif({cell}::VARCHAR, '')::{column.sql_type}"
    if column.classes is not None:
        return f"[{', '.join(map(literal, column.classes))}][{cell}::BIGINT + 1]"
    if column.kind == "number":
        return cell
    moment = f"make_timestamp({cell}::BIGINT)"
    if column.kind == "date":
        return moment if (column.values % DAY > 0).any() else f"{moment}::DATE"
    if ((column.values < 0) | (column.values > DAY)).any():
        return f"to_microseconds({cell}::BIGINT)"
    return f"CASE WHEN {cell} = {DAY} THEN TIME '24:00' ELSE {moment}::TIME END"


def _write_arrays(path: Path, columns: Sequence[Column]) -> None:
    """``numpy.savez`` would take a column called "file" for its own argument."""
    names = _distinct([re.sub(r"[/\\]", "_", column.name) for column in columns])
    with zipfile.ZipFile(path, "w") as archive:
        for name, column in zip(names, columns, strict=True):
            array = column.values.astype(str) if column.sql_type else column.values
            array = array if column.kind == "number" else as_times(array, column.kind)
            if column.classes is not None:
                array = np.array([*column.classes, ""])[np.nan_to_num(array, nan=-1).astype(int)]
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)


def _distinct(names: Sequence[str]) -> list[str]:
    """Number the later of names that differ at most in case, which DuckDB takes for one."""
    taken: dict[str, str] = {}
    for name in names:
        chosen, count = name, 1
        while chosen.lower() in taken:
            count += 1
            chosen = f"{name}_{count}"
        taken[chosen.lower()] = chosen
    return list(taken.values())
