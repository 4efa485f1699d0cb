"""`Folded`: sums over a sample and all its images under bounds and periods.

The kernels are symmetric, so a query's sum over the images of the points is the sum of its own images over the
points. One sample, and one spread, then serve all images, and each query takes only those that matter to it.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpukde.backends.values import TOTAL, Array, Queries, Request, Sums, Term
from gpukde.bandwidth import Window
from gpukde.domain import Domain
from gpukde.sums.images import Images, Mirrors
from gpukde.sums.sample import Sample
from gpukde.sums.summable import Summable

CUTS = 64
MOST_REACH = 1e4
# The first guess at a grid's reach serves nodes whose sums are at least this share of the total weight.
USUAL_SHARE = 1e-7


class Folded(Summable):
    """The rows of ``sample`` in ``domain``. Sums are zero beyond a bound. A row is left out with all its images.

    ``widest`` is the Gaussian bandwidth past which each column is all but flat: infinite for an open one.
    """

    def __init__(self, sample: Sample, domain: Domain) -> None:
        self.backend, self.xp, self.domain = sample.backend, sample.xp, domain
        points = sample.points
        coordinates, _ = self._inside(points.coordinates, (points.low, points.high))
        self.inner = sample
        if coordinates is not points.coordinates:
            self.inner = Sample(self.backend, coordinates, points.weights, points.values)
        self.points, self.widest = self.inner.points, domain.repeats / 2

    def __reduce__(self) -> tuple[Any, ...]:
        return Folded, (self.inner, self.domain)

    @functools.cached_property
    def plain(self) -> Sample:
        """The rows, with each period cut where that leaves its column the least variance."""
        xp, points, domain = self.xp, self.points, self.domain
        if not domain.periodic.any():
            return self.inner
        coordinates = points.coordinates.copy()
        for k in np.flatnonzero(domain.periodic).tolist():
            low, period, x = float(domain.low[k]), float(domain.spans[k]), coordinates[:, k]
            bins = xp.minimum((x - low) * (CUTS / period), CUTS - 1).astype(np.int64)
            shares = self.backend.to_host(xp.bincount(bins, points.weights, CUTS)) / points.total_weight
            places = (np.arange(CUTS) - np.arange(CUTS)[:, None]) % CUTS
            cut = int(np.argmin(np.round(places**2 @ shares - (places @ shares) ** 2, 9)))
            x += period * (bins < cut)
        plain = Sample(self.backend, coordinates, points.weights, points.values)
        self.backend.synchronize()
        return plain

    @property
    def effective_size(self) -> float:
        return self.inner.effective_size

    def like(self, sample: Sample) -> "Folded":
        return Folded(sample, self.domain)

    def sums(self, queries: Queries, window: Window, rtol: float, terms: Sequence[Term] = TOTAL) -> Sums:
        [(_, sums)] = self.scan(queries, [window], rtol, terms)
        return sums

    def scan(
        self, queries: Queries, windows: Sequence[Window], rtol: float, terms: Sequence[Term] = TOTAL
    ) -> Iterator[tuple[int, Sums]]:
        beyond = None
        if len(queries) and queries.coordinates is not self.points.coordinates:
            inside, beyond = self._inside(queries.coordinates, self.backend.extent(queries.coordinates))
            queries = _moved(queries, inside)
        for index, sums in self.inner.scan(queries, windows, rtol, terms):
            if len(queries):
                request, known = Request(windows[index], tuple(terms), rtol), sums.log_total(self.xp)
                if queries.log_floor is not None:
                    known = self.xp.fmax(known, queries.log_floor)
                for rows, more in self._at_images(queries, request, known):
                    sums = self._added(sums, rows, more)
            if beyond is not None:
                sums.scaled *= ~beyond
            yield index, sums

    def grid_sums(
        self,
        axes: Sequence[np.ndarray],
        window: Window,
        rtol: float,
        terms: Sequence[Term] = TOTAL,
        log_floor: float | None = None,
    ) -> Sums:
        """The images of a grid's nodes extend its axes. They are extended again if its least sum asks for more."""
        request = Request(window, tuple(terms), rtol)
        floor = -math.inf if log_floor is None else log_floor
        first = self._extended(axes, request, max(math.log(USUAL_SHARE * self.total_weight), floor))
        sums = self._over_axes(first, request, log_floor)
        if not window.profile.compact:
            second = self._extended(axes, request, max(float(sums.log_total(self.xp).min()), floor))
            if any(wider.count > axis.count for axis, wider in zip(first, second, strict=True)):
                sums = self._over_axes(second, request, log_floor)
        for k, axis in enumerate(axes):
            if not self.domain.periodic[k] and (axis[0] < self.domain.low[k] or axis[-1] > self.domain.high[k]):
                within = (axis >= self.domain.low[k]) & (axis <= self.domain.high[k])
                sums.scaled *= self.xp.asarray(within.reshape(-1, *[1] * (len(axes) - 1 - k)))
        return Sums(sums.log_scale.ravel(), sums.scaled.reshape(len(terms), -1))

    def pair_totals(self, window: Window, rtol: float, terms: Sequence[Term] = TOTAL) -> np.ndarray:
        xp, totals = self.xp, self.inner.pair_totals(window, rtol, terms)
        known = xp.full(len(self), math.log(totals[0] / self.total_weight))
        for rows, more in self._at_images(self.own_queries(False), Request(window, tuple(terms), rtol), known):
            totals = totals + self.backend.to_host(
                more.scaled @ (xp.exp(more.log_scale) * self.points.amounts(0, rows))
            )
        return totals

    def own_total(self, window: Window, rtol: float) -> float:
        """Return the part of `pair_totals` that pairs each row with itself or with one of its own images."""
        xp, points, request = self.xp, self.points, Request(window, TOTAL, rtol)
        origin = Sample(self.backend, xp.zeros((1, len(points.low))))
        total = self.total_weight**2 / self.effective_size
        reach = self._squared_reach(xp, request, xp.full(len(self), math.log(self.total_weight)))
        for images in self._mirrors(request, reach).of(points.coordinates, reach):
            offsets = images.coordinates - points.coordinates.take(images.rows, axis=0)
            own = origin.sums(Queries(offsets, log_floor=xp.zeros(len(offsets))), window, rtol)
            total += float((own.total * xp.exp(own.log_scale) * points.amounts(0, images.rows) ** 2).sum())
        return total

    def _inside(self, coordinates: Array, extent: tuple[np.ndarray, np.ndarray]) -> tuple[Array, Array | None]:
        """Return the coordinates brought into the domain, and which of them lay beyond a bound, if any did."""
        domain, beyond = self.domain, None
        strays = np.flatnonzero((extent[0] < domain.low) | (extent[1] > domain.high)).tolist()
        inside = coordinates.copy() if strays else coordinates
        for k in strays:
            inside[:, k] = domain.fold(self.xp, coordinates[:, k], k)
            if not domain.periodic[k]:
                outside = (coordinates[:, k] < float(domain.low[k])) | (coordinates[:, k] > float(domain.high[k]))
                beyond = outside if beyond is None else beyond | outside
        return inside, beyond

    def _log_share(self, window: Window) -> float:
        """Return the log of the share of the tolerance for one image: a sixteenth, over those that can be close."""
        copies = 2 + 2 * window.bandwidth / self.domain.spans
        return -math.log(16) - float(np.log(copies[self.domain.columns]).sum())

    def _squared_reach(self, xp: Any, request: Request, log_known: Array) -> Array:
        """Return the squared distance past which all the rows together are negligible beside a known sum."""
        if request.window.profile.compact:
            return xp.full(len(log_known), 1 + 1e-9)
        log_allowed = math.log(8 * request.skip_share / self.total_weight) + self._log_share(request.window)
        return -2 * (log_known + log_allowed)

    def _mirrors(self, request: Request, squared_reach: Array) -> Mirrors:
        window, points = request.window, self.points
        # A row's image is also negligible beside that row's nearest image, at most a span away, however small the sum.
        beside_nearest = self._squared_reach(np, request, np.log([self.total_weight]))[0]
        if not window.profile.compact:
            beside_nearest += np.minimum(self.domain.spans / window.bandwidth, 1e150) ** 2
        reach = np.sqrt(np.broadcast_to(beside_nearest, len(points.low)))
        if window.p > 2 and not window.profile.compact:
            # Under these norms a long way along one column hides the way along the others.
            farthest = math.sqrt(max(float(squared_reach.max()), 0.0))
            reach = np.minimum(farthest, MOST_REACH * self.domain.spans / window.bandwidth)
        return Mirrors(self.xp, self.domain, window, points.low, points.high, reach)

    def _at_images(self, queries: Queries, request: Request, log_known: Array) -> Iterator[tuple[Array, Sums]]:
        """Yield batches of query numbers, and the sums at those of their images that matter beside ``log_known``."""
        reach = self._squared_reach(self.xp, request, log_known)
        signed = any(_odd_axes(term, k) for term in request.terms for k in self._mirrored)
        for images in self._mirrors(request, reach).of(queries.coordinates, reach, signed):
            floor = log_known.take(images.rows) + self._log_share(request.window)
            sums = self.inner.sums(_imaged(queries, images, floor), request.window, request.rtol, request.terms)
            for row, term in zip(sums.scaled, request.terms, strict=True):
                for k in self._mirrored:
                    if images.signs is not None and _odd_axes(term, k):
                        row *= images.signs[:, k]
            yield images.rows, sums

    @property
    def _mirrored(self) -> list[int]:
        return [k for k in self.domain.columns if not self.domain.periodic[k]]

    def _added(self, sums: Sums, rows: Array, more: Sums) -> Sums:
        """Return ``sums`` with ``more`` added at ``rows``, which may repeat."""
        xp = self.xp
        own, others = (xp.where(part.total != 0, part.log_scale, -1e308) for part in (sums, more))
        top = own.copy()
        xp.maximum.at(top, rows, others)
        scaled, factors = sums.scaled * xp.exp(own - top), xp.exp(others - top.take(rows))
        for total, addends in zip(scaled, more.scaled, strict=True):
            xp.add.at(total, rows, addends * factors)
        return Sums(xp.where(top > -1e308, top, 0.0), scaled)

    def _extended(self, axes: Sequence[np.ndarray], request: Request, log_least: float) -> list["_Axis"]:
        reach = self._squared_reach(np, request, np.array([log_least]))
        mirrors = self._mirrors(request, reach)
        return [_Axis(axis, k, self.domain, mirrors, reach[0]) for k, axis in enumerate(axes)]

    def _over_axes(self, axes: Sequence["_Axis"], request: Request, log_floor: float | None) -> Sums:
        """Return the sums on the extended axes, folded back, in the grid's shape."""
        floor = None if log_floor is None else log_floor + self._log_share(request.window)
        flat = self.inner.grid_sums([axis.nodes for axis in axes], request.window, request.rtol, request.terms, floor)
        shape = [len(axis.nodes) for axis in axes]
        sums = Sums(flat.log_scale.reshape(shape), flat.scaled.reshape(-1, *shape))
        for axis in axes:
            sums = axis.fold(self.xp, sums, request.terms)
        return sums


