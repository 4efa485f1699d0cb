"""What a backend is: an array namespace and the few inner loops that need one."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpukde.backends.values import Array, Frame, Points, Queries, Request, Sums
from gpukde.bandwidth import Window


@dataclass(frozen=True)
class Costs:
    """Rough seconds for each unit of work. Only their ratios matter: they choose between paths."""

    call: float
    pair: float
    pair_axis: float
    ordered_point: float
    lattice_point: float
    window_node: float
    cell_node: float
    lattice_node: float
    multiply_add: float
    # A multiply-add of a large float64 matrix product, and how many numbers to give it at a time.
    product: float
    product_numbers: int
    # The time that "auto" aims at. It is reckoned from these costs and never from a clock, so the choice repeats.
    selection: float
    # How many times more float64 costs than on a machine that runs it at half the rate of float32.
    double: float = 1.0
    # The numbers of axes for which there is a `GridBackend`.
    grid_dims: range = range(0)
    # How much wider than a window, along each axis, is the box of points that a tile of queries meets.
    overreach: float = 1.4
    # Tiles that fit their windows closely gain by stopping early and redoing a few queries, if there are this many.
    fewest_in_two_passes: float = math.inf
    # Up to this many pairs go straight to the careful pass.
    direct_pairs: int = 10**6
    # `gpukde.sums.forcing` sets these: seconds counted against tiles beside a lattice, and the rows of a chunk.
    tiles_handicap: float = 0.0
    chunk_rows: int | None = None


class Neighbours(NamedTuple):
    """Distances and row numbers, (m, k) each, ordered by distance and then by row."""

    distances: Array
    rows: Array


class Backend(Protocol):
    name: str
    xp: Any
    costs: Costs

    def asarray(self, array: Any, copy: bool = False) -> Array:
        """Return a NumPy or DLPack array as a C-contiguous float64 array on this backend."""

    def fetch(self, array: np.ndarray) -> Callable[[], Array]:
        """Start bringing a host array over. The returned function waits, and gives what `asarray` would."""

    def selected(self) -> AbstractContextManager[Any]:
        """Make this backend's device the current one. Each thread has its own, and a new thread starts at the first."""

    def to_host(self, array: Array) -> np.ndarray: ...

    def synchronize(self) -> None:
        """Wait for this thread's queued work, so that other threads may read its results."""

    def free_memory(self) -> int:
        """Return how many more bytes can be allocated."""

    def ndtr(self, array: Array) -> Array:
        """Return the standard normal distribution function, elementwise."""

    def unscaled(self, total: Array, log_scale: Array, log_unit: float) -> Array:
        """Return ``total * exp(log_scale − log_unit)``, where the second factor alone may overflow."""

    def extent(self, points: Array) -> tuple[np.ndarray, np.ndarray]:
        """Return each column's least and greatest value on the host; NaN if the column holds one."""

    def build_tree(self, points: Points, scales: np.ndarray | None) -> Any:
        """Cut the points into tiles. With ``scales``, a length per column, order them in space and box the tiles."""

    def tile_sums(self, tree: Any, queries: Queries, request: Request, stretches: Sequence[float]) -> list[Sums]:
        """The fast pass: sums with error estimates, at the request's window times each stretch (at most 1)."""

    def exact_sums(self, tree: Any, queries: Queries, request: Request) -> Sums:
        """The careful pass: sums within ``rtol`` at any distance from the data."""

    def nearest(self, tree: Any, queries: Queries, k: int, p: float, after: Neighbours | None) -> Neighbours:
        """Return the k nearest points that come after ``after``, (m,) each; ``(inf, −1)`` where they run out."""

    def row_at_weight(self, points: Points, queries: Queries, window: Window, span: Array, target: Sums) -> Array:
        """Return for each query the first row at which the running weight reaches ``target``'s total.

        The walk covers rows ``span[0]`` to ``span[1] − 1``. It stops only at rows of positive weight, at the last of
        them if the total is never reached, and gives −1 if there is none.
        """

    def spread(self, points: Points, columns: Sequence[int], frame: Frame, layers: Array | None = None) -> Array:
        """Add each point's window, times its weight and its value in each column, onto the lattice.

        The result has shape (columns, *frame.stacked). ``layers`` holds each point's layer, in int32. Points outside
        the frame are passed over.
        """

    def gather(self, queries: Array, fields: Array, frame: Frame, layers: Array | None = None) -> Array:
        """Return the (fields, m) sums of the fields under each query's window; zero outside the frame."""


class GridBackend(Backend, Protocol):
    def grid_sums(self, tree: Any, axes: Sequence[np.ndarray], request: Request) -> Array:
        """Return a normal window's (terms, nodes) sums of value columns, from float32 products over an ordered tree.

        It skips what the request allows. A pair errs by 2e-6 of itself, or by 2^−180. Weights times values are
        held in float32.
        """
