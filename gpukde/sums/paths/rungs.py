"""Sums over rows with widths of their own. Each rung of their ladder is a plain sum, and all settle as one."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gpukde.backends.values import Array, Queries, Request, Sums
from gpukde.rows import Sample
from gpukde.rows.members import Members
from gpukde.sums.nodes import Nodes, Targets
from gpukde.sums.paths.pairs import FLOOR_SHARE, Pairs, leaving_out
from gpukde.sums.paths.product import by_product

Rung = tuple[float, Sample, Array | None]
"""A multiple of the bandwidth, the rows that have it, and their numbers, or None for all."""


def rungs_of(rows: Sample) -> list[Rung]:
    """Return the rungs from the widest down."""

    def make() -> list[Rung]:
        widths, labels = rows.xp.unique(rows.widths, return_inverse=True)
        plain, members = rows.replaced(widths=None, numbers=None), Members.by(rows.xp, labels).each()
        return [
            (width, plain.take(index := rows.xp.sort(some)), index)
            for width, some in zip(widths.tolist(), members, strict=True)
        ][::-1]

    return [(1.0, rows, None)] if rows.widths is None else rows.keep("rungs", make)


def fast(plan: Any, targets: Targets, request: Request) -> Sums:
    """Return a fast pass. A rung that hardly counts at a target may be far from its own tolerance there."""
    parts = (_of_rung(plan, rung, targets, request, _fast, None) for rung in rungs_of(plan.sample))
    return functools.reduce(Sums.plus, parts)


def careful(plan: Any, queries: Queries, request: Request) -> Sums:
    rungs, sums = rungs_of(plan.sample), Sums.zeros(plan.xp, len(request.terms), len(queries))
    for rung in rungs:
        known = queries.at_least(plan.xp, sums.log_total(plan.xp)).log_floor + math.log(FLOOR_SHARE / len(rungs))  # type: ignore[operator]
        sums = sums.plus(_of_rung(plan, rung, queries, request, lambda part, *asked: part.careful(*asked), known))
    return sums


def _fast(plan: Any, targets: Targets, request: Request) -> Sums:
    if not isinstance(targets, Nodes):
        return (
            plan.lattice.at_points(targets, request)
            or plan.rows.reduce(Pairs.merged, plan.pairs.fast, targets, (request,))[0]
        )
    if not (sums := plan.lattice.on_grid(targets, request) or by_product(plan, targets, request)):
        sums = Sums.unknown(plan.xp, len(request.terms), len(targets))
        for index, queries in targets.batches():
            sums.put(index, _fast(plan, replace(queries, log_floor=None), request))
    return sums


def _of_rung(
    plan: Any, rung: Rung, targets: Any, request: Request, run: Callable[..., Sums], known: Array | None
) -> Sums:
    xp, (width, rows, numbers) = plan.xp, rung
    part, own = replace(plan, rows=rows, scored=None), replace(request, window=request.window.scaled(width))
    log_height = request.window.log_volume - own.window.log_volume
    if isinstance(targets, Nodes):
        sums = run(part, targets, own)
    else:
        queries = replace(targets, own=False, log_floor=None if known is None else known - log_height)
        if targets.exclude is None or targets.groups is not None:
            sums = run(part, replace(queries, exclude=None), own)
        else:
            [sums] = leaving_out(xp, numbers, queries, lambda some: [run(part, some, own)])
    for total, term in zip(sums.scaled, request.terms, strict=True):
        if order := len(term.axes) + (term.slope is not None):
            # A slope is per the rung's own width.
            total /= width**order
    return Sums(sums.log_scale + log_height, sums.scaled, sums.error)
