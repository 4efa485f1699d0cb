"""Where a running sum of kernel weights reaches a target: the last step of a conditional quantile."""

import numpy as np

from gpukde.backends.host.distance import differences, norm
from gpukde.backends.host.threads import run_all
from gpukde.backends.values import Points, Queries, Sums, comparisons, log_affinities
from gpukde.bandwidth import Window

BLOCK_PAIRS = 2**16


def row_at_weight(points: Points, queries: Queries, window: Window, span: np.ndarray, target: Sums) -> np.ndarray:
    found = np.full(len(queries), -1)
    divisors, radius = window.divisors_and_radius()
    compared = comparisons(points, queries, window)

    def work(chosen: np.ndarray) -> None:
        start, stop = span[:, chosen[0]]
        x = np.ascontiguousarray(points.coordinates[start:stop].T)
        r = norm(differences(queries.coordinates[chosen].T, x, divisors), window.p)
        r /= radius if queries.radii is None else radius * queries.radii[chosen, None]
        logs = log_affinities(np, compared, slice(start, stop), chosen[:, None]) - target.log_scale[chosen, None]
        if window.profile.compact:
            weights = window.profile(r) * np.exp(logs)
            if points.weights is not None:
                weights *= points.weights[start:stop]
        else:
            exponents = -0.5 * r * r + logs
            if points.weights is not None:
                exponents += np.log(points.weights[start:stop])
            weights = np.exp(np.maximum(exponents, -700)) * (exponents > -700)
        if queries.exclude is not None:
            weights[queries.exclude[chosen, None] == np.arange(start, stop)] = 0
        found[chosen] = first_reaching(weights, target.total[chosen], start)

    order = np.lexsort(span)
    blocks = []
    for alike in np.split(order, np.flatnonzero(np.diff(span[:, order]).any(axis=0)) + 1):
        rows = int(span[1, alike[0]] - span[0, alike[0]])
        blocks += np.array_split(alike, min(len(alike), -(-len(alike) * rows // BLOCK_PAIRS)))
    run_all(work, blocks)
    return found


def first_reaching(weights: np.ndarray, targets: np.ndarray, start: int = 0) -> np.ndarray:
    """Apply `Backend.row_at_weight`'s rule to (m, n) weights whose columns are numbered from ``start``."""
    running = np.cumsum(weights, axis=1)
    needed = np.clip(targets, np.finfo(float).smallest_subnormal, running[:, -1])
    return np.where(running[:, -1] > 0, start + (running >= needed[:, None]).argmax(axis=1), -1)
