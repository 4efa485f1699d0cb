"""Launching the kernels that meet all pairs in many dimensions: on the tensor cores, or tiled in registers."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from gpukde.backends.cuda import structs
from gpukde.backends.cuda.device import blocks, instance
from gpukde.backends.cuda.operands import BLOCK_QUERIES, LARGEST, Arithmetic, Operands, steps_and_chunks
from gpukde.backends.cuda.pacing import Slots, paced, paced_walks
from gpukde.backends.cuda.terms import in_groups
from gpukde.backends.cuda.tree import Tree, levels_above
from gpukde.backends.values import Array, Queries, Request, Sums, comparisons
from gpukde.bandwidth import Window
from gpukde.kernels import Gaussian, Power

LEAST_TENSOR_DIMS = 8
MOST_TERMS = 8
SCREEN_BYTES = 2**29
ROUNDOFF = {"tensor": 6e-8, "exact tensor": 6e-8, "float": 6e-8, "double": 1.2e-16}
# A Gaussian's weight below 2^−FARTHEST is lost.
FARTHEST = {"tensor": 120.0, "exact tensor": 1000.0, "float": 120.0, "double": 1000.0}
# Products of high parts add up exactly within this many of their steps from the centre.
EXACT_STEPS = 2800


def _unit(window: Window) -> float:
    return 1.0 if window.profile.compact else structs.GAUSSIAN_UNIT


def exact_error(d: int, step: float, offset: Any, far: Any) -> Any:
    """Return the error of a squared distance in "exact tensor": of the small products, and of the third parts."""
    return ROUNDOFF["exact tensor"] * ((6 + 2 * min(blocks(d, 16), 6)) * step * (2 * offset + far) + 3 * far)


def relative_error(arithmetic: Arithmetic, d: int, p: float, offset: Any, far: Any) -> Any:
    """Return the error of a squared distance ``far²`` from a query ``offset`` away from the centre."""
    if arithmetic == "tensor":
        return ROUNDOFF[arithmetic] * (
            (2 + 24 / d + steps_and_chunks(arithmetic, d)[0] * 0.8) * offset**2 + (1.5 + 8 / d) * far**2 + math.sqrt(d)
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
        points, picked = ((x - tree.centre) * (_unit(window) / window.bandwidth) for x in (points, picked))
        self.offset = float(np.median(np.linalg.norm(picked, window.p, axis=1)))
        self.spread = float(np.median(np.abs(points[:63]).max(axis=1))) / _unit(window) or 1.0
        self.squares = cdist(picked, points, "minkowski", p=window.p) ** 2
        if queries.exclude is not None:
            self.squares[self.squares == 0] = np.inf
        self.nearest, self.keyed = self.squares.min(axis=1), bool(comparisons(tree.points, queries, window))

    @property
    def step(self) -> float:
        """The step of the high parts that leaves room for queries a few times as far out as most."""
        return 2.0 ** math.ceil(math.log2(min(4 * self.offset + 20, 1e4) / EXACT_STEPS))

    def arithmetic(self, request: Request) -> Arithmetic | None:
        """Return the fastest arithmetic that most queries can bear, or None if a screened search is better."""
        window, d = self.window, self.tree.dims
        profile = window.profile
        smooth = isinstance(profile, Gaussian) or (isinstance(profile, Power) and profile.inner == 2)
        options: list[Arithmetic] = ["float"] if request.single and structs.fits_single(window.p) else []
        if options and smooth and window.p == 2 and self.tree.device.has_tensor_cores and d >= LEAST_TENSOR_DIMS:
            options.insert(0, "tensor")
            if window.is_normal and not self.keyed:
                # Cards with slow float64 mostly have slower tensor cores too.
                options.insert(2 if self.tree.device.double_slowdown > 2 else 1, "exact tensor")
        far = 1.0 if profile.compact else math.sqrt(float(np.median(self.nearest)) + 4)
        for option in options:
            offset = self.offset * (1 + 2 / math.sqrt(d))
            if option == "exact tensor":
                error = exact_error(d, self.step, offset, far)
            else:
                error = relative_error(option, d, window.p, offset, far)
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


def wide_sums(
    tree: Tree, queries: Queries, request: Request, stretches: Sequence[float], arithmetic: Arithmetic
) -> list[Sums]:
    """Return sums of plain value columns over all pairs, with error estimates."""
    if arithmetic == "exact tensor":
        return [_exact_sums(tree, queries, replace(request, window=request.window.scaled(s))) for s in stretches]
    xp, points, window, d = tree.xp, tree.points, request.window, tree.dims
    operands = Operands(tree, queries, window, arithmetic, _unit(window))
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

    def reducer(columns: int) -> str:
        shape = (
            structs.norm_code(window.p),
            len(stretches),
            columns,
            queries.exclude is not None,
            operands.keys.size > 0,
        )
        return instance("Summer", structs.real(arithmetic != "double"), *structs.profile_code(window.profile), *shape)

    def finished(sums: Array, inside: Array, stretch: float) -> Sums:
        return Sums(xp.zeros(len(queries)), sums, error_of(sums[0], inside, stretch))

    return _summed(operands, request, stretches, reducer, band, finished)


def _exact_sums(tree: Tree, queries: Queries, request: Request) -> Sums:
    xp, points, step = tree.xp, tree.points, PairProbe(tree, queries, request.window).step
    operands = Operands(tree, queries, request.window, "exact tensor", structs.GAUSSIAN_UNIT, step)

    def reducer(columns: int) -> str:
        return instance("ShiftedSummer", columns, queries.exclude is not None)

    def finished(sums: Array, heaviest: Array, _: float) -> Sums:
        scaled, floor = sums / heaviest, len(points) * 2.0**-120
        # Jensen's inequality bounds the pairs' mean exponent: less the shift, and whole.
        shifted = xp.maximum(math.log2(points.total_weight) - xp.log2(scaled[0] + floor), 0)
        far = xp.sqrt(xp.maximum(shifted - xp.log2(heaviest), 0))
        error = math.log(2) * (exact_error(tree.dims, step, operands.offsets, far) + 6e-8 * shifted) + 20 * 6e-8
        # The sums were added up unscaled, where float64 could underflow too.
        error = scaled[0] * error + floor + 1e-300 / heaviest / request.window.magnitudes.least
        return Sums(
            xp.log(heaviest), scaled, xp.where(operands.offsets + far / 2 < EXACT_STEPS * step, error, math.inf)
        )

    return _summed(operands, request, [1.0], reducer, None, finished)[0]


def _summed(
    operands: Operands,
    request: Request,
    stretches: Sequence[float],
    reducer: Callable[[int], str],
    band: Array | None,
    finished: Callable[[Array, Array, float], Sums],
) -> list[Sums]:
    """``finished`` takes a window's sums, the reducer's last row and the stretch."""
    xp, points, m = operands.xp, operands.tree.points, len(operands.queries)

    def run(request: Request, stretches: Sequence[float]) -> list[Sums]:
        count = len(request.terms)
        columns = xp.zeros((count, operands.padded_points), operands.dtype)
        for column, term in zip(columns, request.terms, strict=True):
            column[: len(points)] = points.amounts(term.value)
        out = xp.zeros((len(stretches) * count + 1, m))
        for first, stop in paced(operands.tree.device, m, len(points) * operands.pair_cost(), BLOCK_QUERIES):
            operands.launch(reducer(count), first, stop, columns, band, 1.0, stretches, out)
        parts = out[:-1].reshape(len(stretches), count, m)
        return [finished(part, out[-1], stretch) for part, stretch in zip(parts, stretches, strict=True)]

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
        operands = Operands(
            tree, queries, window, "tensor", unit, deflation=1 - 3e-7 * (4 + sum(steps_and_chunks("tensor", d)))
        )
        slack, shrink = xp.full(len(queries), 1e-3 * math.sqrt(d)), 1 - 1e-6
    else:
        operands = Operands(tree, queries, window, "float", unit)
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
