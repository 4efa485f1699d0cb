"""Estimators for one column that only count: the empirical distribution, the histogram and the naive density."""

import math
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from gpukde.bandwidth import column_widths
from gpukde.fitting.base import TableEstimator, weighted_sample
from gpukde.fitting.batches import by_rows
from gpukde.fitting.smoother import KernelEstimator
from gpukde.inputs import read_table
from gpukde.selection import select_density
from gpukde.statistics.binning import bin_shares, check_bins, choose_edges
from gpukde.sums import Array, Sample
from gpukde.sums.ranks import count_up_to, ranked, share_between, value_at_share


class _ColumnEstimator(TableEstimator):
    _sample: Sample

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.one_d_array, tags.input_tags.two_d_array = True, False
        return tags

    def _read_column(self, X: Any, sample_weight: Any) -> Sample:
        backend, table, weights = self._read_rows(X, sample_weight)
        if (d := table.array.shape[1]) > 1:
            raise ValueError(
                f"{type(self).__name__} takes one column, and X has {d}. Fit each column alone, or use KernelDensity."
            )
        return weighted_sample(backend, table, weights)[0]


class ECDF(_ColumnEstimator):
    """The empirical distribution function ``F(x) = Σ_{X_i ≤ x} w_i / Σw`` of one column."""

    def __init__(self, *, backend: str = "auto") -> None:
        self.backend = backend

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Take the values in X, (n,) or (n, 1). ``y`` is ignored."""
        self._sample = ranked(self._read_column(X, sample_weight))
        return self

    @by_rows
    def cdf(self, X: Any) -> Any:
        """Return the share of the weight at or below each value in X."""
        return self._export(self._cdf(X), X)

    def ppf(self, q: Any) -> Any:
        """Return the least data value at which `cdf` reaches each q in [0, 1], as NumPy's "inverted_cdf" does."""
        check_is_fitted(self)
        table = read_table(q, "q", self._sample.backend, allow_empty=True)
        if table.array.shape[1] > 1 or table.low[0] < 0 or table.high[0] > 1:
            raise ValueError("q must be a probability from 0 to 1, or a 1-D array of them.")
        return self._export(value_at_share(self._sample, table.array.ravel()), q)

    @by_rows
    def confidence_band(self, X: Any, level: float = 0.95) -> tuple[Any, Any]:
        """Return ``F ∓ √(ln(2 / (1 − level)) / 2n)`` at each value in X, within [0, 1].

        By the Dvoretzky-Kiefer-Wolfowitz inequality the band holds the whole true function with probability ``level``
        or more. With weights, n is the effective size ``(Σw)² / Σw²``, and that probability is approximate.
        """
        if not (isinstance(level, Real) and 0 < float(level) < 1):
            raise ValueError(f"level must be a number strictly between 0 and 1, got {level!r}.")
        shares, xp = self._cdf(X), self._sample.xp
        margin = math.sqrt(math.log(2 / (1 - level)) / (2 * self._sample.effective_size))
        return self._export(xp.maximum(shares - margin, 0), X), self._export(xp.minimum(shares + margin, 1), X)

    def _cdf(self, X: Any) -> Array:
        x = self._read_queries(X).ravel()
        return share_between(self._sample, None, count_up_to(self._sample, x))


class Histogram(_ColumnEstimator):
    """The density ``(weight in the bin) / (Σw · its width)`` of one column. Σw counts the data outside the edges too.

    Parameters
    ----------
    bins : "auto", "fd", "scott", "cv", a number of even bins, or increasing edges
        Bins are [a, b), the last one closed. "auto" is "fd", in whole steps on rounded data. A rule or a number gives
        at most `gpukde.statistics.binning.MOST_BINS`.
    backend : "auto", "cuda" or "numpy"

    Attributes
    ----------
    edges_, density_ : NumPy arrays of shapes (bins + 1,) and (bins,)
    """

    def __init__(self, bins: Any = "auto", *, backend: str = "auto") -> None:
        self.bins = bins
        self.backend = backend

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Take the values in X, (n,) or (n, 1). ``y`` is ignored. The model keeps the bins, and not the data."""
        bins = check_bins(self.bins)
        data = ranked(self._read_column(X, sample_weight))
        self.edges_ = choose_edges(data, bins)
        self.density_ = bin_shares(data, self.edges_) / np.diff(self.edges_)
        # For each edge, the density that starts there.
        steps = [data.backend.asarray(array, copy=True) for array in (self.edges_, np.append(self.density_, 0.0))]
        self._sample = Sample(
            data.backend, steps[0][:, None], None, steps[1][None], (self.edges_[:1], self.edges_[-1:])
        )
        return self

    @by_rows
    def pdf(self, X: Any) -> Any:
        """Return the density at each value in X: zero outside the edges."""
        x, steps = self._read_queries(X).ravel(), self._sample
        assert steps.points.values is not None
        return self._export(steps.points.values[0][count_up_to(steps, x) - 1 - (x == steps.points.high[0])], X)


class NaiveDensity(_ColumnEstimator, KernelEstimator):
    """Rosenblatt's estimate ``(F(x + h) − F(x − h)) / 2h`` for one column, where F is the `ECDF`.

    ``bandwidth`` is h, or the name of one of `KernelDensity`'s selectors. The window (x − h, x + h] is half open, where
    the rectangular kernel's is open.
    """

    kernel, bandwidth_form, rtol = "rectangular", "diagonal", 1e-5

    def __init__(self, bandwidth: Any = "auto", *, backend: str = "auto") -> None:
        self.bandwidth = bandwidth
        self.backend = backend

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Take the values in X, (n,) or (n, 1), and choose the bandwidth if a selector is named. ``y`` is ignored."""
        self._read_settings()
        sample = self._read_column(X, sample_weight)
        self._fit_bandwidth(sample, 2.0, select_density)
        self._sample = ranked(sample)
        return self

    @by_rows
    def pdf(self, X: Any) -> Any:
        """Return the density at each value in X."""
        x, sample = self._read_queries(X).ravel(), self._sample
        h = float(column_widths(self.bandwidth_)[0])
        return self._export(share_between(sample, count_up_to(sample, x - h), count_up_to(sample, x + h)) / (2 * h), X)
