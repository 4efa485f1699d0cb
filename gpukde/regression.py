"""Kernel regression."""

from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin

from gpukde.bandwidth import whitening
from gpukde.fitting.batches import by_chunks, by_rows, by_slabs
from gpukde.fitting.confined import ConfinedEstimator
from gpukde.fitting.supervised import SupervisedEstimator
from gpukde.grid import Grid
from gpukde.selection import Loss
from gpukde.selection.criteria import SquaredError
from gpukde.statistics.local_fit import (
    MOST_PLANE_COLUMNS,
    LocalFit,
    LocalMean,
    LocalPlane,
    PlaneError,
    refuse_wide_planes,
)
from gpukde.statistics.places import AtPoints, OnGrid, Places
from gpukde.statistics.responses import R2Mixin, read_responses, require_responses
from gpukde.statistics.uncertainty import HIGHEST_SIMULTANEOUS_LEVEL, KeptNoise, confidence_band, with_errors
from gpukde.sums import Array, Queries, Sums
from gpukde.sums.adaptive import with_radii
from gpukde.sums.chunked.sample import Chunked


class KernelRegression(MultiOutputMixin, R2Mixin, ConfinedEstimator, SupervisedEstimator):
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
        periods: Any = None,
        rtol: float = 1e-5,
        backend: str = "auto",
    ) -> None:
        self.bandwidth = bandwidth
        self.kernel = kernel
        self.metric = metric
        self.bandwidth_form = bandwidth_form
        self.degree = degree
        self.periods = periods
        self.rtol = rtol
        self.backend = backend

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Take the rows of X, (n, d) or (n,), with one response, (n,), or several, (n, C)."""
        self._read_settings()
        if self.degree not in (0, 1):
            raise ValueError(f"degree must be 0 (the local mean) or 1 (local linear), got {self.degree!r}.")
        self._linear, self._noise = self.degree == 1, KeptNoise()
        if self._linear:
            self._require_coordinates("degree=1")
        if self._works_in_chunks and (chunks := self._read_chunks(X, sample_weight, y)):
            self._responses = require_responses(chunks[1], type(self).__name__)
            self._fit_chunks(self._confined(chunks[0]), self._loss)
        else:
            backend, table, weights = self._read_rows(X, sample_weight)
            self._responses, values = read_responses(y, len(table.array), backend, weights, type(self).__name__)
            self._fit_rows(backend, table, weights, values, self._loss, self._read_domain(backend, table, weights))
        if self._linear:
            self._check_planes()
        return self

    @by_rows
    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the estimate at each row of X: NaN, with a warning, where a compact window holds no data.

        With ``return_std``, return it with its standard error, which leaves out the bias and a new row's own noise.
        """
        results = [self._export(part, X) for part in self._evaluate(AtPoints(self._queries(X)), return_std)]
        return tuple(results) if return_std else results[0]

    @by_slabs
    def predict_grid(self, grid: Any = None, return_std: bool = False) -> Any:
        """Return `predict` as a `Grid`, or two. ``grid`` is a number of nodes along each axis, or a list of axes."""
        axes = self._read_axes(grid, self._sums_per_query * (1 + return_std))
        grids: list[Grid] = [self._grid(axes, part) for part in self._evaluate(OnGrid(axes), return_std)]
        return tuple(grids) if return_std else grids[0]

    @by_rows
    def gradient(self, X: Any) -> Any:
        """Return the slope along each column at each row of X: (m, d), or (m, C, d) for a 2-D y.

        At degree 0 it is the derivative of `predict`; at degree 1, the slope of the local plane.
        """
        fit, queries = self._fit, self._queries(X)
        self._require_columns("gradient")
        if not self._linear:
            self._require_fixed_bandwidth("gradient at degree=0")
        xp, queries = fit.sample.xp, with_radii(fit.sample, queries, fit.window)[1]
        slopes = fit.slopes(AtPoints(queries)) / (1.0 if queries.radii is None else queries.radii)
        self._note_empty(slopes[0])
        slopes = (xp.asarray(whitening(fit.window.bandwidth)) @ slopes).transpose(2, 0, 1)
        slopes = slopes * xp.asarray(self._responses.scale)[:, None]
        return self._export(slopes[:, 0] if self._responses.flat else slopes, X)

    def confidence_band(
        self, X: Any, level: float = 0.95, simultaneous: bool = False, random_state: Any = 0
    ) -> tuple[Any, Any]:
        """Return ``(lower, upper)``, which cover E(Y | X = x) at each row of X with probability about ``level``.

        A ``simultaneous`` band covers it at all the rows at once, by a multiplier bootstrap seeded by
        ``random_state``. The band allows for the bias, so it is wider than the standard errors suggest.
        """
        fit, queries = self._whole_fit("confidence_band"), self._queries(X)
        if not (isinstance(level, Real) and 0 < float(level) < 1):
            raise ValueError(f"level must be a number between 0 and 1, such as 0.95, got {level!r}.")
        if simultaneous and level > HIGHEST_SIMULTANEOUS_LEVEL:
            raise ValueError(f"A simultaneous band's level is at most {HIGHEST_SIMULTANEOUS_LEVEL}, got {level!r}.")
        rng = np.random.default_rng(random_state) if simultaneous else None
        lower, upper = confidence_band(fit, self._noise.of(fit), queries, float(level), rng)
        self._note_empty(lower)
        return self._export(self._restored(lower), X), self._export(self._restored(upper), X)

    def loo_predict(self) -> Any:
        """Return the estimate at each training row from all the other rows."""
        fit = self._fit
        if isinstance(fit.sample, Chunked):
            return by_chunks(self, "_left_out", fit.sample.own_sums(fit.window, fit.rtol, fit.terms))
        estimates = self._at_own_rows(lambda queries: fit.estimates(AtPoints(queries)))
        self._note_empty(estimates)
        return self._export(self._restored(estimates))

    def cv_scores(self, bandwidths: Any) -> np.ndarray:
        """Return the mean squared leave-one-out residual at each bandwidth, averaged over the responses."""
        windows = self._read_windows(bandwidths)
        return self._loss.scores(self._sample, windows, self._rtol)

    @property
    def _sums_per_query(self) -> int:
        # A plane's system of equations is as large again as its sums.
        return len(self._fit.terms) * (1 + self._linear)

    @property
    def _sums_again(self) -> bool:
        return self._linear

    @property
    def _loss(self) -> Loss:
        return (PlaneError if self._linear else SquaredError)(self._responses.scale)

    @property
    def _fit(self) -> LocalFit:
        window = replace(self._window, magnitudes=self._responses.magnitudes)
        return (LocalPlane if self._linear else LocalMean)(self._sample, window, self._rtol, len(self._responses.scale))

    def _whole_fit(self, feature: str) -> LocalFit:
        return replace(self._fit, sample=self._sample.whole(f"KernelRegression.{feature}"))

    def _check_planes(self) -> None:
        if (d := len(self._sample.points.low)) > MOST_PLANE_COLUMNS:
            del self._sample
            refuse_wide_planes(d)

    def _evaluate(self, places: Places, return_std: bool) -> list[Array]:
        if return_std:
            fit = self._whole_fit("predict(return_std=True)")
            estimates, *errors = with_errors(fit, self._noise.of(fit), places)
        else:
            estimates, errors = self._fit.estimates(places), []
        self._note_empty(estimates)
        return [self._restored(estimates), *(self._restored(part, centred=True) for part in errors)]

    def _left_out(self, queries: Queries, sums: Sums | None) -> Any:
        """Return `loo_predict` for one chunk of rows."""
        estimates = self._fit.estimates(AtPoints(queries), sums)
        self._note_empty(estimates)
        return self._export(self._restored(estimates))

    def _note_empty(self, values: Array) -> None:
        if self._window.profile.compact:
            self._warn_if_empty(self._sample.xp.isnan(values[0]))

    def _restored(self, values: Array, centred: bool = False) -> Array:
        return self._responses.restore(self._sample.xp, values, centred)
