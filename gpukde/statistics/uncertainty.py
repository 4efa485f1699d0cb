"""Standard errors and confidence bands of a local fit, from its leave-one-out residuals."""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import ndtri

from gpukde.bandwidth import Magnitudes, column_widths, resized, scale_bandwidth
from gpukde.kernels import Tabulated, equivalent_width
from gpukde.progress import progress
from gpukde.selection.criteria import others_means
from gpukde.selection.rules import pooled
from gpukde.selection.summary import Summary
from gpukde.statistics.deviations import Grouped, Independent, Scatter
from gpukde.statistics.local_fit import LocalFit, LocalMean
from gpukde.sums import Array, Plan, Queries, Targets

BIAS_KEPT = 0.15
"""A band's narrower window leaves this share of the fit's ratio of bias to standard error."""

POOLED_ROWS = 2
"""A band's noise is pooled over about this many times the rows in the fit's window."""

WIDEST = 0.4
"""A band starts from a window of at most this share of the rows' typical distance from their centre."""

LEAST_REPLICATES = 500
TAIL_REPLICATES = 20
HIGHEST_SIMULTANEOUS_LEVEL = 0.999
BATCH_NUMBERS = 2**24
LEAST_FREEDOM = 2.0
# A random byte picks one of these normal quantiles. Plain signs have tails too light for small windows.
MULTIPLIERS = ndtri((np.arange(256) + 0.5) / 256)
MULTIPLIERS /= MULTIPLIERS.std()


class Noise:
    """A fit's leave-one-out residuals e, which are ``scales[c]`` times the value columns of ``residuals``.

    ``independent`` takes each column's rows for independent, and ``scatter`` does so only if they have no groups.
    """

    def __init__(self, fit: LocalFit) -> None:
        plan, xp, rows = fit.plan, fit.plan.xp, fit.plan.sample
        if len(plan) < 2:
            raise ValueError("Standard errors need at least 2 rows of positive weight.")
        assert rows.values is not None
        residuals = rows.values - fit.estimates(plan.own_queries(leave_out=True))
        if fit.window.may_be_empty:
            # A row whose window holds no other is predicted as cross-validation does it.
            residuals = xp.where(
                xp.isnan(residuals), rows.values - others_means(plan, fit.columns)(xp, rows), residuals
            )
        self.scales = np.array([float(xp.abs(column).max()) for column in residuals])
        residuals /= xp.asarray(np.where(self.scales > 0, self.scales, 1.0))[:, None]
        self.mean_squares = rows.totals(list(residuals * residuals)) / rows.total_weight
        self.residuals = _reweighted(plan, rows.weights, residuals)
        self.independent: list[Scatter] = [Independent(plan, xp.abs(column)) for column in residuals]
        self.scatter = self.independent if rows.groups is None else self._grouped(rows.groups)

    @functools.cached_property
    def for_slopes(self) -> list[Scatter]:
        """The scatter for a kernel whose squared slope is no sum that the backends have."""
        rows = self.residuals.sample
        return self._grouped(rows.xp.arange(len(rows))) if rows.groups is None else self.scatter

    def _grouped(self, groups: Array) -> list[Scatter]:
        return [Grouped(self.residuals, column, groups) for column in self.residuals.sample.values]  # type: ignore[union-attr]


def noise_of(fit: LocalFit) -> Noise:
    """Return the fit's noise, which its rows keep while the window stays the same."""
    key = fit.window.bandwidth.tobytes(), fit.window.neighbours, fit.window.mixing
    return fit.plan.rows.keep("noise", lambda: (key, Noise(fit)), lambda kept: kept[0] == key)[1]


def with_errors(fit: LocalFit, noise: Noise, targets: Targets) -> tuple[Array, Array]:
    """Return the estimates and their standard errors, (C, m) each."""
    both = fit.with_errors(targets, noise.scatter)
    return both[: fit.columns], both[fit.columns :] * fit.plan.xp.asarray(noise.scales)[:, None]


