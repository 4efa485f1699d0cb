"""Launching the searches, a warp to a query: the careful pass, nearest neighbours, and rows at a weight."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpukde.backends.cuda import split, structs, wide
from gpukde.backends.cuda.device import Device, blocks, instance, splits
from gpukde.backends.cuda.pacing import BUSY_QUERIES, Slots, paced
from gpukde.backends.cuda.terms import in_groups
from gpukde.backends.cuda.tree import Tree
from gpukde.backends.protocol import Neighbours
from gpukde.backends.values import Array, Queries, Request, Sums, Term, comparisons
from gpukde.bandwidth import Window
from gpukde.kernels import GAUSSIAN

WARPS = 4
TERM_WIDTH = 10
MOST_TERMS = 16
MOST_UNROLLED_DIMS = 8
MOST_SPLIT_TERMS, MOST_STAGED = 256, 40
# A search in float32 needs a few lanes for the points that it cannot tell from the last.
PAGE, SPLIT_PAGE = 32, 28


def _kernel(name: str, tree: Tree, window: Window, *more: object) -> str:
    return instance(name, structs.norm_code(window.p), _unrolled(tree), *more)


def _unrolled(tree: Tree) -> int:
    return tree.dims if tree.dims <= MOST_UNROLLED_DIMS else 0


def _searches(tree: Tree, queries: Queries, window: Window, cost: float) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Yield the blocks and the ``Search`` struct of each launch, for a job of about ``cost`` instructions a pair."""
    device, (points, boxes) = tree.device, tree.arranged
    keys = structs.keys_struct(device, tree.points, points.rows, queries, window)
    cost += 10 * keys.size * device.double_slowdown
    if tree.scales is not None and not boxes and structs.fits_single(window.p):
        launches = wide.screens(tree, queries, window, cost)
    else:
        # Neighbouring queries read the same leaves, which then stay in the cache.
        order = tree.order_of(queries, window.bandwidth) if boxes and len(queries) > 4 * BUSY_QUERIES else None
        launches = ((slots, structs.Screen()) for slots in tree.launches(len(queries), cost, WARPS, order))
    queries, described = tree.renumbered(queries), structs.window_struct(device, window)
    for slots, screen in launches:
        search = points, structs.levels_struct(boxes), screen, structs.queries_struct(queries, slots), described, keys
        yield blocks(slots.size, WARPS), search


def _pair_cost(tree: Tree, window: Window, work: float) -> float:
    return (work + (6 if structs.norm_code(window.p) else 60) * tree.dims) * tree.device.double_slowdown


def _term_table(terms: tuple[Term, ...]) -> np.ndarray:
    table = np.full((len(terms), TERM_WIDTH), -1, np.int32)
    for row, term in zip(table, terms, strict=True):
        row[: 2 + len(term.axes)] = term.value, -1 if term.slope is None else term.slope, *term.axes
    return table


def careful_sums(tree: Tree, queries: Queries, request: Request) -> Sums:
    device, xp, m = tree.device, tree.xp, len(queries)
    parts = _parts(tree, m)
    groups = [request.terms[start : start + MOST_TERMS] for start in range(0, len(request.terms), MOST_TERMS)]
    tables = [structs.constant(device, _term_table(group)) for group in groups]
    outs = [xp.empty((parts, 1 + len(group), m)) for group in groups]
    kernel = _kernel(
        "careful_sums",
        tree,
        request.window,
        max(len(request.terms), 2) if len(request.terms) <= 3 else MOST_TERMS,
        request.order > 0,
    )
    single, cost = _in_single(request), _pair_cost(tree, request.window, 40 + 10 * len(request.terms))
    for grid, search in _searches(tree, queries, request.window, cost):
        for group, table, out in zip(groups, tables, outs, strict=True):
            fields = search, table, len(group), int(single), request.skip_share, out
            device.launch("careful.cu", kernel, (grid, parts), 32 * WARPS, *fields)
    # Each group meets the same points in the same order, so all share the first one's scale.
    return _merged(
        xp, xp.concatenate([outs[0], *(other[:, 1:] for other in outs[1:])], axis=1) if outs[1:] else outs[0]
    )


