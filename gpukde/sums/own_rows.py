"""Sums at the rows themselves: leaving each out, or over all their pairs."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpukde.backends.protocol import Backend
from gpukde.backends.values import TOTAL, Array, Queries, Request, Sums, Term
from gpukde.bandwidth import Window, log_determinant
from gpukde.progress import progress
from gpukde.rows import Pending, Rows, Sample
from gpukde.rows.sample import Gathered, gathered
from gpukde.sums.paths.images import ByImages
from gpukde.sums.paths.lattice.run import Blurred, Lattice
from gpukde.sums.plan import Plan
from gpukde.sums.promises import promise

Score = Callable[[Any, Sums, Sample, Window], Sequence[Array]]
"""From an array namespace, some rows' sums, those rows and the window, to numbers for each row."""


def loo_means(plan: Plan, windows: Sequence[Window], rtol: float, terms: Sequence[Term], score: Score) -> np.ndarray:
    """Return for each window the weighted means over the rows of what ``score`` makes of their leave-one-out sums."""
    return _means(plan, windows, rtol, terms, score, leave_out=True)


def pair_total(plan: Plan, window: Window, rtol: float) -> float:
    """Return the sum over all ordered pairs, weighted by both rows, a row with itself included, within ``rtol``."""
    return float(pair_totals(plan, [window], rtol)[0])


def pair_totals(plan: Plan, windows: Sequence[Window], rtol: float) -> np.ndarray:
    """Return `pair_total` for windows from narrow to wide. Those that no lattice serves share passes."""
    totals = np.array([_by_spread(plan, window, rtol) for window in windows])
    if left := np.flatnonzero(np.isnan(totals)).tolist():
        means = _means(plan, [windows[k] for k in left], rtol, TOTAL, _unscaled, leave_out=False)
        totals[left] = means[:, 0] * plan.rows.total_weight
    return totals


def _by_spread(plan: Plan, window: Window, rtol: float) -> float:
    if not (found := plan.lattice.over_pairs(Request(window, TOTAL, rtol))):
        return np.nan
    total, rest, request = found
    if rest is None:
        return total
    # The rows outside the lattice pair with all the rows either way round, and with each other once.
    queries, inside = Queries(rest.coordinates), plan.over(plan.lattice.round_rows(window)[1])
    for count, others in ((2, inside), (-1, plan.over(rest))):
        total += count * rest.totals(_unscaled(plan.xp, others.sums(queries, request.window, rtol)))[0]
    return total


def others_total(plan: Plan, column: int = 0) -> Callable[[Any, Sample], Array | float]:
    """Return the function from some rows to the total of a column's `amounts` over the rows that they do not leave out.

    It does not cancel where one row or group holds nearly all the weight.
    """
    every = plan.rows
    if count := plan.geometry.groups:
        totals = every.reduce(operator.add, _group_totals, column, count)
        rests = np.cumsum(np.r_[0, totals[:-1]]) + np.cumsum(np.r_[0, totals[:0:-1]])[::-1]
        return lambda xp, rows: xp.asarray(rests)[rows.groups]
    weight = every.total_weight

    def total_of(counts: Callable[[Sample], Any]) -> float:
        return weight * every.means(lambda xp, rows: [counts(rows) * (rows.values[column - 1] if column else 1.0)])[0]

    total = total_of(lambda rows: 1.0) if column else weight
    if every.effective_size >= 1.01:
        return lambda xp, rows: total - rows.amounts(column)
    rest = total_of(lambda rows: rows.amounts(0) <= 0.999 * weight)
    return lambda xp, rows: xp.where(rows.amounts(0) > 0.999 * weight, rest, total - rows.amounts(column))


def self_pair_total(plan: Plan, window: Window, rtol: float) -> float:
    """Return the part of `pair_total` that pairs each row with itself or with one of its own images."""
    total = plan.rows.total_weight**2 / plan.rows.effective_size
    if plan.geometry.domain:
        total += plan.rows.reduce(operator.add, _own_images, plan.geometry.domain, Request(window, TOTAL, rtol))
    return total


def loo_sums(plan: Plan, request: Request) -> Iterator[Pending]:
    """Yield, a chunk at a time, all given rows (of weight zero too) as queries, with their leave-one-out sums."""
    every = plan.rows.every  # type: ignore[attr-defined]
    if found := _by_lattice(plan, every, request, None, leave_out=True):
        lattice, blurred, _, hard, exact = found
        return every.each(_mended, lattice, blurred, hard, exact)
    return (every.call(_paired, at, promise(plan, at, request)) for at in every.each(Sample.as_queries, True))


