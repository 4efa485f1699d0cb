"""Compact kernels on a line, in n log n.

On either side of a query the kernel is a polynomial, so its sum over an interval of the sorted points follows from
prefix sums of their powers. Powers are taken about the middle of cells as wide as a window: about one origin they
would cancel.
"""

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from gpukde.backends.values import Array, Points, Queries, Request, Sums, Term
from gpukde.kernels import Power
from gpukde.rows import Sample
from gpukde.sums.paths.magnitudes import known_magnitudes

EPSILON = 2.0**-53


def applies(points: Points, request: Request) -> bool:
    window = request.window
    return (
        len(window.bandwidth) == 1
        and isinstance(window.profile, Power)
        and max(-points.low[0], points.high[0]) < 1e11 * window.bandwidth[0]
    )


class Line:
    """The points in increasing order."""

    def __init__(self, xp: Any, points: Points) -> None:
        self.xp, self.points = xp, points
        x = points.coordinates.ravel()
        self.order = None if points.weights is None and points.values is None else xp.argsort(x)
        self.x = xp.sort(x) if self.order is None else x[self.order]

    @staticmethod
    def of(sample: Sample) -> "Line":
        return sample.keep("line", lambda: Line(sample.xp, sample.points))

    @functools.cached_property
    def _padded(self) -> Array:
        return self.xp.concatenate([self.xp.full(1, -math.inf), self.x, self.xp.full(1, math.inf)])

    def within(self, q: Array, h: float) -> Array:
        """Return the (2, m) first and stop rows of the points with ``|x − q| < h``, the difference as rounded."""
        xp, padded = self.xp, self._padded
        offsets = xp.asarray([[math.nextafter(-h, 0)], [h]])
        counts = xp.searchsorted(self.x, q + offsets)
        # q + offset was rounded too. Where that matters, as it does on rounded data, bisect on the exact rule.
        wrong = xp.flatnonzero((padded[1:][counts] - q < offsets) | (padded[counts] - q >= offsets))
        if len(wrong):
            q, offsets, found = q[wrong % len(q)], offsets.ravel()[wrong // len(q)], xp.zeros(len(wrong), np.int64)
            for bit in reversed(range(len(self.x).bit_length())):
                trial = xp.minimum(found + (1 << bit), len(self.x))
                found = xp.where(padded[trial] - q < offsets, trial, found)
            counts.ravel()[wrong] = found
        return counts


class Pieces(NamedTuple):
    """Intervals of rows, each cut in two: ``cuts`` (3, m), and ``shifts`` (2, m) from query to cell middle."""

    cuts: Array
    shifts: Array


class Moments:
    """Prefix sums of ``amount * t^k``, where t is a point's offset from its cell's middle in bandwidths."""

    def __init__(self, line: Line, h: float, exact: bool) -> None:
        self.line, self.xp, self.h, self.exact = line, line.xp, h, exact
        self.width = 2.001 * h
        self.cells = self.xp.floor(line.x / self.width)
        self.t = (line.x - (self.cells + 0.5) * self.width) / h
        self.quantum = 2.0 ** (math.ceil(math.log2(line.points.total_weight)) - 50)
        self._prefixes: dict[tuple[int, int], list[Array]] = {}

    def pieces(self, q: Array, start: Array, stop: Array) -> Pieces:
        """Cut each interval of rows, no wider than a window, at its cell boundary."""
        xp = self.xp
        cell = self.cells[xp.minimum(start, len(self.cells) - 1)]
        cut = xp.minimum(xp.searchsorted(self.cells, cell, side="right"), stop)
        shifts = ((cell + xp.asarray([[0.5], [1.5]])) * self.width - q) / self.h
        return Pieces(xp.stack([start, cut, stop]), xp.clip(shifts, -3, 3, out=shifts))

    def between(self, column: int, k: int, cuts: Array) -> Array:
        """Return the sums of ``amount * t^k`` between each row of ``cuts`` and the next."""
        if column == k == 0 and self.line.points.weights is None:
            return cuts[1:] - cuts[:-1]
        if (column, k) not in self._prefixes:
            amounts = self.line.points.amounts(column, self.line.order)
            parts = [functools.reduce(operator.mul, [self.t] * k + ([] if isinstance(amounts, float) else [amounts]))]
            if self.exact:
                # Multiples of the quantum add up without rounding, and what is left of each is tiny.
                coarse = self.xp.rint(parts[0] / self.quantum) * self.quantum
                parts = [coarse, parts[0] - coarse]
            self._prefixes[column, k] = [self._prefix(part) for part in parts]
        at_cuts = (prefix[cuts] for prefix in self._prefixes[column, k])
        return functools.reduce(operator.iadd, (ends[1:] - ends[:-1] for ends in at_cuts))

    def _prefix(self, addends: Array) -> Array:
        prefix = self.xp.zeros(len(addends) + 1)
        self.xp.cumsum(addends, out=prefix[1:])
        return prefix

    def polynomial_sum(self, coefficients: np.ndarray, column: int, pieces: Pieces) -> Array:
        """Return ``Σ amount * P((x − q) / h)`` over the pieces, by Taylor's formula about each cell's middle."""
        degree, total = len(coefficients) - 1, None
        for k in range(degree + 1):
            factor: Any = float(coefficients[-1]) * math.comb(degree, k)
            for power in range(degree - 1, k - 1, -1):
                factor = factor * pieces.shifts
                if coefficients[power]:
                    factor += float(coefficients[power]) * math.comb(power, k)
            part = factor * self.between(column, k, pieces.cuts)
            total = part if total is None else self.xp.add(total, part, out=total)
        assert total is not None
        return total[0] + total[1]


@functools.cache
def _polynomial(profile: Power, term: Term, side: int) -> np.ndarray:
    """Return the term's weight as a polynomial in ``u = (x − q) / h``, on the side where u has this sign."""
    coefficients = profile.polynomial().coef.astype(np.float64)
    weight = Polynomial(coefficients * float(side) ** np.arange(len(coefficients)))
    return np.concatenate([np.zeros(len(term.axes)), (weight if term.slope is None else -weight.deriv()).coef])


def _excluded_weights(line: Line, queries: Queries, profile: Power, term: Term, h: float) -> Array:
    """Return the term's weight of each query's excluded row."""
    at_zero = float(term == Term(term.value))
    if queries.own:
        return at_zero
    xp, offsets = line.xp, line.points.coordinates.ravel()[queries.exclude] - queries.coordinates.ravel()
    u = xp.clip(offsets / h, -1, 1)
    left, right = (sum(float(c) * u**k for k, c in enumerate(_polynomial(profile, term, side))) for side in (-1, 1))
    return xp.where(offsets == 0, at_zero, xp.where(offsets < 0, left, right)) * (abs(offsets) < h)


def interval_sums(line: Line, queries: Queries, request: Request) -> Sums:
    xp, points, profile = line.xp, line.points, request.window.profile
    assert isinstance(profile, Power)
    h, n = float(request.window.bandwidth[0]), len(points)
    q = queries.coordinates.ravel()
    # Binary searches are several times faster in order on a CPU.
    order = xp.argsort(q) if xp is np else slice(None)
    q = q[order]
    growth = (
        float(np.abs(profile.polynomial().coef) @ 3.0 ** np.arange(profile.inner * profile.outer + 1))
        * 3**request.order
    )
    moments = Moments(line, h, exact=100 * growth * EPSILON * n > request.rtol * request.window.magnitudes.usual)
    start, stop = inside = line.within(q, h)
    ties = None
    if profile.inner == 2:
        sides = {1: moments.pieces(q, start, stop)}
    else:
        ties = xp.stack([xp.searchsorted(line.x, q, side=side) for side in ("left", "right")])
        sides = {-1: moments.pieces(q, start, ties[0]), 1: moments.pieces(q, ties[1], stop)}
    sums = Sums(xp.zeros(len(q)), xp.empty((len(request.terms), len(q))), xp.empty(len(q)))
    for row, term in zip(sums.scaled, request.terms, strict=True):
        parts = (
            moments.polynomial_sum(_polynomial(profile, term, side), term.value, pieces)
            for side, pieces in sides.items()
        )
        total = functools.reduce(operator.iadd, parts)
        if ties is not None and term == Term(term.value):
            total = total + moments.between(term.value, 0, ties)[0]
        row[order] = total
        if queries.exclude is not None:
            row -= _excluded_weights(line, queries, profile, term, h) * points.amounts(term.value, queries.exclude)
    # Rounding goes by the weight in the window, and by the size of the prefix sums once for each row in it.
    magnitude = n * moments.quantum if moments.exact else points.total_weight
    assert sums.error is not None
    if points.weights is None:
        sums.error[order] = (stop - start) * ((2 + 8 * magnitude) * growth * EPSILON)
    else:
        sums.error[order] = (2 * moments.between(0, 0, inside)[0] + 8 * magnitude * (stop - start)) * (growth * EPSILON)
    if request.keeps_digits:
        sizes = known_magnitudes(xp, sums, request, request.window.magnitudes.least)
        if len(cancelled := xp.flatnonzero(sums.error > request.rtol / 2 * sizes * sums.total)):
            inner = _inner_magnitudes(line, queries.take(cancelled), request) / xp.maximum(
                sums.total[cancelled], 1e-300
            )
            sizes[cancelled] = xp.maximum(sizes[cancelled], xp.minimum(inner, 1.0))
        sums.error /= sizes
    return sums


def _inner_magnitudes(line: Line, queries: Queries, request: Request) -> Array:
    """Return a lower bound on the sums of |value|, from the inner half of each window, where K is at least a half."""
    xp, points, found = line.xp, line.points, []
    start, stop = line.within(queries.coordinates.ravel(), float(request.window.bandwidth[0]) / 2)
    for column in {term.value for term in request.terms} - {0}:
        prefix = xp.concatenate([xp.zeros(1), xp.cumsum(xp.abs(points.amounts(column, line.order)))])
        own = 0.0 if queries.exclude is None else xp.abs(points.amounts(column, queries.exclude))
        found.append((prefix[stop] - prefix[start] - own - (stop - start) * EPSILON * prefix[stop]) / 2)
    return functools.reduce(xp.minimum, found)
