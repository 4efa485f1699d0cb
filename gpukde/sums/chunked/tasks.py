"""What one chunk contributes to a sum, and how contributions merge."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpukde.backends.protocol import Backend
from gpukde.backends.values import Array, Points, Queries, Request, Sums, probe_rows
from gpukde.sums.chunked.chunk import Chunk, Rows
from gpukde.sums.folded import Folded
from gpukde.sums.sample import Sample
from gpukde.sums.summable import Score, weighted_totals
from gpukde.sums.whitened import whitened_sums

Gathered = tuple[Rows, ...] | None
"""Rows from some chunks, or None once they have proved too many."""

# Each chunk may err by rtol of its own part, and of its share of a floor. The floor's errors get a sixteenth.
LOG_FLOOR_SHARE = -math.log(16)


class Missed(NamedTuple):
    """The queries that a fast pass left, and their positions on the host."""

    positions: np.ndarray
    queries: Queries


def added(xp: Any, first: Any, second: Any) -> Any:
    return first + second


def plus(xp: Any, first: Sums, second: Sums) -> Sums:
    return first.plus(second, xp)


def gathered(most: float, xp: Any, first: Gathered, second: Gathered) -> Gathered:
    if first is None or second is None or sum(len(rows.numbers) for rows in first + second) > most:
        return None
    return first + second


def fast(chunk: Chunk, queries: Queries, request: Request) -> Sums:
    """Return the chunk's part of the sums, with an error estimate unless it is within the tolerance already."""
    return _part(chunk, queries, request, Sample.fast_sums)


def careful(chunk: Chunk, queries: Queries, request: Request, so_far: Sums | None) -> Sums:
    """Return the chunk's part within the tolerance. What is known of the total lets it pass over more points."""
    if so_far is not None:
        queries = _at_least(chunk.xp, queries, so_far.log_total(chunk.xp))
    return _part(chunk, queries, request, Sample.careful)


def on_grid(chunk: Chunk, axes: Sequence[np.ndarray], request: Request, log_floor: float | None) -> Sums:
    """Return the chunk's part at a grid's nodes, within the tolerance."""
    if chunk.sample is None:
        return _nothing(chunk.xp, request, math.prod(map(len, axes)))
    floor = None if log_floor is None else log_floor + chunk.log_share + LOG_FLOOR_SHARE
    return chunk.reading.summable(chunk.sample).grid_sums(axes, request.window, request.rtol, request.terms, floor)


def missed(backend: Backend, sums: Sums, queries: Queries, request: Request) -> Missed:
    xp = backend.xp
    index = xp.arange(0) if sums.error is None else sums.missed(xp, request.rtol, queries.log_floor)
    again = queries.take(index)
    if len(index):
        rough = sums.take(index)
        least = Sums(rough.log_scale, xp.fmax(rough.total - rough.error, 0.0)[None])
        again = _at_least(xp, again, least.log_total(xp))
    return Missed(backend.to_host(index), again)


def settled(backend: Backend, sums: Sums, positions: np.ndarray, exact: Sums) -> Sums:
    result = Sums(sums.log_scale.copy(), sums.scaled.copy())
    result.put(backend.xp.asarray(positions), exact)
    return result


def kept_rows(chunk: Chunk) -> Rows:
    return chunk.kept


def spaced_rows(chunk: Chunk, rate: float) -> tuple[Rows]:
    """Return about ``rate`` of the rows of positive weight, evenly spread. A chunk's place decides the rounding."""
    kept = len(chunk.kept.numbers)
    count = math.floor((chunk.first + kept) * rate + 1 - 1e-9) - math.floor(chunk.first * rate + 1 - 1e-9)
    return (chunk.kept.take(chunk.xp, chunk.xp.asarray(np.unique(probe_rows(kept, count)))),)


def every_query(chunk: Chunk) -> Queries:
    return Queries(chunk.every.coordinates, chunk.every.numbers)


def paired(backend: Backend, queries: Queries, sums: Sums) -> tuple[Queries, Sums]:
    return queries, sums


