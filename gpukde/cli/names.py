"""Finding the columns that a user names among those of a file."""

import difflib
import functools
import re
import unicodedata
from collections.abc import Sequence

MOST_LISTED = 30


@functools.cache
def folded(name: str) -> str:
    """Return a name without its letter case, spaces, underscores, and the ``#`` of a commented header."""
    return re.sub(r"^#|[\s_]", "", unicodedata.normalize("NFKC", name).casefold())


def ends(name: str, known: set[str]) -> list[str]:
    """Return the name, or the two ends of a range ``first..last``. ``known`` holds folded names."""
    return [name] if folded(name) in known or ".." not in name.strip(".") else name.split("..", 1)


def found_count(wanted: Sequence[str], header: Sequence[str]) -> int:
    known = set(map(folded, header)) - {""}
    return sum(all(folded(end) in known for end in ends(name, known)) for name in wanted)


def locate(name: str, header: Sequence[str], file: object) -> list[tuple[str, int]]:
    """Return the name and position of a column, or of each column of a range."""
    first, *last = (_position(end, header, file) for end in ends(name, set(map(folded, header))))
    if not last:
        return [(name, first)]
    if last[0] < first:
        raise ValueError(f"{file}: the range {name!r} runs backwards. Swap its ends.")
    return [(header[k].strip(), k) for k in range(first, last[0] + 1)]


def listing(names: Sequence[str]) -> str:
    shown = [repr(name.strip()[:60]) for name in names if name.strip()]
    if len(shown) > MOST_LISTED:
        shown = [*shown[: MOST_LISTED - 1], f"({len(shown) - MOST_LISTED} more)", shown[-1]]
    return ", ".join(shown)


def _position(name: str, header: Sequence[str], file: object) -> int:
    exact = [k for k, known in enumerate(header) if known.strip() == name]
    matches = exact or [k for k, known in enumerate(header) if folded(known) == folded(name)]
    if len(matches) > 1:
        places = " and ".join(str(k + 1) for k in matches)
        raise ValueError(f"{file}: columns {places} are all called {name!r}. Give them different names.")
    if not matches:
        close = difflib.get_close_matches(name, header, n=1)
        hint = f" Did you mean {close[0].strip()!r}?" if close else ""
        raise ValueError(f"{file} has no column {name!r}. Its columns are {listing(header)}.{hint}")
    return matches[0]
