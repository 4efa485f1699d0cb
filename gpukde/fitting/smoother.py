"""What the estimators that use kernel sums share: a kernel, a norm, a bandwidth and a tolerance."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from gpukde.bandwidth import Nearest, Window, check_bandwidth
from gpukde.fitting.base import TableEstimator
from gpukde.inputs import check_rtol
from gpukde.kernels import get_kernel
from gpukde.names import as_lists, by_label
from gpukde.selection import FORMS, Problem, Selection
from gpukde.sums import Summable


class KernelEstimator(TableEstimator):
    bandwidth: Any
    kernel: str
    metric: Any
    bandwidth_form: str
    rtol: float
    bandwidth_: Any
    selection_: Selection | None

    def _read_settings(self) -> None:
        """Check the settings before any data is moved, and fix them until the next ``fit``."""
        self._kernel_name, self._rtol = self.kernel, check_rtol(self.rtol)
        get_kernel(self.kernel)
        if self.bandwidth_form not in FORMS:
            raise ValueError(f"bandwidth_form must be one of {list(FORMS)}, got {self.bandwidth_form!r}.")

    def _fit_bandwidth(
        self, sample: Summable, p: float, select: Callable[[str, Problem], Selection], form: str | None = None
    ) -> None:
        """Set ``bandwidth_`` and ``selection_``. ``form`` overrides ``bandwidth_form``."""
        if isinstance(self.bandwidth, Nearest):
            raise ValueError(
                f"bandwidth=Nearest(k) has no meaning for {type(self).__name__}: the estimate would not integrate to "
                "one. Give numbers or a selector's name."
            )
        self._p, self.selection_ = p, None
        if isinstance(self.bandwidth, str):
            problem = Problem(sample, get_kernel(self.kernel), p, form or self.bandwidth_form, self._rtol, self._names)
            self.selection_ = select(self.bandwidth, problem)
        chosen = self.bandwidth if self.selection_ is None else self.selection_.bandwidth
        self.bandwidth_ = self._read_bandwidth(chosen, len(sample.points.low))

    def _read_bandwidth(self, bandwidth: Any, d: int) -> np.ndarray:
        return check_bandwidth(by_label(bandwidth, self._names, "bandwidth"), d)

    def _window_at(self, bandwidth: Any) -> Window:
        widths = self._read_bandwidth(bandwidth, len(self._sample.points.low))
        return Window(get_kernel(self._kernel_name), widths, self._p)

    @property
    def _window(self) -> Window:
        check_is_fitted(self)
        return self._window_at(self.bandwidth_)

    def _read_windows(self, bandwidths: Any) -> list[Window]:
        check_is_fitted(self)
        listed = as_lists(bandwidths)
        windows = [
            self._window_at(h)
            for h in (listed if isinstance(listed, Iterable) and not np.isscalar(listed) else [listed])
        ]
        if not windows:
            raise ValueError("bandwidths is empty: give at least one.")
        if len(self._sample) < 2:
            raise ValueError("Cross-validation needs at least 2 rows of positive weight.")
        return windows
