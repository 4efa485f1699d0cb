"""Conditional density estimation."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np

from gpukde.bandwidth import Window
from gpukde.columns import given_columns, is_numeric
from gpukde.fitting import evaluate
from gpukde.fitting.axes import grid_axes, scales_of
from gpukde.fitting.empty_windows import in_turn, note_empty
from gpukde.fitting.estimator import Estimator
from gpukde.fitting.job import Job
from gpukde.fitting.model import Model
from gpukde.fitting.training import Training
from gpukde.geometry.refusals import refuse
from gpukde.grid import Grid
from gpukde.inputs import check_same_rows, on_host, read_table, total_log_density
from gpukde.names import with_response
from gpukde.selection import Problem, Selection
from gpukde.selection.conditional import select_conditional
from gpukde.selection.criteria import in_users_terms
from gpukde.statistics.conditional import Conditional, Mixtures
from gpukde.statistics.responses import require_responses
from gpukde.sums import Array, Queries, Targets
from gpukde.sums.marginal import likelihoods, log_densities, marginal_plan


class ConditionalDensity(Estimator):
    """The density ``f(y | x) = Σ w_i K(x − X_i) K_h(y − Y_i) / Σ w_i K(x − X_i)``, with Gaussian kernels.

    y counts as a last column in ``bandwidth``, ``scales`` and a grid. In a dict it goes by its own name, or by "y".
    "auto" and "mlcv" choose all the bandwidths by the leave-one-out likelihood, which smooths useless columns away.
    The other parameters are those of `KernelDensity`. ``rtol`` bounds a density's relative error, and the absolute
    error of a probability.
    """

    def __init__(
        self,
        bandwidth: Any = "auto",
        *,
        scales: Any = None,
        periods: Any = None,
        rtol: float = 1e-5,
        backend: str = "auto",
    ) -> None:
        self.bandwidth = bandwidth
        self.scales = scales
        self.periods = periods
        self.rtol = rtol
        self.backend = backend

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Take the rows of X, (n, d) or (n,), with one response, (n,), of numbers or times."""
        training = Training(self, X, sample_weight, groups=groups, last=require_responses(y, type(self).__name__))
        training.bandwidth = with_response(self.bandwidth, training.names or [], "bandwidth")
        if training.may_stream():
            training.take_chunks()
        else:
            training.take_table()
        training.choose_bandwidth(_select)
        refuse("conditional", training.learnt["bandwidth_"].ndim == 2 and "matrix")
        training.finish()
        self.n_features_in_ -= 1
        return self

    def pdf(self, X: Any, y: Any) -> Any:
        """Return the density of each y at its row of X. One y serves all the rows."""
        return self._model.export(self._model.xp.exp(self._log_densities(X, y)), X)

    def score_samples(self, X: Any, y: Any) -> Any:
        """Return the logarithm of `pdf`, which is finite however far the rows lie."""
        return self._model.export(self._log_densities(X, y), X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the total log density. Weights are scaled to mean one."""
        return total_log_density(self._model.backend, self._log_densities(X, y), sample_weight)

    def pdf_grid(self, grid: Any = None) -> Grid:
        """Return the density on a grid whose last axis is y's: a number of nodes along each axis, or a list of axes."""
        model, window = self._model, self._window
        margins = 4 * window.bandwidth * (np.arange(len(window.bandwidth)) == len(window.bandwidth) - 1)
        axes = grid_axes(model, with_response(grid, model.columns.names or [], "grid"), 2, margins)
        job = Job(lambda model, nodes, _: model.xp.exp(_in_users_units(model, nodes, window)), numbers=2)
        return evaluate.as_grid(model, axes.shown, evaluate.on_axes(model, job, axes.placed))

    def cdf(self, X: Any, y: Any) -> Any:
        """Return the probability of lying at or below each y, at its row of X."""
        queries = self._given(X)
        heights = self._heights(y, len(queries))[:, None]
        found = self._of_mixtures("cdf", queries, lambda of, mixtures, span: mixtures.cdf(of.standard(heights[span])))
        return self._model.export(found[:, 0], X)

    def ppf(self, X: Any, q: Any) -> Any:
        """Return the quantiles at each row of X: (m,) for one probability q, and (m, T) for T of them.

        Each row may have its own, as (m, T). The quantiles are smooth in x and in q, and never cross.
        """
        model, queries = self._model, self._given(X)
        table = read_table(q, "q", model.backend)
        levels = table.array.T if table.flat else table.array
        if table.low.min() < 0 or table.high.max() > 1 or len(levels) not in (1, len(queries)):
            raise ValueError(
                "q must be a number from 0 to 1, a 1-D array of them, or have a row of them for each row of X."
            )
        levels = model.xp.broadcast_to(levels, (len(queries), levels.shape[1]))
        found = self._of_mixtures(
            "ppf", queries, lambda of, mixtures, span: of.restored(mixtures.ppf(levels[span], model.rtol))
        )
        return model.export_along(-1, found if np.ndim(on_host(q)) else found[:, 0], X)

    def sample(self, X: Any, random_state: Any = None) -> Any:
        """Return one draw of y for each row of X. ``random_state`` is a seed or a NumPy generator."""
        model, queries, rng = self._model, self._given(X), np.random.default_rng(random_state)
        shape = len(queries), 1
        levels, offsets = (model.xp.asarray(part) for part in (rng.random(shape), rng.normal(0, math.sqrt(0.5), shape)))
        found = self._of_mixtures(
            "sample", queries, lambda of, mixtures, span: of.restored(mixtures.node_at(levels[span]) + offsets[span])
        )
        return model.export_along(-1, found[:, 0], X)

    def cv_scores(self, bandwidths: Any) -> np.ndarray:
        """Return the mean leave-one-out log density at each bandwidth, which is best greatest."""
        plan, names = self._model.plan, self._model.columns.names or []
        if isinstance(bandwidths, list | tuple):
            bandwidths = [with_response(bandwidth, names, "bandwidth") for bandwidth in bandwidths]
        return in_users_terms(plan, likelihoods(plan, self._windows(bandwidths), self._model.rtol), "mlcv", -1)

    def _given(self, X: Any) -> Queries:
        model = self._model
        model.columns.check(X, model.owner)
        columns = model.columns._replace(size=self.n_features_in_)
        return replace(model, plan=marginal_plan(model.plan), columns=columns).queries(X)

    def _heights(self, y: Any, m: int) -> Array:
        """Return y's coordinates."""
        model, scale = self._model, scales_of(self._model).columns[-1]
        if not (is_numeric(y) and scale.takes_numbers) and (found := given_columns(y, "y")) and len(found[0]) == 1:
            y = scale.read(found[0][0], "y")
        table = read_table(y, "y", model.backend, allow_empty=True).array
        if table.shape[1] != 1:
            raise ValueError(f"y must be one column, and it has {table.shape[1]}.")
        check_same_rows("y", m if len(table) == 1 else len(table), m)
        return scale.forward(model.xp, model.xp.broadcast_to(table[:, 0], (m,)))

    def _log_densities(self, X: Any, y: Any) -> Array:
        model, xp, given = self._model, self._model.xp, self._given(X)
        others = given.coordinates[:, : len(self._window.bandwidth) - 1]
        queries = replace(given, coordinates=xp.concatenate([others, self._heights(y, len(given))[:, None]], axis=1))
        size = model.batch_size(len(queries), 4) or max(len(queries), 1)
        spans = [slice(start, start + size) for start in range(0, max(len(queries), 1), size)]
        return xp.concatenate(
            in_turn((_in_users_units(model, queries.take(span), self._window) for span in spans), len(spans))
        )

    def _of_mixtures(
        self, method: str, queries: Queries, function: Callable[[Conditional, Mixtures, slice], Array]
    ) -> Array:
        model = self._model
        conditional = Conditional(model.plan.whole(f"ConditionalDensity.{method}"), self._window, model.rtol)
        found = model.xp.concatenate(
            [function(conditional, part, span) for span, part in conditional.mixtures(queries)]
        )
        if self._window.may_be_empty:
            note_empty(model.xp.isnan(found[:, 0]))
        return found


def _select(name: str, problem: Problem) -> Selection:
    found = select_conditional(name, problem)
    return replace(found, scores=in_users_terms(problem.plan, found.scores, "mlcv", -1))


def _in_users_units(model: Model, targets: Targets, window: Window) -> Array:
    logs = log_densities(model.plan, targets, window, model.rtol)
    if window.may_be_empty:
        note_empty(model.xp.isnan(logs))
    return logs + scales_of(model).log_slopes(model.xp, targets, -1)
