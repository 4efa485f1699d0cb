"""Kernel density estimation."""

import math
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn.base import DensityMixin

from gpukde.backends import HOST
from gpukde.bandwidth import Window, whitening
from gpukde.fitting import evaluate
from gpukde.fitting.autograd import differentiable
from gpukde.fitting.axes import Axes, as_nodes, grid_axes, in_grid_shape, own_axis, reach_of, scales_of
from gpukde.fitting.estimator import Estimator
from gpukde.fitting.job import Job
from gpukde.fitting.model import Model
from gpukde.fitting.training import Training
from gpukde.geometry.refusals import refuse
from gpukde.geometry.scale import OUTSIDE
from gpukde.grid import Grid
from gpukde.inputs import Library, read_numbers, read_shares, refuse_transposed, total_log_density
from gpukde.limits import require_memory
from gpukde.metrics import Sphere, norm_exponent
from gpukde.names import refuse_gradient
from gpukde.region import Region
from gpukde.rows.sizes import table_shape
from gpukde.selection import Problem, Selection, select_density
from gpukde.selection.adaptive import adapted, check_adaptive
from gpukde.selection.criteria import in_users_terms, least_squares_scores, likelihood_scores
from gpukde.statistics.cell_means import cell_centres, cell_means, narrowest, steps_per_cell
from gpukde.statistics.distribution import Distribution
from gpukde.sums import TOTAL, Array, Plan, Queries, Request, Sums, Targets, Term
from gpukde.sums.own_rows import others_total

LOG_SMALLEST_DENSITY = math.log(1e-300)
LOG2_LEVEL_DRAWS = 16
# The work holds a few copies of its result.
DRAW_BYTES, CELL_BYTES = 32, 40
LEVEL_RTOL = 1e-4
CRITERIA = {"lscv": least_squares_scores, "mlcv": likelihood_scores}


