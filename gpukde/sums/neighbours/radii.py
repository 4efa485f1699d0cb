"""Windows whose radius at each query is set by its nearest neighbours."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpukde.backends.protocol import Neighbours
from gpukde.backends.values import Array, Queries
from gpukde.bandwidth import Window
from gpukde.sums.neighbours.search import Searcher, batches, distinct_queries, tie_ends


def radii_scan(searcher: Searcher, queries: Queries, windows: Sequence[Window]) -> list[Queries]:
    """Return the queries with each window's radii, from one search."""
    ks = sorted({window.neighbours for window in windows} - {0})
    distinct, copies = distinct_queries(searcher.sample.backend, queries)
    radii = dict(zip(ks, midway_radii(searcher, distinct, ks), strict=True))
    return [replace(queries, radii=radii[k][copies]) if (k := window.neighbours) else queries for window in windows]


def midway_radii(searcher: Searcher, queries: Queries, ks: Sequence[int]) -> Array:
    """Return (len(ks), m) radii, each midway between the k-th distance and the next larger one.

    With no larger one the radius is just past the k-th; with fewer than k rows to meet, just past the last.
    """
    xp, n = searcher.sample.xp, len(searcher.sample)
    available = searcher.available(queries)
    radii = xp.ones((len(ks), len(queries)))
    count = min(max(ks) + 1, available)
    for span in batches(len(queries) if count else 0, 4 * count + 1):
        block = queries.take(span)
        distances = searcher.search(block, count).distances
        limits = searcher.tie_limits(block, distances)
        # The next larger distance for the ks whose ties run to the end of the list.
        beyond = xp.full(len(block), math.inf)
        if count < available and len(tied := xp.flatnonzero(distances[:, -1] <= limits[:, -2])):
            after = Neighbours(limits[tied, -1], xp.full(len(tied), n, dtype=np.int64))
            beyond[tied] = searcher.nearest(block.take(tied), 1, after).distances[:, 0]
        listed = xp.concatenate([distances, beyond[:, None]], axis=1)
        columns = xp.asarray([min(k, count) - 1 for k in ks])
        kth = distances[:, columns]
        larger = xp.take_along_axis(listed, tie_ends(xp, distances, limits, columns), axis=1)
        midway = xp.maximum(kth / 2 + larger / 2, xp.nextafter(kth, math.inf))
        radii[:, span] = xp.where(larger < math.inf, midway, xp.where(kth > 0, limits[:, columns], 1.0)).T
    return radii
