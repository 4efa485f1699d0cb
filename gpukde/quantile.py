"""Kernel quantile regression."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import d2_pinball_score
from sklearn.utils.validation import column_or_1d

from gpukde.bandwidth import Window
from gpukde.fitting import evaluate
from gpukde.fitting.empty_windows import note_empty
from gpukde.fitting.estimator import Estimator
from gpukde.fitting.job import Job
from gpukde.fitting.model import Model
from gpukde.fitting.training import Training
from gpukde.grid import Grid
from gpukde.inputs import on_host
from gpukde.names import as_lists
from gpukde.progress import progress
from gpukde.rows import Sample
from gpukde.selection import Loss
from gpukde.statistics.responses import read_exact_responses, require_responses
from gpukde.sums import Array, Plan, Queries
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

    def scores(self, plan: Plan, windows: Sequence[Window], rtol: float) -> np.ndarray:
        xp, (ordered, order) = plan.xp, in_order(plan)
        queries, points = plan.own_queries(leave_out=True), ordered.sample
        if len(queries) == len(plan):
            queries = ordered.own_queries(leave_out=True)
        else:
            queries = replace(queries, exclude=xp.argsort(order)[queries.exclude])
        assert points.values is not None
        y, levels = points.values[0][queries.exclude], xp.asarray(self.levels)[:, None]
        weights = xp.ones(len(y)) * points.amounts(0, queries.exclude)
        may_be_empty = any(window.may_be_empty for window in windows)
        overall = self._of_the_others(xp, points, levels, queries.exclude) if may_be_empty else 0.0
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
    def _of_the_others(xp: Any, points: Sample, levels: Array, rows: Array) -> Array:
        """Return the (levels, rows) quantiles of the sorted values, each without that row."""
        assert points.values is not None
        weights = xp.ones(len(points)) * points.amounts(0)
        running, own = xp.cumsum(weights), weights[rows]
        targets = (running[-1] - own) * levels * (1 - TIE)
        before = xp.searchsorted(running, targets)
        after = xp.minimum(xp.searchsorted(running, targets + own), len(points) - 1)
        return points.values[0][xp.where(before < rows, before, after)]


class KernelQuantileRegression(RegressorMixin, Estimator):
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
        scales: Any = None,
        periods: Any = None,
        rtol: float = 1e-5,
        backend: str = "auto",
    ) -> None:
        self.bandwidth = bandwidth
        self.quantile = quantile
        self.kernel = kernel
        self.metric = metric
        self.bandwidth_form = bandwidth_form
        self.scales = scales
        self.periods = periods
        self.rtol = rtol
        self.backend = backend

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Take the rows of X, (n, d) or (n,), with one response, (n,)."""
        training, levels = Training(self, X, sample_weight, groups=groups), check_quantile(self.quantile)
        responses, values = read_exact_responses(require_responses(y, training.owner), training.given)
        if not responses.flat:
            # scikit-learn's warning for a column vector, or its error for several columns.
            column_or_1d(np.broadcast_to(0.0, values.T.shape), warn=True)
        training.take_table(values)
        training.choose_window(PinballLoss(tuple(levels.ravel().tolist()), float(responses.scale[0])))
        responses = responses._replace(
            centre=np.zeros(levels.size), scale=responses.scale.repeat(levels.size), flat=levels.ndim == 0
        )
        return training.finish(plan=in_order(training.model.plan)[0], responses=responses, levels=levels)

    def predict(self, X: Any) -> Any:
        """Return (m,) quantiles, or (m, T) for a list of T: NaN, with a warning, where a compact window is empty."""
        return evaluate.at_rows(self._model, self._job, X)

    def predict_grid(self, grid: Any = None) -> Grid:
        """Return the quantiles on a grid: a number of nodes along each axis, or a list of increasing axes."""
        return evaluate.on_grid(self._model, self._job, grid)

    def cv_scores(self, bandwidths: Any) -> np.ndarray:
        """Return the mean leave-one-out pinball loss at each bandwidth, averaged over the quantiles."""
        loss = PinballLoss(self._levels, float(self._model.responses.scale[0]))  # type: ignore[union-attr]
        return loss.scores(self._model.plan, self._windows(bandwidths), self._model.rtol)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return D², one minus the pinball loss over that of the best constant, averaged over the quantiles.

        R² would favour the bandwidth that brings every quantile nearest to the mean.
        """
        return pinball_d2(y, self.predict(X), self._levels, sample_weight)

    @property
    def _levels(self) -> tuple[float, ...]:
        return tuple(np.ravel(self._model.levels).tolist())  # type: ignore[arg-type]

    @property
    def _job(self) -> Job:
        window, levels = self._window, self._levels

        def quantiles(model: Model, queries: Queries) -> Array:
            [(_, values)] = kernel_quantiles(model.plan, queries, [window], model.rtol, levels)
            if window.may_be_empty:
                note_empty(model.xp.isnan(values[0]))
            return model.responses.restore(model.xp, values)  # type: ignore[union-attr]

        return Job.pointwise(quantiles, 4 + len(levels))
