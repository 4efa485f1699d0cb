"""Sums under a nominal factor that no linear path takes: one of many levels, or any beside a compact kernel on a line.

Its weight is ``λ + (1 − λ) [same level]``. So a sum is λ times the pooled one, which that path serves, and 1 − λ times
that over the few rows of the query's own level.
"""

import logging
import math
from dataclasses import replace
from typing import Any

from gpukde.backends.values import Queries, Request, Sums
from gpukde.factors import MOST_PACKED
from gpukde.progress import progress
from gpukde.rows.members import Members
from gpukde.sums.paths import intervals
from gpukde.sums.paths.lattice.pricing import Pricing
from gpukde.sums.paths.lattice.run import Layers
from gpukde.sums.paths.pairs import FLOOR_SHARE

# One level's sums take about as long as this many of a backend's calls.
CALLS_A_LEVEL = 2

log = logging.getLogger("gpukde.sums")


def by_levels(plan: Any, queries: Queries, request: Request) -> Sums | None:
    """Return sums within the tolerance, or None if tiles cost less. An excluded row has its query's level."""
    window, xp, costs = request.window, plan.xp, plan.backend.costs
    if not (window.mixing and plan.rows.resident):
        return None
    on_line = queries.groups is None and intervals.applies(plan.sample.points, request)
    fewest = 0 if on_line else MOST_PACKED if plan.lattice.applies(request, len(queries)) else math.inf
    sizes = [
        each.size * (each.size > fewest and each.table is None and not each.is_pooled) for each in window.affinities
    ]
    if not any(sizes):
        return None
    key, mixing, rows = sizes.index(size := max(sizes)), window.mixing, plan.sample
    assert mixing and queries.keys is not None
    [factor], widths = mixing.factors.packs[key], replace(request, window=replace(window, bandwidth=window.box))
    tiles = Pricing(rows, None, widths, Layers.of(request, 0)).by_tiles(len(queries))
    if 2 * size * CALLS_A_LEVEL * costs.call > tiles:
        return None
    log.debug("levels")
    smoothing = mixing.smoothing[factor]
    pooled = replace(
        window, mixing=replace(mixing, smoothing=(*mixing.smoothing[:factor], 1.0, *mixing.smoothing[factor + 1 :]))
    )
    # The affinity's λ may be a square or a convolution of the factor's.
    log_share, sums = window.affinities[key].other, Sums.zeros(xp, len(request.terms), len(queries))
    if smoothing:
        sums = plan.sums(queries, pooled, request.rtol, request.terms)
        sums.log_scale = sums.log_scale + log_share
    known = queries.at_least(xp, sums.log_total(xp) + math.log(FLOOR_SHARE)).log_floor
    members = rows.keep(f"levels {key}", lambda: Members.by(xp, rows.keys[:, key], size))
    asking, own = Members.by(xp, queries.keys[:, key], size), Sums.zeros(xp, len(request.terms), len(queries))
    places = (
        None
        if queries.exclude is None
        else (xp.argsort(members.order) - members.starts[rows.keys[:, key]])[queries.exclude]
    )
    queries = replace(queries, exclude=places, log_floor=None if request.keeps_digits else known)
    with progress(size) as advance:
        for index, some in zip(members.each(), asking.each(), strict=True):
            if len(index) and len(some):
                own.put(
                    some,
                    plan.over(rows.take(index).replaced(numbers=None)).sums(
                        queries.take(some), pooled, request.rtol, request.terms
                    ),
                )
            advance()
    return sums.plus(Sums(own.log_scale + math.log(-math.expm1(log_share)), own.scaled))
