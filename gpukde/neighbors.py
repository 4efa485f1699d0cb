"""Regression and classification by the k nearest neighbours."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin

from gpukde.fitting import evaluate
from gpukde.fitting.axes import scales_of
from gpukde.fitting.estimator import Estimator
from gpukde.fitting.job import Job
from gpukde.fitting.model import Model
from gpukde.fitting.training import Training
from gpukde.geometry.sphere import arcs
from gpukde.grid import Grid
from gpukde.quantile import check_quantile, pinball_d2
from gpukde.statistics.counts import COSTLY_REACH, check_count, choose_count
from gpukde.statistics.decision import AccuracyMixin, bayes_decision, check_loss, export_labels, read_labels
from gpukde.statistics.responses import R2Mixin, read_exact_responses, require_responses
from gpukde.sums import Array, Plan, Queries
from gpukde.sums.neighbours.search import distinct_queries, ranked
from gpukde.sums.neighbours.statistics import Means, Quantiles, Shares, Statistic, class_numbers

SCORED_NEIGHBOURS = 2**24

Losses = Callable[[Array, Array], Array]
"""From (size, m, J) statistics at rows with these (C, m) values to the (m, J) losses."""


class _Neighbours(Estimator):
    n_neighbors: int | str
    n_neighbors_: int

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """Return the (m, k) distances and row numbers of exactly k neighbours, by distance and then by row.

        Without X, the queries are the training rows, and none is its own neighbour. Nor is any row of weight zero,
        or of its group.
        """
        model = self._model
        k = check_count(
            self.n_neighbors_ if n_neighbors is None else n_neighbors,
            "n_neighbors",
            model.plan.others if X is None else len(model.plan),
        )

        def finish(model: Model, queries: Queries, sums: None) -> Any:
            queries, copies = distinct_queries(model.backend, queries)
            distances, rows = (part[copies] for part in ranked(model.plan.searcher, queries, k))
            rows = rows if model.dropped is None else model.xp.asarray(model.kept_rows())[rows]
            scales = scales_of(model)
            distances = (
                arcs(model.xp, scales.sphere, distances) if scales.sphere else distances / scales.along[0].width_unit
            )
            return (distances, rows) if return_distance else rows

        job = Job(finish, numbers=k)
        return evaluate.at_own_rows(model, job) if X is None else evaluate.at_rows(model, job, X)

    def _choose_count(
        self,
        training: Training,
        statistic_of: Callable[[Plan], Statistic],
        losses: Losses,
        every: int,
        continuous: bool,
    ) -> None:
        """``every`` and ``continuous`` are as for `choose_count`."""

        def scores(plan: Plan, ks: np.ndarray) -> np.ndarray:
            xp, queries, statistic = plan.xp, plan.own_queries(leave_out=True), statistic_of(plan)
            weights, totals = xp.ones(len(queries)) * plan.sample.amounts(0, queries.exclude), xp.zeros(len(ks))
            for span, found in statistic.scan(queries, ks):
                totals += weights[span] @ losses(found, statistic.values[:, queries.exclude[span]])  # type: ignore[index]
            # Equal scores must stay equal, in whatever order their columns were added up.
            means = plan.backend.to_host(totals / weights.sum())
            return np.where(np.isclose(means, means.min(), rtol=1e-12, atol=0), means.min(), means)

        k, plan, selection = self.n_neighbors, training.model.plan, None
        if isinstance(k, str):
            if k != "cv":
                raise ValueError(f"n_neighbors must be a positive integer or 'cv', got {k!r}.")
            selection = choose_count(plan, scores, every=every, budget=SCORED_NEIGHBOURS, continuous=continuous)
            k = int(selection.bandwidth)
        training.learnt |= {"n_neighbors_": check_count(k, "n_neighbors", len(plan)), "selection_": selection}


class KNeighborsRegressor(MultiOutputMixin, R2Mixin, _Neighbours):
    """The weighted mean of y over the ``n_neighbors`` nearest rows and every row tied with the last of them.

    With ``quantile``, a number strictly between 0 and 1 or a list of them, the least y whose cumulative weight reaches
    it. ``n_neighbors="cv"`` minimises the leave-one-out squared or pinball loss; ``n_neighbors_`` holds the result.
    ``metric`` is a norm, a semi-metric from `gpukde.curves`, a callable or "precomputed".
    """

    def __init__(
        self,
        n_neighbors: int | str = 5,
        *,
        quantile: Any = None,
        metric: Any = "euclidean",
        scales: Any = None,
        backend: str = "auto",
    ) -> None:
        self.n_neighbors = n_neighbors
        self.quantile = quantile
        self.metric = metric
        self.scales = scales
        self.backend = backend

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Take the rows of X, (n, d) or (n,), with one response, (n,), or several, (n, C).

        Weights count in the mean or quantile. They do not change which rows are nearest, unless they are zero.
        """
        training, levels = (
            Training(self, X, sample_weight, "neighbours", groups=groups),
            None if self.quantile is None else check_quantile(self.quantile),
        )
        given = training.given
        responses, values = read_exact_responses(require_responses(y, training.owner), given)
        training.take_table(values)
        scale = float(responses.scale[0])

        def losses(found: Array, values: Array) -> Array:
            if levels is None:
                return (((values[..., None] - found) * scale) ** 2).mean(axis=0)
            residuals = values[:, None, :, None] - found.reshape(len(values), -1, *found.shape[1:])
            return (residuals * (given.xp.asarray(levels.reshape(-1, 1, 1)) - (residuals < 0))).mean(
                axis=(0, 1)
            ) * scale

        every = len(given) if levels is None else COSTLY_REACH
        self._choose_count(training, partial(_of_responses, levels), losses, every, continuous=True)
        return training.finish(responses=responses, levels=levels)

    def predict(self, X: Any) -> Any:
        """Return an array of shape (m,), with a further axis for several responses, then one for several quantiles."""
        return evaluate.at_rows(self._model, self._job, X)

    def predict_grid(self, grid: Any = None) -> Grid:
        """Return the estimate on a grid: a number of nodes along each axis, or a list of increasing axes."""
        return evaluate.on_grid(self._model, self._job, grid)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R² for means. For quantiles return D², one minus the pinball loss over that of the best constant."""
        if (levels := self._model.levels) is None:
            return super().score(X, y, sample_weight)
        return pinball_d2(y, self.predict(X), levels.ravel().tolist(), sample_weight)

    @property
    def _job(self) -> Job:
        responses, levels, k = self._model.responses, self._model.levels, self.n_neighbors_
        assert responses
        shape = (() if responses.flat else responses.scale.shape) + (() if levels is None else levels.shape)

        def estimates(model: Model, queries: Queries) -> Array:
            found = _of_responses(levels, model.plan).at(queries, k)
            return (found.T * float(responses.scale[0])).reshape(len(queries), *shape)

        return Job.pointwise(estimates, int(np.prod(shape)))


def _of_responses(levels: np.ndarray | None, plan: Plan) -> Statistic:
    return Means(plan) if levels is None else Quantiles(plan, levels.ravel().tolist())


class KNeighborsClassifier(AccuracyMixin, _Neighbours):
    """Weighted class shares among the ``n_neighbors`` nearest rows and every row tied with the last of them.

    The prediction is the class g that minimises ``Σ_k loss[k, g] share[k]``, in the order of ``classes_``: by default
    the commonest, and of equals the first. ``n_neighbors="cv"`` minimises that loss, leaving one row out at a time.
    """

    classes_: np.ndarray

    def __init__(
        self,
        n_neighbors: int | str = 5,
        *,
        loss: Any = None,
        metric: Any = "euclidean",
        scales: Any = None,
        backend: str = "auto",
    ) -> None:
        self.n_neighbors = n_neighbors
        self.loss = loss
        self.metric = metric
        self.scales = scales
        self.backend = backend

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Take the rows of X, (n, d) or (n,), with their labels, (n,): numbers or strings."""
        training = Training(self, X, sample_weight, "neighbours", groups=groups)
        given, xp = training.given, training.given.xp
        classes, codes = read_labels(y, len(given), given.backend, given.weights, training.owner)
        costs, count = check_loss(self.loss, classes), len(classes)

        def indicators(values: Array) -> Array:
            return (class_numbers(xp, values, count) == xp.arange(count)[:, None]).astype(np.float64)

        def losses(shares: Array, values: Array) -> Array:
            decided, truth = bayes_decision(xp, shares, costs), class_numbers(xp, values.T, count)
            return (decided != truth).astype(np.float64) if costs is None else xp.asarray(costs)[truth, decided]

        training.take_table(codes[None] / count, indicators)
        self._choose_count(training, partial(Shares, classes=count), losses, len(given), continuous=False)
        training.learnt["classes_"] = classes
        return training.finish(costs=costs)

    def predict_proba(self, X: Any) -> Any:
        """Return the (m, classes) shares, in the order of ``classes_``."""
        return evaluate.at_rows(self._model, self._shares, X)

    def predict(self, X: Any) -> Any:
        """Return the label of least expected loss at each row of X."""
        return evaluate.at_rows(self._model, self._labels, X)

    def predict_grid(self, grid: Any = None) -> Grid:
        """Return the labels on a grid: a number of nodes along each axis, or a list of increasing axes."""
        return evaluate.on_grid(self._model, self._labels, grid)

    def predict_proba_grid(self, grid: Any = None) -> Grid:
        """Return the shares on a grid, with the classes along a further, last axis."""
        return evaluate.on_grid(self._model, self._shares, grid)

    @property
    def _shares(self) -> Job:
        count, k = len(self.classes_), self.n_neighbors_
        return Job.pointwise(lambda model, queries: Shares(model.plan, count).at(queries, k).T, count)

    @property
    def _labels(self) -> Job:
        count, k = len(self.classes_), self.n_neighbors_

        def decided(model: Model, queries: Queries) -> Array:
            return Shares(model.plan, count).at(queries, k, partial(bayes_decision, model.xp, loss=model.costs))

        return Job.pointwise(decided, export=partial(export_labels, self.classes_))