def split_sums(tree: Tree, queries: Queries, request: Request) -> Sums | None:
    """Return the careful pass by way of float32, or None where that does not serve or float64 is as fast."""
    device, xp, m, window, sized = tree.device, tree.xp, len(queries), request.window, queries.radii is not None
    plain = window.is_normal and request.order <= 2 and queries.origins is None
    by_term = request.order > 0 or len(request.terms) > 3
    if not (plain and _in_single(request) and (by_term or device.double_slowdown > 2)):
        return None
    # With radii the whole exponent is rounded, so values must not count from far off.
    if comparisons(tree.points, queries, window) or (sized and window.magnitudes.least < 1e-6):
        return None
    unit = split.spanning_unit(tree, window) if sized else structs.GAUSSIAN_UNIT / window.divisors_and_radius()[1]
    if not (unit and split.pays(tree, queries, window)):
        return None
    points, parts, halved = tree.arranged.points, _parts(tree, m), np.array([-1 / math.log(2)])
    costs = (
        None
        if points.weights is None
        else split.rows(device, points.log_weights, points.size, (1, 1), 0 * halved, halved)
    )
    uses_values = any(term.value for term in request.terms)
    values = points.values.astype(np.float32) if uses_values and points.values is not None else None
    shared = split.split_of(tree, queries, window, unit), costs, values

    def run(group: Request, _: Sequence[float]) -> list[Sums]:
        terms, out = group.terms, xp.empty((parts, 1 + len(group.terms), m))
        slots = 1 << (blocks(len(terms), 32) - 1).bit_length() if by_term else len(terms)
        kernel, table = instance("split_sums", _unrolled(tree), slots, by_term, sized), _staging(device, terms, by_term)
        fields = *shared, table, len(terms), math.log2(points.total_weight / request.skip_share), out
        for grid, search in _searches(tree, queries, window, 40 + 20 * tree.dims + 12 * len(terms)):
            device.launch("split.cu", kernel, (grid, parts), 32 * WARPS, search, *fields)
        return [_merged(xp, out)]

    [sums] = in_groups(xp, run, request, [1.0], MOST_SPLIT_TERMS, MOST_STAGED, with_axes=True)
    if len(left := xp.flatnonzero(sums.log_scale == math.inf)):
        sums.put(left, careful_sums(tree, queries.take(left), request))
    return sums


def _staging(device: Device, terms: Sequence[Term], by_term: bool) -> tuple[Array, int, int]:
    """Return the table of ``split_sums``, and how many axes and value columns it stages."""
    axes, values = sorted({k for term in terms for k in term.axes}), [term.value for term in terms]
    values = sorted(set(values)) if by_term else values
    factors = [
        [1 + len(axes) + values.index(term.value), *(1 + axes.index(k) for k in term.axes), 0, 0][:3] for term in terms
    ]
    return structs.constant(device, np.r_[axes, values, np.ravel(factors)].astype(np.int32)), len(axes), len(values)


def _in_single(request: Request) -> bool:
    """Large values may count at weights that float32 cannot hold."""
    return request.single and request.window.magnitudes.least > 1e-12


def _parts(tree: Tree, m: int) -> int:
    return 1 if tree.boxed else splits(tree.device, m, len(tree.points) // 2048)


def _merged(xp: Any, out: Array) -> Sums:
    """Return the sums from (parts, 1 + terms, m), where each part's log scale comes first."""
    if len(out) == 1:
        return Sums(out[0, 0], out[0, 1:])
    log_scale = out[:, 0].max(axis=0)
    return Sums(log_scale, (out[:, 1:] * xp.exp(out[:, :1] - log_scale)).sum(axis=0))


def nearest(tree: Tree, queries: Queries, k: int, p: float, after: Neighbours | None) -> Neighbours:
    """Find a page at a time, each resuming after the last one's final neighbour."""
    device, xp, m = tree.device, tree.xp, len(queries)
    window = Window(GAUSSIAN, np.ones(tree.dims), p)
    found = Neighbours(xp.empty((m, k)), xp.empty((m, k), np.int64))
    unit = split.spanning_unit(tree, window) if tree.scales is not None and split.pays(tree, queries, window) else None
    parts, page = (split.split_of(tree, queries, window, unit), SPLIT_PAGE) if unit else (split.Split(), PAGE)
    kernel = _kernel("nearest", tree, window, bool(unit))
    for grid, search in _searches(tree, queries, window, _pair_cost(tree, window, 10.0 * blocks(k, page))):
        last: Any = after or (None, None)
        for done in range(0, k, page):
            if done:
                last = [xp.ascontiguousarray(array[:, done - 1]) for array in found]
            fields = search, parts, min(page, k - done), k, last, [array.ravel()[done:] for array in found]
            device.launch("nearest.cu", kernel, (grid,), 32 * WARPS, *fields)
    return found


def row_at_weight(tree: Tree, queries: Queries, window: Window, span: Array, target: Sums) -> Array:
    xp = tree.xp
    found = xp.empty(len(queries), np.int64)
    goals = [xp.ascontiguousarray(array) for array in (span, target.log_scale, target.total)]
    longest = float((span[1] - span[0]).max())
    points, described = tree.as_given, structs.window_struct(tree.device, window)
    keys = structs.keys_struct(tree.device, tree.points, None, queries, window)
    for first, stop in paced(
        tree.device, len(queries), 1 + longest * _pair_cost(tree, window, 80 + 10 * keys.size), WARPS
    ):
        slots = structs.queries_struct(queries, Slots(first, stop))
        search = points, structs.levels_struct([]), structs.Screen(), slots, described, keys
        tree.device.launch(
            "careful.cu",
            _kernel("row_at_weight", tree, window),
            (blocks(stop - first, WARPS),),
            32 * WARPS,
            search,
            goals,
            found,
        )
    return found
