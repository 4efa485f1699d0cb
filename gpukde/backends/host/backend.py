"""The NumPy backend."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from scipy.special import ndtr

from gpukde.backends.host import lattice
from gpukde.backends.host.copies import without_copies
from gpukde.backends.host.memory import free_memory
from gpukde.backends.host.nearest import nearest
from gpukde.backends.host.row_at_weight import row_at_weight
from gpukde.backends.host.tiles import block_sums
from gpukde.backends.host.tree import Tree
from gpukde.backends.protocol import Costs
from gpukde.backends.values import Queries, Request, Sums
from gpukde.dlpack import host_array


class HostBackend:
    name = "numpy"
    xp: Any = np
    costs = Costs(
        call=3e-4,
        pair=6e-10,
        pair_axis=2e-11,
        ordered_point=5e-7,
        lattice_point=5e-8,
        window_node=8e-11,
        cell_node=2e-9,
        lattice_node=3e-9,
        multiply_add=3e-11,
        product=2e-11,
        product_numbers=2**19,
        selection=2.0,
    )

    build_tree = staticmethod(Tree)
    nearest = staticmethod(nearest)
    row_at_weight = staticmethod(row_at_weight)
    spread = staticmethod(lattice.spread)
    gather = staticmethod(lattice.gather)
    ndtr = staticmethod(ndtr)
    free_memory = staticmethod(free_memory)
    to_host = staticmethod(np.asarray)
    selected = staticmethod(nullcontext)

    def asarray(self, array: Any, copy: bool = False) -> np.ndarray:
        return np.array(host_array(array), dtype=np.float64, order="C", copy=copy or None)

    def fetch(self, array: np.ndarray) -> Callable[[], np.ndarray]:
        return functools.partial(self.asarray, array)

    def synchronize(self) -> None:
        """NumPy queues nothing."""

    def unscaled(self, total: np.ndarray, log_scale: np.ndarray, log_unit: float) -> np.ndarray:
        with np.errstate(divide="ignore", over="ignore"):
            return np.exp(np.log(total) + log_scale - log_unit)

    def extent(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # NumPy is slow down the rows of a narrow table, so fold many rows into one first.
        n, d = points.shape
        folded = n // 256 * 256
        if folded > 256 and d < 64:
            wide = points[:folded].reshape(-1, 256 * d)
            points = np.vstack([wide.min(axis=0).reshape(-1, d), wide.max(axis=0).reshape(-1, d), points[folded:]])
        return points.min(axis=0), points.max(axis=0)

    def tile_sums(self, tree: Tree, queries: Queries, request: Request, stretches: Sequence[float]) -> list[Sums]:
        tree = tree if queries.leave_out or request.window.mixing else without_copies(tree)
        return block_sums(tree, queries, request, stretches, careful=False)

    def exact_sums(self, tree: Tree, queries: Queries, request: Request) -> Sums:
        return block_sums(tree, queries, request, [1.0], careful=True)[0]
