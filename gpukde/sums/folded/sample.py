"""`Folded`: a sample under bounds and periods."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpukde.backends.values import TOTAL, Array, Queries, Request, Sums, Term
from gpukde.bandwidth import Window
from gpukde.domain import Domain
from gpukde.sums.cloud import Cloud
from gpukde.sums.folded.by_images import ByImages
from gpukde.sums.folded.by_lattice import ByLattice
from gpukde.sums.sample import Sample, plain_terms
from gpukde.sums.summable import Summable

CUTS = 64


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
        self._by_images = ByImages(self.inner, domain)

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

    def total_of(self, task: Callable[[Sample], Array]) -> Array:
        return task(self.inner)

    def sums(self, queries: Queries, window: Window, rtol: float, terms: Sequence[Term] = TOTAL) -> Sums:
        [(_, sums)] = self.scan(queries, [window], rtol, terms)
        return sums

    def scan(
        self, queries: Queries, windows: Sequence[Window], rtol: float, terms: Sequence[Term] = TOTAL
    ) -> Iterator[tuple[int, Sums]]:
        if not len(queries):
            yield from self.inner.scan(queries, windows, rtol, terms)
            return
        cloud, beyond, lattice = self.inner.cloud, None, None
        if queries.coordinates is not self.points.coordinates:
            cloud = Cloud(self.backend, queries.coordinates)
            inside, beyond = self._inside(queries.coordinates, (cloud.low, cloud.high))
            if inside is not queries.coordinates:
                origins = None if queries.origins is None else queries.origins + (inside - queries.coordinates)
                queries, cloud = replace(queries, coordinates=inside, origins=origins), Cloud(self.backend, inside)
        if len(windows) == 1 and queries.exclude is None and queries.origins is None:
            request = Request(windows[0], plain_terms(windows[0], terms), rtol)
            lattice = ByLattice.planned(self._by_images, request, len(queries), lambda plans: plans.at_points(cloud))
        found = [(0, lattice.sums(queries))] if lattice else self._by_images.scan(queries, windows, rtol, terms)
        for index, sums in found:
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
        if len(axes) == 1:
            return super().grid_sums(axes, window, rtol, terms, log_floor)
        domain, request = self.domain, Request(window, plain_terms(window, terms), rtol)
        inside = [domain.fold(np, axis, k) if k in domain.columns else axis for k, axis in enumerate(axes)]
        m = math.prod(map(len, axes))
        lattice = ByLattice.planned(self._by_images, request, m, lambda plans: plans.on_grid(inside))
        sums = (
            lattice.grid_sums(inside, log_floor) if lattice else self._by_images.grid_sums(inside, request, log_floor)
        )
        for k, axis in enumerate(axes):
            if not domain.periodic[k] and (axis[0] < domain.low[k] or axis[-1] > domain.high[k]):
                within = self.xp.asarray((axis >= domain.low[k]) & (axis <= domain.high[k]))
                later = math.prod(map(len, axes[k + 1 :]))
                sums.scaled = (sums.scaled.reshape(-1, len(axis), later) * within[:, None]).reshape(len(terms), -1)
        return sums

    def pair_totals(self, window: Window, rtol: float, terms: Sequence[Term] = TOTAL) -> np.ndarray:
        request = Request(window, tuple(terms), rtol)
        lattice = ByLattice.planned(self._by_images, request, len(self), lambda plans: plans.over_pairs())
        return lattice.pair_totals() if lattice else self._by_images.pair_totals(request)

    def own_total(self, window: Window, rtol: float) -> float:
        """Return the part of `pair_totals` that pairs each row with itself or with one of its own images."""
        return self._by_images.own_total(window, rtol)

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