def as_queries(backend: Backend, rows: Rows, leave_out: bool) -> Queries:
    return Queries(rows.coordinates, rows.numbers if leave_out else None)


def scored(backend: Backend, sums: Sums, rows: Rows, request: Request, score: Score) -> np.ndarray | float:
    """Return the weighted totals of the rows' scores."""
    if not len(rows.numbers):
        return 0.0
    points = rows.points(backend)
    return weighted_totals(score(backend.xp, sums, points, request.window), points)


def row_totals(
    chunk: Chunk, numbers: Callable[[Any, Points], Sequence[Array]], middle: np.ndarray
) -> np.ndarray | float:
    """Return the weighted totals of ``numbers``. A periodic column is read at its image nearest to ``middle``."""
    xp, rows, domain = chunk.xp, chunk.kept, chunk.reading.domain
    if not len(rows.numbers):
        return 0.0
    if domain is not None and domain.periodic.any():
        rows = rows._replace(coordinates=rows.coordinates.copy())
        for k in np.flatnonzero(domain.periodic).tolist():
            period = float(domain.spans[k])
            rows.coordinates[:, k] -= period * xp.rint((rows.coordinates[:, k] - float(middle[k])) / period)
    points = rows.points(chunk.backend)
    return weighted_totals(numbers(xp, points), points)


def total_of(chunk: Chunk, task: Callable[[Sample], Array]) -> Array | float:
    return 0.0 if chunk.sample is None else chunk.reading.summable(chunk.sample).total_of(task)


def own_total(chunk: Chunk, request: Request) -> float:
    assert chunk.reading.domain is not None
    if chunk.sample is None:
        return 0.0
    return Folded(chunk.sample, chunk.reading.domain).own_total(request.window, request.rtol)


def leaving_out(sample: Sample, numbers: Array, queries: Queries, evaluate: Callable[[Queries], Sums]) -> Sums:
    """Evaluate queries whose excluded rows are counted in the whole table. ``numbers`` are the sample's rows there."""
    xp, points = sample.xp, sample.points
    if queries.exclude is None:
        return evaluate(queries)
    places = xp.minimum(xp.searchsorted(numbers, queries.exclude), len(numbers) - 1)
    here = numbers[places] == queries.exclude
    inside, outside = xp.flatnonzero(here), xp.flatnonzero(~here)
    if not len(inside):
        return evaluate(replace(queries, exclude=None))
    own = replace(queries, exclude=places).take(inside)
    if len(own) == len(sample) and bool(
        (own.exclude == xp.arange(len(own))).all() & (own.coordinates == points.coordinates).all()
    ):
        # The sample has faster ways with its own rows, which it knows by their array.
        own = replace(own, coordinates=points.coordinates)
    first = evaluate(own)
    if not len(outside):
        return first
    m = len(queries)
    sums = Sums(xp.empty(m), xp.empty((len(first.scaled), m)), None if first.error is None else xp.empty(m))
    sums.put(inside, first)
    sums.put(outside, evaluate(replace(queries, exclude=None).take(outside)))
    return sums


def _part(chunk: Chunk, queries: Queries, request: Request, run: Callable[[Sample, Queries, Request], Sums]) -> Sums:
    if not len(queries) or (sample := chunk.sample) is None:
        return _nothing(chunk.xp, request, len(queries))
    if queries.log_floor is not None:
        queries = replace(queries, log_floor=queries.log_floor + (chunk.log_share + LOG_FLOOR_SHARE))
    if chunk.reading.domain is None:
        return leaving_out(sample, chunk.kept.numbers, queries, lambda at: whitened_sums(sample, at, request, run))
    folded = Folded(sample, chunk.reading.domain)
    return leaving_out(
        sample, chunk.kept.numbers, queries, lambda at: folded.sums(at, request.window, request.rtol, request.terms)
    )


def _at_least(xp: Any, queries: Queries, log_known: Array) -> Queries:
    return replace(queries, log_floor=log_known if queries.log_floor is None else xp.fmax(log_known, queries.log_floor))


def _nothing(xp: Any, request: Request, m: int) -> Sums:
    return Sums(xp.zeros(m), xp.zeros((len(request.terms), m)))
