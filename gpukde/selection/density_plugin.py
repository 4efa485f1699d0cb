"""The density plug-in: estimate the density's curvature with a pilot, and minimise the asymptotic error.

All that it needs follows from ``T(G) = ∫ f (φ_G ∗ f)``, a total over the pairs with a Gaussian of covariance G. By the
heat equation, T's second derivative along H is the squared bias ``¼ ∫ tr(H ∇²f)²``, and its r-th derivative along the
identity is ``(−½)^r θ_r``, with ``θ_r = ∫ ‖∇^r f‖²``. Differences of T give both, from the cheapest sums there are.
"""

import functools
import itertools
import math

import numpy as np
from scipy.optimize import brentq, minimize

from gpukde.bandwidth import Window, column_widths, log_determinant, scale_bandwidth, whitening
from gpukde.kernels import GAUSSIAN
from gpukde.selection.problem import Problem
from gpukde.selection.space import Space, capped
from gpukde.sums.own_rows import pair_totals

NARROWEST = 1e-4
MOST_ITERATED_COLUMNS = 3
MOST_SHAPE_PARAMETERS = 10
MOST_RESHAPES = 4
SAME_SHAPE = 1.25
# Third differences lose more digits than a search does.
SHALLOW = 3e-4


class Curvature:
    """Estimates in coordinates where ``unit``, a bandwidth as wide as the data, is round and of size one."""

    def __init__(self, problem: Problem, unit: np.ndarray, repeats: float) -> None:
        self.plan, self.unit, self.d = problem.plan, unit, len(unit)
        self.n = max(problem.rows.effective_size / repeats, 2.0)
        self.rtol = min(problem.search_rtol(SHALLOW), 1e-10 if self.d == 1 else 1.0)
        self.spacing = 0.05 if self.d == 1 else 1 / (self.d + 2)

    def totals(self, *bandwidths: np.ndarray) -> np.ndarray:
        """Return the mean over the pairs of each window, whose height is one."""
        totals = pair_totals(self.plan, [Window(GAUSSIAN, h) for h in bandwidths], self.rtol)
        return totals / self.plan.rows.total_weight**2 * self.n / (self.n - 1)

    def log_roughness(self, order: int, pilot: float) -> float:
        """Return ``log((2π)^(d/2) θ_order)``. Each row's pair with itself counts, and offsets the pilot's bias."""
        variances = 1 + self.spacing * (np.arange(order + 1) - order / 2)
        totals = self.totals(*(scale_bandwidth(self.unit, pilot * v**0.5) for v in variances)) / variances ** (
            self.d / 2
        )
        estimate = (-2 / self.spacing) ** order * np.diff(totals, order)[0]
        # The estimate is a square. Only where the density is level can rounding take it to zero.
        return math.log(max(estimate, 1e-12 * totals[0])) - (self.d + 2 * order) * math.log(pilot)

    def log_height(self, order: int) -> float:
        """Return ``log((2π)^(d/2) |Δ^order φ(0)|)``."""
        return sum(math.log(self.d + 2 * k) for k in range(order))

    def pilot(self, order: int, log_next: float | None = None) -> float:
        """Return the best pilot for ``θ_order``, given the next order's `log_roughness` or else a normal density's."""
        if log_next is None:
            log_next = self.log_height(order + 1) - (self.d / 2 + order + 1) * math.log(2)
        return math.exp((math.log(2 / self.n) + self.log_height(order) - log_next) / (self.d + 2 * order + 2))

    def log_best(self, log_roughness: float) -> float:
        """Return ``log h`` for ``h^(d+4) = d R(K) / (n θ_2)``."""
        return (math.log(self.d / self.n) - self.d / 2 * math.log(2) - log_roughness) / (self.d + 4)


def density_plugin(problem: Problem, unit: np.ndarray, floors: np.ndarray, repeats: float = 1.0) -> np.ndarray:
    """Return the plug-in bandwidth for a Euclidean Gaussian, where so many ``repeats`` count as one row.

    On a line it is Sheather and Jones's (1991), solve-the-equation. With more columns one pilot serves all the
    derivatives of the data in the shape of ``unit``, as in Duong and Hazelton (2003).
    """
    curvature = Curvature(problem, unit, repeats)
    size, pilot = _best_size(curvature, max(np.min(floors / column_widths(unit)), NARROWEST))
    # Each row's pair with itself has the pilot's own shape, and counts for less under a wider one.
    return capped(problem, scale_bandwidth(_best_shape(problem.form, curvature, 1.6 * pilot), size), floors)


