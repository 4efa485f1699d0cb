"""Fast searches that propose neighbours, and say how near any point that they passed over can be.

``propose(queries, count, p)`` returns (m, count) distinct rows and, for each query, a bound that no other row's
distance is below. ``count`` is less than the number of points.
"""

import numpy as np
from scipy.spatial import cKDTree

from gpukde.backends.host.distance import norm
from gpukde.backends.host.threads import run_all
from gpukde.backends.values import probe_rows

BLOCK_BYTES = 2**20
SLACK = 1 - 1e-12


class LineScreen:
    """For one dimension, where a query's neighbours are a run of the sorted points."""

    queries_at_once = 2048

    def __init__(self, points: np.ndarray) -> None:
        self.rows = np.argsort(points[:, 0])
        self.x = np.concatenate([[-np.inf], points[self.rows, 0], [np.inf]])

    def propose(self, queries: np.ndarray, count: int, p: float) -> tuple[np.ndarray, np.ndarray]:
        q, x, last = queries[:, 0], self.x, len(self.rows) - count
        # Bisect for the first run that gains nothing by moving on.
        start = np.clip(np.searchsorted(x, q) - 1 - count, 0, last)
        for step in 2 ** np.arange(count.bit_length())[::-1]:
            later = np.minimum(start + step, last)
            start = np.where(q - x[later] > x[later + count] - q, later, start)
        bound = np.minimum(q - x[start], x[start + count + 1] - q)
        # The bound goes through the same formula as the distances, whose squares may underflow.
        return self.rows[start[:, None] + np.arange(count)], norm([np.maximum(bound, 0)], p)


class KdScreen:
    """For few dimensions, under any norm."""

    queries_at_once = 4096

    def __init__(self, points: np.ndarray) -> None:
        self.tree = cKDTree(points, leafsize=24)

    def propose(self, queries: np.ndarray, count: int, p: float) -> tuple[np.ndarray, np.ndarray]:
        distances, rows = self.tree.query(queries, count, p=p)
        # Where distances overflow, the tree reports no row.
        found = distances[:, -1] < np.inf
        return np.minimum(rows, self.tree.n - 1), np.where(found, distances[:, -1] * SLACK, 0.0)


class PairScreen:
    """For many dimensions under other norms than the Euclidean, where scikit-learn's formula cannot cancel."""

    queries_at_once = 1024

    def __init__(self, points: np.ndarray) -> None:
        self.points = points

    def propose(self, queries: np.ndarray, count: int, p: float) -> tuple[np.ndarray, np.ndarray]:
        from sklearn.neighbors import NearestNeighbors

        distances, rows = (
            NearestNeighbors(n_neighbors=count, algorithm="brute", p=p).fit(self.points).kneighbors(queries)
        )
        overflow = 1e300 if p == np.inf else 1e300 ** (1 / p)
        return rows, np.where(distances[:, -1] < overflow, distances[:, -1] * SLACK, 0.0)


class ProductScreen:
    """For many Euclidean dimensions: a lower bound on every squared distance, from one matrix product.

    The bound is ``(1 − ε)(|q|² + |x|²) − 2 q·x`` about the data's middle, with ε above the worst rounding.
    """

    queries_at_once = 256

    def __init__(self, points: np.ndarray, dtype: type = np.float32) -> None:
        n, d = points.shape
        probe = points[probe_rows(n, 257)]
        self.centre = np.median(probe, axis=0)
        self.unit = float(np.median(abs(probe - self.centre).max(axis=1))) or 1.0
        self.dtype, self.shrink = dtype, 1 - (d + 8) * float(np.finfo(dtype).eps)
        # In a shuffled order the first points met already give a tight threshold, however the data were sorted.
        self.rows = np.random.default_rng(0).permutation(n)
        self.factors: np.ndarray = np.empty((n, d + 1), dtype)

        def fill(start: int) -> None:
            centred = self._centred(points.take(self.rows[start : start + 4096], axis=0))
            self.factors[start : start + 4096, :d] = centred
            self.factors[start : start + 4096, d] = self.shrink * np.einsum("nk,nk->n", centred, centred)

        run_all(fill, range(0, n, 4096))

    def _centred(self, points: np.ndarray) -> np.ndarray:
        """Clipping keeps squares finite, and lengthens no distance."""
        centred = points - self.centre
        centred /= self.unit
        return centred.clip(-1e15, 1e15, out=centred)

    def propose(self, queries: np.ndarray, count: int, p: float) -> tuple[np.ndarray, np.ndarray]:
        (n, width), m, centred = self.factors.shape, len(queries), self._centred(queries)
        right: np.ndarray = np.ones((width, m), self.dtype)
        right[:-1] = -2 * centred.T
        done = min(n, max(512, 8 * count))
        bounds, places = _least(right.T @ self.factors[:done].T, np.broadcast_to(np.arange(done), (m, done)), count)
        step = max(256, BLOCK_BYTES // right[0].nbytes)
        while done < n:
            stop, threshold, hits, values = min(n, 4 * done), bounds.max(axis=1), [], []
            for start in range(done, stop, step):
                block = self.factors[start : min(start + step, stop)] @ right
                passed = np.flatnonzero(block < threshold)
                hits.append(passed + start * m)
                values.append(block.take(passed))
            bounds, places = _merged(bounds, places, np.concatenate(hits), np.concatenate(values))
            done = stop
        squares = bounds.max(axis=1) + self.shrink * np.einsum("mk,mk->m", centred, centred) - 1e-30
        return self.rows[places], np.sqrt(np.maximum(squares, 0)) * (self.unit * SLACK)


def _least(values: np.ndarray, places: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    best = np.argpartition(values, count - 1, axis=1)[:, :count]
    return np.take_along_axis(values, best, axis=1), np.take_along_axis(places, best, axis=1)


def _merged(
    bounds: np.ndarray, places: np.ndarray, hits: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each query's least bounds, among those it has and the ``hits``, numbered ``place * m + query``."""
    m, count = bounds.shape
    place, query = np.divmod(hits, m)
    order = np.argsort(query.astype(np.uint16), kind="stable")
    query, sizes = query[order], np.bincount(query, minlength=m)
    slot = count + np.arange(len(hits)) - (np.cumsum(sizes) - sizes)[query]
    all_bounds = np.full((m, count + sizes.max()), np.inf, bounds.dtype)
    all_places = np.zeros(all_bounds.shape, np.intp)
    all_bounds[:, :count], all_places[:, :count] = bounds, places
    all_bounds[query, slot], all_places[query, slot] = values[order], place[order]
    return _least(all_bounds, all_places, count)
