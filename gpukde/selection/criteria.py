"""Cross-validation criteria. Each takes many windows, which then share spreads and passes over the pairs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from gpukde.backends.values import SINGLE_PRECISION_RTOL, value_terms
from gpukde.bandwidth import Window, log_determinant
from gpukde.geometry.refusals import refuse
from gpukde.kernels import Kernel, Scaled, log_roughness, self_convolution
from gpukde.progress import progress
from gpukde.rows import Sample
from gpukde.selection.problem import Loss
from gpukde.sums import TOTAL, Array, Plan, Queries, Sums, Term
from gpukde.sums.own_rows import loo_means, others_total, pair_total, self_pair_total


def others_means(plan: Plan, columns: int) -> Callable[[Any, Sample], Array]:
    """Return the function from m rows to the (C, m) means of the values of the rows that they do not leave out."""
    weight, *totals = (others_total(plan, column) for column in range(columns + 1))
    return lambda xp, rows: xp.stack([total(xp, rows) for total in totals]) / weight(xp, rows)


def likelihood_scores(plan: Plan, windows: Sequence[Window], rtol: float, log_least: float | None = None) -> np.ndarray:
    """Return the mean of ``log f₋ᵢ(X_i)`` for each window. ``exp(log_least)`` is added to f, lest a lone row decide."""
    return _mean_left_out(
        plan, windows, rtol, lambda xp, logs: logs if log_least is None else xp.logaddexp(logs, log_least)
    )


def _mean_left_out(
    plan: Plan, windows: Sequence[Window], rtol: float, of_logs: Callable[[Any, Array], Array]
) -> np.ndarray:
    others = others_total(plan)

    def score(xp: Any, sums: Sums, rows: Sample, window: Window) -> list[Array]:
        return [of_logs(xp, sums.log_total(xp) - (xp.log(others(xp, rows)) + window.log_volume))]

    return loo_means(plan, windows, rtol, TOTAL, score)[:, 0]


def least_squares_scores(plan: Plan, windows: Sequence[Window], rtol: float) -> np.ndarray:
    """Return ``∫f² − 2 mean f₋ᵢ(X_i)`` for each window (Rudemo 1982; Bowman 1984)."""
    refuse("lscv score", plan.geometry.sphere > 0 and "sphere", plan.is_adaptive and "adaptive")
    mirrored = plan.geometry.domain and plan.geometry.domain.mirrored
    for window in windows:
        refuse(
            "lscv", window.p != 2 and "other norm", bool(mirrored) and window.bandwidth.ndim == 2 and "mirrored matrix"
        )
    n, total, d, kernel = len(plan), plan.rows.total_weight, len(windows[0].bandwidth), cast(Kernel, windows[0].profile)
    # The score is a difference of two terms of its own size or more.
    rtol = max(rtol / 4, min(rtol, SINGLE_PRECISION_RTOL))
    order = sorted(range(len(windows)), key=lambda index: log_determinant(windows[index].bandwidth))
    scores = np.empty(len(windows))
    with progress(len(windows) + 1) as advance:
        # With equal weights, the rows' own pairs can be taken off a total. In many dimensions they would swamp it.
        by_totals = total == n and d <= 3 and not (plan.geometry.groups or windows[0].mixing)
        if not by_totals:
            scores[:] = -2 * _mean_left_out(plan, windows, rtol, lambda xp, logs: xp.exp(logs))
        advance()
        for index in order:
            window = windows[index]
            if by_totals:
                others = pair_total(plan, window, rtol) - self_pair_total(plan, window, rtol)
                scores[index] = -2 * others / (n * (n - 1)) * np.exp(-window.log_volume)
            alone = bool(window.mixing and window.mixing.factors.alone)
            parts = [Scaled(1.0, kernel, 1.0)] if alone else self_convolution(kernel, d)
            part_rtol = max(rtol / sum(abs(part.height) for part in parts), 2e-13)
            overlap = sum(
                part.height * pair_total(plan, window.with_part(part, "convolved"), part_rtol) for part in parts
            )
            log_unit = 0.0 if alone else log_roughness(kernel, d) - log_determinant(window.bandwidth)
            log_unit -= replace(window.mixing, form="convolved").log_total if window.mixing else 0.0
            scores[index] += overlap / total**2 * np.exp(log_unit)
            advance()
    return scores


def in_users_terms(plan: Plan, scores: np.ndarray, criterion: str | None, first: int = 0) -> np.ndarray:
    """Return a density's scores for users' values in the columns from ``first`` on.

    Squared error stays that of logarithms or of asinh, where a column has such a scale.
    """
    if not (scales := plan.geometry.scales):
        return scores
    if criterion != "mlcv":
        return scores * math.prod(scale.width_unit for scale in scales.along) if criterion == "lscv" else scores
    [mean] = plan.rows.means(
        lambda xp, rows: [xp.zeros(len(rows)) + scales.log_slopes(xp, Queries(rows.coordinates), first)]
    )
    return scores + mean


@dataclass(frozen=True, eq=False)
class SquaredError(Loss):
    """The mean squared leave-one-out residual of the local mean, over value columns in units of ``scales``.

    A row with an empty window is predicted by the mean of all the others, so a small bandwidth gains nothing by it.
    """

    scales: np.ndarray
    continuous: bool = True

    def scores(self, plan: Plan, windows: Sequence[Window], rtol: float) -> np.ndarray:
        scores = self._scores(plan, windows, rtol)
        # Rounding goes by the range of y. It averages out over the rows, but it shows beside very small residuals.
        averaging = min(math.sqrt(len(plan)), rtol**-0.5)
        needed = rtol * averaging * np.sqrt(scores / np.mean(self.scales**2))
        is_exact = len(plan) ** 2 <= plan.backend.costs.direct_pairs or rtol <= 1e-12
        if not is_exact and len(again := np.flatnonzero(needed < rtol)):
            scores[again] = self._scores(plan, [windows[int(k)] for k in again], max(needed[again].min(), 1e-12))
        return scores

    def tempered(self, rows: Sample) -> tuple["SquaredError", Sample]:
        """Clip each response at the span of its central 96% beyond that part, unless that part is one value."""
        xp, skipped, scales, columns = rows.xp, -(-len(rows) // 50), [], []
        assert rows.points.values is not None
        for y in rows.points.values:
            least, low, high, most = xp.sort(y)[xp.asarray([0, skipped, -1 - skipped, -1])].tolist()
            if high > low:
                least, most = max(least, 2 * low - high), min(most, 2 * high - low)
            scales.append((most - least) / 2 or 1.0)
            columns.append((xp.clip(y, least, most) - (least + most) / 2) / scales[-1])
        return replace(self, scales=self.scales * scales), rows.with_values(xp.stack(columns))

    def fitted(self, plan: Plan, queries: Queries, window: Window, rtol: float) -> tuple[Sums, Array]:
        """Return the sums at the queries, and the (C, m) estimates made of them."""
        sums = plan.sums(queries, window, rtol, value_terms(len(self.scales)))
        return sums, sums.means()

    def _terms(self, plan: Plan) -> tuple[Term, ...]:
        return value_terms(len(self.scales))

    def _estimator(self, plan: Plan, rtol: float) -> Callable[[Sums, Sample, Window], Array]:
        """Return the function from some rows' leave-one-out sums to their (C, m) estimates. It may go to workers."""
        return lambda sums, rows, window: sums.means()

    def _scores(self, plan: Plan, windows: Sequence[Window], rtol: float) -> np.ndarray:
        estimates = self._estimator(plan, rtol)
        overall = others_means(plan, len(self.scales)) if any(window.may_be_empty for window in windows) else None

        def squares(xp: Any, sums: Sums, rows: Sample, window: Window) -> list[Array]:
            residuals = rows.values - estimates(sums, rows, window)
            if overall:
                residuals = xp.where(sums.total > 0, residuals, rows.values - overall(xp, rows))
            return list(residuals * residuals)

        return loo_means(plan, windows, rtol, self._terms(plan), squares) @ self.scales**2 / len(self.scales)
