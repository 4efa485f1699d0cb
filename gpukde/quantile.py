"""Kernel quantile regression."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import d2_pinball_score
from sklearn.utils.validation import column_or_1d

from gpukde.backends.protocol import Backend
from gpukde.backends.values import Points
from gpukde.bandwidth import Window
from gpukde.fitting.batches import by_rows, by_slabs
from gpukde.fitting.supervised import SupervisedEstimator
from gpukde.grid import Grid
from gpukde.inputs import check_same_rows, on_host, read_table
from gpukde.names import as_lists
from gpukde.progress import progress
from gpukde.selection import Loss
from gpukde.statistics.responses import Responses, require_responses
from gpukde.sums import Array, Queries, Summable
from gpukde.sums.nodes import Nodes
from gpukde.sums.quantiles import TIE, in_order, kernel_quantiles

MOST_QUANTILES = 10_000


def check_quantile(quantile: Any) -> np.ndarray:
    """Return one quantile as an array of shape (), or several as one of shape (T,)."""
    try:
        levels = np.array(as_lists(quantile))
    except ValueError:
        levels = np.empty(0)
    if not (levels.dtype.kind == "f" and levels.ndim < 2 and levels.size and ((levels > 0) & (levels < 1)).all()):
        raise ValueError(f"quantile must be a number strictly between 0 and 1, or a list of them, got {quantile!r}.")
    if levels.size > MOST_QUANTILES:
        raise ValueError(f"quantile has {levels.size:,} entries, and the limit is {MOST_QUANTILES:,}.")
    return levels


def read_exact_response(y: Any, n: int, backend: Backend, levels: np.ndarray, owner: str) -> tuple[Responses, Array]:
    """Return how to restore y's quantiles, and y as a (1, n) value column. A power of two scales it, exactly."""
    require_responses(y, owner)
    table = read_table(y, "y", backend)
    if not table.flat:
        # scikit-learn's warning for a column vector, or its error for several columns.
        column_or_1d(np.broadcast_to(0.0, table.array.shape), warn=True)
    check_same_rows("y", len(table.array), n)
    scale = math.ldexp(1.0, min(math.frexp(max(-table.low[0], table.high[0]))[1], 1023))
    return Responses.exact(y, np.full(levels.size, scale), levels.ndim == 0), (table.array / scale).reshape(1, n)


def pinball_d2(y: Any, predicted: Any, levels: Sequence[float], sample_weight: Any) -> float:
    """Return D² averaged over the levels, which lie along the last axis of ``predicted`` if there are several."""
    truth, weights, predicted = on_host(y), on_host(sample_weight, "sample_weight"), np.asarray(on_host(predicted))
    if np.isnan(predicted).any():
        return math.nan
    columns = predicted.reshape(len(predicted), -1, len(levels)).transpose(2, 0, 1)
    scores = [
        d2_pinball_score(truth, column, sample_weight=weights, alpha=level)
        for level, column in zip(levels, columns, strict=True)
    ]
    return float(np.mean(scores))


@dataclass(frozen=True, eq=False)
class PinballLoss(Loss):
    """The mean of ``max(τ e, (τ − 1) e)`` over the leave-one-out residuals e and the ``levels`` τ, times ``scale``.

    A row with an empty window is predicted by the quantile of all the others, so a small bandwidth gains nothing by it.
    """

    levels: tuple[float, ...]
    scale: float
    continuous: bool = True

    def scores(self, sample: Summable, windows: Sequence[Window], rtol: float) -> np.ndarray:
        xp, (ordered, order) = sample.xp, in_order(sample)
        queries, points = sample.own_queries(leave_out=True), ordered.points
        if len(queries) == len(sample):
            queries = ordered.own_queries(leave_out=True)
        else:
            queries = replace(queries, exclude=xp.argsort(order)[queries.exclude])
        assert points.values is not None
        y, levels = points.values[0][queries.exclude], xp.asarray(self.levels)[:, None]
        weights = xp.ones(len(y)) * points.amounts(0, queries.exclude)
        overall = self._of_the_others(xp, points, levels, queries.exclude) if windows[0].profile.compact else 0.0
        scores = np.empty(len(windows))
        with progress(len(windows)) as advance:
            for index, quantiles in kernel_quantiles(ordered, queries, windows, rtol, self.levels):
                residuals = y - xp.where(xp.isnan(quantiles), overall, quantiles)
                scores[index] = float((residuals * (levels - (residuals < 0)) * weights).sum())
                advance()
        return scores / (float(weights.sum()) * len(self.levels)) * self.scale

    def cost(self, columns: int) -> float:
        # In few dimensions a mean visits no pairs, so the search within brackets costs more beside it.
        return (24 if columns <= 3 else 8) * (1 + len(self.levels)) / 2

    @staticmethod
    def _of_the_others(xp: Any, points: Points, levels: Array, rows: Array) -> Array:
        """Return the (levels, rows) quantiles of the sorted values, each without that row."""
        assert points.values is not None
        weights = xp.ones(len(points)) * points.amounts(0)
        running, own = xp.cumsum(weights), weights[rows]
        targets = (running[-1] - own) * levels * (1 - TIE)
        before = xp.searchsorted(running, targets)
        after = xp.minimum(xp.searchsorted(running, targets + own), len(points) - 1)
        return points.values[0][xp.where(before < rows, before, after)]


