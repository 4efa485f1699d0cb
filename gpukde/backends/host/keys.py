"""The log weights that factors and groups give to the pairs of a tile of queries."""

import numpy as np

from gpukde.backends.values import Comparison


class TileKeys:
    """A table's columns are picked once for the tile, so that a block of pairs only copies rows."""

    def __init__(self, compared: list[Comparison], dtype: type) -> None:
        self.compared = compared
        self.tables = [
            None if each.affinity.table is None else each.affinity.table.take(each.of_queries, axis=1).astype(dtype)
            for each in compared
        ]

    def add(self, exponents: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Add them, in place, to the (points, queries) exponents of these rows."""
        for (affinity, of_rows, of_queries), table in zip(self.compared, self.tables, strict=True):
            # Padding is numbered on from the last row.
            keys = of_rows[rows % len(of_rows)]
            if table is not None:
                exponents += table.take(keys, axis=0)
                continue
            same = np.flatnonzero(keys[:, None] == of_queries)
            kept = exponents.flat[same] + affinity.same
            if affinity.other:
                exponents += affinity.other
            exponents.flat[same] = kept
        return exponents
