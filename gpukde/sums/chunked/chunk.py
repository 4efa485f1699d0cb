"""One chunk of rows on a backend."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpukde.backends.protocol import Backend
from gpukde.backends.values import Array, Points
from gpukde.domain import Domain
from gpukde.sums.folded import Folded
from gpukde.sums.sample import Sample
from gpukde.sums.summable import Summable


@dataclass(frozen=True, eq=False)
class NumberedPoints(Points):
    numbers: Array


class Rows(NamedTuple):
    """The arrays of a `Sample`, and the rows' increasing ``numbers`` in the whole table."""

    coordinates: Array
    weights: Array | None
    values: Array | None
    numbers: Array

    def take(self, xp: Any, index: Array) -> "Rows":
        weights = None if self.weights is None else self.weights[index]
        values = None if self.values is None else xp.ascontiguousarray(self.values[:, index])
        return Rows(self.coordinates.take(index, axis=0), weights, values, self.numbers[index])

    def moved(self, move: Callable[[Array], Array]) -> "Rows":
        return Rows._make(None if array is None else move(array) for array in self)

    def sample(self, backend: Backend) -> Sample:
        return Sample(backend, self.coordinates, self.weights, self.values)

    def points(self, backend: Backend) -> NumberedPoints:
        return NumberedPoints(**vars(self.sample(backend).points), numbers=self.numbers)

    @staticmethod
    def joined(xp: Any, parts: Sequence["Rows"]) -> "Rows":
        coordinates, weights, values, numbers = zip(*parts, strict=True)
        return Rows(
            xp.concatenate(coordinates),
            None if weights[0] is None else xp.concatenate(weights),
            None if values[0] is None else xp.ascontiguousarray(xp.concatenate(values, axis=1)),
            xp.concatenate(numbers),
        )


@dataclass(frozen=True, eq=False)
class Reading:
    """How the given numbers become rows: weights over ``heaviest`` (None to drop them), and y in units of ``scale``."""

    heaviest: float | None = 1.0
    centre: np.ndarray | None = None
    scale: np.ndarray | None = None
    domain: Domain | None = None

    def rows(self, xp: Any, given: Rows) -> Rows:
        weights = None if given.weights is None or self.heaviest is None else given.weights / self.heaviest
        values = given.values
        if values is not None and self.centre is not None and self.scale is not None:
            values = (values - xp.asarray(self.centre[:, None])) / xp.asarray(self.scale[:, None])
        return Rows(given.coordinates, weights, values, given.numbers)

    def summable(self, sample: Sample) -> Summable:
        return sample if self.domain is None else Folded(sample, self.domain)


class Chunk:
    """Rows ``first`` onwards of a table of ``n`` rows. ``tables`` are X, the weights and y, each 2-D or None."""

    def __init__(self, backend: Backend, reading: Reading, n: int, first: int, tables: Sequence[Array | None]) -> None:
        self.backend, self.xp, self.reading, self.first, self.tables = backend, backend.xp, reading, first, tables
        self.size = len(tables[0])  # type: ignore[arg-type]
        self.log_share = math.log(self.size / n)

    @functools.cached_property
    def every(self) -> Rows:
        """All the rows, those of weight zero too."""
        xp, (coordinates, weights, y) = self.xp, self.tables
        given = Rows(
            coordinates,
            None if weights is None else weights.ravel(),
            None if y is None else xp.ascontiguousarray(y.T),
            xp.arange(self.first, self.first + self.size),
        )
        with np.errstate(over="ignore"):
            return self.reading.rows(xp, given)

    @functools.cached_property
    def kept(self) -> Rows:
        """The rows of positive weight."""
        rows = self.every
        if rows.weights is None or float(rows.weights.min()) > 0:
            return rows
        return rows.take(self.xp, self.xp.flatnonzero(rows.weights))

    @functools.cached_property
    def sample(self) -> Sample | None:
        return self.kept.sample(self.backend) if len(self.kept.numbers) else None
