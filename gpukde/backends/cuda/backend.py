"""The CUDA backend: which kernel serves which job."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np

from gpukde.backends.cuda import grid, lattice, search, tiles, tree, wide
from gpukde.backends.cuda.device import Device, blocks
from gpukde.backends.cuda.operands import BLOCK_QUERIES
from gpukde.backends.cuda.tree import MOST_BOXED_DIMS, Tree
from gpukde.backends.protocol import Costs, Neighbours
from gpukde.backends.values import Array, Frame, Points, Queries, Request, Sums
from gpukde.bandwidth import Window

log = logging.getLogger("gpukde.sums")


class CudaBackend:
    name = "cuda"
    costs = Costs(
        call=2.5e-4,
        pair=3e-13,
        pair_axis=2e-14,
        ordered_point=8e-10,
        lattice_point=3e-10,
        window_node=1e-13,
        cell_node=4e-12,
        lattice_node=2e-11,
        multiply_add=1e-13,
        product=4.5e-14,
        product_numbers=2**25,
        selection=0.5,
        grid_dims=range(4, MOST_BOXED_DIMS + 1),
        overreach=1.1,
        fewest_in_two_passes=500,
    )

    def __init__(self, device: Device) -> None:
        self.device, self.xp = device, device.xp
        # The costs are those of a card whose float64 runs at half the rate of its float32.
        slower, costs = max(device.double_slowdown / 2, 1), self.costs
        self.costs = replace(
            costs, double=slower, multiply_add=costs.multiply_add * slower, product=costs.product * slower
        )

    def asarray(self, array: Any, copy: bool = False) -> Array:
        return self.device.asarray(array, copy)

    def selected(self) -> AbstractContextManager[Any]:
        return self.device.selected()

    def to_host(self, array: Array) -> np.ndarray:
        return self.device.to_host(array)

    def synchronize(self) -> None:
        self.device.synchronize()

    def free_memory(self) -> int:
        return self.device.free_memory()

    def fetch(self, array: np.ndarray) -> Callable[[], Array]:
        return self.device.fetch(array)

    def ndtr(self, array: Array) -> Array:
        return self.device.ndtr(array)

    def unscaled(self, total: Array, log_scale: Array, log_unit: float) -> Array:
        out, fields = self.xp.empty(len(total)), (self.xp.ascontiguousarray(total), log_scale, float(log_unit))
        if len(total):
            self.device.launch("finish.cu", "unscaled<0>", (blocks(len(total), 256),), 256, *fields, len(total), out)
        return out

    def extent(self, points: Array) -> tuple[np.ndarray, np.ndarray]:
        return tree.extent(self.device, points)

    def build_tree(self, points: Points, scales: np.ndarray | None) -> Tree:
        return Tree(self.device, points, scales)

    def tile_sums(self, tree: Tree, queries: Queries, request: Request, stretches: Sequence[float]) -> list[Sums]:
        if tree.dims >= wide.LEAST_TENSOR_DIMS and not request.order and queries.radii is None:
            probe = wide.PairProbe(tree, queries, request.window)
            arithmetic = probe.arithmetic(request)
            if arithmetic == "tensor" or (arithmetic and tree.dims > MOST_BOXED_DIMS):
                log.debug("tensor cores" if arithmetic.endswith("tensor") else "registers")
                return wide.wide_sums(tree, queries, request, stretches, arithmetic)
        if request.has_slopes or tree.dims > MOST_BOXED_DIMS or len(request.window.affinities) > tiles.MOST_KEYS:
            return [Sums.unknown(self.xp, len(request.terms), len(queries)) for _ in stretches]
        return tiles.tile_sums(tree, queries, request, stretches)

    def exact_sums(self, tree: Tree, queries: Queries, request: Request) -> Sums:
        is_large = len(tree.points) * len(queries) > self.costs.direct_pairs
        if is_large and (found := search.split_sums(tree, queries, request)):
            return found
        plain = not request.order and queries.radii is None
        if plain and tree.dims > MOST_BOXED_DIMS and tree.scales is not None and len(queries) >= BLOCK_QUERIES:
            probe = wide.PairProbe(tree, queries, request.window)
            if probe.wants_double(request):
                [sums] = wide.wide_sums(tree, queries, request, [1.0], "double")
                return sums.settled(
                    self.xp, request.rtol, queries, lambda _, rest: search.careful_sums(tree, rest, request)
                )
        return search.careful_sums(tree, queries, request)

    def grid_sums(self, tree: Tree, axes: Sequence[np.ndarray], request: Request) -> Array:
        return grid.grid_sums(tree, axes, request)

    def nearest(self, tree: Tree, queries: Queries, k: int, p: float, after: Neighbours | None) -> Neighbours:
        return search.nearest(tree, queries, k, p, after)

    def row_at_weight(self, points: Points, queries: Queries, window: Window, span: Array, target: Sums) -> Array:
        return search.row_at_weight(Tree(self.device, points, None), queries, window, span, target)

    def spread(self, points: Points, columns: Sequence[int], frame: Frame, layers: Array | None = None) -> Array:
        return lattice.spread(self.device, points, columns, frame, layers)

    def gather(self, queries: Array, fields: Array, frame: Frame, layers: Array | None = None) -> Array:
        return lattice.gather(self.device, queries, fields, frame, layers)