def slopes_with_errors(fit: LocalFit, noise: Noise, targets: Targets, axes: np.ndarray) -> tuple[Array, Array]:
    """Return the slopes along the rows of ``axes`` and their standard errors, (C, d, m) each."""
    by_moments = fit.window.is_normal or not isinstance(fit, LocalMean)
    slopes, errors = fit.slopes_with_errors(targets, noise.scatter if by_moments else noise.for_slopes, axes)
    return slopes, errors * fit.plan.xp.asarray(noise.scales)[:, None, None]


def confidence_band(
    fit: LocalFit, noise: Noise, queries: Queries, level: float, rng: np.random.Generator | None
) -> tuple[Array, Array]:
    """Return the (C, m) ends of a band for the true function: simultaneous over the queries if ``rng`` is given.

    At the best bandwidth the bias is as large as the standard error, so the band is built on a narrower window
    (undersmoothing). Their ratio goes as ``h^(2 + d/2)``. That window holds too few residuals to tell the noise,
    so a wide one pools them. The band is then stretched to hold the fit.
    """
    xp, window = fit.plan.xp, fit.window
    [targets] = fit.plan.with_radii(queries, [window])
    dimension = min(len(window.bandwidth) - bool(window.sphere), 4)
    local = _localised(fit)
    narrow = _scaled(local, BIAS_KEPT ** (2 / (4 + dimension)))
    estimates = fit.estimates(targets)
    ones, groups = xp.ones(len(fit.plan)), fit.plan.sample.groups
    units: list[Scatter] = [Independent(fit.plan, ones), *([] if groups is None else [Grouped(fit.plan, ones, groups)])]
    found = narrow.with_errors(targets, [*units, *(noise.scatter if rng is not None else [])])
    centres, (by_rows, *by_groups), errors = xp.split(found, [fit.columns, fit.columns + len(units)])
    normal = xp.full((fit.columns, 1), float(ndtri(0.5 + level / 2)))
    if rng is not None and len(queries):
        normal = xp.maximum(normal, _critical_values(narrow, noise, targets, errors, level, rng)[:, None])
    wide = _scaled(LocalMean(fit.plan, local.window, fit.rtol, fit.columns), POOLED_ROWS ** (1 / dimension))
    deviations, freedom, shared = _pooled_noise(wide, noise, units, targets)
    lengths = xp.sqrt(by_rows**2 * (1 - shared) + by_groups[0] ** 2 * shared) if by_groups else by_rows
    half = _student(xp, normal, freedom) * lengths * deviations
    # In a gap the narrow fit echoes the nearest rows, and is no surer than the fit.
    margin = half * (LEAST_FREEDOM / freedom)
    lower, upper = xp.minimum(centres - half, estimates - margin), xp.maximum(centres + half, estimates + margin)
    if window.may_be_empty:
        # The narrow window can be empty where the fit's is not. The data then set no limit.
        unknown = xp.isnan(centres) & ~xp.isnan(estimates)
        lower, upper = xp.where(unknown, -math.inf, lower), xp.where(unknown, math.inf, upper)
    return lower, upper


def _localised(fit: LocalFit) -> LocalFit:
    """Return the fit with no column smoothed away. Narrowing such a window would leave both its bias and its noise."""
    window = fit.window
    if window.neighbours or (window.mixing and window.mixing.factors.alone):
        return fit
    assert not isinstance(window.profile, Tabulated)
    d, widths = len(window.bandwidth), column_widths(window.bandwidth)
    if fit.plan.geometry.kind == "norm":
        radii: Any = pooled(
            "sphere" if window.sphere else "diagonal", Summary(fit.plan.unwrapped).deviations
        ) * math.sqrt(d)
    else:
        radii = (fit.plan.searcher.distance_range() or (0.0, 0.0))[1] / math.sqrt(2)
    limits = radii * (WIDEST * equivalent_width(window.profile, d, window.p))
    bandwidth = resized(window.bandwidth, np.where(limits > 0, np.minimum(widths, limits), widths))
    return replace(fit, window=replace(window, bandwidth=bandwidth))


