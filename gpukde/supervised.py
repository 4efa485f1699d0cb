"""What the kernel estimators of a response share: regression, quantiles and classification."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpukde.backends.protocol import Backend
from gpukde.base import weighted_sample
from gpukde.inputs import Table
from gpukde.metrics import norm_exponent
from gpukde.selection import Loss, select_supervised
from gpukde.smoother import KernelEstimator
from gpukde.sums import Array, Queries, Summable


class EmptyWindowWarning(UserWarning):
    """Some queries have no data within a compact kernel's radius."""


class SupervisedEstimator(KernelEstimator):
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

        ``wrap`` turns the plain sample into the one to sum over.
        """
        p = norm_exponent(self.metric)
        plain, kept = weighted_sample(backend, table, weights, values)
        sample = wrap(plain) if wrap else plain
        # Leave-one-out answers for every row given, so the rows of weight zero are kept aside.
        self._dropped = None
        if kept is not None:
            dropped = backend.xp.flatnonzero(weights == 0)
            self._dropped = backend.to_host(dropped), backend.to_host(table.array[dropped])
        self._fit_bandwidth(sample, p, partial(select_supervised, loss=loss))
        self._sample = sample

    def _queries(self, X: Any) -> Queries:
        """Return the rows of X as queries of the fitted sample."""
        return Queries(self._read_queries(X))

    def _at_own_rows(self, evaluate: Callable[[Queries], Array]) -> Array:
        """Return ``evaluate``'s (C, m) results at every training row, each with that row left out."""
        sample = self._sample
        results = evaluate(sample.own_queries(leave_out=True))
        if self._dropped is None:
            return results
        rows, coordinates = self._dropped
        order = np.argsort(np.concatenate([np.delete(np.arange(len(sample) + len(rows)), rows), rows]))
        others = evaluate(Queries(sample.backend.asarray(coordinates)))
        return sample.xp.concatenate([results, others], axis=1)[:, sample.xp.asarray(order)]

    def _warn_if_empty(self, empty: Array, outcome: str = "their predictions are NaN") -> None:
        if count := int(empty.sum()):
            message = (
                f"{count} of {empty.size} queries have no data in their window, so {outcome}. "
                "Widen the bandwidth or use the Gaussian kernel."
            )
            warnings.warn(message, EmptyWindowWarning, stacklevel=4)
