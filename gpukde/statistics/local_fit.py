"""Local means and local planes: their values, slopes and variances, from kernel sums.

Both are linear in the responses, ``r(x) = Σ ℓ_i(x) Y_i``. With ``u_i = (X_i − x) / h``, and m and C the mean and the
covariance of u under the kernel's weights, a plane has ``ℓ_i ∝ w_i K(u_i) (1 − t mᵀ (C + RIDGE)⁻¹ (u_i − m))``.

A plane is followed only so far: ``t = min(1, √(REACH² + S) / D)``, where S is the window's weight in rows and
``D² = mᵀ (C + RIDGE)⁻¹ m``. An unweighted row of the window itself has ``D² < S``, so there t is one.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpukde.backends.values import value_terms
from gpukde.bandwidth import Window, whitening
from gpukde.rows import Sample
from gpukde.selection.criteria import SquaredError
from gpukde.statistics.deviations import Form, Scatter
from gpukde.sums import Array, Plan, Queries, Request, Sums, Targets, Term
from gpukde.sums.paths.lattice.path import MOST_LATTICE_COLUMNS

RIDGE = 1e-10
REACH = 3.0
MOST_PLANE_COLUMNS = 32
MOST_MAGNIFICATION = 50
"""A result that magnifies the error of its sums by more than this is redone from better sums."""

PAIRS_LEEWAY = 8
"""Pair by pair, all moments share the errors of the weights. Only their own rounding, far less, is magnified."""

LOOSEST_RTOL = 1e-4
ROUGH_RTOL = 1e-7
DOUBLE_RTOL = 1e-12
# What is skipped must be small beside the ridge.
CENTRED_RTOL = 1e-16
CROWDED_ROWS = 50


@dataclass(frozen=True, eq=False)
class LocalFit(ABC):
    """The fit to each of the sample's ``columns`` value columns. Results are NaN where a window is empty."""

    plan: Plan
    window: Window
    rtol: float
    columns: int

    @property
    def by_pairs(self) -> bool:
        return len(self.window.bandwidth) > MOST_LATTICE_COLUMNS

    @property
    @abstractmethod
    def terms(self) -> tuple[Term, ...]: ...

    @abstractmethod
    def request(self, slopes: bool = False) -> Request:
        """Return the first sums that `estimates` or `slopes` asks for."""

    @abstractmethod
    def estimates(self, targets: Targets, sums: Sums | None = None) -> Array:
        """Return the (C, m) estimates. ``sums`` holds `terms` at the targets, if they are known."""

    @abstractmethod
    def with_errors(self, targets: Targets, noise: Sequence[Scatter]) -> Array:
        """Return the C estimates, and then their deviation under each noise."""

    @abstractmethod
    def slopes(self, targets: Targets, sums: Sums | None = None) -> Array:
        """Return the (C, d, m) slopes along the window's own axes, per bandwidth."""

    @abstractmethod
    def slopes_with_errors(self, targets: Targets, noise: Sequence[Scatter], axes: np.ndarray) -> Array:
        """Return (2, C, d, m): the slopes along the rows of ``axes``, and their deviations under their own noise."""


class LocalMean(LocalFit):
    """Nadaraya-Watson. Its slopes are the derivatives of its estimate."""

    @property
    def terms(self) -> tuple[Term, ...]:
        return value_terms(self.columns)

    def request(self, slopes: bool = False) -> Request:
        changes = (
            Term(c, slope=k) for c in range(self.columns + 1) for k in range(len(self.window.bandwidth) * slopes)
        )
        return Request(self.window, (*self.terms, *changes), self.rtol)

    def estimates(self, targets: Targets, sums: Sums | None = None) -> Array:
        return (sums or self.plan.sums(targets, self.window, self.rtol, self.terms)).means()

    def with_errors(self, targets: Targets, noise: Sequence[Scatter]) -> Array:
        sums = self.plan.sums(targets, self.window, self.rtol, self.terms)
        errors = [part.deviations(self.window, targets, self.rtol, sums, [{Term(): 1.0}]).errors[0] for part in noise]
        return self.plan.xp.stack([*sums.means(), *errors])

    def slopes(self, targets: Targets, sums: Sums | None = None) -> Array:
        d, count = len(self.window.bandwidth), self.columns
        means = (sums or self.plan.sums(targets, self.window, self.rtol, self.request(slopes=True).terms)).means()
        changes = means[count:].reshape(count + 1, d, means.shape[1])
        return changes[1:] - means[:count, None] * changes[0]

    def slopes_with_errors(self, targets: Targets, noise: Sequence[Scatter], axes: np.ndarray) -> Array:
        xp, d, rtol = self.plan.xp, len(axes), self.rtol
        sums = self.plan.sums(targets, self.window, rtol, terms := self.request(slopes=True).terms)
        changes, turn = sums.means()[self.columns : self.columns + d], xp.asarray(axes)
        kinds, centres = terms[self.columns + 1 : self.columns + 1 + d], turn @ changes
        forms: list[Form] = [
            {Term(): -centre, **{kind: float(c) for kind, c in zip(kinds, row, strict=True) if c}}
            for centre, row in zip(centres, axes, strict=True)
        ]
        found = [part.deviations(self.window, targets, rtol, sums, forms) for part in noise]
        results = xp.stack([turn @ self.slopes(targets, sums), xp.stack([xp.stack(part.errors) for part in found])])
        # Where one row holds nearly all the weight, its slope is a small difference of large moments.
        doubtful = xp.zeros(len(targets), dtype=bool)
        for part in found:
            for centre, share in zip(centres, part.shares, strict=True):
                doubtful |= centre * centre > MOST_MAGNIFICATION * share
        if rtol > DOUBLE_RTOL and len(index := xp.flatnonzero(doubtful)):
            results[..., index] = replace(self, rtol=DOUBLE_RTOL).slopes_with_errors(targets.subset(index), noise, axes)
        return results


