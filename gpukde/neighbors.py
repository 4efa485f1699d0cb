"""Regression and classification by the k nearest neighbours."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin
from sklearn.utils.validation import check_is_fitted

from gpukde.backends.protocol import Backend
from gpukde.fitting.batches import by_rows, by_slabs
from gpukde.fitting.space import MetricEstimator
from gpukde.grid import Grid
from gpukde.inputs import Library, Table, check_same_rows, read_table
from gpukde.quantile import check_quantile, pinball_d2
from gpukde.selection import Selection
from gpukde.statistics.counts import COSTLY_REACH, check_count, choose_count
from gpukde.statistics.decision import AccuracyMixin, bayes_decision, check_loss, export_labels, read_labels
from gpukde.statistics.responses import R2Mixin, Responses, require_responses
from gpukde.sums import Array, Queries, Sample
from gpukde.sums.measured import Measured
from gpukde.sums.neighbourhoods import Means, Quantiles, Shares, Summary, class_numbers
from gpukde.sums.nodes import Nodes
from gpukde.sums.search import distinct_queries, ranked

SCORED_NEIGHBOURS = 2**24


class _NeighborsEstimator(MetricEstimator, ABC):
    n_neighbors: int | str
    n_neighbors_: int
    selection_: Selection | None
    _sample: Sample | Measured

    @by_rows
    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """Return the (m, k) distances and row numbers of exactly k neighbours, by distance and then by row.

        Without X, the queries are the training rows, and none is its own neighbour. Nor is any row of weight zero.
        """
        check_is_fitted(self)
        sample, xp = self._sample, self._sample.xp
        k = self.n_neighbors_ if n_neighbors is None else n_neighbors
        k = check_count(k, "n_neighbors", len(sample) - (X is None))
        if X is None:
            both = self._at_own_rows(lambda queries: xp.hstack([*ranked(sample, queries, k, self._p)]).T).T
            distances, rows = xp.ascontiguousarray(both[:, :k]), both[:, k:].astype(np.int64, order="C")
        else:
            queries, copies = distinct_queries(sample.backend, self._queries(X))
            distances, rows = (part[copies] for part in ranked(sample, queries, k, self._p))
        rows = self._export(rows if self._dropped is None else xp.asarray(self._kept_rows())[rows], X)
        return (self._export(distances, X), rows) if return_distance else rows

    def _fit_rows(
        self, backend: Backend, table: Table, weights: Array | None, values: Array, every: int, continuous: bool
    ) -> None:
        """Finish ``fit``. ``every`` and ``continuous`` are as for `choose_count`."""
        k, self.selection_ = self.n_neighbors, None
        if isinstance(k, str) and k != "cv":
            raise ValueError(f"n_neighbors must be a positive integer or 'cv', got {k!r}.")
        sample = self._place_rows(backend, table, weights, values)
        if isinstance(k, str):
            self.selection_ = choose_count(
                sample, self._scores, every=every, budget=SCORED_NEIGHBOURS, continuous=continuous
            )
            k = int(self.selection_.bandwidth)
        self.n_neighbors_ = check_count(k, "n_neighbors", len(sample))
        self._sample = sample

    @abstractmethod
    def _summary(self, sample: Sample | Measured) -> Summary: ...

    @abstractmethod
    def _losses(self, xp: Any, summaries: Array, values: Array) -> Array:
        """Return the (m, J) losses of (size, m, J) summaries at rows with these (C, m) values."""

    def _scores(self, sample: Sample | Measured, ks: np.ndarray, rows: Array | None) -> np.ndarray:
        xp, queries, summary = sample.xp, sample.own_queries(leave_out=True), self._summary(sample)
        queries = queries if rows is None else queries.take(rows)
        weights, totals = xp.ones(len(queries)) * sample.points.amounts(0, queries.exclude), xp.zeros(len(ks))
        assert queries.exclude is not None
        for span, summaries in summary.scan(queries, ks):
            totals += weights[span] @ self._losses(xp, summaries, summary.values[:, queries.exclude[span]])
        # Equal scores must stay equal, in whatever order their columns were added up.
        scores = sample.backend.to_host(totals / weights.sum())
        return np.where(np.isclose(scores, scores.min(), rtol=1e-12, atol=0), scores.min(), scores)

    def _at(self, queries: Queries) -> Array:
        return self._summary(self._sample).at(queries, self.n_neighbors_)

    def _on_grid(
        self, grid: Any, columns: int, evaluate: Callable[[Queries], Array]
    ) -> tuple[tuple[np.ndarray, ...], Array]:
        axes, xp = self._read_axes(grid, columns), self._sample.xp
        return axes, xp.concatenate([evaluate(Queries(nodes)) for _, nodes in Nodes(xp, axes).batches(None)], axis=-1)


class KNeighborsRegressor(MultiOutputMixin, R2Mixin, _NeighborsEstimator):
    """The weighted mean of y over the ``n_neighbors`` nearest rows and every row tied with the last of them.

    With ``quantile``, a number strictly between 0 and 1 or a list of them, the least y whose cumulative weight reaches
    it. ``n_neighbors="cv"`` minimises the leave-one-out squared or pinball loss; ``n_neighbors_`` holds the result.
    ``metric`` is a norm, a semi-metric from `gpukde.curves`, a callable or "precomputed".
    """

    def __init__(
        self, n_neighbors: int | str = 5, *, quantile: Any = None, metric: Any = "euclidean", backend: str = "auto"
    ) -> None:
        self.n_neighbors = n_neighbors
        self.quantile = quantile
        self.metric = metric
        self.backend = backend

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Take the rows of X, (n, d) or (n,), with one response, (n,), or several, (n, C).

        Weights count in the mean or quantile. They do not change which rows are nearest, unless they are zero.
        """
        self._levels = None if self.quantile is None else check_quantile(self.quantile)
        backend, table, weights = self._read_rows(X, sample_weight)
        responses, n = read_table(require_responses(y, type(self).__name__), "y", backend), len(table.array)
        check_same_rows("y", len(responses.array), n)
        # A power of two scales exactly, so that a quantile, or one neighbour's mean, is one of the y.
        self._scale = math.ldexp(1.0, min(math.frexp(max(-responses.low.min(), responses.high.max()))[1], 1023))
        self._responses = Responses.exact(y, np.full_like(responses.low, self._scale), responses.flat)
        self._shape = () if responses.flat else responses.low.shape
        self._shape += () if self._levels is None else self._levels.shape
        values = backend.xp.ascontiguousarray(responses.array.T / self._scale)
        self._fit_rows(backend, table, weights, values, n if self._levels is None else COSTLY_REACH, continuous=True)
        return self

    @by_rows
    def predict(self, X: Any) -> Any:
        """Return an array of shape (m,), with a further axis for several responses, then one for several quantiles."""
        return self._export(self._restored(self._at(self._queries(X))), X)

    @by_slabs
    def predict_grid(self, grid: Any = None) -> Grid:
        """Return the estimate on a grid: a number of nodes along each axis, or a list of increasing axes."""
        check_is_fitted(self)
        axes, summaries = self._on_grid(grid, math.prod(self._shape), self._at)
        return self._grid(axes, self._restored(summaries))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R² for means. For quantiles return D², one minus the pinball loss over that of the best constant."""
        check_is_fitted(self)
        if self._levels is None:
            return super().score(X, y, sample_weight)
        return pinball_d2(y, self.predict(X), self._levels.ravel().tolist(), sample_weight)

    def _restored(self, summaries: Array) -> Array:
        return (summaries.T * self._scale).reshape(summaries.shape[1], *self._shape)

    def _summary(self, sample: Sample | Measured) -> Summary:
        if self._levels is None:
            return Means(sample, self._p)
        return Quantiles(sample, self._p, self._levels.ravel().tolist())

    def _losses(self, xp: Any, summaries: Array, values: Array) -> Array:
        if self._levels is None:
            return (((values[..., None] - summaries) * self._scale) ** 2).mean(axis=0)
        residuals = values[:, None, :, None] - summaries.reshape(len(values), -1, *summaries.shape[1:])
        levels = xp.asarray(self._levels.reshape(-1, 1, 1))
        return (residuals * (levels - (residuals < 0))).mean(axis=(0, 1)) * self._scale


class KNeighborsClassifier(AccuracyMixin, _NeighborsEstimator):
    """Weighted class shares among the ``n_neighbors`` nearest rows and every row tied with the last of them.

    The prediction is the class g that minimises ``Σ_k loss[k, g] share[k]``, in the order of ``classes_``: by default
    the commonest, and of equals the first. ``n_neighbors="cv"`` minimises that loss, leaving one row out at a time.
    """

    def __init__(
        self, n_neighbors: int | str = 5, *, loss: Any = None, metric: Any = "euclidean", backend: str = "auto"
    ) -> None:
        self.n_neighbors = n_neighbors
        self.loss = loss
        self.metric = metric
        self.backend = backend

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Take the rows of X, (n, d) or (n,), with their labels, (n,): numbers or strings."""
        backend, table, weights = self._read_rows(X, sample_weight)
        self.classes_, codes = read_labels(y, len(table.array), backend, weights, type(self).__name__)
        self._loss = check_loss(self.loss, self.classes_)
        self._fit_rows(backend, table, weights, codes[None] / len(self.classes_), len(codes), continuous=False)
        return self

    @by_rows
    def predict_proba(self, X: Any) -> Any:
        """Return the (m, classes) shares, in the order of ``classes_``."""
        return self._export(self._at(self._queries(X)).T, X)

    @by_rows
    def predict(self, X: Any) -> Any:
        """Return the label of least expected loss at each row of X."""
        return self._labels(self._decide(self._queries(X)), Library.of(X))

    @by_slabs
    def predict_grid(self, grid: Any = None) -> Grid:
        """Return the labels on a grid: a number of nodes along each axis, or a list of increasing axes."""
        axes, codes = self._on_grid(grid, 1, self._decide)
        return replace(self._grid(axes, codes), values=self._labels(codes.reshape(*map(len, axes)), self._library))

    @by_slabs
    def predict_proba_grid(self, grid: Any = None) -> Grid:
        """Return the shares on a grid, with the classes along a further, last axis."""
        check_is_fitted(self)
        axes, shares = self._on_grid(grid, len(self.classes_), self._at)
        return self._grid(axes, shares.T)

    def _summary(self, sample: Sample | Measured) -> Summary:
        return Shares(sample, self._p, len(self.classes_))

    def _targets(self, xp: Any, values: Array) -> Array:
        count = len(self.classes_)
        return (class_numbers(xp, values, count) == xp.arange(count)[:, None]).astype(np.float64)

    def _decide(self, queries: Queries) -> Array:
        decide = partial(bayes_decision, self._sample.xp, loss=self._loss)
        return self._summary(self._sample).at(queries, self.n_neighbors_, decide)

    def _labels(self, codes: Array, library: Library) -> Any:
        return export_labels(self.classes_, codes, self._sample.backend, library)

    def _losses(self, xp: Any, summaries: Array, values: Array) -> Array:
        decided, truth = bayes_decision(xp, summaries, self._loss), class_numbers(xp, values.T, len(self.classes_))
        return (decided != truth).astype(np.float64) if self._loss is None else xp.asarray(self._loss)[truth, decided]
