"""The dense float64 formulas that every path is held to. They share no code with the library."""

import math

import numpy as np
from scipy.special import logsumexp

KERNELS = ["gaussian", "epanechnikov", "triangular", "rectangular", "biweight"]
PROFILES = {
    "epanechnikov": lambda r: 1 - r * r,
    "triangular": lambda r: 1 - r,
    "rectangular": np.ones_like,
    "biweight": lambda r: (1 - r * r) ** 2,
}


def table(x):
    x = np.asarray(x, dtype=float)
    return x.reshape(len(x), -1)


def norm(u, p):
    if p == math.inf:
        return abs(u).max(axis=-1)
    total = sum(u[..., k] ** 2 if p == 2 else abs(u[..., k]) ** p for k in range(u.shape[-1]))
    return np.sqrt(total) if p == 2 else total ** (1 / p)


def offsets(queries, points, h):
    """(m, n, d): (x − q) / h. A matrix scales the columns, then applies the correlation's inverse symmetric root."""
    difference, h = table(points)[None] - table(queries)[:, None], np.asarray(h, dtype=float)
    if h.ndim < 2:
        return difference / h
    widths = np.sqrt(np.diag(h))
    values, vectors = np.linalg.eigh(h / np.outer(widths, widths))
    return difference / widths @ (vectors / np.sqrt(values) @ vectors.T)


def distances(queries, points, h, p=2):
    """(m, n) distances in bandwidths. A round window compares ‖x − q‖ with h."""
    h = np.asarray(h, dtype=float)
    p = 2 if table(points).shape[1] == 1 else p
    if h.ndim < 2 and np.ptp(h) == 0 and p in (1, 2):
        return norm(offsets(queries, points, 1.0), p) / h.flat[0]
    return norm(offsets(queries, points, h), p)


def log_weights(queries, points, h, kernel="gaussian", p=2, weights=None, exclude=None):
    """(m, n): log(w_j K(r_ij)), with K(0) = 1."""
    r = distances(queries, points, h, p)
    with np.errstate(divide="ignore"):
        logs = -0.5 * r * r if kernel == "gaussian" else np.log(np.where(r < 1, PROFILES[kernel](np.minimum(r, 1)), 0))
        if weights is not None:
            logs = logs + np.log(weights)
    if exclude is not None:
        logs[np.arange(len(logs)), exclude] = -np.inf
    return logs


def shares(logs):
    """Each row's weights scaled to add up to one; NaN for an empty window."""
    with np.errstate(invalid="ignore"):
        weights = np.exp(logs - logs.max(axis=1, keepdims=True))
        return weights / weights.sum(axis=1, keepdims=True)


def log_mass(kernel, d, p):
    """The log of the profile's integral: the unit ball's volume times d ∫ K(r) r^(d−1) dr."""
    radial = {
        "gaussian": lambda: d / 2 * math.log(2) + math.lgamma(d / 2 + 1),
        "epanechnikov": lambda: math.log(2 / (d + 2)),
        "triangular": lambda: math.log(1 / (d + 1)),
        "rectangular": lambda: 0.0,
        "biweight": lambda: math.log(8 / ((d + 2) * (d + 4))),
    }[kernel]()
    return d * math.log(2 * math.gamma(1 + 1 / p)) - math.lgamma(1 + d / p) + radial


def log_density(queries, points, h, kernel="gaussian", p=2, weights=None, leave_out=False):
    (n, d), h = table(points).shape, np.asarray(h, dtype=float)
    weights = np.ones(n) if weights is None else np.asarray(weights, dtype=float)
    total = (1 - np.eye(n)) @ weights if leave_out else weights.sum()
    volume = np.linalg.slogdet(h)[1] / 2 if h.ndim == 2 else np.log(np.broadcast_to(h, d)).sum()
    logs = log_weights(queries, points, h, kernel, p, weights, np.arange(n) if leave_out else None)
    return logsumexp(logs, axis=1) - np.log(total) - volume - log_mass(kernel, d, p)


def regression(queries, points, y, h, kernel="gaussian", p=2, weights=None, leave_out=False):
    exclude = np.arange(len(points)) if leave_out else None
    centre = np.mean(y, axis=0)
    return shares(log_weights(queries, points, h, kernel, p, weights, exclude)) @ (y - centre) + centre
