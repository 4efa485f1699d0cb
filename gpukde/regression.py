"""Kernel regression."""

from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from gpukde.grid import Grid
from gpukde.responses import read_responses
from gpukde.selection import Loss
from gpukde.selection.criteria import SquaredError, value_terms
from gpukde.sums import Array, Queries
from gpukde.supervised import SupervisedEstimator


class KernelRegression(MultiOutputMixin, RegressorMixin, SupervisedEstimator):
    """The Nadaraya-Watson estimate ``r(x) = Σ w_i Y_i K(‖x − X_i‖ / h) / Σ w_i K(‖x − X_i‖ / h)`` of E(Y | X = x).

    The parameters are those of `KernelDensity`. ``rtol`` bounds each prediction's error over the range of y.
    """

    def __init__(
        self,
        bandwidth: Any = "auto",
        *,
        kernel: str = "gaussian",
        metric: Any = "euclidean",
        bandwidth_form: str = "diagonal",
        rtol: float = 1e-5,
        backend: str = "auto",
    ) -> None:
        self.bandwidth = bandwidth
        self.kernel = kernel
        self.metric = metric
        self.bandwidth_form = bandwidth_form
        self.rtol = rtol
        self.backend = backend

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Take the rows of X, (n, d) or (n,), with one response, (n,), or several, (n, C)."""
        self._read_settings()
        backend, table, weights = self._read_rows(X, sample_weight)
        self._responses, values = read_responses(y, len(table.array), backend, weights, type(self).__name__)
        self._fit_rows(backend, table, weights, values, self._loss)
        return self

    def predict(self, X: Any) -> Any:
        """Return the estimate at each row of X: NaN, with a warning, where a compact window holds no data."""
        return self._export(self._restored(self._estimate(self._queries(X))), X)

    def predict_grid(self, grid: Any = None) -> Grid:
        """Return the estimate on a grid: a number of nodes along each axis, or a list of increasing axes."""
        window, terms = self._window, value_terms(len(self._responses.scale))
        axes = self._read_axes(grid, len(terms))
        return self._grid(axes, self._restored(self._sample.grid_sums(axes, window, self._rtol, terms).means()))

    def loo_predict(self) -> Any:
        """Return the estimate at each training row from all the other rows."""
        check_is_fitted(self)
        return self._export(self._restored(self._at_own_rows(self._estimate)))

    def cv_scores(self, bandwidths: Any) -> np.ndarray:
        """Return the mean squared leave-one-out residual at each bandwidth, averaged over the responses."""
        windows = self._read_windows(bandwidths)
        return self._loss.scores(self._sample, windows, self._rtol)

    @property
    def _loss(self) -> Loss:
        return SquaredError(self._responses.scale)

    def _estimate(self, queries: Queries) -> Array:
        return self._sample.sums(queries, self._window, self._rtol, value_terms(len(self._responses.scale))).means()

    def _restored(self, values: Array) -> Array:
        if self._window.profile.compact:
            self._warn_if_empty(self._sample.xp.isnan(values[0]))
        return self._responses.restore(self._sample.xp, values)