class KernelQuantileRegression(RegressorMixin, SupervisedEstimator):
    """The least y at which ``Σ_{Y_i ≤ y} w_i K(‖x − X_i‖ / h) / Σ w_i K(‖x − X_i‖ / h)`` reaches ``quantile``.

    ``quantile`` is a number strictly between 0 and 1, or a list of them. These share one bandwidth, so that their
    curves never cross. The other parameters are those of `KernelRegression`. A prediction is always one of the Y_i,
    and is exact for cumulative weights within ``rtol`` of the true ones. "cv" minimises the leave-one-out pinball loss.
    """

    def __init__(
        self,
        bandwidth: Any = "auto",
        *,
        quantile: Any = 0.5,
        kernel: str = "gaussian",
        metric: Any = "euclidean",
        bandwidth_form: str = "diagonal",
        rtol: float = 1e-5,
        backend: str = "auto",
    ) -> None:
        self.bandwidth = bandwidth
        self.quantile = quantile
        self.kernel = kernel
        self.metric = metric
        self.bandwidth_form = bandwidth_form
        self.rtol = rtol
        self.backend = backend

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Take the rows of X, (n, d) or (n,), with one response, (n,)."""
        self._read_settings()
        levels = check_quantile(self.quantile)
        backend, table, weights = self._read_rows(X, sample_weight)
        self._levels = tuple(levels.ravel().tolist())
        self._responses, values = read_exact_response(y, len(table.array), backend, levels, type(self).__name__)
        self._fit_rows(backend, table, weights, values, self._loss)
        self._sample, _ = in_order(self._sample)
        return self

    @by_rows
    def predict(self, X: Any) -> Any:
        """Return (m,) quantiles, or (m, T) for a list of T: NaN, with a warning, where a compact window is empty."""
        return self._export(self._restored(self._estimate(self._queries(X))), X)

    @by_slabs
    def predict_grid(self, grid: Any = None) -> Grid:
        """Return the quantiles on a grid: a number of nodes along each axis, or a list of increasing axes."""
        axes = self._read_axes(grid, np.size(self.quantile))
        nodes = Nodes(self._sample.xp, axes)
        parts = [self._estimate(Queries(coordinates)) for _, coordinates in nodes.batches(None)]
        return self._grid(axes, self._restored(self._sample.xp.concatenate(parts, axis=1)))

    def cv_scores(self, bandwidths: Any) -> np.ndarray:
        """Return the mean leave-one-out pinball loss at each bandwidth, averaged over the quantiles."""
        windows = self._read_windows(bandwidths)
        return self._loss.scores(self._sample, windows, self._rtol)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return D², one minus the pinball loss over that of the best constant, averaged over the quantiles.

        R² would favour the bandwidth that brings every quantile nearest to the mean.
        """
        return pinball_d2(y, self.predict(X), self._levels, sample_weight)

    @property
    def _loss(self) -> Loss:
        return PinballLoss(self._levels, float(self._responses.scale[0]))

    @property
    def _sums_per_query(self) -> int:
        return 4 + len(self._levels)

    def _estimate(self, queries: Queries) -> Array:
        [(_, quantiles)] = kernel_quantiles(self._sample, queries, [self._window], self._rtol, self._levels)
        return quantiles

    def _restored(self, values: Array) -> Array:
        if self._window.profile.compact:
            self._warn_if_empty(self._sample.xp.isnan(values[0]))
        return self._responses.restore(self._sample.xp, values)
