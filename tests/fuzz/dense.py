"""The dense formula for a case, and the rounding that it has itself."""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from tests import oracle, smoothers

EPS = np.finfo(float).eps


class Dense(NamedTuple):
    """``logs`` (m, n) of weight times kernel. ``slack`` (m,) is the relative error that float64 leaves in their sum."""

    logs: np.ndarray
    slack: np.ndarray

    @property
    def log_totals(self):
        return logsumexp(self.logs, axis=1)

    @property
    def shares(self):
        return oracle.shares(self.logs)


def dense(case, queries, exclude=None, log_multiples=None):
    """Return the formula at the queries, with a row's images added up, and its weights times (m, n) multiples."""
    X, h, (n, d) = case.X, case.h, case.X.shape
    weights = np.ones(n) if case.weights is None else case.weights / case.weights.max()
    inside, moved = np.ones(len(queries), bool), np.zeros(len(queries))
    for k, period in enumerate(case.domain.get("periods", ())):
        if period:
            X, queries = X.copy(), queries.copy()
            X[:, k], queries[:, k], moved = X[:, k] % period, queries[:, k] % period, moved + period / h[k]
    for k, ends in enumerate(case.domain.get("bounds", ())):
        for end, side in zip(ends or (), (1, -1), strict=False):
            if end is not None:
                inside &= side * queries[:, k] >= side * end
                moved += 2 * abs(end) / h[k]
    every = smoothers.images(X, **case.domain, copies=3)[0] if case.domain else X
    logs, slack = np.empty((len(queries), n)), np.empty(len(queries))
    for i, query in enumerate(queries):
        r = oracle.distances(query[None], every, h, case.p).reshape(-1, n)
        if exclude is not None:
            r[:, exclude[i]] = 1e150
        # A distance is known to a few last places of itself, and of an image's coordinates.
        doubt = EPS * (moved[i] + r * (2 + d / 4) * (1 if h.ndim == 1 else 8))
        known, nearer, farther = (_log_kernel(case.kernel, at, weights) for at in (r, r - doubt, r + doubt))
        if log_multiples is not None:
            known, nearer, farther = (part + log_multiples[i] for part in (known, nearer, farther))
        logs[i] = known if inside[i] else -np.inf
        with np.errstate(invalid="ignore", over="ignore"):
            slack[i] = np.nan_to_num(np.expm1(logsumexp(nearer) - logsumexp(farther)), nan=0, posinf=np.inf) / 2
        # Under these norms, images beyond the listed ones count at a far query.
        if case.domain and case.p > 2 and case.kernel == "gaussian" and logsumexp(known) < -20:
            slack[i] = np.inf
    return Dense(logs, slack)


def _log_kernel(kernel, r, weights):
    with np.errstate(divide="ignore"):
        if kernel == "gaussian":
            logs = -0.5 * r * r
        else:
            logs = np.log(np.where(r < 1, oracle.PROFILES[kernel](np.clip(r, 0, 1)), 0))
        return (logs[0] if len(logs) == 1 else logsumexp(logs, axis=0)) + np.log(weights)


def centre_and_floor(y, weights):
    """Return the point nearest zero in the central 98% of y, and the least distance from it that is not zero."""
    y = np.sort(y if weights is None else y[weights > 0])
    centre = np.clip(0, y[len(y) // 100], y[-1 - len(y) // 100])
    return centre, abs(y - centre)[y != centre].min(initial=np.inf) if np.ptp(y) else 0.0
