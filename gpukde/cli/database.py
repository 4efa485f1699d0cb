"""DuckDB, kept to local files, and the quoting of what goes into its SQL."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from gpukde.backends.host.threads import thread_count

Connection = duckdb.DuckDBPyConnection


@contextmanager
def database(subject: str) -> Iterator[Connection]:
    """Open a database in memory that loads no extension. Its errors become ``ValueError`` about ``subject``."""
    settings: dict = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        # It would lift the slow readings of a cell out of their CASE, and run them for every row.
        "disabled_optimizers": "common_subexpressions",
        "temp_directory": "",
        "threads": thread_count(),
    }
    try:
        with duckdb.connect(config=settings) as connection:
            connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            yield connection
    except duckdb.Error as failure:
        raise ValueError(f"{subject}: {str(failure).splitlines()[0]}") from None
    except RuntimeError as failure:
        if isinstance(failure.__cause__, KeyboardInterrupt) or str(failure) == "Query interrupted":
            raise KeyboardInterrupt from None
        raise


def literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def local_file(path: Path, scratch: Path) -> str:
    """Return SQL for exactly this file. An absolute path is no URL, and an escaped one matches only itself.

    DuckDB takes any backslash for a separator and needs valid Unicode, so other names go through a link in ``scratch``.
    """
    path = path.absolute()
    if "\\" in path.as_posix() or not str(path).isprintable():
        (scratch / "link").symlink_to(path)
        path = scratch / "link"
    return literal(glob.escape(str(path)))
