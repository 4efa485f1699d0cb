"""Kernel regression."""

from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin

from gpukde.bandwidth import Window, whitening
from gpukde.fitting import evaluate
from gpukde.fitting.autograd import differentiable
from gpukde.fitting.axes import scales_of
from gpukde.fitting.empty_windows import note_empty
from gpukde.fitting.estimator import Estimator
from gpukde.fitting.job import Job
from gpukde.fitting.model import Model
from gpukde.fitting.training import Training
from gpukde.geometry.refusals import refuse
from gpukde.selection import Loss
from gpukde.selection.criteria import SquaredError
from gpukde.statistics.local_fit import LocalFit, LocalMean, LocalPlane, PlaneError, refuse_wide_planes
from gpukde.statistics.responses import R2Mixin, Responses, read_responses, require_responses
from gpukde.statistics.uncertainty import (
    HIGHEST_SIMULTANEOUS_LEVEL,
    confidence_band,
    noise_of,
    slopes_with_errors,
    with_errors,
)
from gpukde.sums import Array, Queries, Request, Sums, Targets


class KernelRegression(MultiOutputMixin, R2Mixin, Estimator):
    """An estimate of E(Y | X = x): the mean, or the plane, fitted with weights ``w_i K(‖x − X_i‖ / h)``.

    The other parameters are those of `KernelDensity`. ``rtol`` bounds a local mean's error over the size of
    the responses in its own window.

    Parameters
    ----------
    degree : 0 or 1
        0 is the local mean (Nadaraya-Watson). 1 is local linear, which reproduces planes, edges included, and fades
        to the local mean along directions in which the data fix no slope.
    periods : one number or None for each column
        The fit repeats, and rows near one end of a period count at the other.
    """

    def __init__(
        self,
        bandwidth: Any = "auto",
        *,
        kernel: str = "gaussian",
        metric: Any = "euclidean",
        bandwidth_form: str = "diagonal",
        degree: int = 0,
        scales: Any = None,
        periods: Any = None,
        rtol: float = 1e-5,
        backend: str = "auto",
    ) -> None:
        self.bandwidth = bandwidth
        self.kernel = kernel
        self.metric = metric
        self.bandwidth_form = bandwidth_form
        self.degree = degree
        self.scales = scales
        self.periods = periods
        self.rtol = rtol
        self.backend = backend

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Take the rows of X, (n, d) or (n,), with one response, (n,), or several, (n, C).

        Rows with one label in ``groups`` depend on each other. They are left out together, and errors allow for them.
        """
        if self.degree not in (0, 1):
            raise ValueError(f"degree must be 0 (the local mean) or 1 (local linear), got {self.degree!r}.")
        training, y = (
            Training(self, X, sample_weight, *["plane"] * int(self.degree), groups=groups),
            require_responses(y, type(self).__name__),
        )
        if training.may_stream(y):
            responses: Any = training.take_chunks(y)
        else:
            responses, values = read_responses(y, training.given)
            training.take_table(values)
        factors = training.model.plan.geometry.factors
        if degree := int(self.degree and not (factors and factors.alone)):
            refuse_wide_planes(len(training.model.plan.rows.low))
        training.choose_window(_loss(responses, degree))
        return training.finish(responses=responses, degree=degree)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the estimate at each row of X: NaN, with a warning, where a compact window holds no data.

        With ``return_std``, return it with its standard error, which leaves out the bias and a new row's own noise.
        """
        value = partial(evaluate.at_rows, *self._estimates(return_std))
        # A plane's slope is not the derivative of its height.
        return value(X) if return_std or self._model.degree else differentiable(X, value, lambda X, _: self.gradient(X))

    def predict_grid(self, grid: Any = None, return_std: bool = False) -> Any:
        """Return `predict` as a `Grid`, or two. ``grid`` is a number of nodes along each axis, or a list of axes."""
        return evaluate.on_grid(*self._estimates(return_std), grid)

    def gradient(self, X: Any, return_std: bool = False) -> Any:
        """Return the slope along each column at each row of X: (m, d), or (m, C, d) for a 2-D y.

        At degree 0 it is the derivative of `predict`; at degree 1, the slope of the local plane. It is per day or
        hour along times, and NaN along a factor. With ``return_std``, return it with its standard error.
        """
        model, window = self._whole("gradient(return_std=True)") if return_std else self._model, self._window
        refuse(
            "gradient",
            model.plan.geometry.kind,
            not model.degree and "mean's gradient",
            window.neighbours > 0 and "nearest",
        )

        def finish(model: Model, queries: Queries, sums: Sums | None) -> Any:
            fit, [queries], axes = (
                _fit(model, window),
                model.plan.with_radii(queries, [window]),
                whitening(window.bandwidth),
            )
            if not return_std:
                return _in_users_units(model, window, queries, model.xp.asarray(axes) @ fit.slopes(queries, sums))
            refuse("slope errors", window.sphere > 0 and "sphere")
            slopes, errors = slopes_with_errors(fit, noise_of(fit), queries, axes)
            return _in_users_units(model, window, queries, slopes), _in_users_units(model, None, queries, errors)

        fit = _fit(model, window)
        request = None if window.neighbours or return_std else fit.request(slopes=True)
        return evaluate.at_rows(model, _job(fit, finish, request, 1 + return_std), X)

    def confidence_band(
        self, X: Any, level: float = 0.95, simultaneous: bool = False, random_state: Any = 0
    ) -> tuple[Any, Any]:
        """Return ``(lower, upper)``, which cover E(Y | X = x) at each row of X with probability about ``level``.

        A ``simultaneous`` band covers it at all the rows at once, by a multiplier bootstrap seeded by
        ``random_state``. The band allows for the bias, so it is wider than the standard errors suggest.
        """
        model = self._whole("confidence_band")
        model.columns.check(X, model.owner)
        fit, queries = _fit(model, self._window), model.queries(X)
        if not (isinstance(level, Real) and 0 < float(level) < 1):
            raise ValueError(f"level must be a number between 0 and 1, such as 0.95, got {level!r}.")
        if simultaneous and level > HIGHEST_SIMULTANEOUS_LEVEL:
            raise ValueError(f"A simultaneous band's level is at most {HIGHEST_SIMULTANEOUS_LEVEL}, got {level!r}.")
        rng = np.random.default_rng(random_state) if simultaneous else None
        ends = confidence_band(fit, noise_of(fit), queries, float(level), rng)
        _note_empty(model, fit.window, ends[0])
        lower, upper = (model.export(_responses(model).restore(model.xp, end), X) for end in ends)
        return lower, upper

    def loo_predict(self) -> Any:
        """Return the estimate at each training row from all the other rows."""
        return evaluate.at_own_rows(*self._estimates(return_std=False))

    def cv_scores(self, bandwidths: Any) -> np.ndarray:
        """Return the mean squared leave-one-out residual at each bandwidth, averaged over the responses."""
        model = self._model
        return _loss(_responses(model), model.degree).scores(model.plan, self._windows(bandwidths), model.rtol)

    def _estimates(self, return_std: bool) -> tuple[Model, Job]:
        model, window = self._whole("predict(return_std=True)") if return_std else self._model, self._window

        def finish(model: Model, targets: Targets, sums: Sums | None) -> Any:
            fit, restore = _fit(model, window), _responses(model).restore
            estimates, errors = (
                with_errors(fit, noise_of(fit), targets) if return_std else (fit.estimates(targets, sums), None)
            )
            _note_empty(model, window, estimates)
            return (
                (restore(model.xp, estimates), restore(model.xp, errors, centred=True))
                if return_std
                else restore(model.xp, estimates)
            )

        fit = _fit(model, window)
        return model, _job(fit, finish, None if return_std else fit.request(), 1 + return_std)

    def _whole(self, feature: str) -> Model:
        return replace(self._model, plan=self._model.plan.whole(f"KernelRegression.{feature}"))


