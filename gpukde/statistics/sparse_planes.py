"""Standard errors of planes that rest on too few rows to fix them.

Along a direction that only the ridge fixes, the lever is near 1e10, and its square cancels in sums of second moments.
Such a window is nearly always a handful of rows, whose shares in the estimate can be listed instead.
"""

from collections.abc import Sequence

import numpy as np

from gpukde.bandwidth import Window, whitening
from gpukde.sums import Array, Queries, Sample, Summable

LISTED_ROWS_PER_COLUMN = 16
BATCH = 2**14


def listed_errors(
    sample: Summable, noise: Sequence[Summable], queries: Queries, window: Window, ridge: float, log_totals: Array
) -> Array:
    """Return ``(Σ ℓ_i² s_i²)^½`` for each noise and query: NaN where the nearest rows are not its whole window."""
    backend, xp, points, to_host = sample.backend, sample.xp, sample.points, sample.backend.to_host
    matrix = whitening(window.bandwidth)
    middle = xp.asarray(points.low / 2 + points.high / 2)
    rounded = Sample(backend, (points.coordinates - middle) @ xp.asarray(matrix))
    count = min(len(sample), LISTED_ROWS_PER_COLUMN * len(matrix))
    errors = np.empty((len(noise), len(queries)))
    for start in range(0, len(queries), BATCH):
        batch = queries.take(span := slice(start, start + BATCH))
        rows = rounded.nearest(Queries((batch.coordinates - middle) @ xp.asarray(matrix)), count, window.p).rows
        u = to_host(points.coordinates[rows] - batch.coordinates[:, None]) @ matrix
        if batch.radii is not None:
            u /= to_host(batch.radii)[:, None, None]
        r, log_total = np.linalg.norm(u, window.p, axis=2), to_host(log_totals[span])[:, None]
        heights = window.profile(r) / np.exp(log_total) if window.profile.compact else np.exp(-0.5 * r * r - log_total)
        shares = heights if points.weights is None else heights * to_host(points.weights[rows])
        totals = shares.sum(axis=1, keepdims=True)
        complete = abs(totals - 1) < 1e-10 + 1e-14 * abs(log_total)
        totals[~complete] = np.maximum(totals[~complete], 1)
        factors = (heights / totals * _tilts(u, shares / totals, ridge)) ** 2
        for error, part in zip(errors, noise, strict=True):
            weights = 1.0 if part.points.weights is None else to_host(part.points.weights[rows])
            error[span] = np.where(complete[:, 0], np.sqrt((factors * weights).sum(axis=1)), np.nan)
    return xp.asarray(errors)


def _tilts(u: np.ndarray, shares: np.ndarray, ridge: float) -> np.ndarray:
    """Return ``1 − mᵀ (C + ridge)⁻¹ (u_i − m)`` for offsets (m, k, d) with shares (m, k)."""
    mean = shares[:, None] @ u
    u = u - mean
    # The lever would magnify the rounding of the first mean.
    u -= shares[:, None] @ u
    covariance = (u * shares[:, :, None]).transpose(0, 2, 1) @ u + ridge * np.eye(u.shape[2])
    return 1 - (u @ np.linalg.solve(covariance, mean.transpose(0, 2, 1)))[:, :, 0]
