"""What the kernel estimators of a response share: regression, quantiles and classification."""

import sys
import traceback
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from gpukde.backends.protocol import Backend
from gpukde.bandwidth import Nearest, Window
from gpukde.fitting.batches import report_count
from gpukde.fitting.smoother import KernelEstimator
from gpukde.fitting.space import MetricEstimator
from gpukde.inputs import Table
from gpukde.kernels import get_kernel
from gpukde.metrics import is_norm, norm_exponent
from gpukde.selection import Loss, select_supervised
from gpukde.statistics.counts import COSTLY_REACH, check_count, choose_count
from gpukde.sums import Array, Sample, Summable
from gpukde.sums.adaptive import Adaptive, NearestWindow
from gpukde.sums.measured import Measured

SCORED_NEIGHBOURS = 2**21


class EmptyWindowWarning(UserWarning):
    """Some queries have no data within a compact kernel's radius."""


class SupervisedEstimator(MetricEstimator, KernelEstimator):
    """``bandwidth_`` is an array under a norm, one number under any other metric, or ``Nearest(k)`` with k fixed."""

    def _fit_rows(
        self,
        backend: Backend,
        table: Table,
        weights: Array | None,
        values: Array,
        loss: Loss,
        wrap: Callable[[Any], Summable] | None = None,
    ) -> None:
        """Finish ``fit``: make the sample of these rows and value columns, and choose the bandwidth by ``loss``.

        ``wrap`` turns the plain sample into the one to sum over, as periods do.
        """
        rows = self._place_rows(backend, table, weights, values)
        by_count, by_norm = isinstance(self.bandwidth, Nearest), is_norm(self.metric)
        if by_count or not by_norm:
            self._refuse_shapes(wrap, "bandwidth=Nearest(k)" if by_count else "a metric that is not a norm")
        if by_count:
            self._fit_count(rows, loss)
            self._sample = Adaptive(rows)
            return
        sample = wrap(rows) if wrap else rows
        self._fit_bandwidth(sample, self._p, partial(select_supervised, loss=loss), None if by_norm else "scalar")
        if not by_norm:
            self.bandwidth_ = float(self.bandwidth_[0])
            if (chosen := self.selection_) is not None:
                self.selection_ = replace(chosen, bandwidth=self.bandwidth_, candidates=chosen.candidates[:, 0])
        self._sample = sample

    @property
    def _works_in_chunks(self) -> bool:
        """Nearest rows and other metrics need all the rows at once."""
        return is_norm(self.metric) and not isinstance(self.bandwidth, Nearest)

    def _fit_chunks(self, sample: Summable, loss: Loss) -> None:
        """Finish ``fit`` on rows in chunks."""
        self._map, self._fitted_metric, self._dropped = None, "norm", None
        self._fit_bandwidth(sample, norm_exponent(self.metric), partial(select_supervised, loss=loss))
        self._sample = sample

    def _refuse_shapes(self, wrap: object, setting: str) -> None:
        """Refuse the settings that speak of single columns, where only distances count."""
        if wrap is not None:
            raise ValueError(f"periods cannot be combined with {setting}.")
        if self.bandwidth_form == "full":
            raise ValueError(f"bandwidth_form='full' has no meaning with {setting}, whose window is round.")
        if isinstance(self.bandwidth, str) and self.bandwidth == "plugin":
            raise ValueError(f"bandwidth='plugin' has no meaning with {setting}. Use 'cv' or Nearest('cv').")
        _require_one_number(self.bandwidth)

    def _fit_count(self, rows: Sample | Measured, loss: Loss) -> None:
        def scores(sample: Sample | Measured, ks: np.ndarray, scored: Array | None) -> np.ndarray:
            return loss.scores(Adaptive(sample, scored), [self._nearest_window(k, sample) for k in ks], self._rtol)

        k, self.selection_ = self.bandwidth.k, None
        if k == "cv":
            every = COSTLY_REACH if len(rows) <= COSTLY_REACH else 0
            chosen = choose_count(rows, scores, every=every, budget=SCORED_NEIGHBOURS, continuous=loss.continuous)
            k = int(chosen.bandwidth)
            self.selection_ = replace(chosen, bandwidth=Nearest(k))  # type: ignore[arg-type]
        self.bandwidth_ = Nearest(check_count(k, "bandwidth=Nearest(k)", len(rows)))

    def _nearest_window(self, k: Any, sample: Summable) -> Window:
        return NearestWindow(get_kernel(self._kernel_name), np.ones(len(sample.points.low)), self._p, int(k))

    def _window_at(self, bandwidth: Any) -> Window:
        if isinstance(bandwidth, Nearest):
            if not isinstance(self._sample, Adaptive):
                raise ValueError("Only a model fitted with bandwidth=Nearest(k) can score such bandwidths.")
            return self._nearest_window(check_count(bandwidth.k, "Nearest(k)", len(self._sample)), self._sample)
        if self._fitted_metric != "norm":
            _require_one_number(bandwidth)
        return super()._window_at(bandwidth)

    def _require_fixed_bandwidth(self, feature: str) -> None:
        if isinstance(self.bandwidth_, Nearest):
            raise ValueError(f"{feature} needs a fixed bandwidth: under Nearest(k) the radius moves with the query.")

    def _warn_if_empty(self, empty: Array, outcome: str = "their predictions are NaN") -> None:
        report_count(partial(_warn_of_empty_windows, outcome), int(empty.sum()), empty.size)


def _warn_of_empty_windows(outcome: str, count: int, among: int) -> None:
    message = (
        f"{count} of {among} queries have no data in their window, so {outcome}. "
        "Widen the bandwidth or use the Gaussian kernel."
    )
    # The warning names the user's line, however many batches and slabs lie between.
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    inside = takewhile(lambda module: module.startswith("gpukde."), modules)
    warnings.warn(message, EmptyWindowWarning, stacklevel=1 + len(list(inside)))


def _require_one_number(bandwidth: Any) -> None:
    if isinstance(bandwidth, list | tuple | dict) or getattr(bandwidth, "shape", None):
        raise ValueError(
            "bandwidth must be one number under a metric that is not a norm: one per column, or a matrix, has no "
            "meaning there."
        )
