"""Queries and grids that do not fit in memory at once. An estimator's method gains this by a decorator."""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np

from gpukde.backends.protocol import Backend
from gpukde.fitting.streaming import table_shape
from gpukde.grid import Grid
from gpukde.inputs import Library, is_dask
from gpukde.progress import progress
from gpukde.sums.chunked import source as sizes

Method = TypeVar("Method", bound=Callable[..., Any])

_tally: ContextVar[list[tuple[Callable[[int, int], None], int, int]] | None] = ContextVar("gpukde_tally", default=None)


class NeedsSlabs(ValueError):
    """A grid of these ``axes`` must be taken at most ``size`` nodes at a time. `by_slabs` does that."""

    def __init__(self, axes: tuple[np.ndarray, ...], size: int) -> None:
        super().__init__(f"grid has too many nodes for the free memory. Use at most {size:,} at a time.")
        self.axes, self.size = axes, size


def batch_size(backend: Backend, count: int, columns: int, reserved: int = 0) -> int | None:
    """Return how many of ``count`` queries to take at a time, or None if all fit.

    ``reserved`` is the memory that the work on the data may yet take.
    """
    each = sizes.row_bytes(columns)
    if max(count * each, reserved) <= sizes.SMALL_BYTES or count <= sizes.LEAST_ROWS:
        return None
    free = backend.free_memory()
    room = min(free // 2, max(free - reserved, free // 8))
    return None if count * each <= room else max(sizes.LEAST_ROWS, 2 * room // 3 // each)


def by_rows(method: Method) -> Method:
    """Let a method whose results have one row for each row of X take too many rows for memory, or a Dask array."""

    @functools.wraps(method)
    def batched(self: Any, X: Any = None, *arguments: Any, **options: Any) -> Any:
        if "_sample" not in vars(self):
            return method(self, X, *arguments, **options)
        if is_dask(X):
            from gpukde.fitting.lazy import lazy_rows

            return lazy_rows(self, method.__name__, X, arguments, options)
        m, d = table_shape(X)
        if not (size := self._batch_size(m, d + self._sums_per_query)):
            return method(self, X, *arguments, **options)

        def batch(start: int) -> Any:
            try:
                return method(self, X[start : start + size], *arguments, **options)
            except ValueError as error:
                error.add_note(f"X was read in batches, and this one's rows are counted from row {start}.")
                raise

        return joined(in_turn(map(batch, range(0, m, size)), math.ceil(m / size)))

    return cast(Method, batched)


def by_slabs(method: Method) -> Method:
    """Let a method that returns grids take more nodes than the backend has room to work on."""

    @functools.wraps(method)
    def slabbed(self: Any, grid: Any = None, *arguments: Any, **options: Any) -> Any:
        try:
            return method(self, grid, *arguments, **options)
        except NeedsSlabs as need:
            axes, size = need.axes, need.size
        k = next(k for k, axis in enumerate(axes) if len(axis) > 1)
        pieces = np.array_split(axes[k], min(len(axes[k]), math.ceil(math.prod(map(len, axes)) / size)))
        slabs = (slabbed(self, [*axes[:k], piece, *axes[k + 1 :]], *arguments, **options) for piece in pieces)
        return joined(in_turn(slabs, len(pieces)), k)

    return cast(Method, slabbed)


def by_chunks(model: Any, name: str, parts: Iterable[Any]) -> Any:
    """Join ``model.name(*part)`` over the chunks of a model's own rows. On Dask the result is lazy."""
    source = model._sample.source
    if source.is_lazy:
        from gpukde.fitting.lazy import lazy_own_rows

        return lazy_own_rows(model, name, parts)
    return joined(in_turn(itertools.starmap(getattr(model, name), parts), source.count))


def in_turn(parts: Iterable[Any], count: int) -> list[Any]:
    """Return the parts of one call's result, under one progress bar and with one report of their counts."""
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
        reports, counts, totals = zip(*tally, strict=True)
        report_count(reports[0], sum(counts), sum(totals))
    return results


def report_count(report: Callable[[int, int], None], count: int, among: int) -> None:
    """Call ``report(count, among)`` if the count is not zero. The counts of one call's batches are added first."""
    if (tally := _tally.get()) is not None:
        tally.append((report, count, among))
    elif count:
        report(count, among)


def joined(parts: Sequence[Any], axis: int = 0) -> Any:
    """Join arrays of any one library, grids, or tuples of these."""
    first = parts[0]
    if isinstance(first, tuple):
        return tuple(joined(same, axis) for same in zip(*parts, strict=True))
    if isinstance(first, Grid):
        axes = (*first.axes[:axis], np.concatenate([part.axes[axis] for part in parts]), *first.axes[axis + 1 :])
        return replace(first, axes=axes, values=joined([part.values for part in parts], axis))
    return sys.modules[Library.of(first).package or "numpy"].concatenate(list(parts), axis)
