"""Launching the fast pass for few dimensions."""

import math
from collections.abc import Sequence

from gpukde.backends.cuda import structs
from gpukde.backends.cuda.device import blocks, instance, splits
from gpukde.backends.cuda.terms import in_groups
from gpukde.backends.cuda.tree import Tree
from gpukde.backends.values import Array, Queries, Request, Sums

WARPS = 4
MOST_COLUMNS = 8
MOST_TERMS = 16
# Each key takes registers and shared memory.
MOST_KEYS = 12


def tile_sums(tree: Tree, queries: Queries, request: Request, stretches: Sequence[float]) -> list[Sums]:
    device, xp, m, n = tree.device, tree.xp, len(queries), len(tree.points)
    points, boxes = tree.arranged
    order = tree.order_of(queries, request.window.bandwidth) if m > 32 else None
    queries, keys = (
        tree.renumbered(queries),
        structs.keys_struct(device, tree.points, points.rows, queries, request.window),
    )

    def run(request: Request, stretches: Sequence[float]) -> list[Sums]:
        window, terms = request.window, request.terms
        single = request.single and structs.fits_single(window.p)
        columns = list(dict.fromkeys(term.value for term in terms))
        codes = [
            columns.index(t.value) + sum((k + 1) << 4 * place for place, k in enumerate(reversed(t.axes), 1))
            for t in terms
        ]
        rows = _queries_per_lane(tree, request, len(stretches), single)
        shape = (
            structs.norm_code(window.p),
            tree.dims,
            rows,
            len(stretches),
            queries.radii is not None,
            keys.size,
            keys.tabled,
        )
        kernel = instance("tile_sums", structs.real(single), *structs.profile_code(window.profile), *shape, *codes)
        sums, error = xp.zeros((len(stretches), len(terms), m)), xp.zeros((len(stretches), m))
        settings = (
            keys,
            structs.window_struct(device, window),
            request.skip_share,
            _expand_within(request, single, tree.dims),
            structs.narrowing(stretches),
            columns + [0] * (MOST_COLUMNS - len(columns)),
        )
        pair_cost: float = 2 * tree.dims + 4 * keys.size + len(stretches) * (1 + len(terms))
        pair_cost *= 1 if single else 4 * device.double_slowdown
        pair_cost *= 1 if structs.norm_code(window.p) else 20

        def forget(unfinished: Array) -> None:
            sums[:, :, unfinished], error[:, unfinished] = 0, 0

        for slots in tree.launches(m, pair_cost, 32 * rows * WARPS, order, forget):
            warps = blocks(slots.size, 32 * rows)
            parts = splits(device, warps, n // 256, waves=1 if window.profile.compact and boxes else 6)
            fields = points, structs.levels_struct(boxes), structs.queries_struct(queries, slots), settings, sums, error
            device.launch("tiles.cu", kernel, (blocks(warps, WARPS), parts), 32 * WARPS, *fields)
        return [Sums(xp.zeros(m), scaled, estimate) for scaled, estimate in zip(sums, error, strict=True)]

    return in_groups(xp, run, request, stretches, MOST_TERMS, MOST_COLUMNS)


def _queries_per_lane(tree: Tree, request: Request, windows: int, single: bool) -> int:
    """More queries to a lane share each staged point more widely, but need more registers and a larger box."""
    if not single or windows * len(request.terms) > 6 or not structs.norm_code(request.window.p):
        return 2 if single else 1
    return 4 if tree.dims <= (2 if request.window.profile.compact else 5) else 3


def _expand_within(request: Request, single: bool, d: int) -> float:
    """Return the squared offset up to which the expanded form's cancellation leaves room in the tolerance.

    It solves the kernel's error estimate, ``(offset + far)² + offset²``, at a usual distance ``far``.
    """
    allowed, far = 0.58 * request.rtol / ((6e-8 if single else 1.2e-16) * (0.8 + d / 50)), 4.3
    return min(max(math.sqrt(max(2 * allowed - far**2, 0)) - far, 0.0) / 2, 8.0) ** 2
