"""What one part of the rows adds to a sum, by meeting its pairs: in tiles, as intervals on a line, or densely."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpukde.backends.values import Array, Queries, Request, Sums, comparisons
from gpukde.geometry import Geometry
from gpukde.rows import Sample
from gpukde.sums.paths import dense, intervals
from gpukde.sums.paths.images import ByImages
from gpukde.sums.paths.magnitudes import Gauged, as_part
from gpukde.sums.paths.whitened import whitened_sums

WINDOWS_PER_PASS = 4
CAREFUL_SLOWDOWN = 20
# Each part may err by rtol of its own sum, and of its share of a floor. The floor's errors get a sixteenth.
FLOOR_SHARE = 1 / 16

Pass = Callable[[Sample, Queries, Sequence[Request]], Sequence[Sums]]

log = logging.getLogger("gpukde.sums")


@dataclass(frozen=True, eq=False)
class Pairs:
    """Tasks over the parts of ``count`` rows. ``open_plan`` makes the `Plan` that sums a part at queries' images."""

    geometry: Geometry
    count: int
    open_plan: Callable[[Sample], Any]

    def share_a_pass(self, requests: Sequence[Request]) -> bool:
        """One pass skips only what the widest window can. A step's edge must be decided at its own bandwidth."""
        narrowest, widest = requests[0].window, requests[-1].window
        if self.geometry.distances:
            return True
        if (
            len(requests) > WINDOWS_PER_PASS
            or requests[0].order
            or narrowest.bandwidth.ndim + widest.bandwidth.ndim > 2
        ):
            return False
        stretch, d = widest.stretch_from(narrowest), len(widest.bandwidth)
        return stretch is not None and not widest.profile.has_step and (d > 5 or stretch**d <= 4)

    def fast(self, part: Sample, queries: Queries, requests: Sequence[Request]) -> tuple[Sums, ...]:
        """Return the sums for requests that share a pass, with error estimates unless they are within the tolerance."""
        found = self._sums(part, queries, requests, _fast)
        return tuple(found if len(part) == self.count else map(as_part, [part.xp] * len(found), found, requests))

    def careful(self, part: Sample, queries: Queries, request: Request, so_far: Sums | None = None) -> Sums:
        """Return the sums within the tolerance. What is known of the total lets the part pass over more points."""
        queries = queries if so_far is None else queries.at_least(part.xp, so_far.log_total(part.xp))
        return self._sums(part, queries, [request], _careful)[0]

    @staticmethod
    def merged(first: Sequence[Sums], second: Sequence[Sums]) -> tuple[Sums, ...]:
        return tuple(map(Sums.plus, first, second))

    def _sums(self, part: Sample, queries: Queries, requests: Sequence[Request], run: Pass) -> Sequence[Sums]:
        xp, geometry = part.xp, self.geometry
        if not (len(part) and len(queries)):
            return [Sums.zeros(xp, len(request.terms), len(queries)) for request in requests]
        if queries.log_floor is not None:
            share = 1 if len(part) == self.count else FLOOR_SHARE * len(part) / self.count
            queries = replace(queries, log_floor=xp.full(len(queries), math.log(share)) + queries.log_floor)

        def evaluate(at: Queries) -> Sequence[Sums]:
            if geometry.distances:
                return dense.sums(part, geometry.distances, at, requests)
            if geometry.domain:
                return ByImages(self.open_plan, part, geometry.domain).sums(at, requests)
            if requests[0].window.bandwidth.ndim == 2:
                return [whitened_sums(part, at, requests[0], lambda rows, moved, one: run(rows, moved, [one])[0])]
            return run(part, at, requests)

        if queries.exclude is None or part.numbers is None:
            return evaluate(replace(queries, own=queries.own and part.numbers is None))
        return leaving_out(xp, part.numbers, queries, evaluate)


def has_fast_pass(queries: Queries, request: Request) -> bool:
    """A compact window with a radius of its own holds few rows, which the careful pass finds as fast."""
    return queries.origins is None and (
        queries.radii is None or (request.single and not request.window.profile.compact)
    )


def leaving_out(
    xp: Any, numbers: Array, queries: Queries, evaluate: Callable[[Queries], Sequence[Sums]]
) -> Sequence[Sums]:
    """Evaluate, on the rows with these increasing ``numbers``, queries that count excluded rows in the whole table."""
    m, places = len(queries), xp.minimum(xp.searchsorted(numbers, queries.exclude), len(numbers) - 1)
    here = numbers[places] == queries.exclude
    inside, outside = xp.flatnonzero(here), xp.flatnonzero(~here)
    if not len(inside):
        return evaluate(replace(queries, exclude=None))
    first = evaluate(replace(queries, exclude=places).take(inside))
    if not len(outside):
        return first
    joined = []
    for own, others in zip(first, evaluate(replace(queries, exclude=None).take(outside)), strict=True):
        error = None if own.error is None and others.error is None else xp.empty(m)
        joined.append(sums := Sums(xp.empty(m), xp.empty((len(own.scaled), m)), error))
        sums.put(inside, own)
        sums.put(outside, others)
    return joined


def _fast(sample: Sample, queries: Queries, requests: Sequence[Request]) -> Sequence[Sums]:
    costs, n, m, widest = sample.backend.costs, len(sample), len(queries), requests[-1]
    if not has_fast_pass(queries, widest):
        return _careful(sample, queries, requests)
    cheap = n * m * costs.pair < (n + m) * costs.ordered_point / 2 + 2 * costs.call
    if not (cheap or comparisons(sample, queries, widest.window)) and all(
        intervals.applies(sample.points, request) for request in requests
    ):
        log.debug("intervals")
        return [intervals.interval_sums(intervals.Line.of(sample), queries, request) for request in requests]
    log.debug("tiles")
    stretches = [request.window.stretch_from(widest.window) or 1.0 for request in requests]

    def tiled(rows: Sample, at: Queries, request: Request, stretches: Sequence[float] = (1.0,)) -> list[Sums]:
        # Other windows cost more for each pair, or skip more, so ordering pays sooner.
        tree = rows.tree(request.window.bandwidth, len(at) * (1 if request.window.is_normal else 5))
        return rows.backend.tile_sums(tree, at, request, stretches)

    if widest.keeps_digits:
        return [Gauged.of(sample).sums(lambda *asked: tiled(*asked)[0], queries, request) for request in requests]
    return tiled(sample, queries, widest, stretches)


def _careful(sample: Sample, queries: Queries, requests: Sequence[Request]) -> Sequence[Sums]:
    def is_large(at: Queries) -> bool:
        return len(sample) * len(at) > sample.backend.costs.direct_pairs

    def searched(rows: Sample, at: Queries, request: Request) -> Sums:
        tree = rows.tree(request.window.bandwidth, len(at) * CAREFUL_SLOWDOWN * is_large(at))
        return rows.backend.exact_sums(tree, at, request)

    return [
        Gauged.of(sample).sums(searched, queries, request)
        if request.keeps_digits and is_large(queries)
        else searched(sample, queries, request)
        for request in requests
    ]
