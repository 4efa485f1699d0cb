"""Dense formulas for neighbourhoods, from an (m, n) matrix of distances in which a left-out row is infinite."""

import numpy as np

from tests import oracle


def distances(queries, points, p=2):
    return oracle.distances(queries, points, 1.0, p)


def left_out(matrix):
    return matrix + np.diag(np.full(len(matrix), np.inf))


def members(matrix, k, weights=1.0):
    """(m, n): the weight of each row that is no farther than the k-th."""
    return (matrix <= np.sort(matrix, axis=1)[:, k - 1 : k]) * weights


def midway_radii(matrix, k):
    kth = np.sort(matrix, axis=1)[:, k - 1 : k]
    larger = np.where(matrix > kth, matrix, np.inf).min(axis=1, keepdims=True)
    return np.where(larger < np.inf, (kth + larger) / 2, np.where(kth > 0, kth * (1 + 1e-12), 1))


def kernel_weights(matrix, h, kernel, weights=1.0):
    r = matrix / h
    if kernel == "gaussian":
        return oracle.shares(-0.5 * r * r) * weights
    return np.where(r < 1, oracle.PROFILES[kernel](np.minimum(r, 1)), 0) * weights


def means(weights, y):
    return weights / weights.sum(axis=1, keepdims=True) @ y


def quantiles(weights, y, level):
    order = np.argsort(y)
    running = np.cumsum(weights[:, order], axis=1, dtype=float)
    return y[order][(running >= running[:, -1:] * level * (1 - 1e-12)).argmax(axis=1)]
