"""Exact nearest neighbours on the CPU.

A screen proposes a few more rows than are wanted, and the plain formula ranks them. A query is settled if no row
passed over can be as near as its k-th. The others, mostly those with many ties, walk the tree's leaves.
"""

import functools
import math
from collections.abc import Callable, Iterator
from weakref import WeakKeyDictionary

import numpy as np

from gpukde.backends.host.distance import differences, norm
from gpukde.backends.host.nearest_screens import KdScreen, LineScreen, PairScreen, ProductScreen
from gpukde.backends.host.threads import run_all, thread_count
from gpukde.backends.host.tree import Tree, split_in_space
from gpukde.backends.protocol import Neighbours
from gpukde.backends.values import Queries, probe_rows

DIRECT_NUMBERS = 2**14
BLOCK_NUMBERS = 2**20
WALK_FROM = 512
PROBE = 64

Screen = KdScreen | LineScreen | PairScreen | ProductScreen
_screens: WeakKeyDictionary[Tree, dict[Callable[..., Screen], Screen]] = WeakKeyDictionary()
_double_product = functools.partial(ProductScreen, dtype=np.float64)


def nearest(tree: Tree, queries: Queries, k: int, p: float, after: Neighbours | None) -> Neighbours:
    search = _Search(tree, queries, k, p, after)
    pending = np.arange(len(queries))
    for kind, counts in search.attempts():
        pending = search.climb(kind, counts, pending)
    if len(pending):
        search.walk(pending)
    return search.found


