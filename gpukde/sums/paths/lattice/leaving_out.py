"""Taking each query's own row, or its whole group, off the lattice's sums.

The error stays as it was, so a query with little else to show misses, and the careful pass redoes it.
"""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple

from gpukde.backends.values import Array, Queries, Request, Sums, comparisons, log_affinities
from gpukde.geometry import Geometry
from gpukde.geometry.whitening import Whitening
from gpukde.rows import Sample
from gpukde.rows.members import Members
from gpukde.sums.cumulative.pairs import block_numbers
from gpukde.sums.paths.lattice.design import relative_error
from gpukde.sums.paths.magnitudes import known_magnitudes

# A pair within a group takes about this many passes over an array, for each column.
PASSES_A_PAIR = 4


def subtracting_cost(rows: Sample, queries: Queries, groups: int) -> float:
    """Return the seconds for taking the queries' groups off, pair by pair."""
    costs, sizes = rows.backend.costs, _members(rows, groups).sizes
    pairs = float(sizes[queries.groups].sum())
    return pairs * PASSES_A_PAIR * (1 + len(rows.low)) * costs.lattice_node / 2


class Leaving(NamedTuple):
    """A request in the lattice's coordinates, which follow ``change``. Images count out to ``reach`` bandwidths."""

    request: Request
    change: Whitening | None
    geometry: Geometry
    reach: float

    def subtract(self, sums: Sums, queries: Queries, rows: Sample) -> None:
        """``queries`` are all these rows, or count their excluded ones among them."""
        xp, request = rows.xp, self.request
        if queries.groups is None:
            sizes = self._take_off(sums.scaled, queries, rows, slice(None) if queries.own else queries.exclude)
        else:
            sizes, asked = xp.zeros(len(queries)), replace(queries, groups=None, own=False)
            for some, members, real in _members(rows, self.geometry.groups).pairs(
                xp, queries.groups, block_numbers(rows)
            ):
                scaled = sums.scaled[:, some]
                sizes[some] += self._take_off(scaled, asked.take(some), rows, members, real)
                sums.scaled[:, some] = scaled
        if request.keeps_digits:
            # What was taken off was rounded with the sum, and may swamp it. The estimate has room for a few times.
            known = known_magnitudes(xp, sums, request, request.window.magnitudes.usual)
            room = 1.0 if queries.groups is None else xp.maximum(sums.total, 1.0)
            sums.error += xp.maximum(sizes / known / 6 - room, 0) * relative_error(request, request.single)

    def _take_off(self, scaled: Array, queries: Queries, rows: Sample, index: Any, real: Array | None = None) -> Any:
        """Subtract these rows, one or a block of them for each query, and return the size of their values."""
        xp, request, d = rows.xp, self.request, len(self.request.window.bandwidth)
        coincide = queries.own and not self.geometry.domain
        if coincide:
            factors = [[1.0] + [0.0] * request.order] * d
        else:
            x = rows.coordinates[index]
            factors = [self._moments(xp, queries.coordinates, x, k) for k in range(d)]
        multiples = 1.0 if real is None else real
        if compared := comparisons(rows, queries, request.window):
            multiples = multiples * xp.exp(log_affinities(xp, compared, index, slice(None)))

        def added(pairs: Array) -> Array:
            return pairs if real is None else xp.ones(len(pairs)) @ pairs

        amounts = {term.value: rows.amounts(term.value, index) for term in request.terms}
        weights = functools.cache(
            lambda axes: math.prod((f[axes.count(k)] for k, f in enumerate(factors)), start=multiples)
        )
        for total, term in zip(scaled, request.terms, strict=True):
            if not (coincide and term.axes):
                total -= added(weights(term.axes) * amounts[term.value])
        if not request.keeps_digits:
            return 0.0
        return added(weights(()) * functools.reduce(xp.maximum, (abs(amounts[c]) for c in amounts if c)))

    def _moments(self, xp: Any, q: Array, x: Array, k: int) -> list[Array]:
        """Return, for each power, the sum of ``u^power G(u)`` along axis k over the images of the rows x."""
        h = float(self.request.window.bandwidth[k])
        images = [(1.0, (x - q) @ xp.asarray(self.change.matrix[:, k]) if self.change else x[..., k] - q[:, k])]
        if (domain := self.geometry.domain) and k in domain.columns:
            maps = zip(*domain.images(k, self.reach * h), strict=True)
            images += [(sign, x[..., k] - (float(sign) * q[:, k] + float(offset))) for sign, offset in maps]
        moments: list[Array] = []
        for sign, offsets in images:
            u = xp.clip(offsets * (float(sign) / h), -37, 37)
            powers = [xp.exp(-0.5 * u * u)]
            for _ in range(self.request.order):
                powers.append(powers[-1] * u)
            moments = [a + b for a, b in zip(moments, powers, strict=True)] if moments else powers
        return moments


def _members(rows: Sample, groups: int) -> Members:
    return rows.keep("members", lambda: Members.by(rows.xp, rows.groups, groups))
