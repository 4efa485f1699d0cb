"""What every estimator on a table does: read its rows at ``fit``, and its queries and grids afterwards."""

import functools
import inspect
import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from gpukde.backends import HOST, get_backend
from gpukde.backends.protocol import Backend
from gpukde.fitting.batches import Method, NeedsSlabs, batch_size
from gpukde.fitting.streaming import read_chunks, require_room
from gpukde.frames import are_names, check_labels, column_labels, column_names, warn_of_unmatched_names
from gpukde.grid import Grid, check_axes, default_nodes, node_counts, occupied_range
from gpukde.inputs import Library, Table, read_table, read_weights
from gpukde.limits import require_memory
from gpukde.names import by_label
from gpukde.statistics.responses import Responses
from gpukde.sums import Array, Sample, Summable
from gpukde.sums.chunked.sample import Chunked
from gpukde.sums.chunked.source import row_bytes

MOST_NODES = 2**29
MOST_AXES = 30
# With the tails of the kernels, picked axes then hold 99% of the weight.
MOST_CROPPED = 0.008


def on_own_device(function: Method) -> Method:
    """Let a function of a fitted model run on that model's GPU, whichever is current in the calling thread."""

    @functools.wraps(function)
    def selecting(model: Any, *arguments: Any, **options: Any) -> Any:
        with getattr(getattr(model, "_sample", None), "backend", HOST).selected():
            return function(model, *arguments, **options)

    return cast(Method, selecting)


class TableEstimator(BaseEstimator):
    """``fit`` calls `_read_rows` and keeps a `Summable` as ``_sample``."""

    backend: str
    n_features_in_: int
    _names: list[str] | None
    _column_labels: list[Any] | None = None
    _sample: Summable

    def __init_subclass__(cls, **options: Any) -> None:
        for name, member in list(vars(cls).items()):
            # A fit takes the current device.
            if inspect.isfunction(member) and not name.startswith(("_", "fit")):
                setattr(cls, name, on_own_device(member))
        super().__init_subclass__(**options)

    @property
    def _sums_per_query(self) -> int:
        """About how many numbers the work on one query holds beside its coordinates. It sizes batches."""
        return 1

    @property
    def _sums_again(self) -> bool:
        """Whether one call's sums may lead it to ask for more."""
        return False

    @property
    def backend_(self) -> str:
        """The backend that runs: "cuda" or "numpy"."""
        check_is_fitted(self)
        return self._sample.outline.workers if isinstance(self._sample, Chunked) else self._sample.backend.name

    def __sklearn_is_fitted__(self) -> bool:
        return "_sample" in vars(self)

    def _batch_size(self, count: int, columns: int) -> int | None:
        d = self.n_features_in_
        return batch_size(self._sample.backend, count, columns, self._sample.held_rows * (row_bytes(d) - 8 * d))

    def _read_rows(self, X: Any, sample_weight: Any) -> tuple[Backend, Table, Array | None]:
        """Return the backend, a copy of X on it, and weights in [0, 1]. The model counts as unfitted from here."""
        self.__dict__.pop("_sample", None)
        backend = get_backend(self.backend)
        require_room(X, backend, type(self).__name__)
        table = read_table(X, "X", backend, copy=True)
        weights = read_weights(sample_weight, len(table.array), backend)
        self._note_columns(X, table.array.shape[1])
        return backend, table, weights

    def _read_chunks(
        self, X: Any, sample_weight: Any, y: Any = None, scaled: bool = True
    ) -> tuple[Chunked, Responses | None] | None:
        """Return the rows in chunks and y's scaling, or None if they are better held whole, by `_read_rows`."""
        self.__dict__.pop("_sample", None)
        found = read_chunks(X, sample_weight, y, self.backend, scaled)
        if found is not None:
            self._note_columns(X, len(found[0].points.low))
        return found

    def _note_columns(self, X: Any, count: int) -> None:
        self.__dict__.pop("feature_names_in_", None)
        self._column_labels = labels = column_labels(X)
        if are_names(labels):
            self.feature_names_in_ = np.array(labels, dtype=object)
        self.n_features_in_ = count
        self._names = column_names(X) if labels is None or are_names(labels) else None
        self._library = Library.of(X)

    def _read_queries(self, X: Any) -> Array:
        check_is_fitted(self)
        labels, names = column_labels(X), getattr(self, "feature_names_in_", None)
        check_labels(labels, self._column_labels if names is None else names, "X", "the training data")
        warn_of_unmatched_names(labels, names is not None, type(self).__name__)
        table = read_table(X, "X", self._sample.backend, allow_empty=True)
        d = table.array.shape[1]
        if table.flat and self.n_features_in_ > 1:
            raise ValueError(
                f"Expected 2D array, got 1D array instead: this model has {self.n_features_in_} columns. "
                "Reshape your data using array.reshape(1, -1) if it contains a single sample."
            )
        if d != self.n_features_in_:
            raise ValueError(
                f"X has {d} features, but {type(self).__name__} is expecting {self.n_features_in_} features as input."
                + " If it has a row for each variable, transpose it." * (len(table.array) == self.n_features_in_)
            )
        return table.array

    def _export(self, result: Array, like: Any = None) -> Any:
        """Return a result in the library of ``like``, or of the training data."""
        return (self._library if like is None else Library.of(like)).export(self._sample.backend, result)

    def _read_axes(self, grid: Any, columns: int, margins: Any = 0.0) -> tuple[np.ndarray, ...]:
        """Return `_grid_axes` for a method under `by_slabs`."""
        axes, _ = self._grid_axes(grid, columns, margins)
        if size := self._batch_size(math.prod(map(len, axes)), len(axes) + columns):
            raise NeedsSlabs(axes, size)
        return axes

    def _grid_axes(self, grid: Any, columns: int, margins: Any) -> tuple[tuple[np.ndarray, ...], bool]:
        """Return a grid's axes and whether the library picked them, having checked that ``columns`` numbers a node fit.

        Axes asked for by count span the data and ``margins`` more.
        """
        check_is_fitted(self)
        d, sample = self.n_features_in_, self._sample
        if d > MOST_AXES:
            raise ValueError(f"A grid has at most {MOST_AXES} axes, and X has {d} columns. Evaluate at chosen points.")
        grid = by_label(grid, self._names, "grid")
        counts = node_counts(default_nodes(d) if grid is None else grid, d)
        axes = () if counts else check_axes(grid, d)
        nodes = math.prod(counts or map(len, axes))
        asked, remedy = f"grid has {nodes:,} nodes", "Use fewer nodes, or evaluate at chosen points."
        if nodes > MOST_NODES:
            raise ValueError(f"{asked}, and the limit is {MOST_NODES:,}. {remedy}")
        # The result is held twice while its slabs are joined.
        require_memory(sample.backend if self._library.on_device else HOST, 16 * nodes * columns, asked, remedy)
        return (self._even_axes(counts, margins), True) if counts else (axes, False)

    def _span(self, margins: Any) -> tuple[np.ndarray, np.ndarray]:
        low, high = _held_range(self._sample)
        return low - margins, high + margins

    def _even_axes(self, counts: Sequence[int], margins: Any) -> tuple[np.ndarray, ...]:
        low, high = self._span(margins)
        widening = np.where(low < high, 0, np.maximum(abs(low) * 1e-6, 0.5))
        return tuple(
            np.linspace(a, b, count) for a, b, count in zip(low - widening, high + widening, counts, strict=True)
        )

    def _grid(self, axes: tuple[np.ndarray, ...], values: Array) -> Grid:
        """Return values of shape (nodes, ...) as a `Grid`."""
        names = self._names or [f"x{k}" for k in range(len(axes))]
        return Grid(axes, self._export(values.reshape(*map(len, axes), *values.shape[1:])), tuple(names))


