"""The dense float64 formula at chosen queries, on either backend: what every timed answer is checked against."""

import math

import numpy as np

from gpukde.backends import get_backend


def checked_rows(queries, count=96):
    """Return some rows at random and the 16 farthest from the origin, where accuracy is hardest to keep."""
    lengths = sum(queries[:, k] ** 2 for k in range(min(queries.shape[1], 8)))
    farthest = lengths.argsort()[-16:].tolist()
    return np.concatenate([np.random.default_rng(0).integers(len(queries), size=count - 16), farthest])


def log_weights(xp, query, points, h, kernel):
    squares = ((points - query) / h) ** 2 @ xp.ones(points.shape[1])
    with np.errstate(divide="ignore"):
        return -0.5 * squares if kernel == "gaussian" else xp.log(xp.maximum(1 - squares, 0))


def density_error(backend, found, queries, points, h, kernel="gaussian"):
    """Return the largest relative error of the densities ``found``, for the Gaussian or Epanechnikov kernel."""
    xp, (n, d) = get_backend(backend).xp, points.shape
    ball = d / 2 * math.log(math.pi) - math.lgamma(d / 2 + 1)
    log_mass = d / 2 * math.log(2 * math.pi) if kernel == "gaussian" else ball + math.log(2 / (d + 2))
    errors = []
    for row in checked_rows(queries).tolist():
        logs = log_weights(xp, queries[row], points, h, kernel)
        top = float(logs.max())
        log_sum = top + math.log(float(xp.exp(logs - top).sum())) if top > -math.inf else top
        exact = math.exp(log_sum - math.log(n) - d * math.log(h) - log_mass)
        errors.append(abs(float(found.ravel()[row]) - exact) / max(exact, 1e-300))
    return max(errors)


def regression_error(backend, found, queries, points, y, h):
    """Return the largest error of Gaussian Nadaraya-Watson predictions, over the range of y."""
    xp, errors = get_backend(backend).xp, []
    for row in checked_rows(queries).tolist():
        logs = log_weights(xp, queries[row], points, h, "gaussian")
        weights = xp.exp(logs - logs.max())
        errors.append(abs(float(found.ravel()[row]) - float(weights @ y / weights.sum())))
    return max(errors) / float(y.max() - y.min())


def log_error(backend, found, queries, X, h, weights=None):
    """Return the largest error of Gaussian log densities, over their size or one."""
    xp = get_backend(backend).xp
    error, shares = 0.0, xp.full(len(X), 1 / len(X)) if weights is None else weights / weights.sum()
    for row in checked_rows(queries, 48).tolist():
        logs = log_weights(xp, queries[row], X, h, "gaussian") + xp.log(shares)
        exact = float(logs.max() + xp.log(xp.exp(logs - logs.max()).sum()))
        exact -= np.log(np.full(X.shape[1], h * math.sqrt(2 * math.pi))).sum()
        error = max(error, abs(float(found[row]) - exact) / max(1, abs(exact)))
    return error