class _Axis:
    """A grid's k-th axis as ``nodes``, which hold its own nodes, brought into the domain, and their near images."""

    def __init__(self, axis: np.ndarray, k: int, domain: Domain, mirrors: Mirrors, squared_reach: float) -> None:
        self.k, self.plain = k, k not in mirrors.maps
        self.own = axis if self.plain else domain.fold(np, axis, k)
        self.images = []
        for sign, offset in zip(*mirrors.maps.get(k, ((), ())), strict=True):
            moved = sign * self.own + offset
            if len(near := np.flatnonzero(mirrors.gaps(np, moved, k) <= squared_reach)):
                self.images.append((sign, near, moved[near]))
        self.count = sum(len(near) for _, near, _ in self.images)
        self.nodes = np.unique(np.concatenate([self.own, *(moved for _, _, moved in self.images)]))

    def fold(self, xp: Any, sums: Sums, terms: Sequence[Term]) -> Sums:
        if self.plain:
            return sums

        def at(source: Sums, positions: np.ndarray) -> Sums:
            index = xp.asarray(positions)
            return Sums(source.log_scale.take(index, axis=self.k), source.scaled.take(index, axis=self.k + 1))

        folded = at(sums, np.searchsorted(self.nodes, self.own))
        for sign, near, moved in self.images:
            more = at(sums, np.searchsorted(self.nodes, moved))
            for row, term in zip(more.scaled, terms, strict=True):
                if sign < 0 and _odd_axes(term, self.k):
                    row *= -1
            both, index = at(folded, near).plus(more, xp), (*[slice(None)] * self.k, xp.asarray(near))
            folded.log_scale[index], folded.scaled[:, *index] = both.log_scale, both.scaled
        return folded


def _odd_axes(term: Term, k: int) -> bool:
    """Whether the term changes sign in a mirror across column k."""
    return (term.axes.count(k) + (term.slope == k)) % 2 == 1


def _moved(queries: Queries, coordinates: Array) -> Queries:
    """Return the queries shifted to other coordinates. Their origins go with them."""
    origins = None if queries.origins is None else queries.origins + (coordinates - queries.coordinates)
    return replace(queries, coordinates=coordinates, origins=origins)


def _imaged(queries: Queries, images: Images, log_floor: Array) -> Queries:
    exclude = None if queries.exclude is None else queries.exclude.take(images.rows)
    origins = None
    if queries.origins is not None:
        offsets = (queries.origins - queries.coordinates).take(images.rows, axis=0)
        origins = images.coordinates + (offsets if images.signs is None else offsets * images.signs)
    return Queries(images.coordinates, exclude, None, origins, log_floor)
