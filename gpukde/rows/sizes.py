"""How many rows or queries to work on at a time."""

import math
from typing import Any

from gpukde.backends.protocol import Backend

CHUNK_BYTES = 2**29
SMALL_BYTES = 2**28
"""Work that needs less than this is done without asking how much memory is free."""
LEAST_ROWS = 64


def table_shape(data: Any) -> tuple[int, int]:
    """Return the rows and columns of an array or a data frame, and zeros for anything else."""
    shape = getattr(data, "shape", ())
    return (shape[0], math.prod(shape[1:])) if shape and isinstance(shape[0], int) else (0, 0)


def row_bytes(columns: int) -> int:
    """Return the memory that working on one row takes: the row, its sorted copies, its keys and its sums."""
    return 8 * (4 * columns + 12)


def rows_that_fit(backend: Backend, columns: int, most_bytes: int | None = None) -> int:
    """Return the rows of a chunk. It takes a quarter of the free memory: the rest is for queries, sums and lattices."""
    return max(LEAST_ROWS, min(most_bytes or CHUNK_BYTES, backend.free_memory() // 4) // row_bytes(columns))


def batch_size(backend: Backend, count: int, columns: int, reserved: int = 0) -> int | None:
    """Return how many of ``count`` queries to take at a time, or None if all fit.

    ``reserved`` is the memory that the work on the data may yet take.
    """
    each = row_bytes(columns)
    if max(count * each, reserved) <= SMALL_BYTES or count <= LEAST_ROWS:
        return None
    free = backend.free_memory()
    room = min(free // 2, max(free - reserved, free // 8))
    return None if count * each <= room else max(LEAST_ROWS, 2 * room // 3 // each)
