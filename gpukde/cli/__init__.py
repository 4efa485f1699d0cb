"""The ``gpukde`` command: a file in, a table and a picture out.

`app` declares the commands and imports nothing heavy. `jobs` runs one: `reading` turns a file into columns, `options`
turns the options into an estimator's parameters, and `writing` and `picture` save what it finds.
A user's mistake is a ``ValueError`` or an ``OSError``, as in the library.
"""

import os
import signal
import warnings
from collections.abc import Sequence
from importlib.util import find_spec

from gpukde.cli.messages import say

NEEDED = ("typer", "duckdb", "charset_normalizer", "python_calamine", "matplotlib")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    if missing := [name for name in NEEDED if find_spec(name) is None]:
        say(f"error: the gpukde command needs {', '.join(missing)}. Install gpukde with its 'cli' extra: gpukde[cli]")
        return 1
    from gpukde.cli.app import app

    # Being told to stop then unwinds as Ctrl-C does, and so removes the temporary folders.
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            app(args=arguments, prog_name="gpukde")
    except SystemExit as finished:
        return int(finished.code or 0)
    except (ValueError, MemoryError) as mistake:
        say(f"error: {mistake or 'out of memory'}")
    except OSError as failure:
        say(f"error: {os.fsdecode(failure.filename)}: {failure.strerror}." if failure.filename else f"error: {failure}")
    finally:
        signal.signal(signal.SIGTERM, usual)
    return 1