class _Planes:
    """The least-squares planes at m queries, from sums whose moments are taken about an origin.

    In bandwidths from that origin, ``query`` (d, m) is where the query lies, if not there, and ``centre`` is the
    points' mean. ``inverse`` is C⁻¹, and ``lever`` is ``t C⁻¹ (query − centre)``.
    """

    def __init__(self, fit: LocalFit, sums: Sums, query: Array | None) -> None:
        xp, d, columns = fit.plan.xp, len(fit.window.bandwidth), fit.columns
        self.sums, means = sums, sums.means()
        self.rows = xp.exp(sums.log_total(xp)) * (len(fit.plan) / fit.plan.rows.total_weight)
        responses, self.centre, rest = means[:columns], means[columns : columns + d], means[columns + d :]
        away = -self.centre if query is None else query - self.centre
        system = xp.empty((d, d + 1 + columns, means.shape[1]))
        for moment, (j, k) in zip(rest, _pairs(d), strict=False):
            system[j, k] = system[k, j] = moment - self.centre[j] * self.centre[k] + RIDGE * (j == k)
        units = _error_units(fit, system, self.centre)
        system[:, d] = away
        system[:, d + 1 :] = rest[-d * columns :].reshape(d, columns, means.shape[1]) - self.centre[:, None] * responses
        _solve(xp, system)
        reach = REACH**2 + self.rows
        share = xp.sqrt(reach / xp.maximum(_dot(system[:, d], away), reach))
        self.inverse = system[:, :d]
        self.lever, self.slopes = system[:, d] * share, system[:, d + 1 :]
        step = _dot(self.slopes, away) * share
        self.estimates = responses + step
        # How far errors in the moments carry: into the covariance, through its inverse, the lever and the slopes.
        self.spread = 1 + xp.sqrt(_dot(self.centre, self.centre))
        self.looseness = sum(system[k, k] * units[k] ** 2 if units else system[k, k] for k in range(d)) * self.spread
        arm = _length(xp, self.lever, units) * self.spread
        self.leverage = 1 + arm
        size = xp.maximum(xp.abs(responses), fit.window.magnitudes.usual)
        self.steepness = 1 + _greatest(_length(xp, self.slopes / size, units)) * self.spread
        # Where the limit acts, they carry through D too.
        self.unsteadiness = (share < 1) * arm * arm / reach / 2
        self.magnification = self.leverage * self.steepness + _greatest(xp.abs(step) / size) * self.unsteadiness

    def form(self, lever: Array, height: float) -> Form:
        """Return the statistic whose weights are the kernel's times ``height + lever · (u − centre)``."""
        return {Term(): height - _dot(lever, self.centre), **{Term(0, (k,)): part for k, part in enumerate(lever)}}


def _error_units(fit: LocalFit, covariance: Array, centre: Array) -> list[Array] | None:
    """Return for each axis the offset that its moments' errors go with, or None for one bandwidth, as on a lattice.

    Pair by pair it is no more than the rows' own offsets, so a column that is smoothed away, as many are, loses
    nothing by being narrow beside its bandwidth.
    """
    xp, window = fit.plan.xp, fit.window
    if not fit.by_pairs or window.neighbours:
        return None
    overall = (fit.plan.rows.sketch.probe @ whitening(window.bandwidth)).var(axis=0).tolist()
    return [xp.sqrt(xp.minimum(covariance[k, k] + centre[k] ** 2 + spread, 1.0)) for k, spread in enumerate(overall)]


