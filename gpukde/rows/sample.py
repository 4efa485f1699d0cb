"""`Sample`: rows that lie on a backend."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpukde.backends import available_backend
from gpukde.backends.protocol import Backend
from gpukde.backends.values import Array, Extent, Points, Queries
from gpukde.rows.base import Move, Pending, Rows
from gpukde.rows.sketch import Sketch

Gathered = tuple["Sample", ...] | None
"""Rows from some parts, or None once they have proved too many."""

ARRAYS = {"coordinates": 0, "weights": 0, "values": 1, "numbers": 0, "keys": 0, "groups": 0, "widths": 0}
"""A sample's arrays, and the axis of each that runs over the rows."""


class Sample(Rows):
    """``coordinates`` (n, d), ``weights`` (n,) or None, and ``values`` (C, n) in [−1, 1] or None; float64 in C order.

    A row is left out by its number. ``numbers`` holds those in a larger table, if these rows are a part of one.
    ``keys`` (n, K) and ``groups`` (n,) are those of `Points`. A row that has a group is left out with all of it.
    ``widths`` (n,) holds each row's multiple of the bandwidth, if they differ.
    """

    resident = True

    def __init__(
        self,
        backend: Backend,
        coordinates: Array,
        weights: Array | None = None,
        values: Array | None = None,
        numbers: Array | None = None,
        keys: Array | None = None,
        groups: Array | None = None,
        widths: Array | None = None,
        extent: Extent | None = None,
    ) -> None:
        self.backend, self.kept, self.sketch = backend, {}, Sketch(backend, coordinates, extent)
        self.coordinates, self.weights, self.values, self.numbers = coordinates, weights, values, numbers
        self.keys, self.groups, self.widths = keys, groups, widths

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.backend.name, *self.on_host())

    def on_host(self) -> list[np.ndarray | None]:
        return [None if (array := getattr(self, name)) is None else self.backend.to_host(array) for name in ARRAYS]

    def replaced(self, **arrays: Array | None) -> "Sample":
        """Return the same rows with some of their arrays changed."""
        extent = None if "coordinates" in arrays else self.sketch.known_extent
        return Sample(self.backend, **{name: getattr(self, name) for name in ARRAYS} | arrays, extent=extent)

    @staticmethod
    def from_host(backend: Backend, *arrays: np.ndarray | None) -> "Sample":
        return Sample(backend, *(None if array is None else backend.xp.asarray(array) for array in arrays))

    @staticmethod
    def joined(parts: Sequence["Sample"]) -> "Sample":
        first, xp = parts[0], parts[0].xp
        if len(parts) == 1:
            return first
        arrays = (
            None if getattr(first, name) is None else xp.concatenate([getattr(part, name) for part in parts], axis)
            for name, axis in ARRAYS.items()
        )
        return Sample(first.backend, *(None if array is None else xp.ascontiguousarray(array) for array in arrays))

    @property
    def share(self) -> "Sample":  # type: ignore[override]
        return self

    @functools.cached_property
    def total_weight(self) -> float:  # type: ignore[override]
        return float(len(self) if self.weights is None else self.weights.sum())

    @functools.cached_property
    def effective_size(self) -> float:  # type: ignore[override]
        return len(self) if self.weights is None else self.total_weight**2 / float(self.weights @ self.weights)

    @functools.cached_property
    def lightest(self) -> float:  # type: ignore[override]
        return 1.0 if self.weights is None else float(self.weights.min())

    @functools.cached_property
    def points(self) -> Points:
        """The rows as a backend takes them."""
        return Points(
            self.coordinates, self.weights, self.values, self.total_weight, self.low, self.high, self.keys, self.groups
        )

    amounts = Points.amounts

    def each(self, task: Callable[..., Any], *arguments: Pending) -> Iterator[Pending]:
        yield task(self, *arguments)

    def whole(self, purpose: str) -> "Sample":
        return self

    def moved(self, move: Move) -> "Sample":  # type: ignore[override]
        if np.array_equal(move.extent(self.low, self.high), self.sketch.extent):
            return self
        return self.replaced(coordinates=move.place(self.xp, self.coordinates))

    def take(self, index: Array) -> "Sample":
        arrays = ((getattr(self, name), axis) for name, axis in ARRAYS.items())
        return Sample(
            self.backend, *(None if array is None else array.take(index, axis=axis) for array, axis in arrays)
        )

    def weighted(self, weights: Array | None, values: Array | None) -> "Sample":
        """Return rows at the same coordinates, with no numbers."""
        return self.replaced(weights=weights, values=values, numbers=None)

    def with_values(self, values: Array | None) -> "Sample":
        return self.weighted(self.weights, values)

    def without_weightless(self) -> "Sample":
        return self if not len(self) or self.lightest > 0 else self.take(self.xp.flatnonzero(self.weights))

    def as_queries(self, leave_out: bool) -> Queries:
        """Return the rows as queries of their table, each leaving itself out if asked."""
        queries = Queries(self.coordinates, keys=self.keys)
        queries = replace(queries, groups=self.groups, weights=self.weights) if leave_out else queries
        if self.numbers is not None:
            return replace(queries, exclude=self.numbers if leave_out else None)
        exclude = self.xp.arange(len(self)) if leave_out else None
        return replace(queries, exclude=exclude, own=True, extent=self.sketch.extent)

    def totals(self, columns: Sequence[Array]) -> np.ndarray:
        """Return each column's sum, with the rows' weights."""
        return np.array([float((x if self.weights is None else x * self.weights).sum()) for x in columns])

    def tree(self, scales: np.ndarray, queries: float) -> Any:
        """Return the rows in tiles: ordered in space, unless that costs more than skipping could save."""
        costs, n = self.backend.costs, len(self)

        def serves(kept: tuple[np.ndarray, Any]) -> bool:
            return bool(np.ptp(np.log(kept[0] / scales)) < math.log(4))

        unordered = n * queries * (costs.pair + len(scales) * costs.pair_axis) < n * costs.ordered_point + costs.call
        if unordered and not ((kept := self.kept.get("tree")) and serves(kept)):
            return self.keep("tiles", lambda: self.backend.build_tree(self.points, None))
        return self.keep("tree", lambda: (scales, self.backend.build_tree(self.points, scales)), serves)[1]


def gathered(most: float, first: Gathered, second: Gathered) -> Gathered:
    return None if first is None or second is None or sum(map(len, first + second)) > most else first + second


def _unpickled(backend_name: str, *arrays: np.ndarray | None) -> Sample:
    return Sample.from_host(available_backend(backend_name), *arrays)