def reshaped_plugin(problem: Problem, unit: np.ndarray, floors: np.ndarray) -> np.ndarray:
    """Where the plug-in finds another shape than the unit's, the pilot takes that shape and all is done again."""
    for _ in range(MOST_RESHAPES):
        before, bandwidth = unit, density_plugin(problem, unit, floors)
        growth = math.exp((log_determinant(unit) - log_determinant(bandwidth)) / len(unit))
        unit = capped(problem, scale_bandwidth(bandwidth, growth))
        if np.linalg.cond(np.linalg.solve(whitening(before), whitening(unit))) < SAME_SHAPE:
            break
    return bandwidth


def _best_size(curvature: Curvature, lowest: float) -> tuple[float, float]:
    """Return the widest multiple of the unit that the formula gives back from a pilot tied to it, and that pilot."""
    d, third = curvature.d, curvature.log_roughness(3, curvature.pilot(3))
    if d > MOST_ITERATED_COLUMNS:
        direct = curvature.pilot(2, third)
        return math.exp(curvature.log_best(curvature.log_roughness(2, direct))), direct
    anchor = log_h = curvature.log_best(curvature.log_roughness(2, curvature.pilot(2)))

    def pilot(log_h: float) -> float:
        return curvature.pilot(2, third) * math.exp((log_h - anchor) * (d + 4) / (d + 6))

    @functools.cache
    def excess(log_h: float) -> float:
        return curvature.log_best(curvature.log_roughness(2, pilot(log_h))) - log_h

    while True:
        gap = excess(log_h)
        beyond = min(max(log_h + math.copysign(max(1.3 * abs(gap), 0.15), gap), math.log(lowest)), math.log(4))
        if beyond == log_h or abs(gap) < 1e-4:
            break
        if excess(beyond) * gap <= 0:
            log_h = brentq(excess, log_h, beyond, xtol=2e-3)
            break
        log_h = beyond
    return math.exp(log_h), pilot(log_h)


def _best_shape(form: str, curvature: Curvature, pilot: float) -> np.ndarray:
    """Return the bandwidth of least asymptotic error, in units of the best one that has the unit's shape."""
    d, unit = curvature.d, curvature.unit
    lines = list(np.eye(d))
    if form == "full":
        lines += [(a + b) / math.sqrt(2) for a, b in itertools.combinations(np.eye(d), 2)]
    if form == "scalar" or not 1 < len(lines) <= MOST_SHAPE_PARAMETERS:
        return unit
    widths = column_widths(unit)
    space, sphered = (Space(form, u, w / 20, w * 20, np.inf) for u, w in ((unit, widths), (np.eye(d), np.ones(d))))
    directions = np.array([np.outer(line, line) for line in lines])

    def total(*changes: np.ndarray) -> float:
        variance = np.eye(d) * (1 - curvature.spacing / d) + curvature.spacing * sum(changes)
        shape = space.root @ variance @ space.root.T if form == "full" else widths * np.sqrt(variance.diagonal())
        return curvature.totals(scale_bandwidth(shape, pilot))[0] / math.sqrt(np.linalg.det(variance))

    base, once = total(), [total(direction) for direction in directions]
    bias = np.empty((len(lines), len(lines)))
    for a, b in itertools.combinations_with_replacement(range(len(lines)), 2):
        bias[a, b] = bias[b, a] = total(directions[a], directions[b]) - once[a] - once[b] + base
    values, vectors = np.linalg.eigh(bias)
    bias = (vectors * np.maximum(values, 1e-6 * abs(values).max() + 1e-300)) @ vectors.T
    to_directions = np.linalg.pinv(directions.reshape(len(lines), -1).T)

    def squared_bias(variance: np.ndarray) -> float:
        amounts = to_directions @ variance.ravel()
        return amounts @ bias @ amounts

    def error(point: np.ndarray) -> float:
        variance = sphered.bandwidth(np.pad(point, (0, sphered.size - len(point))))
        return 4 * math.exp(-point[:d].sum()) + d * squared_bias(variance) / squared_bias(np.eye(d))

    limits = list(zip(space.low, space.high, strict=True))
    return space.bandwidth(minimize(error, np.zeros(space.size), bounds=limits).x)
