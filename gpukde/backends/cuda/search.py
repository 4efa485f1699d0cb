"""Launching the float64 searches, a warp to a query: the careful pass, nearest neighbours, and rows at a weight."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpukde.backends.cuda import structs, wide
from gpukde.backends.cuda.device import blocks, instance, splits
from gpukde.backends.cuda.pacing import Slots, paced
from gpukde.backends.cuda.tree import Tree
from gpukde.backends.protocol import Neighbours
from gpukde.backends.values import Array, Queries, Request, Sums, Term
from gpukde.bandwidth import Window
from gpukde.kernels import GAUSSIAN

WARPS = 4
TERM_WIDTH = 10
MOST_TERMS = 16
MOST_UNROLLED_DIMS = 8


def _kernel(name: str, tree: Tree, window: Window, *more: object) -> str:
    return instance(name, structs.norm_code(window.p), tree.dims if tree.dims <= MOST_UNROLLED_DIMS else 0, *more)


def _searches(tree: Tree, queries: Queries, window: Window, work: float) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Yield the blocks and the ``Search`` struct of each launch, for a job of about ``work`` instructions a pair."""
    device, (points, boxes) = tree.device, tree.arranged
    keys = structs.keys_struct(device, tree.points, points.rows, queries, window)
    cost = _pair_cost(tree, window, work + 10 * keys.size)
    if tree.scales is not None and not boxes and structs.fits_single(window.p):
        launches = wide.screens(tree, queries, window, cost)
    else:
        launches = ((slots, structs.Screen()) for slots in tree.launches(len(queries), cost, WARPS))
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
    parts = 1 if tree.boxed else splits(device, m, len(tree.points) // 2048)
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
    # Large values may count at weights that float32 cannot hold.
    single = request.single and request.window.magnitudes.least > 1e-12
    for grid, search in _searches(tree, queries, request.window, 40 + 10 * len(request.terms)):
        for group, table, out in zip(groups, tables, outs, strict=True):
            fields = search, table, len(group), int(single), request.skip_share, out
            device.launch("careful.cu", kernel, (grid, parts), 32 * WARPS, *fields)
    # Each group meets the same points in the same order, so all share the first one's scale.
    out = outs[0] if len(outs) == 1 else xp.concatenate([outs[0], *(other[:, 1:] for other in outs[1:])], axis=1)
    if parts == 1:
        return Sums(out[0, 0], out[0, 1:])
    log_scale = out[:, 0].max(axis=0)
    return Sums(log_scale, (out[:, 1:] * xp.exp(out[:, :1] - log_scale)).sum(axis=0))


def nearest(tree: Tree, queries: Queries, k: int, p: float, after: Neighbours | None) -> Neighbours:
    """Find 32 at a time, each pass resuming after the last one's final neighbour."""
    device, xp, m = tree.device, tree.xp, len(queries)
    window = Window(GAUSSIAN, np.ones(tree.dims), p)
    found = Neighbours(xp.empty((m, k)), xp.empty((m, k), np.int64))
    for grid, search in _searches(tree, queries, window, 10.0 * blocks(k, 32)):
        last: Any = after or (None, None)
        for done in range(0, k, 32):
            if done:
                last = tuple(xp.ascontiguousarray(array[:, done - 1]) for array in found)
            outputs = tuple(array.ravel()[done:] for array in found)
            device.launch(
                "nearest.cu",
                _kernel("nearest", tree, window),
                (grid,),
                32 * WARPS,
                search,
                min(32, k - done),
                k,
                tuple(last),
                outputs,
            )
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
