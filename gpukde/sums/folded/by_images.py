"""Folded sums from plain ones.

The kernels are symmetric, so a query's sum over the images of the points is the sum of its own images over the
points. One sample, and one spread, then serve all images, and each query takes only those that matter to it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpukde.backends.values import TOTAL, Array, Queries, Request, Sums, Term
from gpukde.bandwidth import Window
from gpukde.domain import Domain
from gpukde.sums.folded.distant import MOST_IMAGES, distant_images
from gpukde.sums.folded.images import AxisImages, Images, Mirrors
from gpukde.sums.nodes import Nodes
from gpukde.sums.sample import Sample

# Under a norm with p > 2, a query whose images count from farther than this many bandwidths is distant.
DISTANT = 45.0
# The first guess at a grid's reach serves nodes whose sums are at least this share of the total weight.
USUAL_SHARE = 1e-7


class ByImages:
    """The rows of ``inner``, and all queries and axes, lie in ``domain``. The methods are those of a `Summable`."""

    def __init__(self, inner: Sample, domain: Domain) -> None:
        self.inner, self.domain, self.xp, self.points = inner, domain, inner.xp, inner.points

    def scan(
        self, queries: Queries, windows: Sequence[Window], rtol: float, terms: Sequence[Term]
    ) -> Iterator[tuple[int, Sums]]:
        for index, sums in self.inner.scan(queries, windows, rtol, terms):
            known = sums.log_total(self.xp)
            if queries.log_floor is not None:
                known = self.xp.fmax(known, queries.log_floor)
            request = Request(windows[index], tuple(terms), rtol)
            distant = self._distant(request, known)
            if len(distant):
                # A total that no image can add to.
                known[distant] = math.inf
            for rows, more in self._at_images(queries, request, known):
                sums = self._added(sums, rows, more)
            if len(distant):
                sums.put(distant, self._distant_sums(queries.take(distant), request))
            yield index, sums

    def sums(self, queries: Queries, request: Request) -> Sums:
        [(_, sums)] = self.scan(queries, [request.window], request.rtol, request.terms)
        return sums

    def grid_sums(self, axes: Sequence[np.ndarray], request: Request, log_floor: float | None) -> Sums:
        """The images of a grid's nodes extend its axes. They are extended again if its least sum asks for more."""
        floor = -math.inf if log_floor is None else log_floor
        first = self._extended(axes, request, max(math.log(USUAL_SHARE * self.points.total_weight), floor))
        sums = self._over_axes(first, request, log_floor)
        if request.window.profile.compact:
            return sums
        known = self.xp.maximum(sums.log_total(self.xp), floor)
        if len(distant := self._distant(request, known)):
            known[distant] = math.log(self.points.total_weight)
        second = self._extended(axes, request, float(known.min()))
        if any(wider.count > axis.count for axis, wider in zip(first, second, strict=True)):
            sums = self._over_axes(second, request, log_floor)
        return Nodes(self.xp, axes).fill(sums, lambda nodes: self._distant_sums(nodes, request), None, distant)

    def pair_totals(self, request: Request) -> np.ndarray:
        xp, inner = self.xp, self.inner
        totals = inner.pair_totals(request.window, request.rtol, request.terms)
        known = xp.full(len(inner), math.log(totals[0] / inner.total_weight))
        for rows, more in self._at_images(inner.own_queries(leave_out=False), request, known):
            totals += inner.backend.to_host(more.scaled @ (xp.exp(more.log_scale) * self.points.amounts(0, rows)))
        return totals

    def own_total(self, window: Window, rtol: float) -> float:
        xp, points, request = self.xp, self.points, Request(window, TOTAL, rtol)
        origin = Sample(self.inner.backend, xp.zeros((1, len(points.low))))
        total = points.total_weight**2 / self.inner.effective_size
        reach = self._squared_reach(xp, request, xp.full(len(points), math.log(points.total_weight)))
        for images in self.mirrors(request, reach).of(points.coordinates, reach):
            offsets = images.coordinates - points.coordinates.take(images.rows, axis=0)
            own = origin.sums(Queries(offsets, log_floor=xp.zeros(len(offsets))), window, rtol)
            total += float((own.total * xp.exp(own.log_scale) * points.amounts(0, images.rows) ** 2).sum())
        return total

    def _log_share(self, window: Window) -> float:
        """Return the log of the share of the tolerance for one image: a sixteenth, over those that can be close."""
        copies = 2 + 2 * window.bandwidth / self.domain.spans
        return -math.log(16) - float(np.log(copies[self.domain.columns]).sum())

    def _squared_reach(self, xp: Any, request: Request, log_known: Array) -> Array:
        """Return the squared distance past which all the rows together are negligible beside a known sum."""
        if request.window.profile.compact:
            return xp.full(len(log_known), 1 + 1e-9)
        log_allowed = math.log(8 * request.skip_share / self.points.total_weight) + self._log_share(request.window)
        return -2 * (log_known + log_allowed)

    def mirrors(self, request: Request, squared_reach: Array | None = None) -> Mirrors:
        window, points = request.window, self.points
        # A row's image is also negligible beside that row's nearest image, at most a span away, however small the sum.
        beside_nearest = self._squared_reach(np, request, np.log([self.points.total_weight]))[0]
        if not window.profile.compact:
            beside_nearest += np.minimum(self.domain.spans / window.bandwidth, 1e150) ** 2
        reach = np.sqrt(np.broadcast_to(beside_nearest, len(points.low)))
        if window.p > 2 and not window.profile.compact:
            assert squared_reach is not None
            # Under these norms a long way along one column hides the way along the others.
            reach = np.full(len(reach), math.sqrt(max(float(squared_reach.max()), 0.0)))
        return Mirrors(self.xp, self.domain, window, points.low, points.high, reach)

    def _at_images(self, queries: Queries, request: Request, log_known: Array) -> Iterator[tuple[Array, Sums]]:
        """Yield batches of query numbers, and the sums at those of their images that matter beside ``log_known``."""
        reach = self._squared_reach(self.xp, request, log_known)
        signed = any(_is_odd(term, k) for term in request.terms for k in self._mirrored)
        for images in self.mirrors(request, reach).of(queries.coordinates, reach, signed):
            floor = log_known.take(images.rows) + self._log_share(request.window)
            yield images.rows, self._at(queries, images, floor, request)

    def _at(self, queries: Queries, images: Images, log_floor: Array | None, request: Request) -> Sums:
        sums = self.inner.sums(_imaged(queries, images, log_floor), request.window, request.rtol, request.terms)
        for row, term in zip(sums.scaled, request.terms, strict=True):
            for k in self._mirrored:
                if images.signs is not None and _is_odd(term, k):
                    row *= images.signs[:, k]
        return sums

    def _distant(self, request: Request, log_known: Array) -> Array:
        if request.window.p <= 2 or request.window.profile.compact:
            return self.xp.arange(0)
        return self.xp.flatnonzero(self._squared_reach(self.xp, request, log_known) > DISTANT**2)

    def _distant_sums(self, queries: Queries, request: Request) -> Sums:
        """Each row's nearest images tell how far it is. Those that count at that distance then make the sums."""
        xp, m, weights = self.xp, len(queries), self.points.weights

        def within(nearest: Array, reach: Array, floor: Array | None) -> Sums:
            sums = Sums(xp.zeros(m), xp.zeros((len(request.terms), m)))
            for images, logs in distant_images(xp, self.domain, request.window, queries.coordinates, nearest, reach):
                more = self._at(queries, images, None if floor is None else floor[images.rows] - logs, request)
                sums = self._added(sums, images.rows, Sums(more.log_scale + logs, more.scaled))
            return sums

        known = within(xp.zeros(m), xp.zeros(m), None).log_total(xp)
        known = xp.where(known > -math.inf, known, 0.0)
        lightest = 0.0 if weights is None else math.log(float(weights[weights > 0].min()))
        nearest = xp.sqrt(xp.maximum(2 * (lightest - known) - 1, 0)) * (1 - 1e-14)
        reach = xp.sqrt(self._squared_reach(xp, request, known - math.log(MOST_IMAGES))) * (1 + 1e-14)
        return within(nearest, reach, known - math.log(16 * MOST_IMAGES))

    @property
    def _mirrored(self) -> list[int]:
        return [k for k in self.domain.columns if not self.domain.periodic[k]]

    def _added(self, sums: Sums, rows: Array, more: Sums) -> Sums:
        """Return ``sums`` with ``more`` added at ``rows``, which may repeat."""
        xp = self.xp
        own, others = (xp.where(part.total != 0, part.log_scale, -1e308) for part in (sums, more))
        top = own.copy()
        # CuPy's maximum.at rounds to float32. Of the writes to one row some one wins, so a few rounds reach the top.
        while len(higher := xp.flatnonzero(others > top.take(rows))):
            top[rows.take(higher)] = others.take(higher)
        scaled, factors = sums.scaled * xp.exp(own - top), xp.exp(others - top.take(rows))
        for total, addends in zip(scaled, more.scaled, strict=True):
            xp.add.at(total, rows, addends * factors)
        return Sums(xp.where(top > -1e308, top, 0.0), scaled)

    def _extended(self, axes: Sequence[np.ndarray], request: Request, log_least: float) -> list[AxisImages]:
        reach = self._squared_reach(np, request, np.array([log_least]))
        mirrors = self.mirrors(request, reach)
        return [AxisImages(axis, k, mirrors, reach[0]) for k, axis in enumerate(axes)]

    def _over_axes(self, axes: Sequence[AxisImages], request: Request, log_floor: float | None) -> Sums:
        """Return the sums on the extended axes, folded back."""
        floor = None if log_floor is None else log_floor + self._log_share(request.window)
        flat = self.inner.grid_sums([axis.nodes for axis in axes], request.window, request.rtol, request.terms, floor)
        shape = [len(axis.nodes) for axis in axes]
        sums = Sums(flat.log_scale.reshape(shape), flat.scaled.reshape(-1, *shape))
        for axis in axes:
            sums = _folded(self.xp, sums, axis, request.terms)
        return Sums(sums.log_scale.ravel(), sums.scaled.reshape(len(request.terms), -1))