Statistic = Callable[[_Planes, Targets, float], tuple[Array, Array]]
"""From planes, their targets and the tolerance of their sums, to (R, m) results and how they magnify its errors."""


class LocalPlane(LocalFit):
    """Local linear regression. Its slopes are those of its planes."""

    @property
    def terms(self) -> tuple[Term, ...]:
        return _plane_terms(len(self.window.bandwidth), self.columns)

    def request(self, slopes: bool = False) -> Request:
        return Request(self.window, self.terms, min(self.rtol, LOOSEST_RTOL))

    def estimates(self, targets: Targets, sums: Sums | None = None) -> Array:
        return self._settled(targets, lambda planes, *_: (planes.estimates, planes.magnification), sums)

    def slopes(self, targets: Targets, sums: Sums | None = None) -> Array:
        d = len(self.window.bandwidth)

        def statistic(planes: _Planes, *_: Any) -> tuple[Array, Array]:
            flat = planes.slopes.reshape(d * self.columns, len(planes.spread))
            return flat, planes.looseness * planes.steepness / d

        slopes = self._settled(targets, statistic, sums)
        return slopes.reshape(d, self.columns, slopes.shape[1]).transpose(1, 0, 2)

    def slopes_with_errors(self, targets: Targets, noise: Sequence[Scatter], axes: np.ndarray) -> Array:
        xp, d, turn = self.plan.xp, len(axes), self.plan.xp.asarray(axes)

        def statistic(planes: _Planes, targets: Targets, rtol: float) -> tuple[Array, Array]:
            levers = (turn @ planes.inverse.reshape(d, -1)).reshape(d, d, -1)
            forms, errors = [planes.form(lever, 0.0) for lever in levers], []
            magnification = planes.looseness * planes.steepness / d
            for part in noise:
                found = part.deviations(self.window, targets, rtol, planes.sums, forms)
                errors += found.errors
                for lever, share in zip(levers, found.shares, strict=True):
                    magnification = xp.maximum(magnification, _dot(lever, lever) * planes.spread**2 / share / 4)
            slopes = turn @ planes.slopes.transpose(1, 0, 2)
            return xp.concatenate([slopes.reshape(self.columns * d, -1), xp.stack(errors)]), magnification

        return self._settled(targets, statistic, centrings=2).reshape(2, self.columns, d, len(targets))

    def with_errors(self, targets: Targets, noise: Sequence[Scatter]) -> Array:
        xp = self.plan.xp

        def statistic(planes: _Planes, targets: Targets, rtol: float) -> tuple[Array, Array]:
            errors, magnification = [], planes.magnification + planes.unsteadiness
            for part in noise:
                [error], [share] = part.deviations(
                    self.window, targets, rtol, planes.sums, [planes.form(planes.lever, 1.0)]
                )
                errors.append(error)
                magnification = xp.maximum(magnification, planes.leverage**2 / share / 4)
            return xp.stack([*planes.estimates, *errors]), magnification

        # A mean is only as good as the sums that gave it, and a squared lever needs it found once more.
        return self._settled(targets, statistic, centrings=2)

    def _settled(self, targets: Targets, statistic: Statistic, sums: Sums | None = None, centrings: int = 1) -> Array:
        """Return the statistic, redone wherever it magnifies the sums' errors.

        Crowded windows first try the fast paths in float64. What is left takes its moments about the local mean.
        """
        xp, rtol = self.plan.xp, min(self.rtol, LOOSEST_RTOL)
        results, doubtful, planes = self._attempt(targets, statistic, rtol, sums)
        if not len(index := xp.flatnonzero(doubtful)):
            return results
        [queries] = self.plan.with_radii(targets.subset(index), [self.window])
        centre, left = planes.centre[:, index], xp.ones(len(index), dtype=bool)
        crowded = xp.flatnonzero(planes.rows[index] > CROWDED_ROWS)
        if rtol > 10 * DOUBLE_RTOL and queries.radii is None and len(crowded) > 16:
            again = queries.subset(crowded)
            results[:, index[crowded]], left[crowded], _ = self._attempt(again, statistic, DOUBLE_RTOL)
        matrix = whitening(self.window.bandwidth)
        queries = replace(queries, origins=queries.coordinates)
        for _ in range(centrings):
            if not len(kept := xp.flatnonzero(left)):
                break
            index, queries = index[kept], queries.take(kept)
            radii = 1.0 if queries.radii is None else queries.radii
            origins = queries.origins + (centre[:, kept] * radii).T @ xp.asarray(np.linalg.inv(matrix))
            queries = replace(queries, origins=xp.ascontiguousarray(origins))
            query = ((queries.coordinates - origins) @ xp.asarray(matrix)).T / radii
            results[:, index], _, planes = self._attempt(queries, statistic, CENTRED_RTOL, query=query)
            centre, left = planes.centre, (planes.spread - 1) * planes.leverage > 100
        return results

    def _attempt(
        self, targets: Targets, statistic: Statistic, rtol: float, sums: Sums | None = None, query: Array | None = None
    ) -> tuple[Array, Array, _Planes]:
        """Return the statistic from sums at this tolerance, where it is in doubt, and the planes."""
        sums = sums or self.plan.sums(targets, self.window, rtol, self.terms)
        with np.errstate(all="ignore"):
            planes = _Planes(self, sums, query)
            results, magnification = statistic(planes, targets, rtol)
            most = MOST_MAGNIFICATION * (PAIRS_LEEWAY if self.by_pairs else 1)
            sound = magnification <= most * self.rtol / rtol
            sound &= planes.looseness * planes.spread <= 0.5 / rtol
        return results, ~sound & (sums.total > 0), planes