def _means(
    plan: Plan, windows: Sequence[Window], rtol: float, terms: Sequence[Term], score: Score, leave_out: bool
) -> np.ndarray:
    means = {}
    with progress(len(windows)) as advance:
        if plan.rows.resident:
            rows = plan.sample if plan.scored is None else plan.sample.take(plan.scored).replaced(numbers=plan.scored)
            for index, sums in plan.scan(plan.own_queries(leave_out), windows, rtol, terms):
                means[index] = _scored(plan.backend, sums, rows, windows[index], score) / rows.total_weight
                advance()
        else:
            for index in sorted(range(len(windows)), key=lambda k: log_determinant(windows[k].bandwidth)):
                request = Request(windows[index], tuple(terms), rtol)
                means[index] = _totals_in_parts(plan, request, score, leave_out) / plan.rows.total_weight
                advance()
    return np.array([means[index] for index in range(len(windows))])


def _totals_in_parts(plan: Plan, request: Request, score: Score, leave_out: bool) -> np.ndarray:
    rows = plan.rows
    if found := _by_lattice(plan, rows, request, score, leave_out):
        *_, totals, hard, exact = found
        return totals + _scored(plan.backend, exact, hard, request.window, score)

    def totals_of(part: Pending) -> Pending:
        sums = promise(plan, rows.call(_as_queries, part, leave_out), request)
        return rows.call(_scored, sums, part, request.window, score)

    return rows.get(rows.merged(operator.add, map(totals_of, rows.each(_itself))))


def _by_lattice(
    plan: Plan, rows: Rows, request: Request, score: Score | None, leave_out: bool
) -> tuple[Any, ...] | None:
    """Return a lattice, its fields, the total scores of the rows that it settles, and the others with their sums."""
    if not (found := plan.lattice.like_rows(request, len(plan), groups=plan.geometry.groups * leave_out)):
        return None
    totals, parts = rows.reduce(
        partial(_merged, plan.lattice.most_rows), _easy_scores, *found, leave_out, score, request.window
    )
    if parts is None:
        return None
    hard = Sample.joined(parts)
    return *found, totals, hard, plan.careful(hard.as_queries(leave_out), request)


def _at_part(part: Sample, lattice: Lattice, blurred: Blurred, leave_out: bool) -> Sums:
    return lattice.at_points(
        part.backend, blurred, replace(part.as_queries(leave_out), own=True), part if leave_out else None
    )


def _easy_scores(
    part: Sample, lattice: Lattice, blurred: Blurred, leave_out: bool, score: Score | None, window: Window
) -> tuple[Any, Gathered]:
    xp, sums = part.xp, _at_part(part, lattice, blurred, leave_out)
    hard, easy = (
        xp.arange(0) if sums.error is None else sums.missed(xp, lattice.request.rtol),
        xp.ones(len(part), dtype=bool),
    )
    easy[hard] = False
    easy = xp.flatnonzero(easy)
    return _scored(part.backend, sums.take(easy), part.take(easy), window, score) if score else 0.0, (part.take(hard),)


def _merged(most: int, first: tuple[Any, Gathered], second: tuple[Any, Gathered]) -> tuple[Any, Gathered]:
    return first[0] + second[0], gathered(most, first[1], second[1])


def _mended(part: Sample, lattice: Lattice, blurred: Blurred, hard: Sample, exact: Sums) -> tuple[Queries, Sums]:
    sums, places = replace(_at_part(part, lattice, blurred, True), error=None), hard.numbers - part.numbers[0]  # type: ignore[index]
    here = part.xp.flatnonzero((places >= 0) & (places < len(part)))
    sums.put(places[here], exact.take(here))
    return part.as_queries(leave_out=True), sums


def _scored(backend: Backend, sums: Sums, rows: Sample, window: Window, score: Score) -> Any:
    return rows.totals(score(backend.xp, sums, rows, window)) if len(rows) else 0.0


def _group_totals(part: Sample, column: int, count: int) -> np.ndarray:
    if not len(part):
        return np.zeros(count)
    return part.backend.to_host(part.xp.bincount(part.groups, part.xp.ones(len(part)) * part.amounts(column), count))


def _own_images(part: Sample, domain: Any, request: Request) -> float:
    return ByImages(Plan, part, domain).own_total(request) if len(part) else 0.0


def _unscaled(xp: Any, sums: Sums, *_: Any) -> list[Array]:
    return [sums.total * xp.exp(sums.log_scale)]


def _itself(part: Sample) -> Sample:
    return part


def _as_queries(backend: Backend, part: Sample, leave_out: bool) -> Queries:
    return part.as_queries(leave_out)


def _paired(backend: Backend, queries: Queries, sums: Sums) -> tuple[Queries, Sums]:
    return queries, sums
