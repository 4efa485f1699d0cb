"""Chunks on Dask. Each worker takes them to its own backend, and their results are merged in a tree.

Results travel between tasks as NumPy arrays. Scheduling, retries and spilling are Dask's.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.sizeof import sizeof

from gpukde.backends import HOST, available_backend, get_backend
from gpukde.backends.protocol import Backend
from gpukde.backends.values import Fields, Queries, Sums
from gpukde.geometry.refusals import refuse
from gpukde.inputs import check_dimensions
from gpukde.rows import sizes
from gpukde.rows.base import Merge, Pending
from gpukde.rows.chunks import Chunked, Conversion
from gpukde.rows.sample import Sample

FAN_IN = 4


@dataclass(frozen=True, eq=False)
class Cluster(Chunked):
    """Dask arrays with equal blocks of whole rows. ``setting`` names the backend that each worker looks for."""

    setting: str = "auto"
    is_lazy = True

    @staticmethod
    def of(setting: str, tables: Sequence[Any], *known: Any) -> "Cluster":
        """``known`` is the conversion, the outline and the share, after a survey."""
        # A client needs no GPU of its own to direct those of the workers.
        backend = available_backend(setting) if setting == "cuda" else get_backend(setting)
        if given := [table for table in tables if table is not None]:
            blocks = row_blocks(next(t for t in given if isinstance(t, da.Array)), sum(t.shape[1] for t in given))
            tables = [None if table is None else in_blocks(table, blocks) for table in tables]
        return Cluster(backend, tables, *_moved(known, backend), setting=setting)  # type: ignore[misc]

    def __reduce__(self) -> tuple[Any, ...]:
        return Cluster.of, (self.setting, self.tables, self.conversion, self.outline, self.share)

    @property
    def sizes(self) -> Sequence[int]:
        return self.tables[0].chunks[0]

    @functools.cached_property
    def _blocks(self) -> list[tuple[Any, ...]]:
        columns = [[None] * self.parts if table is None else table.to_delayed().ravel() for table in self.tables]
        return list(zip(*columns, strict=True))

    def whole(self, purpose: str) -> Sample:
        refuse("whole", "dask", whole=f"{purpose} needs all the rows in one place, so it")
        return super().whole(purpose)

    def hold(self, value: Any) -> Pending:
        return value if isinstance(value, Delayed) else held(_moved(value, HOST, self.backend))

    def each(self, task: Callable[..., Any], *arguments: Pending) -> Iterator[Pending]:
        common, run = [self.hold(value) for value in (self.conversion, task, *arguments)], dask.delayed(_on_part)
        for first, tables in zip(itertools.accumulate(self.sizes, initial=0), self._blocks, strict=False):
            yield run(self.setting, first, *tables, *common)

    def merged(self, merge: Merge, results: Iterator[Pending], so_far: list[Any] | None = None) -> Pending:
        level, merge = list(results), self.hold(merge)
        while len(level) > 1:
            level = [dask.delayed(functools.reduce)(merge, level[k : k + FAN_IN]) for k in range(0, len(level), FAN_IN)]
        return level[0]

    def sweep(self, merge: Merge, task: Callable[..., Any], *arguments: Pending) -> Pending:
        return self.merged(merge, self.each(task, *arguments, None))

    def call(self, function: Callable[..., Any], *arguments: Pending) -> Pending:
        return dask.delayed(_on_backend)(self.setting, *map(self.hold, (function, *arguments)))

    def get(self, pending: Pending) -> Any:
        return _moved(pending.compute(), self.backend)


def read_array(data: Any, name: str) -> da.Array:
    """Return a Dask array of real numbers, with its blocks' sizes known."""
    if not isinstance(data, da.Array):
        raise ValueError(f"{name} must be a Dask array, not a {type(data).__name__}. A data frame has to_dask_array().")
    if data.dtype.kind not in "fiub" or not data.ndim:
        raise ValueError(f"{name} must be an array of real numbers, got shape {data.shape} and dtype {data.dtype}.")
    check_dimensions(data, name)
    if isinstance(data._meta, np.ma.MaskedArray):
        data = da.ma.filled(data.astype(np.float64), np.nan)
    return data.copy().compute_chunk_sizes() if np.isnan(data.shape).any() else data.copy()


def row_blocks(array: da.Array, columns: int) -> tuple[int, ...]:
    """Return the rows in each of the array's blocks, with empty blocks left out and large ones cut evenly."""
    most = max(1, sizes.CHUNK_BYTES // sizes.row_bytes(columns))
    cuts = ((rows, -(-rows // most)) for rows in array.chunks[0])
    return tuple((rows + k) // count for rows, count in cuts for k in range(count)) or (0,)


def in_blocks(array: Any, blocks: tuple[int, ...]) -> da.Array:
    """Return a Dask or NumPy array in blocks of this many whole rows."""
    chunks = (blocks, *((length,) for length in array.shape[1:]))
    return array.rechunk(chunks) if isinstance(array, da.Array) else da.from_array(array, chunks, name=False)


def stacked(parts: Sequence[Delayed], blocks: Sequence[int], meta: Any) -> da.Array:
    """Return promised blocks of rows as one array. ``meta`` is such a block with no rows."""
    shape = tuple(meta.shape[1:])
    return da.concatenate(
        [da.from_delayed(part, (rows, *shape), meta=meta) for part, rows in zip(parts, blocks, strict=True)]
    )


class _Parcel:
    """Keeps Dask from looking inside a value for further tasks."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __sizeof__(self) -> int:
        return int(sizeof(self.value))


def held(value: Any) -> Delayed:
    """Return a value as a node of its own, which any number of tasks may share."""
    return dask.delayed(_opened)(_Parcel(value))


def _opened(parcel: _Parcel) -> Any:
    return parcel.value


def _on_part(
    setting: str, first: int, X: Any, weights: Any, y: Any, conversion: Conversion, task: Any, *arguments: Any
) -> Any:
    backend = get_backend(setting)
    tables = (None if table is None else backend.asarray(table) for table in (X, weights, y))
    return _moved(task(conversion.part(backend, first, *tables), *_moved(arguments, backend)), HOST, backend)


def _on_backend(setting: str, function: Callable[..., Any], *arguments: Any) -> Any:
    backend = get_backend(setting)
    return _moved(function(backend, *_moved(arguments, backend)), HOST, backend)


def _moved(value: Any, to: Backend, source: Backend = HOST) -> Any:
    """Return the value with those of its arrays that belong on a backend moved to this one."""
    if isinstance(value, Queries | Sums | Fields) and to is not source:
        return value.mapped(lambda array: to.xp.asarray(source.to_host(array)))
    if isinstance(value, Sample) and to is not value.backend:
        return Sample.from_host(to, *value.on_host())
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(_moved(item, to, source) for item in value)
    return value


# Dask spills and places results by their sizes.
for kind in (Queries, Sums, Sample):
    sizeof.register(kind, lambda value: sizeof([part for part in vars(value).values() if hasattr(part, "nbytes")]))
