"""Queries and points, centred, scaled, and laid out for the kernels that meet all pairs in many dimensions."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from gpukde.backends.cuda import structs
from gpukde.backends.cuda.device import blocks, instance, splits
from gpukde.backends.cuda.pacing import Slots
from gpukde.backends.cuda.tree import Tree
from gpukde.backends.values import Array, Queries
from gpukde.bandwidth import Window

Arithmetic = Literal["tensor", "exact tensor", "float", "double"]

BLOCK_QUERIES = 256
STAGE_POINTS = 64
# Operands are prepared this much at a time, since their float64 drafts are several times their size.
SLAB_BYTES = 2**25
# Coordinates are clipped to what the arithmetic can hold. That only ever brings two points closer.
LARGEST = {"tensor": 3e4, "exact tensor": 3e4, "float": 1e6, "double": 1e9}


def steps_and_chunks(arithmetic: Arithmetic, d: int) -> tuple[int, int]:
    """Return the sixteens of coordinates in a chunk, as many as the registers hold, and the chunks."""
    steps, (whole, some) = blocks(d, 16), (4, 2) if arithmetic == "exact tensor" else (8, 4)
    return (steps, 1) if steps <= whole else (some, blocks(steps, some))


class Side(NamedTuple):
    """Rows in the kernel's order, their squared lengths, and their norms. The last two are of "exact tensor"."""

    rows: Array
    squares: Array
    norms: Array
    third: Array | None
    rests: Array | None


