"""Kernel classification."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from gpukde.backends import HOST
from gpukde.backends.protocol import Backend
from gpukde.backends.values import Points, value_terms
from gpukde.bandwidth import Window
from gpukde.fitting.batches import by_rows, by_slabs
from gpukde.fitting.streaming import is_streamed
from gpukde.fitting.supervised import SupervisedEstimator
from gpukde.grid import Grid
from gpukde.inputs import Library, is_dask, read_weights
from gpukde.limits import require_memory
from gpukde.selection import Loss
from gpukde.selection.criteria import SquaredError
from gpukde.statistics.decision import AccuracyMixin, bayes_decision, check_loss, export_labels, read_labels
from gpukde.sums import Array, Sample, Summable, Sums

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

    def scores(self, sample: Summable, windows: Sequence[Window], rtol: float) -> np.ndarray:
        totals = sample.row_means(lambda xp, rows: list(rows.values)) * sample.total_weight  # type: ignore[arg-type]

        def losses(xp: Any, sums: Sums, rows: Points, window: Window) -> list[Array]:
            stakes = xp.asarray(self.stakes[:, None])
            others = xp.asarray(totals[:, None]) - rows.values * rows.amounts(0)
            weights = xp.maximum(xp.where(sums.total > 0, sums.scaled[1:], others), 0) * stakes
            return [self._losses(xp, rows.values, stakes, weights / xp.maximum(weights.sum(axis=0), 1e-300))]

        means = sample.loo_means(windows, rtol, value_terms(len(self.stakes)), losses)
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


class KernelClassifier(AccuracyMixin, SupervisedEstimator):
    """The Bayes decision from ``P(k | x) = Σ_{Y_i = k} w_i K(‖x − X_i‖ / h) / Σ w_i K(‖x − X_i‖ / h)``.

    ``loss[k, g]`` is the cost of saying class g when k is true, in the order of ``classes_``; None is the 0-1 loss.
    Equal risks go to the first class. The other parameters are those of `KernelRegression`, and ``rtol`` bounds each
    probability's absolute error. "cv" minimises the leave-one-out Brier score: see `cv_scores`.
    """

    def __init__(
        self,
        bandwidth: Any = "auto",
        *,
        loss: Any = None,
        kernel: str = "gaussian",
        metric: Any = "euclidean",
        bandwidth_form: str = "diagonal",
        rtol: float = 1e-5,
        backend: str = "auto",
    ) -> None:
        self.bandwidth = bandwidth
        self.loss = loss
        self.kernel = kernel
        self.metric = metric
        self.bandwidth_form = bandwidth_form
        self.rtol = rtol
        self.backend = backend

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Take the rows of X, (n, d) or (n,), with their labels, (n,): integers, booleans or strings."""
        self._read_settings()
        if self._works_in_chunks and not is_dask(X) and is_streamed(X, None, self.backend):
            self.__dict__.pop("_sample", None)
            indicators = self._read_classes(y, len(X), HOST, read_weights(sample_weight, len(X), HOST), 2)
            if chunks := self._read_chunks(X, sample_weight, indicators.T, scaled=False):
                self._fit_chunks(chunks[0], self._selection_loss)
                return self
        backend, table, weights = self._read_rows(X, sample_weight)
        indicators = self._read_classes(y, len(table.array), backend, weights, 24).astype(np.float64)
        self._fit_rows(backend, table, weights, indicators, self._selection_loss)
        return self

    @by_rows
    def predict(self, X: Any) -> Any:
        """Return the class of least risk at each row of X. An empty window goes by the class frequencies."""
        return self._labels(self._probabilities(self._sums(X)), Library.of(X))

    @by_rows
    def predict_proba(self, X: Any) -> Any:
        """Return the (m, classes) probabilities: the class frequencies, with a warning, where a window is empty."""
        return self._export(self._probabilities(self._sums(X)).T, X)

    @by_slabs
    def predict_grid(self, grid: Any = None) -> Grid:
        """Return the labels on a grid: a number of nodes along each axis, or a list of increasing axes."""
        axes, sums = self._grid_sums(grid)
        probabilities = self._probabilities(sums)
        shaped = probabilities.reshape(-1, *map(len, axes))
        return replace(self._grid(axes, probabilities[0]), values=self._labels(shaped, self._library))

    @by_slabs
    def predict_proba_grid(self, grid: Any = None) -> Grid:
        """Return the probabilities on a grid, with the classes along a further, last axis."""
        axes, sums = self._grid_sums(grid)
        return self._grid(axes, self._probabilities(sums).T)

    def cv_scores(self, bandwidths: Any) -> np.ndarray:
        """Return the leave-one-out Brier score, the mean of ``Σ_k ([Y_i = k] − P₋ᵢ(k | X_i))²``, at each bandwidth.

        Under a ``loss``, each class's rows count in proportion to the mean extra cost of mistaking that class.
        """
        windows = self._read_windows(bandwidths)
        return self._brier_score.scores(self._sample, windows, self._rtol)

    @property
    def _sums_per_query(self) -> int:
        return 1 + len(self.classes_)

    def _read_classes(self, y: Any, n: int, backend: Backend, weights: Array | None, entry_bytes: int) -> Array:
        """Set the classes, their costs and their frequencies, and return the (classes, n) indicators."""
        xp = backend.xp
        self.classes_, codes = read_labels(y, n, backend, weights, type(self).__name__)
        self._costs, count = check_loss(self.loss, self.classes_), len(self.classes_)
        found, remedy = f"y has {count:,} classes", "Merge classes, or use KNeighborsClassifier."
        if count > MOST_SELECTED_CLASSES and isinstance(getattr(self.bandwidth, "k", self.bandwidth), str):
            raise ValueError(
                f"{found}, and a selector takes at most {MOST_SELECTED_CLASSES:,}. Give a bandwidth. {remedy}"
            )
        require_memory(backend, entry_bytes * n * count, f"{found}, to be summed over {n:,} rows", remedy)
        self._frequencies = backend.to_host(xp.bincount(codes, weights, count)).astype(np.float64)
        return codes == xp.arange(count)[:, None]

    @property
    def _selection_loss(self) -> Loss:
        count = len(self.classes_)
        if isinstance(self.bandwidth, str) and self.bandwidth == "plugin":
            return SquaredError(np.full(count, math.sqrt(count)), continuous=False)
        return self._brier_score

    @property
    def _brier_score(self) -> Loss:
        costs = np.eye(len(self.classes_)) if self._costs is None else self._costs
        stakes = (costs - costs.min(axis=1, keepdims=True)).mean(axis=1)
        return BrierScore(np.maximum(stakes / stakes.max(), LEAST_STAKE) if stakes.any() else np.ones(len(stakes)))

    def _sums(self, X: Any) -> Sums:
        queries = self._queries(X)
        return self._sample.sums(queries, self._window, self._rtol, value_terms(len(self.classes_)))

    def _grid_sums(self, grid: Any) -> tuple[tuple[np.ndarray, ...], Sums]:
        window, terms = self._window, value_terms(len(self.classes_))
        axes = self._read_axes(grid, len(terms))
        return axes, self._sample.grid_sums(axes, window, self._rtol, terms)

    def _probabilities(self, sums: Sums) -> Array:
        xp = self._sample.xp
        weights = xp.maximum(sums.scaled[1:], 0)
        if self._window.profile.compact:
            empty = ~(sums.total > 0)
            self._warn_if_empty(empty, "they get the class frequencies")
            weights = xp.where(empty, xp.asarray(self._frequencies[:, None]), weights)
        return weights / weights.sum(axis=0)

    def _labels(self, probabilities: Array, library: Library) -> Any:
        codes = bayes_decision(self._sample.xp, probabilities, self._costs)
        return export_labels(self.classes_, codes, self._sample.backend, library)