def _scaled(fit: LocalFit, factor: float) -> LocalFit:
    """Bias goes as λ does, and as h², so the odds of each λ take the square of the factor on h."""
    if mixing := fit.window.mixing:
        mixing = replace(mixing, smoothing=tuple(s / (s + (1 - s) / factor**2) for s in mixing.smoothing))
    return replace(
        fit, window=replace(fit.window, bandwidth=scale_bandwidth(fit.window.bandwidth, factor), mixing=mixing)
    )


def _pooled_noise(mean: LocalFit, noise: Noise, units: list[Scatter], targets: Targets) -> tuple[Array, Array, Array]:
    """Return the (C, m) deviations ``(Σ ℓ_i² e_i² / Σ ℓ_i²)^½`` of the noise, and their degrees of freedom.

    With groups, those count groups, and the third result is the share of the variance that is common to a group.
    """
    xp, count, grouped = mean.plan.xp, mean.columns, len(units) > 1
    squares = mean.with_errors(targets, [*units, *noise.independent, *(noise.scatter if grouped else [])])[count:] ** 2
    shares, by_rows, by_groups = xp.split(squares, [len(units), len(units) + count])
    variances, freedom, shared = by_rows / shares[0], xp.maximum(1 / shares[-1], LEAST_FREEDOM), 0.0
    if grouped:
        crowding = xp.maximum(shares[1] / shares[0] - 1, 1e-9)
        shared = xp.clip((by_groups / xp.maximum(by_rows, 1e-300) - 1) / crowding, 0, 1)
    # A few residuals can be small by chance, so the overall noise then counts.
    variances += (LEAST_FREEDOM / freedom) ** 3 * xp.maximum(xp.asarray(noise.mean_squares)[:, None] - variances, 0)
    return xp.sqrt(variances) * xp.asarray(noise.scales)[:, None], freedom, shared


def _student(xp: Any, normal: Array, freedom: Array) -> Array:
    """Return the quantile of Student's t that matches a normal one, by Wallace's approximation."""
    return xp.sqrt(freedom * xp.expm1((normal * (8 * freedom + 3) / (8 * freedom + 1)) ** 2 / freedom))


def _critical_values(
    fit: LocalFit, noise: Noise, targets: Queries, errors: Array, level: float, rng: np.random.Generator
) -> Array:
    """Return each response's ``level`` quantile of ``max_x |Σ ℓ_i(x) e_i ξ_i| / error(x)`` over normal ξ.

    A group's rows share one ξ.
    """
    plan, xp, residuals = fit.plan, fit.plan.xp, noise.residuals.sample.values
    assert residuals is not None
    n, replicates = len(plan), max(LEAST_REPLICATES, math.ceil(TAIL_REPLICATES / (1 - level)))
    batch = min(64, max(1, BATCH_NUMBERS // (n + len(targets) * len(replace(fit, columns=1).terms))))
    rough = replace(fit, window=replace(fit.window, magnitudes=Magnitudes()))
    peaks = xp.empty((fit.columns, replicates))
    divisors = xp.where(errors > 0, errors, math.inf)
    with progress(replicates * fit.columns, "bootstrap") as advance:
        for start in range(0, replicates, batch):
            count = min(batch, replicates - start)
            # One call for each replicate, so that the draws do not depend on the batches.
            octets = np.stack([rng.integers(0, 256, plan.geometry.groups or n, dtype=np.uint8) for _ in range(count)])
            multipliers = xp.asarray(MULTIPLIERS / MULTIPLIERS[-1]).take(xp.asarray(octets).astype(np.int32))
            multipliers = multipliers.take(plan.sample.groups, axis=1) if plan.geometry.groups else multipliers
            for c, column in enumerate(residuals):
                redrawn = _reweighted(plan, plan.sample.weights, multipliers * column)
                ratios = xp.abs(replace(rough, plan=redrawn, columns=count).estimates(targets)) / divisors[c]
                peaks[c, start : start + count] = xp.nan_to_num(ratios).max(axis=1) * float(MULTIPLIERS[-1])
                advance(count)
    return xp.sort(peaks, axis=1)[:, min(replicates, math.ceil(level * (replicates + 1))) - 1]


def _reweighted(plan: Plan, weights: Array | None, values: Array | None) -> Plan:
    return plan.over(plan.sample.weighted(weights, values))