def _folded(xp: Any, sums: Sums, axis: AxisImages, terms: Sequence[Term]) -> Sums:
    """Add the sums at the images along one axis of a grid, held in its shape, to those at its own nodes."""

    def at(source: Sums, positions: np.ndarray) -> Sums:
        index = xp.asarray(positions)
        return Sums(source.log_scale.take(index, axis=axis.k), source.scaled.take(index, axis=axis.k + 1))

    positions, _ = axis.table
    folded = at(sums, positions[0])
    for places, (sign, near, _) in zip(positions[1:], axis.images, strict=True):
        more = at(sums, places[near])
        for row, term in zip(more.scaled, terms, strict=True):
            if sign < 0 and _is_odd(term, axis.k):
                row *= -1
        both, index = at(folded, near).plus(more, xp), (*[slice(None)] * axis.k, xp.asarray(near))
        folded.log_scale[index], folded.scaled[:, *index] = both.log_scale, both.scaled
    return folded


def _is_odd(term: Term, k: int) -> bool:
    """Whether the term changes sign in a mirror across column k."""
    return (term.axes.count(k) + (term.slope == k)) % 2 == 1


def _imaged(queries: Queries, images: Images, log_floor: Array | None) -> Queries:
    exclude = None if queries.exclude is None else queries.exclude.take(images.rows)
    origins = None
    if queries.origins is not None:
        offsets = (queries.origins - queries.coordinates).take(images.rows, axis=0)
        origins = images.coordinates + (offsets if images.signs is None else offsets * images.signs)
    return Queries(images.coordinates, exclude, None, origins, log_floor)
