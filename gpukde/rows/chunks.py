"""Rows that are met a chunk at a time."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from gpukde.backends.protocol import Backend
from gpukde.backends.values import Array, Extent
from gpukde.geometry.scales import Scales
from gpukde.limits import require_memory
from gpukde.rows.base import Move, Pending, Rows
from gpukde.rows.sample import Gathered, Sample, gathered
from gpukde.rows.sizes import row_bytes, rows_that_fit
from gpukde.rows.sketch import Sketch
from gpukde.rows.watch import Watch


class Outline(NamedTuple):
    """What a survey found of the rows of positive weight, in their given coordinates."""

    size: int
    total_weight: float
    effective_size: float
    lightest: float
    low: np.ndarray
    high: np.ndarray
    workers: str


class Conversion(NamedTuple):
    """How given numbers become rows: weights over ``heaviest``, y in units of ``scale``, and X after the ``moves``.

    Those follow X's ``scales``. Rows of weight zero are dropped, unless ``every``. ``groups`` holds each row's.
    """

    heaviest: float = 1.0
    centre: np.ndarray | None = None
    scale: np.ndarray | None = None
    moves: tuple[Move, ...] = ()
    every: bool = False
    scales: Scales | None = None
    groups: np.ndarray | None = None

    def part(self, backend: Backend, first: int, X: Array, weights: Array | None, y: Array | None) -> Sample:
        xp = backend.xp
        weights, values = None if weights is None else weights.ravel(), None if y is None else xp.ascontiguousarray(y.T)
        groups = None if self.groups is None else xp.asarray(self.groups[first : first + len(X)])
        return self.of(Sample(backend, X, weights, values, xp.arange(first, first + len(X)), groups=groups))

    def of(self, given: Sample) -> Sample:
        xp, given = given.xp, given if self.every else given.without_weightless()
        x, keys = self.scales.split(xp, given.coordinates) if self.scales else (given.coordinates, None)
        x, values = functools.reduce(lambda x, move: move.place(xp, x), self.moves, x), given.values
        if values is not None and self.centre is not None and self.scale is not None:
            with np.errstate(over="ignore"):
                values = (values - xp.asarray(self.centre[:, None])) / xp.asarray(self.scale[:, None])
        weights = None if given.weights is None else given.weights / self.heaviest
        return Sample(given.backend, x, weights, values, given.numbers, keys, given.groups)


@dataclass(frozen=True, eq=False)
class Chunked(Rows):
    """X, the weights and y as ``tables`` of equal length, each 2-D or None. Until a survey there is no outline."""

    backend: Backend
    tables: Sequence[Any]
    conversion: Conversion = field(default=Conversion(every=True))
    outline: Outline = None  # type: ignore[assignment]
    share: Sample = None  # type: ignore[assignment]
    kept: dict[str, Any] = field(default_factory=dict, init=False)

    total_weight = property(lambda self: self.outline.total_weight)  # type: ignore[assignment]
    effective_size = property(lambda self: self.outline.effective_size)  # type: ignore[assignment]
    lightest = property(lambda self: self.outline.lightest)  # type: ignore[assignment]
    workers = property(lambda self: self.outline.workers)

    @functools.cached_property
    def sketch(self) -> Sketch:  # type: ignore[override]
        extent: Extent = self.outline.low, self.outline.high
        extent = self.conversion.scales.extent(*extent) if self.conversion.scales else extent
        for move in self.conversion.moves:
            extent = move.extent(*extent)
        return Sketch(self.backend, self.share.coordinates, extent, self.outline.size)

    @property
    @abstractmethod
    def sizes(self) -> Sequence[int]:
        """The given rows in each chunk."""

    @property
    def parts(self) -> int:  # type: ignore[override]
        return len(self.sizes)

    @property
    def columns(self) -> int:
        return sum(table.shape[1] for table in self.tables if table is not None)

    @property
    def every(self) -> Self:
        """The same chunks, with their rows of weight zero."""
        return replace(self, conversion=self.conversion._replace(every=True))

    def moved(self, move: Move) -> Self:
        if np.array_equal(move.extent(self.low, self.high), self.sketch.extent):
            return self
        conversion = self.conversion._replace(moves=(*self.conversion.moves, move))
        share = self.share.replaced(coordinates=move.place(self.xp, self.share.coordinates))
        return replace(self, conversion=conversion, share=share)

    def whole(self, purpose: str) -> Sample:
        def make() -> Sample:
            needed, what = len(self) * row_bytes(self.columns), f"{purpose} needs all the rows in memory"
            require_memory(self.backend, needed, what, "Fit on a share of the rows.")
            rows = Sample.joined(self.reduce(functools.partial(gathered, math.inf), _alone))
            return rows.with_values(rows.values)

        return self.keep("whole", make)


@dataclass(frozen=True, eq=False)
class Stream(Chunked):
    """Host arrays, brought to the backend a chunk at a time. The next chunk travels while this one is worked on."""

    watches: Sequence[Watch] = ()
    most_bytes: int | None = None

    @property
    def sizes(self) -> Sequence[int]:
        size = self.backend.costs.chunk_rows or rows_that_fit(self.backend, self.columns, self.most_bytes)
        return [size] * -(-len(self.tables[0]) // size)

    def each(self, task: Callable[..., Any], *arguments: Pending) -> Iterator[Pending]:
        n, size = len(self.tables[0]), self.sizes[0]

        def fetch(start: int) -> list[Any]:
            self.check_files()
            return [None if t is None else self.backend.fetch(t[start : start + size]) for t in self.tables]

        coming = fetch(0)
        for start in range(0, n, size):
            tables = [wait and wait() for wait in coming]
            coming = fetch(start + size) if start + size < n else []
            yield task(self.conversion.part(self.backend, start, *tables), *arguments)
            del tables
        self.check_files()

    def check_files(self) -> None:
        for watch in self.watches:
            watch.check()


def _alone(part: Sample) -> Gathered:
    return (part,)
