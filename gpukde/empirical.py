"""Estimators for one column that only count: the empirical distribution, the histogram and the naive density."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.utils import Tags

from gpukde.bandwidth import column_widths
from gpukde.fitting import evaluate
from gpukde.fitting.estimator import Estimator
from gpukde.fitting.job import Job
from gpukde.fitting.training import Training
from gpukde.inputs import read_shares
from gpukde.rows import Sample
from gpukde.selection import select_density
from gpukde.statistics.binning import bin_shares, check_bins, choose_edges
from gpukde.sums import Array, Plan
from gpukde.sums.cumulative.ranks import count_up_to, ranked, share_between, value_at_share


class _OneColumn(Estimator):
    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.one_d_array, tags.input_tags.two_d_array = True, False
        return tags

    def _training(self, X: Any, sample_weight: Any) -> Training:
        training = Training(self, X, sample_weight, "density")
        if (d := len(training.given.low)) > 1:
            raise ValueError(
                f"{training.owner} takes one column, and X has {d}. Fit each column alone, or use KernelDensity."
            )
        training.take_table()
        return training

    def _at(self, X: Any, function: Callable[[Sample, Array], Any]) -> Any:
        """Return ``function(the model's sample, x)`` for the values in X."""
        return evaluate.at_rows(
            self._model, Job(lambda model, at, _: function(model.plan.sample, at.coordinates.ravel())), X
        )


def _cdf(sample: Sample, x: Array) -> Array:
    return share_between(sample, None, count_up_to(sample, x))


class ECDF(_OneColumn):
    """The empirical distribution function ``F(x) = Σ_{X_i ≤ x} w_i / Σw`` of one column."""

    def __init__(self, *, backend: str = "auto") -> None:
        self.backend = backend

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Take the values in X, (n,) or (n, 1). ``y`` is ignored."""
        training = self._training(X, sample_weight)
        return training.finish(plan=Plan(ranked(training.model.plan.sample)), dropped=None)

    def cdf(self, X: Any) -> Any:
        """Return the share of the weight at or below each value in X."""
        return self._at(X, _cdf)

    def ppf(self, q: Any) -> Any:
        """Return the least data value at which `cdf` reaches each q in [0, 1], as NumPy's "inverted_cdf" does."""
        model = self._model
        return model.export(value_at_share(model.plan.sample, read_shares(q, "q", model.backend)), q)

    def confidence_band(self, X: Any, level: float = 0.95) -> tuple[Any, Any]:
        """Return ``F ∓ √(ln(2 / (1 − level)) / 2n)`` at each value in X, within [0, 1].

        By the Dvoretzky-Kiefer-Wolfowitz inequality the band holds the whole true function with probability ``level``
        or more. With weights, n is the effective size ``(Σw)² / Σw²``, and that probability is approximate.
        """
        if not (isinstance(level, Real) and 0 < float(level) < 1):
            raise ValueError(f"level must be a number strictly between 0 and 1, got {level!r}.")
        margin = math.sqrt(math.log(2 / (1 - level)) / (2 * self._model.plan.rows.effective_size))

        def band(sample: Sample, x: Array) -> tuple[Array, Array]:
            shares = _cdf(sample, x)
            return sample.xp.maximum(shares - margin, 0), sample.xp.minimum(shares + margin, 1)

        return self._at(X, band)


class Histogram(_OneColumn):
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
        bins, training = check_bins(self.bins), self._training(X, sample_weight)
        edges = choose_edges(data := ranked(training.model.plan.sample), bins)
        training.learnt |= {"edges_": edges, "density_": (density := bin_shares(data, edges) / np.diff(edges))}
        # For each edge, the density that starts there.
        starts, heights = (data.backend.asarray(array, copy=True) for array in (edges, np.append(density, 0.0)))
        return training.finish(plan=Plan(Sample(data.backend, starts[:, None], None, heights[None])), dropped=None)

    def pdf(self, X: Any) -> Any:
        """Return the density at each value in X: zero outside the edges."""
        return self._at(X, lambda steps, x: steps.values[0][count_up_to(steps, x) - 1 - (x == steps.high[0])])  # type: ignore[index]


class NaiveDensity(_OneColumn):
    """Rosenblatt's estimate ``(F(x + h) − F(x − h)) / 2h`` for one column, where F is the `ECDF`.

    ``bandwidth`` is h, or the name of one of `KernelDensity`'s selectors. The window (x − h, x + h] is half open, where
    the rectangular kernel's is open.
    """

    kernel = "rectangular"

    def __init__(self, bandwidth: Any = "auto", *, backend: str = "auto") -> None:
        self.bandwidth = bandwidth
        self.backend = backend

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Take the values in X, (n,) or (n, 1), and choose the bandwidth if a selector is named. ``y`` is ignored."""
        training = self._training(X, sample_weight)
        training.choose_bandwidth(select_density)
        return training.finish(plan=Plan(ranked(training.model.plan.sample)), dropped=None)

    def pdf(self, X: Any) -> Any:
        """Return the density at each value in X."""
        h = float(column_widths(self._window.bandwidth)[0])
        return self._at(
            X, lambda rows, x: share_between(rows, count_up_to(rows, x - h), count_up_to(rows, x + h)) / (2 * h)
        )
