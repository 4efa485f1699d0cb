"""What the estimators that take bounds or periods share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpukde.backends.protocol import Backend
from gpukde.bandwidth import Nearest, Window
from gpukde.domain import Domain, read_domain
from gpukde.fitting.smoother import KernelEstimator
from gpukde.inputs import Table
from gpukde.kernels import GAUSSIAN
from gpukde.names import by_label, describe_column
from gpukde.sums import Array, Sample, Summable
from gpukde.sums.chunked.sample import Chunked
from gpukde.sums.folded import Folded


class ConfinedEstimator(KernelEstimator):
    periods: Any
    _domain: Domain | None

    def _read_domain(
        self, backend: Backend, table: Table, weights: Array | None, bounds: Any = None
    ) -> Callable[[Sample], Summable] | None:
        """Set ``_domain``, and return what folds a sample into it, if there is one."""
        self._set_domain(
            bounds, lambda: (table.low, table.high) if weights is None else backend.extent(table.array[weights > 0])
        )
        return None if self._domain is None else partial(Folded, domain=self._domain)

    def _confined(self, sample: Chunked, bounds: Any = None) -> Chunked:
        """Set ``_domain``, and return the rows in chunks folded into it."""
        self._set_domain(bounds, lambda: (sample.points.low, sample.points.high))
        return sample.within(self._domain)

    def _set_domain(self, bounds: Any, extent: Callable[[], tuple[np.ndarray, np.ndarray]]) -> None:
        labels = [describe_column(k, self._names) for k in range(self.n_features_in_)]
        bounds, periods = by_label(bounds, self._names, "bounds"), by_label(self.periods, self._names, "periods")
        self._domain = domain = read_domain(bounds, periods, labels)
        if domain is None:
            return
        low, high = extent()
        for k in np.flatnonzero(~domain.periodic & ((low < domain.low) | (high > domain.high))):
            stray = low[k] if low[k] < domain.low[k] else high[k]
            raise ValueError(
                f"X has {float(stray)!r} in {labels[k]}, outside its bounds ({domain.low[k]:g}, {domain.high[k]:g}). "
                "Widen the bounds or drop such rows."
            )
        if self.bandwidth_form == "full":
            raise ValueError(f"{domain.settings} cannot be combined with bandwidth_form='full'. Use 'diagonal'.")
        if not isinstance(self.bandwidth, str | Nearest):
            domain.check_bandwidth(Window(GAUSSIAN, self._read_bandwidth(self.bandwidth, len(labels))).bandwidth)
        self._domain = domain.around(low, high)

    def _read_windows(self, bandwidths: Any) -> list[Window]:
        windows = super()._read_windows(bandwidths)
        if self._domain is not None:
            for window in windows:
                self._domain.check_bandwidth(window.bandwidth)
        return windows

    def _span(self, margins: Any) -> tuple[np.ndarray, np.ndarray]:
        """Axes asked for by count stop at the bounds, and cover each period once."""
        if (domain := self._domain) is None:
            return super()._span(margins)
        low, high = np.clip(super()._span(np.where(domain.periodic, np.inf, margins)), domain.low, domain.high)
        return low, high