class KernelDensity(DensityMixin, Estimator):
    """The density ``f(x) = Σ w_i K(‖x − X_i‖ / h) / (Σw h^d c)``, where c gives the kernel unit mass.

    Parameters
    ----------
    bandwidth : number, (d,) or (d, d) array, or a selector's name
        In the data's units: the Gaussian's standard deviation, or a compact kernel's radius. A matrix is a covariance.
        A factor's entry is λ, from 0 (separate estimates) to 1 (pooled). That of times is a duration, or in days.
    kernel : "gaussian", "epanechnikov", "triangular", "rectangular" or "biweight"
    metric : "euclidean", "manhattan", "chebyshev", `Minkowski` or `Sphere`
    bandwidth_form : "scalar", "diagonal" or "full"
        What a selector chooses.
    adaptive : bool, or a number α from 0 to 1
        Row i gets the width ``h λ_i``, with ``λ_i ∝ f(X_i)^(−α)`` in ``local_factors_``. True chooses α, as ``alpha_``.
    scales : "linear", "log", "asinh", "nominal" or "ordinal", for all columns or for each
        By default a frame's text and categories are nominal, its ordered ones ordinal, and all else is linear.
    bounds : one ``(low, high)`` or None for each column, with None for an open end
        The density is zero beyond a bound, and the mass that would lie there is reflected back.
    periods : one number or None for each column
        The density repeats, and has unit mass over one period.
        For a data frame, these and ``bandwidth`` may also be dicts by column name.
    rtol : float
        The relative error allowed in each density, down to 1e-12.
    backend : "auto", "cuda" or "numpy"
    """

    def __init__(
        self,
        bandwidth: Any = "auto",
        *,
        kernel: str = "gaussian",
        metric: Any = "euclidean",
        bandwidth_form: str = "diagonal",
        adaptive: bool | float = False,
        scales: Any = None,
        bounds: Any = None,
        periods: Any = None,
        rtol: float = 1e-5,
        backend: str = "auto",
    ) -> None:
        self.bandwidth = bandwidth
        self.kernel = kernel
        self.metric = metric
        self.bandwidth_form = bandwidth_form
        self.adaptive = adaptive
        self.scales = scales
        self.bounds = bounds
        self.periods = periods
        self.rtol = rtol
        self.backend = backend

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> Self:
        """Take the rows of X, (n, d) or (n,), and choose the bandwidth if a selector is named. ``y`` is ignored.

        Rows with one label in ``groups`` depend on each other, and cross-validation leaves them out together.
        """
        if not isinstance(self.metric, Sphere):
            norm_exponent(self.metric)
        alpha = check_adaptive(self.adaptive)
        training = Training(self, X, sample_weight, "density", groups=groups)
        numbers = training.numbers
        refuse_transposed(*table_shape(numbers if hasattr(numbers, "shape") else read_numbers(numbers, "X")))
        if alpha == 0 and training.may_stream():
            training.take_chunks()
        else:
            training.take_table()
        training.choose_bandwidth(_select)
        return training.finish() if self.adaptive is False else training.finish(plan=_adapted(training, alpha))

    def pdf(self, X: Any) -> Any:
        """Return the density at each row of X. Below 1e-300 it may be zero."""
        return differentiable(
            X, partial(evaluate.at_rows, self._model, self._densities), lambda X, f: f[:, None] * self.gradient(X)
        )

    def score_samples(self, X: Any) -> Any:
        """Return the log density at each row of X. For the Gaussian it is finite however far the row lies."""
        job = self._log_densities(self._model.rtol)._replace(is_log=True)
        return differentiable(X, partial(evaluate.at_rows, self._model, job), lambda X, _: self.gradient(X))

    def loo_score_samples(self) -> Any:
        """Return the log density at each training row from all the others, or from those of other groups."""
        model, window = self._model, self._window
        if len(model.plan) < 2:
            raise ValueError("Leaving a row out needs at least 2 rows of positive weight.")
        others = others_total(model.plan)

        def finish(model: Model, queries: Any, sums: Sums) -> Array:
            xp = model.xp
            return _in_users_units(
                model, queries, sums.log_total(xp) - (xp.log(others(xp, queries)) + window.log_volume)
            )

        return evaluate.at_own_rows(model, Job(finish, Request(window, TOTAL, model.rtol)))

    def gradient(self, X: Any) -> Any:
        """Return the (m, d) slopes of the log density: NaN along a factor, and where the density is zero."""
        window, d = self._window, len(self._window.bandwidth)

        def finish(model: Model, queries: Queries, sums: Sums) -> Array:
            xp, scales = model.xp, scales_of(model)
            slopes = xp.asarray(whitening(window.bandwidth)) @ sums.means()
            for j, scale in enumerate(scales.along):
                if scale.is_curved:
                    # The Jacobian has a slope too.
                    slopes[j] -= (
                        xp.tanh(queries.column(j))
                        if scale.kind == "asinh"
                        else xp.where(queries.column(j) > OUTSIDE, 1.0, math.nan)
                    )
            return scales.gradients(xp, queries.coordinates, slopes[None])[:, 0]

        terms = (*TOTAL, *(Term(slope=k) for k in range(d)))
        return evaluate.at_rows(self._model, Job(finish, Request(window, terms, self._model.rtol), 2 * d), X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the total log density of the rows of X, as scikit-learn's does. Weights are scaled to mean one."""
        refuse_gradient(X, "X")
        logs = self.score_samples(X)
        if sample_weight is None:
            return float(logs.sum())
        return total_log_density(self._model.backend if Library.of(logs).on_device else HOST, logs, sample_weight)

    def pdf_grid(self, grid: Any = None, average: bool | str = "auto") -> Grid:
        """Return the density on a grid: a number of nodes along each axis, or a list of increasing axes.

        With ``average=True`` the values are means over the cells about the nodes, and with False those at the nodes.
        "auto" averages where axes asked for by count are so coarse that mass could fall between their nodes.
        """
        if not (isinstance(average, bool | np.bool_) or average == "auto"):
            raise ValueError(f"average must be True, False or 'auto', got {average!r}.")
        model, window, job = self._model, self._window, self._densities
        axes = grid_axes(model, grid, 1, reach_of(model.plan, window))
        if average == "auto":
            average = (
                axes.picked
                and steps_per_cell(narrowest(model.plan, window), as_nodes(model, axes.placed).axes).max() > 1
            )
        if average and scales_of(model).numeric:
            return self._averaged(axes)
        return evaluate.as_grid(model, axes.shown, evaluate.on_axes(model, job, axes.placed))

    def cv_scores(self, bandwidths: Any, criterion: str = "lscv") -> np.ndarray:
        """Return the criterion at each bandwidth: "lscv", which is best least, or "mlcv", which is best greatest."""
        if criterion not in CRITERIA:
            raise ValueError(f"criterion must be one of {list(CRITERIA)}, got {criterion!r}.")
        plan = self._model.plan
        scores = CRITERIA[criterion](plan, self._windows(bandwidths), self._model.rtol)
        return in_users_terms(plan, scores, criterion)

    def cdf(self, X: Any) -> Any:
        """Return the probability of lying at or below each row of X in every column, within ``rtol``.

        Several columns need the Euclidean Gaussian with no matrix. A period's mass counts from where it starts.
        """
        _, window, domain = self._distribution("cdf")
        refuse("cdf", bool(window.mixing) and "factor", window.sphere > 0 and "sphere")
        model = replace(self._model, plan=self._model.plan.whole("KernelDensity.cdf"))
        job = Job.pointwise(
            lambda model, at: Distribution(model.plan.sample, window, domain).cdf(at.coordinates, model.rtol)
        )
        return evaluate.at_rows(model, job, X)

    def ppf(self, q: Any) -> Any:
        """Return the quantiles at the probabilities q, (m,), of a density in one column."""
        distribution = self._distribution("ppf")
        if self.n_features_in_ > 1:
            raise ValueError(f"ppf needs a density in one column, and this one has {self.n_features_in_}.")
        refuse("cdf", bool(distribution.window.mixing) and "factor")
        model = self._model
        return model.export_along(0, distribution.ppf(read_shares(q, "q", model.backend), model.rtol), q)

    def sample(self, n_samples: int = 1, random_state: Any = None) -> Any:
        """Return (n_samples, d) independent draws. ``random_state`` is a seed or a NumPy generator.

        With text or times among the columns, they come as a frame if X was one.
        """
        distribution = self._distribution("sample")
        if isinstance(n_samples, bool) or not isinstance(n_samples, Integral) or n_samples < 0:
            raise ValueError(f"n_samples must be an integer, zero or more, got {n_samples!r}.")
        needed = DRAW_BYTES * int(n_samples) * (self.n_features_in_ + 1)
        for backend in {HOST, self._model.backend}:
            require_memory(backend, needed, f"n_samples is {n_samples:,}", "Draw fewer at a time.")
        return self._model.export_rows(distribution.random(int(n_samples), np.random.default_rng(random_state)))

    def level(self, mass: Any) -> Any:
        """Return the greatest density t for which the region where ``f ≥ t`` holds this mass.

        It is a quantile of f over evenly spread draws from f, so the mass is right to about 0.002, whatever ``rtol``.
        One mass gives a float, and several a NumPy array.
        """
        distribution = self._distribution("level")
        model, xp, masses = self._model, self._model.xp, read_shares(mass, "mass", self._model.backend)
        logs = xp.sort(self._log_densities(LEVEL_RTOL).run(model, distribution.even(LOG2_LEVEL_DRAWS)))
        ranks = xp.minimum((1 - masses) * len(logs), len(logs) - 1).astype(np.int64)
        levels = model.backend.to_host(xp.where(masses == 1, 0.0, xp.exp(logs[ranks])))
        return levels if np.ndim(mass) else float(levels[0])

    def region(self, mass: float = 0.95) -> Region:
        """Return the smallest `Region` that holds this mass, which is right to about 0.002."""
        if isinstance(mass, bool) or not (isinstance(mass, Real) and 0 < float(mass) < 1):
            raise ValueError(f"mass must be a number between 0 and 1, such as 0.95, got {mass!r}.")
        draws = self._distribution("region").even(LOG2_LEVEL_DRAWS)
        model = replace(self._model, plan=self._model.plan.whole("KernelDensity.region"))
        logs = self._log_densities(min(model.rtol, LEVEL_RTOL))
        return Region(model, self._window, logs, float(mass), draws, logs.run(model, draws))

    def _averaged(self, axes: Axes) -> Grid:
        model, scales, (placed, shown) = self._model, scales_of(self._model), map(list, axes[:2])
        if min(len(placed[k]) for k in scales.numeric) < 2:
            raise ValueError("average=True needs at least 2 nodes along each axis, since cells meet between them.")
        if outside := [
            s.label for s, axis in zip(scales.columns, placed, strict=True) if s.kind == "log" and axis[0] <= OUTSIDE
        ]:
            raise ValueError(f"average=True needs positive nodes along {outside[0]}, which has a log scale.")
        cells = math.prod(map(len, placed))
        require_memory(model.backend, CELL_BYTES * cells, f"grid has {cells:,} cells", "Use fewer nodes.")
        # A map's axes are the centres of their cells already.
        for k in scales.numeric[2 * bool(scales.sphere) :] if axes.picked else ():
            placed[k], shown[k] = own_axis(scales.columns[k], cell_centres(placed[k]))
        nodes = as_nodes(model, placed)
        means = cell_means(model.plan, self._window, nodes, [scales.columns[k] for k in scales.numeric], model.rtol)
        return evaluate.as_grid(model, shown, model.export(in_grid_shape(model, placed, means.ravel())), averaged=True)

    @property
    def _densities(self) -> Job:
        request, unit = Request(window := self._window, TOTAL, self._model.rtol), self._log_unit(window)
        floor = None if window.profile.compact else LOG_SMALLEST_DENSITY + unit

        def finish(model: Model, targets: Targets, sums: Sums) -> Array:
            return model.backend.unscaled(sums.total, _in_users_units(model, targets, sums.log_scale), unit)

        return Job(finish, request, 1, floor)

    def _log_densities(self, rtol: float) -> Job:
        unit = self._log_unit(window := self._window)
        return Job(
            lambda model, at, sums: _in_users_units(model, at, sums.log_total(model.xp) - unit),
            Request(window, TOTAL, rtol),
        )

    def _log_unit(self, window: Window) -> float:
        return window.log_volume + math.log(self._model.plan.rows.total_weight)

    def _distribution(self, method: str) -> Distribution:
        plan = self._model.plan
        return Distribution(plan.rows.whole(f"KernelDensity.{method}"), self._window, plan.geometry.domain)


def _adapted(training: Training, alpha: float | None) -> Plan:
    """Give the training what an adaptive density learns, and return the plan whose rows have their widths."""
    if alpha == 0:
        rows = training.model.plan.rows
        training.learnt |= {"alpha_": 0.0, "local_factors_": np.ones(table_shape(training.numbers)[0] or len(rows))}
        return training.model.plan
    model, learnt, window = training.model, training.learnt, training.model.window(training.learnt["bandwidth_"])
    refuse("adaptive", bool(window.mixing and window.mixing.factors.alone) and "only factors")
    selection = learnt["selection_"] if isinstance(training.bandwidth, str) and training.bandwidth == "auto" else None
    found = adapted(training.problem(), window, alpha, selection)
    if selection:
        multiples = np.where([scale.is_factor for scale in scales_of(model).columns], 1.0, found.multiple)
        bandwidth = learnt["bandwidth_"] * (
            multiples if learnt["bandwidth_"].ndim == 1 else np.outer(multiples, multiples)
        )
        learnt |= {"bandwidth_": bandwidth, "selection_": replace(selection, bandwidth=bandwidth)}
    factors = np.ones(len(training.given))
    factors[model.kept_rows()] = model.backend.to_host(found.widths)
    learnt |= {"alpha_": found.alpha, "local_factors_": factors}
    return replace(model.plan, rows=model.plan.sample.replaced(widths=found.widths))


def _select(name: str, problem: Problem) -> Selection:
    found = select_density(name, problem)
    return replace(found, scores=in_users_terms(problem.plan, found.scores, found.criterion))


def _in_users_units(model: Model, targets: Targets, logs: Array) -> Array:
    scales = model.plan.geometry.scales
    return logs + scales.log_slopes(model.xp, targets) if scales else logs
