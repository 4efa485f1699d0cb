"""Kernel density estimation."""

import math
from typing import Any, Self

import numpy as np
from sklearn.base import DensityMixin

from gpukde.bandwidth import Nearest, column_widths
from gpukde.base import weighted_sample
from gpukde.grid import Grid
from gpukde.inputs import read_weights
from gpukde.metrics import norm_exponent
from gpukde.selection import select_density
from gpukde.selection.criteria import least_squares_scores, likelihood_scores, log_volume
from gpukde.smoother import KernelEstimator
from gpukde.sums import Array, Queries, Sums

LOG_SMALLEST_DENSITY = math.log(1e-300)
CRITERIA = {"lscv": least_squares_scores, "mlcv": likelihood_scores}


class KernelDensity(DensityMixin, KernelEstimator):
    """The density ``f(x) = Σ w_i K(‖x − X_i‖ / h) / (Σw h^d c)``, where c gives the kernel unit mass.

    Parameters
    ----------
    bandwidth : number, (d,) or (d, d) array, or a selector's name
        In the data's units: the Gaussian's standard deviation, or a compact kernel's radius. A matrix is a covariance.
    kernel : "gaussian", "epanechnikov", "triangular", "rectangular" or "biweight"
    metric : "euclidean", "manhattan", "chebyshev" or `Minkowski`
    bandwidth_form : "scalar", "diagonal" or "full"
        What a selector chooses.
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
        rtol: float = 1e-5,
        backend: str = "auto",
    ) -> None:
        self.bandwidth = bandwidth
        self.kernel = kernel
        self.metric = metric
        self.bandwidth_form = bandwidth_form
        self.rtol = rtol
        self.backend = backend

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Take the rows of X, (n, d) or (n,), and choose the bandwidth if a selector is named. ``y`` is ignored."""
        self._read_settings()
        if isinstance(self.bandwidth, Nearest):
            raise ValueError("The bandwidth Nearest(k) gives no density: its estimate does not integrate to one.")
        p = norm_exponent(self.metric)
        sample, _ = weighted_sample(*self._read_rows(X, sample_weight))
        self._fit_bandwidth(sample, p, select_density)
        self._sample = sample
        return self

    def pdf(self, X: Any) -> Any:
        """Return the density at each row of X. Below 1e-300 it may be zero."""
        points = self._read_queries(X)
        floor = self._sample.xp.full(len(points), self._log_floor)
        return self._export(
            self._density(self._sample.sums(Queries(points, log_floor=floor), self._window, self._rtol)), X
        )

    def score_samples(self, X: Any) -> Any:
        """Return the log density at each row of X. For the Gaussian it is finite however far the row lies."""
        return self._export(self._log_density(self._read_queries(X)), X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the total log density of the rows of X, as scikit-learn's does. Weights are scaled to mean one."""
        logs = self._log_density(self._read_queries(X))
        weights = read_weights(sample_weight, len(logs), self._sample.backend)
        return float(
            logs.sum() if weights is None else (logs[weights > 0] * weights[weights > 0]).sum() / weights.mean()
        )

    def pdf_grid(self, grid: Any = None) -> Grid:
        """Return the density on a grid: a number of nodes along each axis, or a list of increasing axes."""
        window = self._window
        axes = self._read_axes(grid, 1, column_widths(window.bandwidth) * (1 if window.profile.compact else 4))
        return self._grid(
            axes, self._density(self._sample.grid_sums(axes, window, self._rtol, log_floor=self._log_floor))
        )

    def cv_scores(self, bandwidths: Any, criterion: str = "lscv") -> np.ndarray:
        """Return the criterion at each bandwidth: "lscv", which is best least, or "mlcv", which is best greatest."""
        if criterion not in CRITERIA:
            raise ValueError(f"criterion must be one of {list(CRITERIA)}, got {criterion!r}.")
        windows = self._read_windows(bandwidths)
        return CRITERIA[criterion](self._sample, windows, self._rtol)

    @property
    def _log_normaliser(self) -> float:
        return log_volume(self._window) + math.log(self._sample.total_weight)

    @property
    def _log_floor(self) -> float:
        return LOG_SMALLEST_DENSITY + self._log_normaliser

    def _density(self, sums: Sums) -> Array:
        with np.errstate(over="ignore"):
            return self._sample.xp.exp(sums.log_total(self._sample.xp) - self._log_normaliser)

    def _log_density(self, points: Array) -> Array:
        return (
            self._sample.sums(Queries(points), self._window, self._rtol).log_total(self._sample.xp)
            - self._log_normaliser
        )
