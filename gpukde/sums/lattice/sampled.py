"""A sample's sums by its lattice, which takes the dense part of the points. Tiles take the rest."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from gpukde.backends.values import Array, Queries, Request, Sums
from gpukde.sums.lattice import run
from gpukde.sums.lattice.plan import Plan, Planner, Spread
from gpukde.sums.magnitudes import as_part
from gpukde.sums.nodes import Nodes

if TYPE_CHECKING:
    from gpukde.sums.sample import Sample

log = logging.getLogger("gpukde.sums")


def planner(sample: "Sample", request: Request) -> Planner:
    last = sample.last_spread
    return Planner(sample.cloud, sample.total_weight, last[0] if last else None, request)


def spread_for(sample: "Sample", plan: Plan, request: Request) -> tuple[Spread, "Sample | None"]:
    """Return the plan's spread and the rest of the points, which lie outside it. The sample keeps both."""
    last, source = sample.last_spread, plan.source
    if last is not None and last[0] is source:
        return last
    if not isinstance(source, Spread):
        log.debug("spread")
        source = run.spread(sample.backend, sample.points, request, plan.design, source)
    last = source, None if source.outside is None else sample.take(source.outside)
    sample.backend.synchronize()
    sample.last_spread = last
    return last


def at_points(sample: "Sample", plan: Plan, queries: Queries, request: Request) -> Sums:
    log.debug("lattice")
    assert plan.target is not None
    xp, target, coordinates = sample.xp, plan.target.frame, queries.coordinates
    source, rest = spread_for(sample, plan, request)
    reach = run.reach(source, request, target)
    sums = run.at_points(sample.backend, sample.points, source, target, coordinates, request, reach)
    outside = None if plan.target.covers else target.outside(coordinates, xp)
    if rest is not None:
        near = may_reach(rest, source, coordinates, reach * request.window.bandwidth)
        near = xp.flatnonzero(near if outside is None else near & ~outside)
        add_rest(rest, sums, near, coordinates[near], request)
    if queries.exclude is not None:
        run.leave_out(sample.backend, sample.points, queries, request, sums)
    if outside is not None and len(outside := xp.flatnonzero(outside)):
        sums.put(outside, sample.tile_sums(queries.take(outside), request)[0])
    return sums


def on_grid(sample: "Sample", plan: Plan, axes: Sequence[np.ndarray], request: Request) -> Sums:
    log.debug("lattice")
    source, rest = spread_for(sample, plan, request)
    reach = run.reach(source, request)
    sums = run.on_grid(sample.backend, sample.points, source, axes, request, reach)
    if rest is not None:
        for numbers, coordinates in Nodes(sample.xp, axes).batches(None):
            near = sample.xp.flatnonzero(may_reach(rest, source, coordinates, reach * request.window.bandwidth))
            add_rest(rest, sums, numbers[near], coordinates[near], request)
    return sums


def over_pairs(sample: "Sample", plan: Plan, request: Request) -> np.ndarray:
    log.debug("lattice")
    source, rest = spread_for(sample, plan, request)
    totals, asked = run.over_pairs(sample.backend, source, request), (request.window, request.rtol, request.terms)
    return totals if rest is None else totals + 2 * sample.totals_at(rest, *asked) - rest.totals_at(rest, *asked)


def may_reach(rest: "Sample", source: Spread, coordinates: Array, reach: np.ndarray) -> Array:
    """Return which coordinates may lie within reach of the points outside the spread."""
    near = source.frame.outside(coordinates, rest.xp, reach)
    for k, (low, high) in enumerate(zip(rest.points.low - reach, rest.points.high + reach, strict=True)):
        near &= (coordinates[:, k] > low) & (coordinates[:, k] < high)
    return near


def add_rest(rest: "Sample", sums: Sums, index: Array, coordinates: Array, request: Request) -> None:
    """Add the points outside the spread to the sums at ``index``, whose coordinates are given."""
    if len(index):
        known = sums.take(index)
        [more] = rest.tile_sums(Queries(coordinates, log_floor=known.log_total(rest.xp)), request)
        sums.put(index, known.plus(as_part(rest.xp, more, request), rest.xp))