def _held_range(sample: Summable) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns' occupied ranges, stretched until the rows left outside weigh little."""
    rows, xp, extent = sample.plain.points, sample.xp, (sample.points.low, sample.points.high)
    low, high = occupied_range(sample.plain.cloud.probe, *extent)
    if np.array_equal((low, high), extent):
        return low, high
    # How far each row lies outside, in units of the range.
    beyond = xp.zeros(len(rows))
    for k in np.flatnonzero((low > extent[0]) | (high < extent[1])).tolist():
        x, a, b = rows.coordinates[:, k], float(low[k]), float(high[k])
        beyond = xp.maximum(beyond, xp.maximum(a - x, x - b) / (b - a))
    outside = xp.flatnonzero(beyond)
    outside = outside[xp.argsort(-beyond[outside])]
    kept = outside[xp.cumsum(xp.ones(len(outside)) * rows.amounts(0, outside)) > MOST_CROPPED * rows.total_weight]
    ends = sample.backend.extent(rows.coordinates[kept]) if len(kept) else (low, high)
    return np.minimum(low, ends[0]), np.maximum(high, ends[1])


def weighted_sample(
    backend: Backend, table: Table, weights: Array | None, values: Array | None = None
) -> tuple[Sample, Array | None]:
    """Return the rows of positive weight as a sample, and their row numbers if some were dropped."""
    sample = Sample(backend, table.array, weights, values, (table.low, table.high))
    if weights is None or float(weights.min()) > 0:
        return sample, None
    kept = backend.xp.flatnonzero(weights)
    return sample.take(kept), kept