class _Search:
    def __init__(self, tree: Tree, queries: Queries, k: int, p: float, after: Neighbours | None) -> None:
        self.tree, self.queries, self.k, self.p, self.after = tree, queries, k, p, after
        self.points = tree.points.coordinates
        self.found = Neighbours(np.full((len(queries), k), np.inf), np.full((len(queries), k), -1))

    def attempts(self) -> Iterator[tuple[Callable[..., Screen], list[int]]]:
        """Yield the screens worth trying in turn, with the ever larger numbers of rows that each should propose."""
        (n, d), wanted = self.points.shape, self.k + (self.queries.exclude is not None)
        if n * d * len(self.queries) <= DIRECT_NUMBERS:
            return
        few, many = wanted + 1, 2 * wanted + 32
        ladders: dict[Callable[..., Screen], list[int]]
        if d == 1:
            ladders = {LineScreen: [few, many]}
        elif d <= 4 or math.log2(n) > d + (8 if self.p == 2 else 2):
            ladders = {KdScreen: [few, few + 4 + wanted // 4, many]} if wanted < WALK_FROM or d > 4 else {}
        elif self.p == 2:
            ladders = {ProductScreen: [few + 6 + wanted // 8], _double_product: [many]}
        else:
            ladders = {PairScreen: [few + 4, many]}
        for kind, counts in ladders.items():
            yield kind, [count for count in counts if 2 * count <= n and (self.after is None or count == many)]

    def climb(self, kind: Callable[..., Screen], counts: list[int], pending: np.ndarray) -> np.ndarray:
        """Screen with each count in turn, but for those that a probe finds too short to get past the ties."""
        for count in counts:
            if count < counts[-1] and len(pending) > 32 * PROBE:
                probe = pending[probe_rows(len(pending), PROBE)]
                if len(self.screen(kind, count, probe)) > 0.4 * PROBE:
                    continue
            if len(pending):
                pending = self.screen(kind, count, pending)
        return pending

    def screen(self, kind: Callable[..., Screen], count: int, pending: np.ndarray) -> np.ndarray:
        """Answer the pending queries from the screen's proposals, and return those that are not settled."""
        made = _screens.setdefault(self.tree, {})
        if kind not in made:
            with np.errstate(over="ignore"):
                made[kind] = kind(self.points)
        screen, unsettled = made[kind], np.zeros(len(self.queries), dtype=bool)
        if isinstance(screen, KdScreen | LineScreen) and min(len(pending), len(self.points)) > 2**13:
            pending = pending[_coarse_order(self.queries.coordinates[pending])]

        def work(chosen: np.ndarray) -> None:
            q = self.queries.coordinates[chosen]
            rows, bound = screen.propose(q, count, self.p)
            distances = self._barred(self._distances(q, rows), rows, chosen)
            self._keep(chosen, distances, rows)
            unsettled[chosen] = ~(self.found.distances[chosen, -1] < bound)

        size = min(screen.queries_at_once, max(1, BLOCK_NUMBERS // count), max(128, -(-len(pending) // thread_count())))
        blocks = [pending[start : start + size] for start in range(0, len(pending), size)]
        if isinstance(screen, PairScreen):
            # scikit-learn brings its own threads.
            for block in blocks:
                run_all(work, [block])
        else:
            run_all(work, blocks)
        return np.flatnonzero(unsettled)

    def walk(self, pending: np.ndarray) -> None:
        """Answer the pending queries from all the leaves that may hold a neighbour."""
        tree, (n, d), k = self.tree, self.points.shape, self.k
        ones = np.ones(d)
        # What a screen found still bounds the k-th distance.
        known = self.found.distances[:, -1].copy()

        def work(tile: np.ndarray) -> None:
            q, reach = np.ascontiguousarray(self.queries.coordinates[tile].T), known[tile]
            best = np.empty((len(tile), 0)), np.empty((len(tile), 0), np.int64)
            low, high = (q, q) if d <= 8 else (q.min(axis=1, keepdims=True), q.max(axis=1, keepdims=True))
            for leaves in tree.near(low, high, ones, self.p, lambda: reach):
                rows = tree.rows[leaves].ravel()
                order = np.argsort(rows)[: np.count_nonzero(rows < n)]
                rows, x = rows[order], tree.block(leaves)[:, order]
                distances = self._barred(norm(differences(q, x, ones), self.p), rows, tile)
                more = _first(distances, np.broadcast_to(rows, distances.shape), k)
                best = np.hstack([best[0], more[0]]), np.hstack([best[1], more[1]])
                if best[0].shape[1] >= k:
                    np.minimum(reach, np.partition(best[0], k - 1, axis=1)[:, k - 1], out=reach)
                if best[0].shape[1] > 3 * k:
                    by_row = np.argsort(best[1], axis=1)
                    best = _first(np.take_along_axis(best[0], by_row, 1), np.take_along_axis(best[1], by_row, 1), k)
            self._keep(tile, *best)

        size = max(1, min(BLOCK_NUMBERS // k, 32 if tree.ordered else max(16, 2**16 // n)))
        tiles = (tile[tile < len(pending)] for tile in split_in_space(self.queries.coordinates[pending], ones, size))
        run_all(work, [pending[tile] for tile in tiles if len(tile)])

    def _distances(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the (m, count) distances from each query to its own rows."""
        distances = np.empty(rows.shape)
        step = max(1, 2**17 // (rows.shape[1] * queries.shape[1]))
        for start in range(0, len(rows), step):
            gaps = self.points.take(rows[start : start + step], axis=0)
            gaps -= queries[start : start + step, None]
            distances[start : start + step] = norm(np.ascontiguousarray(gaps.transpose(2, 0, 1)), self.p)
        return distances

    def _barred(self, distances: np.ndarray, rows: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """Make the distances of rows left out, or already passed, infinite."""
        if self.queries.exclude is not None:
            distances[rows == self.queries.exclude[chosen, None]] = np.inf
        if self.after is not None:
            last, last_row = (part[chosen, None] for part in self.after)
            distances[(distances < last) | ((distances == last) & (rows <= last_row))] = np.inf
        return distances

    def _keep(self, chosen: np.ndarray, distances: np.ndarray, rows: np.ndarray) -> None:
        """Record the first k of each query's candidates, by distance and then by row."""
        if not (distances[:, 1:] >= distances[:, :-1]).all():
            order = np.argsort(distances, axis=1)
            distances, rows = np.take_along_axis(distances, order, axis=1), np.take_along_axis(rows, order, axis=1)
        level = distances[:, 1:] == distances[:, :-1]
        if level.any():
            tied, n = np.flatnonzero(level.any(axis=1)), len(self.points)
            keys = rows[tied]
            keys[:, 1:] += n * np.cumsum(~level[tied], axis=1)
            rows[tied] = np.sort(keys, axis=1) % n
        distances, count = distances[:, : self.k], min(self.k, rows.shape[1])
        self.found.distances[chosen, :count] = distances
        self.found.rows[chosen, :count] = np.where(distances < np.inf, rows[:, :count], -1)


def _first(distances: np.ndarray, rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the k least of each query's distances, in no order. ``rows`` increase, so ties go to the first."""
    if distances.shape[1] <= k:
        return distances, rows
    edge = np.partition(distances, k - 1, axis=1)[:, k - 1 : k]
    inside = distances <= edge
    if np.count_nonzero(inside) > len(distances) * k:
        tied = distances == edge
        inside ^= tied
        inside |= tied & (np.cumsum(tied, axis=1, dtype=np.int32) <= k - inside.sum(axis=1, keepdims=True))
    return distances[inside].reshape(-1, k), rows[inside].reshape(-1, k)


def _coarse_order(queries: np.ndarray) -> np.ndarray:
    """Return an order in which successive queries lie close together, and so find the tree's nodes in cache."""
    axes = min(queries.shape[1], 3)
    side, cells = int(2 ** (15 / axes)), np.zeros(len(queries), np.int64)
    for column in queries.T[:axes]:
        low, high = np.quantile(column[:: len(column) // 256], [0.01, 0.99], method="nearest") / 2
        cells = cells * side + ((np.clip(column / 2, low, high) - low) / (high - low or 1) * (side - 1)).astype(int)
    return np.argsort(cells.astype(np.uint16), kind="stable")
