"""Launching the kernels that meet all pairs in many dimensions: on the tensor cores, or tiled in registers."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
from scipy.spatial.distance import cdist

from gpukde.backends.cuda import structs
from gpukde.backends.cuda.device import blocks, instance, splits
from gpukde.backends.cuda.pacing import Slots, paced, paced_walks
from gpukde.backends.cuda.terms import in_groups
from gpukde.backends.cuda.tree import Tree, levels_above
from gpukde.backends.values import Array, Queries, Request, Sums
from gpukde.bandwidth import Window
from gpukde.kernels import Gaussian, Power

Arithmetic = Literal["tensor", "float", "double"]

LEAST_TENSOR_DIMS = 8
BLOCK_QUERIES = 256
STAGE_POINTS = 64
MOST_TERMS = 8
SCREEN_BYTES = 2**29
# Operands are prepared this much at a time, since their float64 drafts are several times their size.
SLAB_BYTES = 2**25
# Coordinates are clipped to what the arithmetic can hold. That only ever brings two points closer.
LARGEST = {"tensor": 3e4, "float": 1e6, "double": 1e9}
ROUNDOFF = {"tensor": 6e-8, "float": 6e-8, "double": 1.2e-16}
# A Gaussian's weight below 2^−FARTHEST is lost.
FARTHEST = {"tensor": 120.0, "float": 120.0, "double": 1000.0}


def _unit(window: Window) -> float:
    return 1.0 if window.profile.compact else structs.GAUSSIAN_UNIT


def _steps(d: int) -> tuple[int, int]:
    """Return the sixteens of coordinates in a chunk, and the chunks."""
    steps = blocks(d, 16)
    return (steps, 1) if steps <= 8 else (4, blocks(steps, 4))


def relative_error(arithmetic: Arithmetic, d: int, p: float, offset: Any, far: Any) -> Any:
    """Return the error of a squared distance ``far²`` from a query ``offset`` away from the centre."""
    if arithmetic == "tensor":
        return ROUNDOFF[arithmetic] * (
            (2 + 24 / d + _steps(d)[0] * 0.8) * offset**2 + (1.5 + 8 / d) * far**2 + math.sqrt(d)
        )
    growth = (1.5 + math.sqrt(d) / 10 if arithmetic == "float" else 1 + math.sqrt(d)) * (
        1 if p == 2 else 2 if structs.norm_code(p) else 8
    )
    return ROUNDOFF[arithmetic] * far * (growth * far + 3 * offset / (math.sqrt(d) if p <= 2 else 1))


class PairProbe:
    """What a few pairs on the host say of a job: how far queries lie from the centre and from their nearest points."""

    def __init__(self, tree: Tree, queries: Queries, window: Window) -> None:
        self.tree, self.window = tree, window
        points, picked = (
            tree.device.to_host(x[start :: max(1, len(x) // count)][:count])
            for x, start, count in ((tree.points.coordinates, 0, 256), (queries.coordinates, len(queries) // 64, 16))
        )
        self.centre = np.partition(points[:63], len(points[:63]) // 2, axis=0)[len(points[:63]) // 2]
        points, picked = ((x - self.centre) * (_unit(window) / window.bandwidth) for x in (points, picked))
        self.offset = float(np.median(np.linalg.norm(picked, window.p, axis=1)))
        self.spread = float(np.median(np.abs(points[:63]).max(axis=1))) / _unit(window) or 1.0
        self.squares = cdist(picked, points, "minkowski", p=window.p) ** 2
        if queries.exclude is not None:
            self.squares[self.squares == 0] = np.inf
        self.nearest = self.squares.min(axis=1)

    def arithmetic(self, request: Request) -> Arithmetic | None:
        """Return the fastest arithmetic that most queries can bear, or None if a screened search is better."""
        window, d = self.window, self.tree.dims
        profile = window.profile
        smooth = isinstance(profile, Gaussian) or (isinstance(profile, Power) and profile.inner == 2)
        options: list[Arithmetic] = ["float"] if request.single and structs.fits_single(window.p) else []
        if options and smooth and window.p == 2 and self.tree.device.has_tensor_cores and d >= LEAST_TENSOR_DIMS:
            options.insert(0, "tensor")
        far = 1.0 if profile.compact else math.sqrt(float(np.median(self.nearest)) + 4)
        for option in options:
            error = relative_error(option, d, window.p, self.offset * (1 + 2 / math.sqrt(d)), far)
            if error * (8 if profile.compact else 0.7) < 0.6 * request.rtol and far**2 < FARTHEST[option] - 50:
                return option
        return "double" if self.wants_double(request) else None

    def wants_double(self, request: Request) -> bool:
        """Whether so many pairs survive a screen that computing them all in float64 costs less."""
        if self.window.profile.compact:
            survivors = self.squares < 1
        else:
            survivors = self.squares < self.nearest[:, None] + math.log2(len(self.tree.points) / request.skip_share)
            if np.median(self.nearest) > FARTHEST["double"] - 100:
                return False
        return float(survivors.mean()) > 0.003 * self.tree.device.double_slowdown


class _Operands:
    """Queries and points, centred, scaled, and laid out for one of the two kernels."""

    fields: tuple[Any, ...]

    def __init__(
        self,
        tree: Tree,
        queries: Queries,
        window: Window,
        probe: PairProbe,
        arithmetic: Arithmetic,
        unit: float,
        deflation: float = 1.0,
    ) -> None:
        self.tree, self.queries, self.window, self.arithmetic = tree, queries, window, arithmetic
        self.xp = xp = tree.xp
        self.keys = structs.keys_struct(tree.device, tree.points, None, queries, window)
        self.dtype = np.float64 if arithmetic == "double" else np.float32
        steps, chunks = _steps(tree.dims)
        width = 16 * (steps * chunks if arithmetic == "tensor" else blocks(tree.dims, 16))
        self.centre, self.scale = xp.asarray(probe.centre), xp.asarray(unit / window.bandwidth)
        self.width, self.packed = width, tree.dims <= 8
        q, q_squares, offsets = self._laid_out(queries.coordinates, BLOCK_QUERIES, as_queries=True)
        x, x_squares, _ = self._laid_out(tree.points.coordinates, STAGE_POINTS, as_queries=False)
        self.padded_points, self.offsets = len(x_squares), offsets[: len(queries)]
        if arithmetic == "tensor":
            self.fields = (q, x, *((v * deflation).astype(np.float32) for v in (q_squares, x_squares)), chunks)
        else:
            self.fields = (q, x, width, len(q_squares))

    def _laid_out(self, rows: Array, multiple: int, as_queries: bool) -> tuple[Array, Array, Array]:
        """Return the rows, padded to a multiple, in the kernel's order; their squared lengths; and queries' norms."""
        xp, width, p, largest = self.xp, self.width, self.window.p, LARGEST[self.arithmetic]
        count, tensor = blocks(len(rows), multiple) * multiple, self.arithmetic == "tensor"
        out = xp.empty((count, 2 * width), np.float16) if tensor else xp.empty((width, count), self.dtype)
        squares, norms = xp.empty(count), xp.empty(count if as_queries else 0)
        step = max(1, SLAB_BYTES // (8 * width * multiple)) * multiple
        for start in range(0, count, step):
            part = slice(start, start + step)
            slab = xp.zeros((min(step, count - start), width))
            inner = slab[: len(rows) - start, : self.tree.dims]
            xp.subtract(rows[part], self.centre, out=inner)
            inner *= self.scale
            xp.clip(inner, -largest, largest, out=inner)
            squares[part] = (slab * slab) @ xp.ones(width)
            if as_queries:
                norms[part] = xp.sqrt(squares[part]) if p == 2 else xp.linalg.norm(slab, p, axis=1)
            if tensor:
                out[part] = self._fragments(slab, as_queries).reshape(len(slab), -1)
            else:
                out[:, part] = slab.T
        return out, squares, norms

    def _fragments(self, rows: Array, as_queries: bool) -> Array:
        """Return the orders of mma.m16n8k16, from (half, tile, [row half], row, step, column half, lane, pair)."""
        halves, steps = self._halves(-2 * rows if as_queries else rows), self.width // 16
        if self.packed:
            halves[int(not as_queries), :, 8:] = halves[int(as_queries), :, :8]
        if as_queries:
            return halves.reshape(2, -1, 2, 8, steps, 2, 4, 2).transpose(1, 4, 0, 3, 6, 5, 2, 7)
        return halves.reshape(2, -1, 8, 8, steps, 2, 4, 2).transpose(1, 4, 2, 3, 6, 0, 5, 7)

    def _halves(self, x: Array) -> Array:
        halves = self.xp.empty((2, *x.shape), np.float16)
        halves[0] = x
        halves[1] = x - halves[0]
        return halves

    def pair_cost(self) -> float:
        if self.arithmetic == "tensor":
            return 10 + self.tree.dims / 2 + 8 * self.keys.size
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
        device, (steps, chunks) = self.tree.device, _steps(self.tree.dims)
        if self.arithmetic == "tensor":
            file, kernel, tile = (
                "tensor.cu",
                instance("tensor_pairs", steps, chunks == 1, self.packed, reducer),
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


def wide_sums(
    tree: Tree, queries: Queries, request: Request, stretches: Sequence[float], probe: PairProbe, arithmetic: Arithmetic
) -> list[Sums]:
    """Return sums of plain value columns over all pairs, with error estimates."""
    xp, points, window, m, d = tree.xp, tree.points, request.window, len(queries), tree.dims
    operands = _Operands(tree, queries, window, probe, arithmetic, _unit(window))
    # Past a percent, or where coordinates were clipped, a sum is no guide to its own error.
    lost = (relative_error(arithmetic, d, window.p, operands.offsets, 10.0) > 0.01) | (
        operands.offsets > LARGEST[arithmetic] / 2
    )
    band = 4 * math.sqrt(d) * relative_error(arithmetic, d, window.p, operands.offsets, 1.0)

    def error_of(total: Array, inside: Array, stretch: float) -> Array:
        offsets, rounding = operands.offsets / stretch, 20 * ROUNDOFF[arithmetic]
        floor = len(points) * 2.0 ** -FARTHEST[arithmetic]
        if window.profile.compact:
            slope = window.profile.inner * window.profile.outer / 2 if isinstance(window.profile, Power) else 4
            error = inside * slope * relative_error(arithmetic, d, window.p, offsets, 1.0) + total * rounding
            if operands.keys.size:
                # The keys' costs are rounded too, by the more the less the pairs weigh.
                error += total * (2 * ROUNDOFF[arithmetic]) * xp.log2(2 * points.total_weight / (total + floor)) + floor
            return xp.where(lost, math.inf, error + (0.0 if points.weights is None else floor))
        # By Jensen's inequality the pairs' mean squared distance is at most log2(weight / total).
        far = xp.sqrt(xp.maximum(math.log2(points.total_weight) - xp.log2(total + floor), 0))
        error = total * (math.log(2) * relative_error(arithmetic, d, window.p, offsets, far) + rounding) + floor
        return xp.where(lost, math.inf, error)

    def run(request: Request, stretches: Sequence[float]) -> list[Sums]:
        count = len(request.terms)
        columns = xp.zeros((count, operands.padded_points), operands.dtype)
        for column, term in zip(columns, request.terms, strict=True):
            column[: len(points)] = points.amounts(term.value)
        shape = structs.norm_code(window.p), len(stretches), count, queries.exclude is not None, operands.keys.size > 0
        reducer = instance(
            "Summer", structs.real(arithmetic != "double"), *structs.profile_code(window.profile), *shape
        )
        out = xp.zeros((len(stretches) * count + 1, m))
        for first, stop in paced(tree.device, m, len(points) * operands.pair_cost(), BLOCK_QUERIES):
            operands.launch(reducer, first, stop, columns, band, 1.0, stretches, out)
        parts = out[:-1].reshape(len(stretches), count, m)
        return [
            Sums(xp.zeros(m), part, error_of(part[0], out[-1], s)) for part, s in zip(parts, stretches, strict=True)
        ]

    return in_groups(xp, run, request, stretches, MOST_TERMS, MOST_TERMS)


def screens(tree: Tree, queries: Queries, window: Window, search_cost: float) -> Iterator[tuple[Slots, structs.Screen]]:
    """Yield the launches of a search, each with the screen of its queries.

    The search may meet every pair, at ``search_cost`` instructions each.
    """
    device, xp, d, n = tree.device, tree.xp, tree.dims, len(tree.points)
    probe = PairProbe(tree, queries, window)
    unit = 16 / probe.spread
    if window.p == 2 and device.has_tensor_cores:
        # The product's error is a share of |q|² + |x|², so taking that share off both leaves a lower bound.
        operands = _Operands(tree, queries, window, probe, "tensor", unit, deflation=1 - 3e-7 * (4 + sum(_steps(d))))
        slack, shrink = xp.full(len(queries), 1e-3 * math.sqrt(d)), 1 - 1e-6
    else:
        operands = _Operands(tree, queries, window, probe, "float", unit)
        slack, shrink = 3e-7 * operands.offsets, 1 - 2e-7 * (24 + d / 16)
    leaves = blocks(n, structs.LEAF)
    most = min(SCREEN_BYTES, device.free_memory() // 4) // (4 * leaves)
    for first, stop in paced(device, len(queries), n * operands.pair_cost() * 4, BLOCK_QUERIES, max(most, 1)):
        bounds = xp.empty((stop - first, leaves), np.float32)
        operands.launch(
            instance("Screener", structs.norm_code(window.p)), first, stop, None, slack, shrink, [1.0], bounds
        )
        levels = structs.levels_struct(levels_above(device, bounds))
        screen = structs.Screen(levels, first, float(window.divisors_and_radius()[1] / unit))
        for slots in paced_walks(device, stop - first, xp.arange(first, stop), leaves, structs.LEAF * search_cost, 4):
            yield slots, screen