class Operands:
    """``step`` is that of the high parts in "exact tensor". The squared lengths are multiplied by ``deflation``."""

    fields: tuple[Any, ...]

    def __init__(
        self,
        tree: Tree,
        queries: Queries,
        window: Window,
        arithmetic: Arithmetic,
        unit: float,
        step: float = 0.0,
        deflation: float = 1.0,
    ) -> None:
        self.tree, self.queries, self.window, self.arithmetic, self.step = tree, queries, window, arithmetic, step
        self.xp = xp = tree.xp
        self.keys = structs.keys_struct(tree.device, tree.points, None, queries, window)
        self.dtype = np.float64 if arithmetic == "double" else np.float32
        self.on_tensors, self.exact = arithmetic.endswith("tensor"), arithmetic == "exact tensor"
        self.steps, self.chunks = steps_and_chunks(arithmetic, tree.dims)
        self.width = 16 * (self.steps * self.chunks if self.on_tensors else blocks(tree.dims, 16))
        self.centre, self.scale = xp.asarray(tree.centre), xp.asarray(unit / window.bandwidth)
        self.packed = tree.dims <= 8 and not self.exact
        q = self._laid_out(queries.coordinates, BLOCK_QUERIES, as_queries=True)
        x = self._laid_out(tree.points.coordinates, STAGE_POINTS, as_queries=False)
        self.padded_points, self.offsets = len(x.squares), q.norms[: len(queries)]
        if self.exact:
            # The padding must not pass for the nearest point.
            x.squares[len(tree.points) :] = 1e30
        if self.on_tensors:
            squares = [(side.squares * deflation).astype(np.float32) for side in (q, x)]
            self.fields = q.rows, x.rows, squares, self.chunks, x.third, q.rests, x.rests
        else:
            self.fields = q.rows, x.rows, self.width, len(q.squares)

    def _laid_out(self, rows: Array, multiple: int, as_queries: bool) -> Side:
        xp, width, p, largest = self.xp, self.width, self.window.p, LARGEST[self.arithmetic]
        count, parts = blocks(len(rows), multiple) * multiple, 3 if self.exact and as_queries else 2
        side = Side(
            xp.empty((count, parts * width), np.float16) if self.on_tensors else xp.empty((width, count), self.dtype),
            xp.empty(count),
            xp.empty(count if as_queries else 0),
            xp.empty((count, width), np.float16) if self.exact and not as_queries else None,
            xp.empty(count, np.float32) if self.exact else None,
        )
        size = max(1, SLAB_BYTES // (8 * width * multiple)) * multiple
        for start in range(0, count, size):
            span, slab = slice(start, start + size), xp.zeros((min(size, count - start), width))
            inner = slab[: len(rows) - start, : self.tree.dims]
            xp.subtract(rows[span], self.centre, out=inner)
            inner *= self.scale
            xp.clip(inner, -largest, largest, out=inner)
            side.squares[span] = (slab * slab) @ xp.ones(width)
            if as_queries:
                side.norms[span] = xp.sqrt(side.squares[span]) if p == 2 else xp.linalg.norm(slab, p, axis=1)
            if self.on_tensors:
                self._put_fragments(side, span, slab, as_queries)
            else:
                side.rows[:, span] = slab.T
        return side

    def _put_fragments(self, side: Side, span: slice, slab: Array, as_queries: bool) -> None:
        """The orders are those of mma.m16n8k16, from (part, tile, [row half], row, step, column half, lane, pair)."""
        xp, steps, count, times = self.xp, self.width // 16, len(slab), -2 if as_queries else 1
        parts, left = xp.empty((2 + self.exact, *slab.shape), np.float16), times * slab if as_queries else slab
        parts[0] = xp.rint(slab / self.step) * (times * self.step) if self.exact else left
        for k in range(1, len(parts)):
            parts[k] = left = left - parts[k - 1]
        if side.rests is not None:
            high = parts[0].astype(np.float64) / times
            exact = (high * high) @ xp.ones(self.width)
            side.rests[span], side.squares[span] = side.squares[span] - exact, exact
        if self.packed:
            parts[int(not as_queries), :, 8:] = parts[int(as_queries), :, :8]
        if as_queries:
            fragments = parts.reshape(len(parts), -1, 2, 8, steps, 2, 4, 2).transpose(1, 4, 0, 3, 6, 5, 2, 7)
            side.rows[span] = fragments.reshape(count, -1)
            return
        fragments = parts.reshape(len(parts), -1, 8, 8, steps, 2, 4, 2).transpose(1, 4, 2, 3, 6, 0, 5, 7)
        side.rows[span] = fragments[..., :2, :, :].reshape(count, -1)
        if side.third is not None:
            side.third[span] = fragments[..., 2, :, :].reshape(count, -1)

    def pair_cost(self) -> float:
        if self.on_tensors:
            return (10 + self.tree.dims / 2 + 8 * self.keys.size) * (1 + self.exact)
        cost = (10 + 2 * self.tree.dims + 8 * self.keys.size) * (1 if structs.norm_code(self.window.p) else 20)
        return cost * (self.tree.device.double_slowdown if self.arithmetic == "double" else 1)

    def launch(
        self,
        reducer: str,
        first: int,
        stop: int,
        columns: Array | None,
        slack: Array,
        shrink: float,
        stretches: Sequence[float],
        out: Array,
    ) -> None:
        device = self.tree.device
        if self.on_tensors:
            file, kernel, tile = (
                "tensor.cu",
                instance("tensor_pairs", self.steps, self.chunks == 1, self.packed, self.exact, reducer),
                BLOCK_QUERIES,
            )
        else:
            file, kernel, tile = (
                "wide.cu",
                instance("wide_pairs", self.arithmetic, structs.norm_code(self.window.p), reducer),
                128,
            )
        tiles = blocks(stop - first, tile)
        grid = tiles, splits(device, 8 * tiles, self.padded_points // (2 * STAGE_POINTS), waves=8)
        shared = (
            self.tree.as_given,
            structs.queries_struct(self.queries, Slots(first, stop)),
            structs.window_struct(device, self.window),
            self.keys,
        )
        reduction = *shared, columns, slack, self.padded_points, shrink, structs.narrowing(stretches), out
        device.launch(file, kernel, grid, 256, reduction, self.fields)
