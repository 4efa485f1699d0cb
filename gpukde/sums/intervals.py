"""Compact kernels on a line, in n log n.

On either side of a query the kernel is a polynomial, so its sum over an interval of the sorted points follows from
prefix sums of their powers. Powers are taken about the middle of cells as wide as a window: about one origin they
would cancel.
"""

import math
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from gpukde.backends.values import Array, Points, Queries, Request, Sums, Term
from gpukde.kernels import Power

EPSILON = 2.0**-53


def applies(points: Points, queries: Queries, request: Request) -> bool:
    window = request.window
    return (
        len(window.bandwidth) == 1
        and isinstance(window.profile, Power)
        and queries.radii is None
        and queries.origins is None
        and max(-points.low[0], points.high[0]) < 1e11 * window.bandwidth[0]
    )


class Line:
    """The points in increasing order."""

    def __init__(self, xp: Any, points: Points) -> None:
        self.xp, self.points = xp, points
        x = points.coordinates.ravel()
        self.order = None if points.weights is None and points.values is None else xp.argsort(x)
        self.x = xp.sort(x) if self.order is None else x[self.order]

    def count_below(self, q: Array, offset: float, closed: bool) -> Array:
        """Return how many points have ``x − q < offset``, or ``≤`` if ``closed``, with the difference as rounded."""
        xp, x = self.xp, self.x
        below = xp.less_equal if closed else xp.less
        count = xp.searchsorted(x, q + offset, side="right" if closed else "left")
        padded = xp.concatenate([xp.full(1, -math.inf), x, xp.full(1, math.inf)])
        # q + offset was rounded too. Where that matters, as it does on rounded data, bisect on the exact rule.
        wrong = xp.flatnonzero(below(padded[1:][count] - q, offset) | ~below(padded[count] - q, offset))
        if len(wrong):
            q, found = q[wrong], xp.zeros(len(wrong), dtype=count.dtype)
            for bit in reversed(range(len(x).bit_length())):
                trial = xp.minimum(found + (1 << bit), len(x))
                found = xp.where(below(padded[trial] - q, offset), trial, found)
            count[wrong] = found
        return count


class Moments:
    """Prefix sums of ``amount * t^k``, where t is a point's offset from its cell's middle in bandwidths."""

    def __init__(self, line: Line, h: float, exact: bool) -> None:
        self.line, self.xp, self.h, self.exact = line, line.xp, h, exact
        self.width = 2.001 * h
        self.cells = self.xp.floor(line.x / self.width)
        self.t = (line.x - (self.cells + 0.5) * self.width) / h
        self.quantum = 2.0 ** (math.ceil(math.log2(line.points.total_weight)) - 50)
        self._prefixes: dict[tuple[int, int], list[Array]] = {}

    def pieces(self, q: Array, start: Array, stop: Array) -> list[tuple[Array, Array, Array]]:
        """Cut each interval of rows, no wider than a window, at its cell boundary: (start, stop, middle − q)."""
        xp = self.xp
        cell = self.cells[xp.minimum(start, len(self.cells) - 1)]
        cut = xp.minimum(xp.searchsorted(self.cells, cell, side="right"), stop)
        shifts = [xp.clip(((cell + middle) * self.width - q) / self.h, -3, 3) for middle in (0.5, 1.5)]
        return [(start, cut, shifts[0]), (cut, stop, shifts[1])]

    def between(self, column: int, k: int, start: Array, stop: Array) -> Array:
        if column == k == 0 and self.line.points.weights is None:
            return stop - start
        if (column, k) not in self._prefixes:
            addends = math.prod([self.t] * k, start=self.line.points.amounts(column, self.line.order))
            parts = [addends]
            if self.exact:
                # Multiples of the quantum add up without rounding, and what is left of each is tiny.
                coarse = self.xp.rint(addends / self.quantum) * self.quantum
                parts = [coarse, addends - coarse]
            self._prefixes[column, k] = [
                self.xp.concatenate([self.xp.zeros(1), self.xp.cumsum(part)]) for part in parts
            ]
        first, *rest = (prefix[stop] - prefix[start] for prefix in self._prefixes[column, k])
        return sum(rest, start=first)

    def polynomial_sum(self, coefficients: np.ndarray, column: int, pieces: list[tuple[Array, Array, Array]]) -> Array:
        """Return ``Σ amount * P((x − q) / h)`` over the pieces, by Taylor's formula about each cell's middle."""
        total: Any = 0.0
        for start, stop, shift in pieces:
            for k in range(len(coefficients)):
                factor: Any = float(coefficients[-1]) * math.comb(len(coefficients) - 1, k)
                for power in range(len(coefficients) - 2, k - 1, -1):
                    factor = factor * shift
                    if coefficients[power]:
                        factor += float(coefficients[power]) * math.comb(power, k)
                total = total + factor * self.between(column, k, start, stop)
        return total


def _polynomial(profile: Power, term: Term, side: int) -> np.ndarray:
    """Return the term's weight as a polynomial in ``u = (x − q) / h``, on the side where u has this sign."""
    coefficients = profile.polynomial().coef.astype(np.float64)
    weight = Polynomial(coefficients * float(side) ** np.arange(len(coefficients)))
    return np.concatenate([np.zeros(len(term.axes)), (weight if term.slope is None else -weight.deriv()).coef])


def _excluded_weights(line: Line, queries: Queries, profile: Power, term: Term, h: float) -> Array:
    """Return the term's weight of each query's excluded row."""
    at_zero = float(term == Term(term.value))
    if queries.coordinates is line.points.coordinates:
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
    moments = Moments(line, h, exact=100 * growth * EPSILON * n > request.rtol)
    start, stop = line.count_below(q, -h, closed=True), line.count_below(q, h, closed=False)
    ties = None
    if profile.inner == 2:
        sides = {1: moments.pieces(q, start, stop)}
    else:
        ties = xp.searchsorted(line.x, q, side="left"), xp.searchsorted(line.x, q, side="right")
        sides = {-1: moments.pieces(q, start, ties[0]), 1: moments.pieces(q, ties[1], stop)}
    sums = Sums(xp.zeros(len(q)), xp.empty((len(request.terms), len(q))), xp.empty(len(q)))
    for row, term in zip(sums.scaled, request.terms, strict=True):
        total = sum(
            moments.polynomial_sum(_polynomial(profile, term, side), term.value, pieces)
            for side, pieces in sides.items()
        )
        if ties is not None and term == Term(term.value):
            total = total + moments.between(term.value, 0, *ties)
        row[order] = total
        if queries.exclude is not None:
            row -= _excluded_weights(line, queries, profile, term, h) * points.amounts(term.value, queries.exclude)
    count = stop - start
    magnitude = n * moments.quantum if moments.exact else points.total_weight
    assert sums.error is not None
    sums.error[order] = (moments.between(0, 0, start, stop) * 2 + count * magnitude * 8) * (growth * EPSILON)
    return sums
