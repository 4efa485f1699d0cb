"""Sums under bounds and periods, from sums in open space.

A query's sum is that over all its images. One sample, and one spread, then serve all images, and each query takes only
those that matter to it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from gpukde.backends.values import Array, Queries, Request, Sums, Term
from gpukde.geometry import Domain
from gpukde.geometry.distant import MOST_IMAGES, distant_images
from gpukde.geometry.images import Images, log_image_share, mirrors_for, squared_reach
from gpukde.rows import Sample

# Where columns can hide, a query whose images count from farther than this many bandwidths is distant.
DISTANT = 45.0


class ByImages:
    """The rows of ``sample``, and all queries, lie in ``domain``. ``open_plan`` makes a `Plan` in open space."""

    def __init__(self, open_plan: Callable[[Sample], Any], sample: Sample, domain: Domain) -> None:
        if (given := sample).numbers is not None:
            # Its caller has counted the rows to leave out within this sample.
            sample = given.keep("unnumbered", lambda: given.with_values(given.values))
        self.open_plan, self.plan, self.sample, self.domain, self.xp = (
            open_plan,
            open_plan(sample),
            sample,
            domain,
            sample.xp,
        )

    def sums(self, queries: Queries, requests: Sequence[Request]) -> list[Sums]:
        """Return the sums, within the tolerance, for requests that differ only in their windows."""
        windows, first = [request.window for request in requests], requests[0]
        found = dict(self.plan.scan(queries, windows, first.rtol, first.terms))
        return [self._with_images(found[index], queries, request) for index, request in enumerate(requests)]

    def own_total(self, request: Request) -> float:
        """Return the sum over the pairs of each row with its own images, weighted by both."""
        xp, rows, total = self.xp, self.sample, 0.0
        origin = self.open_plan(Sample(rows.backend, xp.zeros((1, len(rows.low)))))
        for images in self._images(rows.coordinates, request, xp.full(len(rows), math.log(rows.total_weight))):
            offsets = images.coordinates - rows.coordinates.take(images.rows, axis=0)
            own = origin.sums(Queries(offsets, log_floor=0.0), request.window, request.rtol)
            total += float((own.total * xp.exp(own.log_scale) * rows.amounts(0, images.rows) ** 2).sum())
        return total

    def _with_images(self, sums: Sums, queries: Queries, request: Request) -> Sums:
        xp, window, distant = self.xp, request.window, ()
        known = queries.at_least(xp, sums.log_total(xp)).log_floor
        if window.hides_columns and not window.profile.compact:
            # They get a total that no image can add to, and their own search.
            known[distant := xp.flatnonzero(self._reach(request, known) > DISTANT**2)] = math.inf  # type: ignore[index]
        for images in self._images(queries.coordinates, request, known):
            floor = known.take(images.rows) + log_image_share(self.domain, window)  # type: ignore[union-attr]
            sums = _added(xp, sums, images.rows, self._at(queries, images, floor, request))
        if len(distant):
            sums.put(distant, self._distant_sums(queries.take(distant), request))
        return sums

    def _reach(self, request: Request, log_known: Array) -> Array:
        return squared_reach(self.domain, request, self.sample.total_weight, log_known)

    def _images(self, coordinates: Array, request: Request, log_known: Array) -> Iterator[Images]:
        reach = self._reach(request, log_known)
        signed = any(_is_odd(term, k) for term in request.terms for k in self.domain.mirrored)
        return mirrors_for(self.domain, request, self.sample.sketch.extent, reach).of(
            self.xp, coordinates, reach, signed
        )

    def _at(self, queries: Queries, images: Images, log_floor: Array | None, request: Request) -> Sums:
        origins = None
        if queries.origins is not None:
            offsets = (queries.origins - queries.coordinates).take(images.rows, axis=0)
            origins = images.coordinates + (offsets if images.signs is None else offsets * images.signs)
        moved = replace(queries.take(images.rows), coordinates=images.coordinates, origins=origins, log_floor=log_floor)
        sums = self.plan.sums(moved, request.window, request.rtol, request.terms)
        for row, term in zip(sums.scaled, request.terms, strict=True):
            for k in self.domain.mirrored:
                if images.signs is not None and _is_odd(term, k):
                    row *= images.signs[:, k]
        return sums

    def _distant_sums(self, queries: Queries, request: Request) -> Sums:
        """Each row's nearest images tell how far it is. Those that count at that distance then make the sums."""
        xp, m, weights = self.xp, len(queries), self.sample.weights

        def within(nearest: Array, reach: Array, floor: Array | None) -> Sums:
            sums = Sums.zeros(xp, len(request.terms), m)
            for images, logs in distant_images(xp, self.domain, request.window, queries.coordinates, nearest, reach):
                more = self._at(queries, images, None if floor is None else floor[images.rows] - logs, request)
                sums = _added(xp, sums, images.rows, Sums(more.log_scale + logs, more.scaled))
            return sums

        known = within(xp.zeros(m), xp.zeros(m), None).log_total(xp)
        known = xp.where(known > -math.inf, known, 0.0)
        lightest = 0.0 if weights is None else math.log(float(weights[weights > 0].min()))
        nearest = (
            xp.sqrt(xp.maximum(2 * (lightest - known) - 1, 0))
            * (1 - 1e-14)
            * (request.window.bandwidth.ndim == 1 and not request.window.mixing)
        )
        reach = xp.sqrt(xp.maximum(self._reach(request, known - math.log(MOST_IMAGES)), 0)) * (1 + 1e-14)
        return within(nearest, reach, known - math.log(16 * MOST_IMAGES))


def _added(xp: Any, sums: Sums, rows: Array, more: Sums) -> Sums:
    """Return ``sums`` with ``more`` added at ``rows``, which may repeat."""
    own, others = (xp.where(part.total != 0, part.log_scale, -1e308) for part in (sums, more))
    top = own.copy()
    # CuPy's maximum.at rounds to float32. Of the writes to one row some one wins, so a few rounds reach the top.
    while len(higher := xp.flatnonzero(others > top.take(rows))):
        top[rows.take(higher)] = others.take(higher)
    scaled, factors = sums.scaled * xp.exp(own - top), xp.exp(others - top.take(rows))
    for total, addends in zip(scaled, more.scaled, strict=True):
        xp.add.at(total, rows, addends * factors)
    return Sums(xp.where(top > -1e308, top, 0.0), scaled)


def _is_odd(term: Term, k: int) -> bool:
    """Whether the term changes sign in a mirror across column k."""
    return (term.axes.count(k) + (term.slope == k)) % 2 == 1
