"""Kernel classification."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from gpukde.backends import HOST
from gpukde.backends.values import value_terms
from gpukde.bandwidth import Window
from gpukde.fitting import evaluate
from gpukde.fitting.empty_windows import note_empty
from gpukde.fitting.estimator import Estimator
from gpukde.fitting.job import Job
from gpukde.fitting.model import Model
from gpukde.fitting.training import Training
from gpukde.grid import Grid
from gpukde.inputs import is_dask, read_weights
from gpukde.limits import require_memory
from gpukde.rows import Sample
from gpukde.selection import Loss
from gpukde.selection.criteria import SquaredError, others_means
from gpukde.statistics.decision import AccuracyMixin, bayes_decision, check_loss, export_labels, read_labels
from gpukde.sums import Array, Plan, Request, Sums, Targets
from gpukde.sums.own_rows import loo_means

# A class that costs nothing to mistake must still be a possible outcome.
LEAST_STAKE = 1e-6
# A smaller probability is rounding.
LEAST_SHARE = 1e-6
MOST_SELECTED_CLASSES = 1000


@dataclass(frozen=True, eq=False)
class BrierScore(Loss):
    """The leave-one-out Brier score of the problem in which each row of class k counts ``stakes[k]`` times.

    The true probabilities still score best, and errors count most where the decision changes. The plain score takes
    little notice of a probability of 1 in 20, where a costly class starts to win.
    """

    stakes: np.ndarray
    continuous: bool = False

    def scores(self, plan: Plan, windows: Sequence[Window], rtol: float) -> np.ndarray:
        totals = plan.rows.means(lambda xp, rows: list(rows.values)) * plan.rows.total_weight  # type: ignore[arg-type]
        overall = others_means(plan, len(totals)) if any(window.may_be_empty for window in windows) else None

        def losses(xp: Any, sums: Sums, rows: Sample, window: Window) -> list[Array]:
            stakes = xp.asarray(self.stakes[:, None])
            weights = xp.where(sums.total > 0, sums.scaled[1:], overall(xp, rows)) if overall else sums.scaled[1:]
            weights = xp.maximum(weights, 0) * stakes
            return [self._losses(xp, rows.values, stakes, weights / xp.maximum(weights.sum(axis=0), 1e-300))]

        means = loo_means(plan, windows, rtol, value_terms(len(self.stakes)), losses)
        return means[:, 0] * (totals.sum() / (totals @ self.stakes))

    def tempered(self, rows: Sample) -> tuple[Loss, Sample]:
        return LogLoss(self.stakes), rows

    def _losses(self, xp: Any, truth: Array, stakes: Array, shares: Array) -> Array:
        return (truth * stakes).sum(axis=0) * ((truth - shares) ** 2).sum(axis=0)


class LogLoss(BrierScore):
    """The log loss, which rules out confident mistakes. The Brier score is added, lest a few lone rows decide alone."""

    surprise = -math.log(0.05)

    def _losses(self, xp: Any, truth: Array, stakes: Array, shares: Array) -> Array:
        logs = xp.log((shares + LEAST_SHARE) / (1 + LEAST_SHARE))
        return 2 * super()._losses(xp, truth, stakes, shares) - (truth * stakes * logs).sum(axis=0)


class KernelClassifier(AccuracyMixin, Estimator):
    """The Bayes decision from ``P(k | x) = Σ_{Y_i = k} w_i K(‖x − X_i‖ / h) / Σ w_i K(‖x − X_i‖ / h)``.

    ``loss[k, g]`` is the cost of saying class g when k is true, in the order of ``classes_``; None is the 0-1 loss.
    Equal risks go to the first class. The other parameters are those of `KernelRegression`, and ``rtol`` bounds each
    probability's absolute error. "cv" minimises the leave-one-out Brier score: see `cv_scores`.
    """

    classes_: np.ndarray

    def __init__(
        self,
        bandwidth: Any = "auto",
        *,
        loss: Any = None,
        kernel: str = "gaussian",
        metric: Any = "euclidean",
        bandwidth_form: str = "diagonal",
        scales: Any = None,
        periods: Any = None,
        rtol: float = 1e-5,
        backend: str = "auto",
    ) -> None:
        self.bandwidth = bandwidth
        self.loss = loss
        self.kernel = kernel
        self.metric = metric
        self.bandwidth_form = bandwidth_form
        self.scales = scales
        self.periods = periods
        self.rtol = rtol
        self.backend = backend

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Take the rows of X, (n, d) or (n,), with their labels, (n,): integers, booleans or strings."""
        training = Training(self, X, sample_weight, groups=groups)
        if streamed := not any(map(is_dask, (X, y, sample_weight))) and training.may_stream():
            backend, n, weights = HOST, len(X), read_weights(sample_weight, len(X), HOST)
        else:
            backend, n, weights = training.given.backend, len(training.given), training.given.weights  # type: ignore[assignment]
        classes, codes = read_labels(y, n, backend, weights, training.owner)
        costs, count, xp = check_loss(self.loss, classes), len(classes), backend.xp
        found, remedy = f"y has {count:,} classes", "Merge classes, or use KNeighborsClassifier."
        if count > MOST_SELECTED_CLASSES and isinstance(getattr(self.bandwidth, "k", self.bandwidth), str):
            raise ValueError(
                f"{found}, and a selector takes at most {MOST_SELECTED_CLASSES:,}. Give a bandwidth. {remedy}"
            )
        require_memory(backend, (2 if streamed else 24) * n * count, f"{found}, to be summed over {n:,} rows", remedy)
        indicators = codes == xp.arange(count)[:, None]
        if streamed:
            training.take_chunks(indicators.T, scaled=False)
        else:
            training.take_table(indicators.astype(np.float64))
        by_plugin = isinstance(self.bandwidth, str) and self.bandwidth == "plugin"
        training.choose_window(
            SquaredError(np.full(count, math.sqrt(count)), continuous=False)
            if by_plugin
            else _brier_score(count, costs)
        )
        training.learnt["classes_"] = classes
        return training.finish(
            costs=costs, frequencies=backend.to_host(xp.bincount(codes, weights, count)).astype(np.float64)
        )

    def predict(self, X: Any) -> Any:
        """Return the class of least risk at each row of X. An empty window goes by the class frequencies."""
        return evaluate.at_rows(self._model, self._job(labels=True), X)

    def predict_proba(self, X: Any) -> Any:
        """Return the (m, classes) probabilities: the class frequencies, with a warning, where a window is empty."""
        return evaluate.at_rows(self._model, self._job(labels=False), X)

    def predict_grid(self, grid: Any = None) -> Grid:
        """Return the labels on a grid: a number of nodes along each axis, or a list of increasing axes."""
        return evaluate.on_grid(self._model, self._job(labels=True), grid)

    def predict_proba_grid(self, grid: Any = None) -> Grid:
        """Return the probabilities on a grid, with the classes along a further, last axis."""
        return evaluate.on_grid(self._model, self._job(labels=False), grid)

    def cv_scores(self, bandwidths: Any) -> np.ndarray:
        """Return the leave-one-out Brier score, the mean of ``Σ_k ([Y_i = k] − P₋ᵢ(k | X_i))²``, at each bandwidth.

        Under a ``loss``, each class's rows count in proportion to the mean extra cost of mistaking that class.
        """
        model = self._model
        return _brier_score(len(self.classes_), model.costs).scores(model.plan, self._windows(bandwidths), model.rtol)

    def _job(self, labels: bool) -> Job:
        window, terms = self._window, value_terms(len(self.classes_))

        def finish(model: Model, targets: Targets, sums: Sums) -> Array:
            xp, weights = model.xp, model.xp.maximum(sums.scaled[1:], 0)
            if window.may_be_empty:
                note_empty(empty := ~(sums.total > 0), "they get the class frequencies")
                weights = xp.where(empty, xp.asarray(model.frequencies)[:, None], weights)
            probabilities = weights / weights.sum(axis=0)
            return bayes_decision(xp, probabilities, model.costs) if labels else probabilities.T

        job = Job(finish, Request(window, terms, self._model.rtol), len(terms))
        return job._replace(export=partial(export_labels, self.classes_)) if labels else job


def _brier_score(count: int, costs: np.ndarray | None) -> Loss:
    costs = np.eye(count) if costs is None else costs
    stakes = (costs - costs.min(axis=1, keepdims=True)).mean(axis=1)
    return BrierScore(np.maximum(stakes / stakes.max(), LEAST_STAKE) if stakes.any() else np.ones(count))