class PlaneError(SquaredError):
    """The mean squared leave-one-out residual of the local plane."""

    def tempered(self, rows: Sample) -> tuple[SquaredError, Sample]:
        loss, rows = super().tempered(rows)
        return RoughPlaneError(loss.scales), rows

    def fitted(self, plan: Plan, queries: Queries, window: Window, rtol: float) -> tuple[Sums, Array]:
        sums = plan.sums(queries, window, rtol, self._terms(plan))
        return sums, LocalPlane(plan, window, rtol, len(self.scales)).estimates(
            queries, sums if rtol <= LOOSEST_RTOL else None
        )

    def _terms(self, plan: Plan) -> tuple[Term, ...]:
        return _plane_terms(len(plan.rows.low), len(self.scales))

    def _estimator(self, plan: Plan, rtol: float) -> Callable[[Sums, Sample, Window], Array]:
        def estimates(sums: Sums, rows: Sample, window: Window) -> Array:
            fit = LocalPlane(plan, window, rtol, len(self.scales))
            return fit.estimates(rows.as_queries(leave_out=True), sums if rtol <= LOOSEST_RTOL else None)

        return estimates


class RoughPlaneError(PlaneError):
    """The same from one pass in float64. Planes that it leaves in doubt would take most of the time, and are few."""

    in_float64 = True

    def cost(self, columns: int) -> float:
        return 3 + columns / 2

    def scores(self, plan: Plan, windows: Sequence[Window], rtol: float) -> np.ndarray:
        return super().scores(plan, windows, min(rtol, ROUGH_RTOL))

    def _estimator(self, plan: Plan, rtol: float) -> Callable[[Sums, Sample, Window], Array]:
        def estimates(sums: Sums, rows: Sample, window: Window) -> Array:
            with np.errstate(all="ignore"):
                return _Planes(LocalPlane(plan, window, rtol, len(self.scales)), sums, None).estimates

        return estimates


def refuse_wide_planes(d: int) -> None:
    if d > MOST_PLANE_COLUMNS:
        raise ValueError(
            f"degree=1 takes at most {MOST_PLANE_COLUMNS} columns, or scores of a curve, and here there are {d}. "
            "Use degree=0, or fewer of them."
        )


def _plane_terms(d: int, columns: int) -> tuple[Term, ...]:
    refuse_wide_planes(d)
    return (*value_terms(columns), *_moments(d), *(Term(c + 1, (k,)) for k in range(d) for c in range(columns)))


def _pairs(d: int) -> list[tuple[int, int]]:
    return list(itertools.combinations_with_replacement(range(d), 2))


def _moments(d: int) -> list[Term]:
    return [*(Term(0, (k,)) for k in range(d)), *(Term(0, pair) for pair in _pairs(d))]


def _dot(first: Array, second: Array) -> Array:
    total = first[0] * second[0]
    for k in range(1, len(first)):
        total += first[k] * second[k]
    return total


def _length(xp: Any, vectors: Array, units: Sequence[Array] | None) -> Array:
    scaled = [part * unit for part, unit in zip(vectors, units, strict=True)] if units else vectors
    return xp.sqrt(_dot(scaled, scaled))


def _greatest(rows: Array) -> Array:
    return rows[0] if len(rows) == 1 else rows.max(axis=0)


def _solve(xp: Any, system: Array) -> None:
    """Turn each ``[C | B]`` of a (d, d + R, m) array into ``[C⁻¹ | C⁻¹B]``, by Gauss-Jordan steps on all at once."""
    for k, row in enumerate(system):
        # No true pivot is below the ridge. One that noise has lowered shows in the inverse.
        pivot = xp.maximum(row[k], RIDGE / 2)
        row[k] = 1.0
        row /= pivot
        for j, other in enumerate(system):
            if j != k:
                multiple = other[k] * row
                other[k] = 0.0
                other -= multiple