def _responses(model: Model) -> Responses:
    assert model.responses
    return model.responses


def _loss(responses: Responses, degree: int) -> Loss:
    return (PlaneError if degree else SquaredError)(responses.scale)


def _fit(model: Model, window: Window) -> LocalFit:
    responses = _responses(model)
    window = replace(window, magnitudes=responses.magnitudes)
    return (LocalPlane if model.degree else LocalMean)(model.plan, window, model.rtol, len(responses.scale))


def _job(fit: LocalFit, finish: Any, request: Request | None, results: int) -> Job:
    # A plane's system of equations is as large again as its sums.
    plane = isinstance(fit, LocalPlane)
    return Job(finish, request, len(fit.terms) * (1 + plane) * results, asks_again=plane)


def _in_users_units(model: Model, window: Window | None, queries: Queries, slopes: Array) -> Array:
    """Return (C, d, m) slopes along the coordinates as `KernelRegression.gradient` does. Note a window's empty ones."""
    xp, scales, responses = model.xp, scales_of(model), _responses(model)
    if window:
        _note_empty(model, window, slopes[0])
    slopes = slopes * xp.asarray(responses.scale)[:, None, None] / (1.0 if queries.radii is None else queries.radii)
    result = scales.gradients(xp, queries.coordinates, slopes)
    return result[:, 0] if responses.flat else result


def _note_empty(model: Model, window: Window, values: Array) -> None:
    if window.may_be_empty:
        note_empty(model.xp.isnan(values[0]))
