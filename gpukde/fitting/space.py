"""From an estimator's ``metric`` to the rows that it sums or searches over, and to their queries."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from gpukde.backends.protocol import Backend
from gpukde.curves import PLS, LinearMap, SemiMetric
from gpukde.fitting.base import TableEstimator, weighted_sample
from gpukde.inputs import Library, Table, read_table
from gpukde.metrics import NAMED_EXPONENTS, is_norm, norm_exponent
from gpukde.sums import Array, Queries, Sample
from gpukde.sums.measured import Measured, Scores
from gpukde.sums.search import batches

CALL_NUMBERS = 2**23


@dataclass(frozen=True)
class _Called:
    """Distances from a user's function, which gets blocks in the library that the training data came in."""

    function: Callable[[Any, Any], Any]
    library: Library

    def __call__(self, sample: Sample, queries: Array) -> Array:
        backend, points = sample.backend, sample.points.coordinates
        distances = sample.xp.empty((len(queries), len(points)))
        # The function may well make every difference at once, and may write to its arguments.
        step = max(1, CALL_NUMBERS // queries.size)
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
            _refuse_negative(table.low.min(), "the result of metric")
            distances[:, start : start + step] = table.array
        return distances


@dataclass(frozen=True)
class _Precomputed:
    """Distances from the training matrix. A point's one coordinate is its row number in it, or its first copy's.

    A query is either such a point or a row of distances to all the training rows.
    """

    matrix: Sample

    def __call__(self, sample: Sample, queries: Array) -> Array:
        matrix = self.matrix.points.coordinates
        if queries.shape[1] < len(matrix):
            queries = matrix[queries[:, 0].astype(np.int64)]
        return queries.take(sample.points.coordinates[:, 0].astype(np.int64), axis=1)


class MetricEstimator(TableEstimator):
    """An estimator whose ``metric`` is a norm, a semi-metric for curves, a callable or "precomputed"."""

    metric: Any
    _map: LinearMap | None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = tags.input_tags.positive_only = _is_precomputed(self.metric)
        return tags

    def _place_rows(self, backend: Backend, table: Table, weights: Array | None, values: Array) -> Sample | Measured:
        """Return the rows of positive weight under the metric, and set ``_p``, the norm of their coordinates."""
        xp, metric, n = backend.xp, self.metric, len(table.array)
        _check_metric(metric)
        self._p, self._map, self._fitted_metric = norm_exponent(metric) if is_norm(metric) else 2.0, None, _kind(metric)
        given = table
        if _is_precomputed(metric):
            if table.array.shape[1] != n:
                raise ValueError(
                    f"With metric='precomputed', X must be a square matrix of distances, got {table.array.shape}."
                )
            _refuse_negative(table.low.min(), "X under metric='precomputed'")
            table = Table(
                _first_copies(xp, table.array).astype(np.float64)[:, None], np.zeros(1), np.full(1, n - 1.0), False
            )
        plain, kept = weighted_sample(backend, table, weights, values)
        # Leave-one-out answers for every row given, so the rows of weight zero are kept aside.
        self._dropped = None
        if kept is not None:
            dropped = xp.flatnonzero(weights == 0)
            self._dropped = backend.to_host(dropped), backend.to_host(table.array[dropped])
        if isinstance(metric, SemiMetric):
            curves = plain.points
            targets = self._targets(xp, curves.values) if isinstance(metric, PLS) else None
            self._map = metric.learn(backend, replace(curves, values=targets))
            return Scores(backend, self._map(xp, curves.coordinates), curves.weights, curves.values)
        if _is_precomputed(metric):
            return Measured(plain, _Precomputed(Sample(backend, given.array, extent=(given.low, given.high))))
        if not callable(metric):
            return plain
        distances, few = _Called(metric, self._library), plain.take(xp.arange(min(len(plain), 3)))
        # A function that returns the wrong thing is better refused now than at the first prediction.
        distances(few, few.points.coordinates[:2])
        return Measured(plain, distances)

    def _targets(self, xp: Any, values: Array) -> Array:
        """Return the (C, n) responses that a supervised semi-metric learns from, given the value columns."""
        return values

    def _queries(self, X: Any) -> Queries:
        """Return the rows of X as queries of the fitted sample."""
        rows = self._read_queries(X)
        if self._fitted_metric == "precomputed" and len(rows):
            _refuse_negative(float(rows.min()), "X under metric='precomputed'")
        return self._placed(rows)

    def _placed(self, rows: Array) -> Queries:
        return Queries(rows if self._map is None else self._map(self._sample.xp, rows))

    def _at_own_rows(self, evaluate: Callable[[Queries], Array]) -> Array:
        """Return ``evaluate``'s (C, m) results at every training row, each with that row left out."""
        sample = self._sample
        results = evaluate(sample.own_queries(leave_out=True))
        if self._dropped is None:
            return results
        rows, coordinates = self._dropped
        order = np.argsort(np.concatenate([self._kept_rows(), rows]))
        others = evaluate(self._placed(sample.backend.asarray(coordinates)))
        return sample.xp.concatenate([results, others], axis=1)[:, sample.xp.asarray(order)]

    def _kept_rows(self) -> np.ndarray:
        """Return the number that each of the sample's rows had in X."""
        dropped = np.empty(0, np.int64) if self._dropped is None else self._dropped[0]
        return np.delete(np.arange(len(self._sample) + len(dropped)), dropped)

    def _grid_axes(self, grid: Any, columns: int, margins: Any) -> tuple[tuple[np.ndarray, ...], bool]:
        check_is_fitted(self)
        if self._fitted_metric in ("curves", "precomputed"):
            raise ValueError(f"predict_grid has no meaning under {_NAMES[self._fitted_metric]}. Use predict.")
        return super()._grid_axes(grid, columns, margins)

    def _require_coordinates(self, feature: str) -> None:
        """Refuse, at ``fit``, what needs differences of rows and not only their distances."""
        if (kind := _kind(self.metric)) in ("callable", "precomputed"):
            raise ValueError(f"{feature} has no meaning under {_NAMES[kind]}. Use a norm or a metric for curves.")

    def _require_columns(self, feature: str) -> None:
        """Refuse what needs the fitted model's distances to be a norm of X's own columns."""
        if self._fitted_metric != "norm":
            raise ValueError(
                f"{feature} has no meaning under {_NAMES[self._fitted_metric]}. It needs a norm as metric."
            )


_NAMES = {"curves": "a semi-metric for curves", "callable": "a callable metric", "precomputed": "metric='precomputed'"}


def _first_copies(xp: Any, matrix: Array) -> Array:
    """Return each row's number, or that of an earlier row with the same distances to and from all the rows."""
    own, closest = xp.arange(len(matrix)), matrix.argmin(axis=1)
    suspects = xp.flatnonzero(closest < own)
    for span in batches(len(suspects), 4 * len(matrix)):
        rows, twins = suspects[span], closest[suspects[span]]
        alike = (matrix[rows] == matrix[twins]).all(axis=1) & (matrix[:, rows] == matrix[:, twins]).all(axis=0)
        own[rows] = xp.where(alike, twins, rows)
    return own


def _is_precomputed(metric: Any) -> bool:
    return isinstance(metric, str) and metric == "precomputed"


def _kind(metric: Any) -> str:
    if isinstance(metric, SemiMetric):
        return "curves"
    return "precomputed" if _is_precomputed(metric) else "callable" if callable(metric) else "norm"


def _check_metric(metric: Any) -> None:
    if isinstance(metric, type):
        raise ValueError(f"metric must be an instance, such as {metric.__name__}(...), and not the class itself.")
    if _kind(metric) == "norm" and not is_norm(metric):
        raise ValueError(
            f"metric must be one of {[*NAMED_EXPONENTS, 'precomputed']}, Minkowski(p), a semi-metric from "
            f"gpukde.curves or a callable, got {metric!r}."
        )


def _refuse_negative(least: float, name: str) -> None:
    if least < 0:
        raise ValueError(f"Negative values in data: {name} must hold distances, and the least is {least:g}.")
