"""Exact nearest neighbours on the CPU."""

import numpy as np

from gpukde.backends.host.distance import differences, norm
from gpukde.backends.host.threads import run_all
from gpukde.backends.host.tree import Tree, split_in_space
from gpukde.backends.protocol import Neighbours
from gpukde.backends.values import Queries


def nearest(tree: Tree, queries: Queries, k: int, p: float, after: Neighbours | None) -> Neighbours:
    (m, d), n = queries.coordinates.shape, len(tree.points)
    found = Neighbours(np.full((m, k), np.inf), np.full((m, k), -1))
    ones = np.ones(d)

    def work(tile: np.ndarray) -> None:
        tile = tile[tile < m]
        q = queries.coordinates[tile].T
        for leaves in tree.near(q, q, ones, p, lambda: found.distances[tile, -1]):
            rows = tree.rows[leaves].ravel()
            distances = norm(differences(q, tree.coordinates[:, leaves].reshape(d, -1), ones), p)
            barred = np.broadcast_to(rows >= n, distances.shape)
            if queries.exclude is not None:
                barred = barred | (rows == queries.exclude[tile, None])
            if after is not None:
                last = after.distances[tile, None]
                barred = barred | (distances < last) | ((distances == last) & (rows <= after.rows[tile, None]))
            distances = np.hstack([found.distances[tile], np.where(barred, np.inf, distances)])
            candidates = np.hstack([found.rows[tile], np.where(barred, -1, rows)])
            best = np.lexsort((candidates, distances))[:, :k]
            found.distances[tile] = np.take_along_axis(distances, best, axis=1)
            found.rows[tile] = np.take_along_axis(candidates, best, axis=1)

    run_all(work, [tile for tile in split_in_space(queries.coordinates, ones, 32) if (tile < m).any()])
    return found
