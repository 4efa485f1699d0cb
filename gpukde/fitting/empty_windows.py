"""The one warning of a call's empty windows, however many batches it took."""

import sys
import traceback
import warnings
from collections.abc import Iterable
from contextvars import ContextVar
from itertools import takewhile
from typing import Any

from gpukde.backends.values import Array
from gpukde.progress import progress

_tally: ContextVar[list[tuple[str, int, int]] | None] = ContextVar("gpukde_tally", default=None)


class EmptyWindowWarning(UserWarning):
    """Some queries have no data within a compact kernel's radius."""


def note_empty(empty: Array, outcome: str = "their predictions are NaN") -> None:
    _report(outcome, int(empty.sum()), empty.size)


def in_turn(parts: Iterable[Any], count: int) -> list[Any]:
    """Return the parts of one call's result, under one progress bar and with one warning."""
    results: list[Any] = []
    tally: list[Any] = []
    token = _tally.set(tally)
    try:
        with progress(count) as advance:
            for part in parts:
                results.append(part)
                advance()
    finally:
        _tally.reset(token)
    if tally:
        outcomes, counts, totals = zip(*tally, strict=True)
        _report(outcomes[0], sum(counts), sum(totals))
    return results


def _report(outcome: str, count: int, among: int) -> None:
    if (tally := _tally.get()) is not None:
        tally.append((outcome, count, among))
    elif count:
        message = (
            f"{count} of {among} queries have no data in their window, so {outcome}. "
            "Widen the bandwidth or use the Gaussian kernel."
        )
        # The warning names the user's line, however many batches and slabs lie between.
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
        inside = takewhile(lambda module: module.startswith("gpukde."), modules)
        warnings.warn(message, EmptyWindowWarning, stacklevel=1 + len(list(inside)))
