"""Where chunks come from, how large they are, and who works on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gpukde.backends import available_backend
from gpukde.backends.protocol import Backend
from gpukde.progress import progress
from gpukde.sums.chunked.chunk import Chunk, Reading
from gpukde.sums.chunked.watch import Watch

Pending = Any
"""A result, or on Dask a promise of one. Either may be an argument of a further task."""

Merge = Callable[[Any, Any, Any], Any]
"""From an array namespace and the results of two runs of chunks, to that of both."""

CHUNK_BYTES = 2**29
SMALL_BYTES = 2**28
"""Work that needs less than this is done without asking how much memory is free."""
LEAST_ROWS = 64


def row_bytes(columns: int) -> int:
    """Return the memory that working on one row takes: the row, its sorted copies, its keys and its sums."""
    return 8 * (4 * columns + 12)


def rows_that_fit(backend: Backend, columns: int, most_bytes: int | None = None) -> int:
    """Return the rows of a chunk. It takes a quarter of the free memory: the rest is for queries, sums and lattices."""
    return max(LEAST_ROWS, min(most_bytes or CHUNK_BYTES, backend.free_memory() // 4) // row_bytes(columns))


@dataclass(frozen=True, eq=False)
class Source(ABC):
    """X, the weights and y as ``tables`` of equal length, each 2-D or None. ``backend`` is this process's.

    Tasks and their arguments may be pickled. `Queries`, `Sums`, `Rows` and `Spread`, alone or in tuples, are moved to
    the backend that works on them; any other array stays on the host.
    """

    backend: Backend
    tables: Sequence[Any]
    reading: Reading
    is_lazy: ClassVar[bool] = False

    def __len__(self) -> int:
        return len(self.tables[0])

    @property
    def columns(self) -> int:
        return sum(table.shape[1] for table in self.tables if table is not None)

    @property
    @abstractmethod
    def count(self) -> int:
        """The number of chunks."""

    @abstractmethod
    def each(self, task: Callable[..., Any], *arguments: Pending) -> Iterator[Pending]:
        """Yield ``task(chunk, *arguments)`` for each chunk, in order."""

    @abstractmethod
    def merged(self, merge: Merge, parts: Iterator[Pending]) -> Pending: ...

    @abstractmethod
    def call(self, function: Callable[..., Any], *arguments: Pending) -> Pending:
        """Return ``function(backend, *arguments)``."""

    @abstractmethod
    def get(self, pending: Pending) -> Any:
        """Return the result itself, on this process's backend."""

    def hold(self, value: Any) -> Pending:
        """Return a value in the form to give to many calls, so that it is sent only once."""
        return value

    def sweep(self, merge: Merge, task: Callable[..., Any], *arguments: Pending) -> Pending:
        """Merge ``task(chunk, *arguments, so_far)``, where ``so_far`` is None or the result of some earlier chunks."""
        return self.merged(merge, self.each(task, *arguments, None))

    def total(self, merge: Merge, task: Callable[..., Any], *arguments: Pending) -> Any:
        return self.get(self.merged(merge, self.each(task, *arguments)))


@dataclass(frozen=True, eq=False)
class Stream(Source):
    """Host arrays, brought to the backend a chunk at a time. The next chunk travels while this one is worked on."""

    most_bytes: int | None = None
    watches: Sequence[Watch] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        self._check_files()
        return restore_stream, (self.backend.name, self.tables, self.reading)

    @property
    def count(self) -> int:
        return -(-len(self) // rows_that_fit(self.backend, self.columns, self.most_bytes))

    def each(self, task: Callable[..., Any], *arguments: Pending) -> Iterator[Pending]:
        n, size = len(self), rows_that_fit(self.backend, self.columns, self.most_bytes)

        def fetch(start: int) -> list[Any]:
            self._check_files()
            return [None if t is None else self.backend.fetch(t[start : start + size]) for t in self.tables]

        coming = fetch(0)
        for start in range(0, n, size):
            tables = [wait and wait() for wait in coming]
            coming = fetch(start + size) if start + size < n else []
            yield task(Chunk(self.backend, self.reading, n, start, tables), *arguments)
            del tables
        self._check_files()

    def _check_files(self) -> None:
        for watch in self.watches:
            watch.check()

    def merged(self, merge: Merge, parts: Iterator[Pending]) -> Pending:
        return self._folded(merge, parts, [None])

    def sweep(self, merge: Merge, task: Callable[..., Any], *arguments: Pending) -> Pending:
        so_far = [None]
        return self._folded(merge, self.each(lambda chunk: task(chunk, *arguments, so_far[0])), so_far)

    def _folded(self, merge: Merge, parts: Iterator[Pending], so_far: list[Any]) -> Pending:
        with progress(self.count) as advance:
            so_far[0] = next(parts)
            advance()
            for part in parts:
                so_far[0] = merge(self.backend.xp, so_far[0], part)
                # A part can be a whole lattice, which must go before the next is made.
                del part
                advance()
        return so_far[0]

    def call(self, function: Callable[..., Any], *arguments: Pending) -> Pending:
        return function(self.backend, *arguments)

    def get(self, pending: Pending) -> Any:
        return pending


def restore_stream(backend_name: str, tables: Sequence[np.ndarray | None], reading: Reading) -> Stream:
    """Rebuild a pickled stream. Stored models refer to this function by name."""
    return Stream(available_backend(backend_name), tables, reading)
