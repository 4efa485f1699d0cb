"""Sums of values that keep their digits: errors go by the window's own mean of |value|, not by the largest there is.

Rounding does so of itself, being relative to each pair. What a pass skips or loses to underflow does not. Each pair
skipped weighs less than ``skip_share * total / Σw``, so the values skipped are that share of the total times their
overall mean magnitude. A pass may therefore stop early wherever the window's own magnitude is not far below that.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gpukde.backends.values import Array, Queries, Request, Sums, Term
from gpukde.bandwidth import Magnitudes
from gpukde.rows import Sample

# Skipping has an eighth of the tolerance, and may take this many times as much.
LEEWAY = 5.0

Pass = Callable[[Sample, Queries, Request], Sums]


def least_means(xp: Any, sums: Sums, rows: slice | list[int], floor: float) -> Array:
    """Return the least magnitude among these rows of the sums over the total, or ``floor`` if that is more."""
    parts = xp.abs(sums.scaled[rows])
    means = parts[0] if len(parts) == 1 else parts.min(axis=0)
    means /= xp.maximum(sums.total, 1e-300)
    return xp.maximum(means, floor, out=means)


def known_magnitudes(xp: Any, sums: Sums, request: Request, floor: float) -> Any:
    """Return a lower bound on each window's mean magnitude: that of its mean."""
    rows = [k for k, term in enumerate(request.terms) if term.value and term == Term(term.value)]
    return least_means(xp, sums, rows, floor) if rows and floor < 1 else 1.0


def as_part(xp: Any, sums: Sums, request: Request) -> Sums:
    """Return a fast pass fit to be judged beside a larger total. Its values may be the larger part, however light."""
    if request.keeps_digits and sums.error is not None:
        with np.errstate(over="ignore"):
            sums.error[sums.missed(xp, request.rtol)] /= request.window.magnitudes.least
    return sums


class Gauged:
    """``sample`` has the given rows' values and, unless nearly all have one sign, their magnitudes as more columns."""

    def __init__(self, given: Sample) -> None:
        xp, points = given.xp, given.points
        assert points.values is not None
        magnitudes = xp.abs(points.values)
        signed, overall = (
            abs(given.backend.to_host((part if points.weights is None else part * points.weights).sum(axis=1)))
            for part in (points.values, magnitudes)
        )
        self.overall = max(float(overall.max()) / points.total_weight, 1e-300)
        self.shift = len(magnitudes) if (signed < 0.9 * overall).any() else 0
        self.sample = given.with_values(xp.concatenate([points.values, magnitudes]) if self.shift else points.values)

    @staticmethod
    def of(sample: Sample) -> "Gauged":
        return sample.keep("gauged", lambda: Gauged(sample))

    def sums(self, run: Pass, queries: Queries, request: Request) -> Sums:
        """Run a pass as deep as usual windows need, and again to the full depth where the magnitudes are less."""
        xp, (least, usual) = self.sample.xp, request.window.magnitudes
        full, first = (min(LEEWAY * size / self.overall, 1.0) for size in (least, usual))
        few = len(queries) < self.sample.backend.costs.fewest_in_two_passes
        if few or queries.log_floor is not None or request.window.profile.compact:
            first = full
        sums, sizes = self._at_depth(run, queries, request, first)
        if full < first and len(shallow := xp.flatnonzero(LEEWAY * sizes < first * self.overall)):
            sums.put(shallow, self._at_depth(run, queries.take(shallow), request, full)[0])
        return sums

    def _at_depth(self, run: Pass, queries: Queries, request: Request, depth: float) -> tuple[Sums, Array]:
        xp, window, count = self.sample.xp, request.window, len(request.terms)
        gauges = [Term(column + self.shift) for column in sorted({term.value for term in request.terms} - {0})]
        terms = (*request.terms, *(term for term in gauges if term not in request.terms))
        deep = Request(replace(window, magnitudes=Magnitudes(depth)), terms, request.rtol)
        sums = run(self.sample, queries, deep)
        sizes = least_means(xp, sums, [terms.index(term) for term in gauges], window.magnitudes.least)
        if sums.error is not None:
            sums.error = self._error(sums, sizes, request)
        return Sums(sums.log_scale, sums.scaled[:count], sums.error), sizes

    def _error(self, sums: Sums, sizes: Array, request: Request) -> Array:
        """Return a fast pass's estimate in terms of the window's magnitude, where that is far below the others."""
        xp, n = self.sample.xp, len(self.sample)
        roundoff, lost = (1e-7, 2.0**-100) if request.single else (2e-16, 2.0**-900)
        error = sums.error + (n * lost * self.overall + n * lost * 1e-7) * (sums.total != 0) / sizes
        if request.window.profile.has_step:
            return error
        if request.window.profile.compact:
            # One large value at the edge has the rounding of a full weight.
            return error * xp.maximum(0.3 / xp.maximum(sizes * sums.total, 1e-200), 1.0)
        # Large values count from farther off, where exponents are larger and so is their rounding.
        return error + sums.total * xp.log(xp.maximum(self.overall / sizes, 1.0)) * (roundoff / math.log(2))
