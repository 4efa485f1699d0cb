"""Merging the copies of a point, so that rounded data cost only as much as their distinct rows."""

import functools
import math
from weakref import WeakKeyDictionary

import numpy as np

from gpukde.backends.host.tree import NARROW, Tree
from gpukde.backends.values import Points, probe_rows

FEWEST_COPIES = 2

_merged: WeakKeyDictionary[Tree, Tree | None] = WeakKeyDictionary()


class _Merged(Tree):
    """Each point's value columns hold its copies' totals of weight, and of weight times value."""

    @functools.cached_property
    def values(self) -> np.ndarray:
        assert self.points.values is not None
        return np.ascontiguousarray(self.points.values.take(self.rows, axis=1, mode="wrap").transpose(1, 0, 2))


def without_copies(tree: Tree) -> Tree:
    """Return a tree that gives the same fast sums, if no row is left out, from fewer points where many repeat."""
    if not tree.ordered or len(tree.points.low) > NARROW:
        return tree
    if tree not in _merged:
        with np.errstate(all="ignore"):
            _merged[tree] = _merge(tree)
    return _merged[tree] or tree


def _merge(tree: Tree) -> Tree | None:
    points, (n, d) = tree.points, tree.points.coordinates.shape
    direction = np.random.default_rng(0).normal(size=d) / tree.scales
    rows = np.unique(probe_rows(n, 8 * math.isqrt(n)))
    _, counts = np.unique(points.coordinates[rows] @ direction, return_counts=True)
    if n * (counts @ (counts - 1)) < FEWEST_COPIES * len(rows) ** 2:
        return None
    # Rows that differ may share a projection. That only leaves some copies apart.
    order = np.argsort(points.coordinates @ direction)
    ordered, starts = points.coordinates.take(order, axis=0), np.arange(n) == 0
    for column in ordered.T:
        starts[1:] |= column[1:] != column[:-1]
    if FEWEST_COPIES * len(firsts := np.flatnonzero(starts)) > n:
        return None
    columns = range(1 + (0 if points.values is None else len(points.values)))
    totals = np.array([np.add.reduceat(np.broadcast_to(points.amounts(c, order), n), firsts) for c in columns])
    return _Merged(Points(ordered[firsts], None, totals, points.total_weight, points.low, points.high), tree.scales)
