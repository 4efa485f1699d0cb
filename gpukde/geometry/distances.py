"""Distances that come from a function or a matrix, and not from a norm."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpukde.backends.protocol import Backend
from gpukde.backends.values import Array
from gpukde.inputs import Library, read_table

BLOCK_NUMBERS = 2**23


class Called(NamedTuple):
    """A user's function, which gets blocks in the library that the training data came in."""

    function: Callable[[Any, Any], Any]
    library: Library

    @property
    def kind(self) -> str:
        return "callable"

    def __call__(self, backend: Backend, queries: Array, points: Array) -> Array:
        distances = backend.xp.empty((len(queries), len(points)))
        # The function may well make every difference at once, and may write to its arguments.
        step = max(1, BLOCK_NUMBERS // queries.size)
        for start in range(0, len(points), step):
            blocks = queries, points[start : start + step]
            result = self.function(*(self.library.export(backend, block.copy()) for block in blocks))
            table, shape = read_table(result, "The result of metric", backend), tuple(map(len, blocks))
            if table.flat or table.array.shape != shape:
                raise ValueError(
                    f"A callable metric takes two blocks of rows and returns all their distances: here shape {shape}, "
                    f"not {tuple(getattr(result, 'shape', ()))}. For a function of two single rows, use "
                    "lambda a, b: scipy.spatial.distance.cdist(a, b, function)."
                )
            refuse_negative(table.low.min(), "the result of metric")
            distances[:, start : start + step] = table.array
        return distances


class Precomputed(NamedTuple):
    """The training matrix. A point's one coordinate is its row number in it, or its first copy's.

    A query is either such a point or a row of distances to all the training rows.
    """

    matrix: Array

    @property
    def kind(self) -> str:
        return "precomputed"

    def __call__(self, backend: Backend, queries: Array, points: Array) -> Array:
        if queries.shape[1] < len(self.matrix):
            queries = self.matrix[queries[:, 0].astype(np.int64)]
        return queries.take(points[:, 0].astype(np.int64), axis=1)

    def points(self, xp: Any) -> Array:
        """Return each row's number, or that of an earlier row with the same distances to and from all the rows."""
        matrix, step = self.matrix, max(1, BLOCK_NUMBERS // len(self.matrix))
        own, closest = xp.arange(len(matrix)), matrix.argmin(axis=1)
        suspects = xp.flatnonzero(closest < own)
        for start in range(0, len(suspects), step):
            twins = closest[rows := suspects[start : start + step]]
            alike = (matrix[rows] == matrix[twins]).all(axis=1) & (matrix[:, rows] == matrix[:, twins]).all(axis=0)
            own[rows] = xp.where(alike, twins, rows)
        return own.astype(np.float64)[:, None]


Distances = Called | Precomputed
"""From m queries and n points to a new (m, n) array of their distances."""


def refuse_negative(least: float, name: str = "X under metric='precomputed'") -> None:
    if least < 0:
        raise ValueError(f"Negative values in data: {name} must hold distances, and the least is {least:g}.")
