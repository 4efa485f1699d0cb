"""Chunks on Dask. Each worker takes them to its own backend, and their results are merged in a tree.

Results travel between tasks as NumPy arrays. Scheduling, retries and spilling are Dask's.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.sizeof import sizeof

from gpukde.backends import available_backend, get_backend
from gpukde.backends.protocol import Backend
from gpukde.backends.values import Queries, Sums
from gpukde.inputs import check_dimensions
from gpukde.sums.chunked import source as sizes
from gpukde.sums.chunked.chunk import Chunk, Reading, Rows
from gpukde.sums.chunked.source import Merge, Pending, Source
from gpukde.sums.lattice.plan import Spread

FAN_IN = 4


@dataclass(frozen=True, eq=False)
class Cluster(Source):
    """Dask arrays with equal blocks of whole rows. ``setting`` names the backend that each worker looks for."""

    setting: str
    is_lazy = True

    @staticmethod
    def of(tables: Sequence[Any], setting: str, reading: Reading | None = None) -> "Cluster":
        # A client needs no GPU of its own to direct those of the workers.
        backend = available_backend(setting) if setting == "cuda" else get_backend(setting)
        given = [table for table in tables if table is not None]
        blocks = row_blocks(next(t for t in given if isinstance(t, da.Array)), sum(t.shape[1] for t in given))
        aligned = [None if table is None else in_blocks(table, blocks) for table in tables]
        return Cluster(backend, aligned, reading or Reading(), setting)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cluster.of, (self.tables, self.setting, self.reading)

    @property
    def count(self) -> int:
        return int(self.tables[0].numblocks[0])

    @functools.cached_property
    def _blocks(self) -> list[tuple[Any, ...]]:
        columns = [[None] * self.count if table is None else table.to_delayed().ravel() for table in self.tables]
        return list(zip(*columns, strict=True))

    def hold(self, value: Any) -> Pending:
        return value if isinstance(value, Delayed) else held(_moved(value, self.backend.to_host))

    def each(self, task: Callable[..., Any], *arguments: Pending) -> Iterator[Pending]:
        common = [self.hold(value) for value in (task, self.reading, *arguments)]
        run = dask.delayed(_on_chunk)
        for first, tables in zip(itertools.accumulate(self.tables[0].chunks[0], initial=0), self._blocks, strict=False):
            yield run(self.setting, len(self), first, *tables, *common)

    def merged(self, merge: Merge, parts: Iterator[Pending]) -> Pending:
        level, merge = list(parts), self.hold(merge)
        while len(level) > 1:
            level = [dask.delayed(_merge)(merge, *level[k : k + FAN_IN]) for k in range(0, len(level), FAN_IN)]
        return level[0]

    def call(self, function: Callable[..., Any], *arguments: Pending) -> Pending:
        return dask.delayed(_on_backend)(self.setting, *map(self.hold, (function, *arguments)))

    def get(self, pending: Pending) -> Any:
        return _moved(pending.compute(), self.backend.xp.asarray)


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


def _on_chunk(
    setting: str, n: int, first: int, X: Any, weights: Any, y: Any, task: Any, reading: Reading, *arguments: Any
) -> Any:
    backend = get_backend(setting)
    tables = [None if table is None else backend.asarray(table) for table in (X, weights, y)]
    return _run(backend, task, Chunk(backend, reading, n, first, tables), arguments)


def _on_backend(setting: str, function: Callable[..., Any], *arguments: Any) -> Any:
    backend = get_backend(setting)
    return _run(backend, function, backend, arguments)


def _run(backend: Backend, function: Callable[..., Any], first: Any, arguments: tuple[Any, ...]) -> Any:
    return _moved(function(first, *_moved(arguments, backend.xp.asarray)), backend.to_host)


def _merge(merge: Merge, *parts: Any) -> Any:
    return functools.reduce(functools.partial(merge, np), parts)


def _moved(value: Any, move: Callable[[Any], Any]) -> Any:
    """Return the value with ``move`` applied to the arrays in it that belong on a backend."""
    if isinstance(value, Queries | Sums | Rows):
        return type(value)(*(None if array is None else move(array) for array in _arrays(value)))
    if isinstance(value, Spread):
        return replace(value, fields={column: move(field) for column, field in value.fields.items()})
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(_moved(item, move) for item in value)
    return value


def _arrays(value: Queries | Sums | Rows) -> list[Any]:
    return list(value) if isinstance(value, Rows) else [getattr(value, field.name) for field in fields(value)]


# Dask spills and places results by their sizes.
sizeof.register(Queries, lambda queries: sizeof(_arrays(queries)))
sizeof.register(Sums, lambda sums: sizeof(_arrays(sums)))
sizeof.register(Spread, lambda spread: sizeof(spread.fields))
