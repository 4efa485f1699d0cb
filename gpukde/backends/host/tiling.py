"""Cutting queries into tiles: small ones meet fewer points that they do not need, and large ones share more work."""

import numpy as np

from gpukde.backends.host.distance import differences, norm
from gpukde.backends.host.threads import thread_count
from gpukde.backends.host.tree import LEAF, Tree, split_evenly, split_in_space
from gpukde.backends.values import Queries, Request, probe_rows

# Up to this dimension boxes are tight enough for a tile's extent to matter.
BOXED_DIMS = 4
GROUPS = 16
SIZES = 2 ** np.arange(3, 13)
# In units of a pair under the Euclidean norm, in the fast pass.
TILE_COST, POINT_COST, OTHER_PAIR_COST = 1e6, 60, 3
THREADED_PAIRS = 2e7
GAUSSIAN_REACH = 6.5


def useful_threads(tree: Tree, queries: Queries) -> int:
    """A small job's threads would mostly wait their turns at the interpreter's lock."""
    return thread_count() if queries.coordinates.size / 32 + len(queries) > THREADED_PAIRS / len(tree.points) else 1


def query_tiles(tree: Tree, queries: Queries, request: Request, careful: bool) -> list[np.ndarray]:
    """Return the queries of each tile. In few dimensions, each run of a tile's `GROUPS` lies close together."""
    (m, d), n = queries.coordinates.shape, len(tree.points)
    boxed = tree.ordered and d <= BOXED_DIMS
    size = _cheapest_size(tree, queries, request, careful) if boxed else min(max(256, 2**20 // n), 4096)
    size = min(size, -(-m // useful_threads(tree, queries)))
    if boxed:
        return _boxed_tiles(tree, queries.coordinates, request.window.bandwidth, size)
    tiles = (
        split_in_space(queries.coordinates, request.window.bandwidth, size) if tree.ordered else split_evenly(m, size)
    )
    return [rows for tile in tiles if len(rows := tile[tile < m])]


def _boxed_tiles(tree: Tree, q: np.ndarray, scales: np.ndarray, size: int) -> list[np.ndarray]:
    """Split in space, and again where a tile lies around far more points than it has queries, as in heavy tails."""
    n, tiles = len(tree.points), []
    probe = tree.points.coordinates[probe_rows(n, 256)].T[:, None]
    for tile in split_in_space(q, scales, size, GROUPS):
        rows = tile[tile < len(q)]
        if len(rows) > 4 * GROUPS and len(rows) * n > TILE_COST * 16 and len(q) < n:
            _, low, high = group_boxes(np.ascontiguousarray(q.take(rows, axis=0).T), GROUPS)
            enclosed = n * ((low[..., None] <= probe) & (probe <= high[..., None])).all(axis=0).any(axis=0).mean()
            if enclosed * len(rows) > 4 * TILE_COST and enclosed > n / 64:
                tiles += [rows[part] for part in _boxed_tiles(tree, q[rows], scales, len(rows) // 4)]
                continue
        tiles += [rows] * bool(len(rows))
    return tiles


def group_boxes(q: np.ndarray, groups: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut (d, m) queries into runs. Return where each starts, and their low and high corners, (d, runs) each."""
    starts = np.arange(0, q.shape[1], -(-q.shape[1] // groups))
    return starts, np.minimum.reduceat(q, starts, axis=1), np.maximum.reduceat(q, starts, axis=1)


def _cheapest_size(tree: Tree, queries: Queries, request: Request, careful: bool) -> int:
    """A tile meets the points in a cube whose side adds up those of its own queries, a window and a leaf."""
    (m, d), n, window = queries.coordinates.shape, len(tree.points), request.window
    probe = queries.take(probe_rows(m, 16))

    def distances(others: np.ndarray) -> np.ndarray:
        some = others[probe_rows(len(others), 1024)]
        with np.errstate(over="ignore"):
            return norm(differences(probe.coordinates.T, some.T, window.bandwidth), window.p)

    to_points, to_queries = distances(tree.points.coordinates), distances(queries.coordinates)
    reach = (1.0 if window.profile.compact else GAUSSIAN_REACH) * (1 if probe.radii is None else probe.radii[:, None])
    held = n * np.mean(to_points <= reach)
    # The points for each query, where the queries lie: a grid's empty parts have next to none.
    nearby = np.sort(to_queries, axis=1)[:, min(8, m - 1), None]
    each = n / m * np.mean(to_points <= nearby) / np.mean(to_queries <= nearby)
    met = np.minimum(n, ((SIZES * each) ** (1 / d) + held ** (1 / d) + LEAF ** (1 / d)) ** d)
    if careful and not window.profile.compact:
        # Far from the points, a group of queries meets them to the depth of its own width.
        widths = 2 * nearby * (SIZES / GROUPS / max(8 * m / 1024, 1)) ** (1 / d)
        limits = np.hypot(to_points.min(axis=1, keepdims=True), reach) + widths
        met = np.maximum(met, n * np.mean(to_points[:, None] <= limits[..., None], axis=(0, 2)))
    pair = (1 if window.p == 2 and not careful else OTHER_PAIR_COST) * (1 + request.order / 2)
    costs = (TILE_COST + met * POINT_COST) / SIZES + met * pair
    # Of sizes that cost about the same, the least has the smallest offsets, and so the least rounding.
    return int(SIZES[np.argmax(costs <= 1.05 * costs.min())])
