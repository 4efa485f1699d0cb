"""Cross-validation criteria. Each takes many windows, which then share spreads and passes over the pairs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpukde.backends.values import SINGLE_PRECISION_RTOL, Points
from gpukde.bandwidth import Window, log_determinant
from gpukde.kernels import Kernel, Table, log_mass, log_roughness, self_convolution
from gpukde.progress import progress
from gpukde.selection.problem import Loss
from gpukde.sums import TOTAL, Array, Queries, Summable, Sums, Term


def _kernel(window: Window) -> Kernel:
    assert not isinstance(window.profile, Table)
    return window.profile


def log_volume(window: Window) -> float:
    """Return ``log(h^d c)``, the integral of the window."""
    return log_determinant(window.bandwidth) + log_mass(_kernel(window), len(window.bandwidth), window.p)


def value_terms(columns: int) -> tuple[Term, ...]:
    """Return the total weight and the weighted sum of each value column."""
    return tuple(Term(column) for column in range(columns + 1))


def others_weight(xp: Any, rows: Points, total: float) -> Array | float:
    """Return ``Σw − w_i`` for each of these rows, without cancellation where one row holds nearly all the weight."""
    if rows.weights is None:
        return total - 1
    dominant = rows.weights > 0.999 * total
    return xp.where(dominant, total - rows.total_weight + (rows.weights * ~dominant).sum(), total - rows.weights)


def _log_loo_densities(xp: Any, total: float, sums: Sums, rows: Points, window: Window) -> Array:
    return sums.log_total(xp) - (xp.log(others_weight(xp, rows, total)) + log_volume(window))


def likelihood_scores(sample: Summable, windows: Sequence[Window], rtol: float) -> np.ndarray:
    """Return the mean of ``log f₋ᵢ(X_i)`` for each window."""
    total = sample.total_weight
    return sample.loo_means(windows, rtol, TOTAL, lambda xp, *found: [_log_loo_densities(xp, total, *found)])[:, 0]


def least_squares_scores(sample: Summable, windows: Sequence[Window], rtol: float) -> np.ndarray:
    """Return ``∫f² − 2 mean f₋ᵢ(X_i)`` for each window (Rudemo 1982; Bowman 1984)."""
    if any(window.p != 2 for window in windows):
        raise ValueError(
            "'lscv' needs metric='euclidean' or one column: elsewhere K ∗ K is no function of distance. "
            "Use 'mlcv' or 'auto'."
        )
    n, total, d = len(sample), sample.total_weight, len(windows[0].bandwidth)
    # The score is a difference of two terms of its own size or more.
    rtol = max(rtol / 4, min(rtol, SINGLE_PRECISION_RTOL))
    order = sorted(range(len(windows)), key=lambda index: log_determinant(windows[index].bandwidth))
    scores = np.empty(len(windows))
    with progress(len(windows) + 1) as advance:
        # With equal weights, the rows' own pairs can be taken off a total. In many dimensions they would swamp it.
        by_totals = total == n and d <= 3
        if not by_totals:

            def densities(xp: Any, sums: Sums, rows: Points, window: Window) -> list[Array]:
                return [xp.exp(_log_loo_densities(xp, total, sums, rows, window))]

            scores[:] = -2 * sample.loo_means(windows, rtol, TOTAL, densities)[:, 0]
        advance()
        for index in order:
            window = windows[index]
            if by_totals:
                own = sample.own_total(window, rtol) if hasattr(sample, "own_total") else n
                others = sample.pair_totals(window, rtol)[0] - own
                scores[index] = -2 * others / (n * (n - 1)) * np.exp(-log_volume(window))
            parts = self_convolution(_kernel(window), d)
            cancellation = sum(abs(part.height) for part in parts)
            overlap = sum(
                part.height * sample.pair_totals(window.with_part(part), max(rtol / cancellation, 2e-13))[0]
                for part in parts
            )
            scores[index] += (
                overlap / total**2 * np.exp(log_roughness(_kernel(window), d) - log_determinant(window.bandwidth))
            )
            advance()
    return scores


@dataclass(frozen=True, eq=False)
class SquaredError(Loss):
    """The mean squared leave-one-out residual of the local mean, over value columns in units of ``scales``.

    A row with an empty window is predicted by the mean of all the others, so a small bandwidth gains nothing by it.
    """

    scales: np.ndarray
    continuous: bool = True

    def scores(self, sample: Summable, windows: Sequence[Window], rtol: float) -> np.ndarray:
        scores = self._scores(sample, windows, rtol)
        # Rounding goes by the range of y. It averages out over the rows, but it shows beside very small residuals.
        averaging = min(math.sqrt(len(sample)), rtol**-0.5)
        needed = rtol * averaging * np.sqrt(scores / np.mean(self.scales**2))
        if len(again := np.flatnonzero(needed < rtol)) and len(sample) ** 2 > 10**6 and rtol > 1e-12:
            scores[again] = self._scores(
                sample, [windows[index] for index in again.tolist()], max(needed[again].min(), 1e-12)
            )
        return scores

    def fitted(self, sample: Summable, queries: Queries, window: Window, rtol: float) -> tuple[Sums, Array]:
        """Return the sums at the queries, and the (C, m) estimates made of them."""
        sums = sample.sums(queries, window, rtol, value_terms(len(self.scales)))
        return sums, sums.means()

    def _terms(self, sample: Summable) -> tuple[Term, ...]:
        return value_terms(len(self.scales))

    def _estimator(self, sample: Summable, rtol: float) -> Callable[[Sums, Points, Window], Array]:
        """Return the function from some rows' leave-one-out sums to their (C, m) estimates. It may go to workers."""
        return lambda sums, rows, window: sums.means()

    def _scores(self, sample: Summable, windows: Sequence[Window], rtol: float) -> np.ndarray:
        total, estimates = sample.total_weight, self._estimator(sample, rtol)
        centres = (
            sample.row_means(lambda xp, rows: list(xp.asarray(rows.values))) if windows[0].profile.compact else None
        )

        def squares(xp: Any, sums: Sums, rows: Points, window: Window) -> list[Array]:
            residuals = rows.values - estimates(sums, rows, window)
            if centres is not None:
                from_mean = (rows.values - xp.asarray(centres)[:, None]) * (total / others_weight(xp, rows, total))
                residuals = xp.where(sums.total > 0, residuals, from_mean)
            return list(residuals * residuals)

        return sample.loo_means(windows, rtol, self._terms(sample), squares) @ self.scales**2 / len(self.scales)
