"""Dense formulas for linear smoothers, and for rows under bounds and periods. They share no code with the library."""

import itertools

import numpy as np

from tests import oracle

RIDGE = 1e-10


def hat_matrix(
    queries, points, h, kernel="gaussian", weights=None, leave_out=False, degree=1, with_slopes=False, rows=None
):
    """(m, n): each row's share in each estimate; and (m, d, n), in each slope. Point j is an image of ``rows[j]``."""
    rows = np.arange(len(points)) if rows is None else rows
    logs = oracle.log_weights(queries, points, h, kernel, weights=None if weights is None else weights[rows])
    if leave_out:
        logs[np.arange(len(logs))[:, None] == rows] = -np.inf
    shares, members = (
        oracle.shares(logs),
        rows[:, None] == np.arange(rows.max() + 1) if rows[-1] < len(rows) - 1 else None,
    )
    if degree == 0:
        return shares if members is None else shares @ members
    empty, shares = np.isnan(shares[:, 0]), np.nan_to_num(shares)
    u = oracle.offsets(queries, points, h)
    # Centring twice leaves no rounding of the mean in the offsets.
    mean = np.einsum("mn,mnk->mk", shares, u)
    u = u - mean[:, None]
    u -= np.einsum("mn,mnk->mk", shares, u)[:, None]
    weighted = (shares[:, :, None] * u).transpose(0, 2, 1)
    covariance = weighted @ u + RIDGE * np.eye(u.shape[2])
    slopes = np.linalg.solve(covariance, weighted)
    squared_distance = (mean * np.linalg.solve(covariance, mean[..., None])[..., 0]).sum(axis=1)
    reach = 9 + np.exp(logs).sum(axis=1) / (1 if weights is None else weights.mean())
    values = shares - np.einsum(
        "mk,mkn->mn", mean * np.sqrt(reach / np.maximum(squared_distance, reach))[:, None], slopes
    )
    # Shares add up to one, whatever rounding did to the slopes.
    values += shares * (1 - values.sum(axis=1, keepdims=True))
    values[empty] = np.nan
    values = values if members is None else values @ members
    per_unit = oracle.offsets(np.zeros((1, u.shape[2])), np.eye(u.shape[2]), h)[0]
    return (values, per_unit @ slopes) if with_slopes else values


def images(points, bounds=None, periods=None, copies=4):
    """Return all the images of the points, out to this many repeats each way, and the row that each comes from."""
    points = oracle.table(points)
    d, turns, columns = points.shape[1], range(-copies, copies + 1), []
    for x, ends, period in zip(points.T, bounds or [None] * d, periods or [None] * d, strict=True):
        walls = [end for end in ends or () if end is not None]
        versions = [x, 2 * walls[0] - x] if walls else [x]
        repeat = 2 * (walls[1] - walls[0]) if len(walls) == 2 else period
        columns.append([version + turn * repeat for version in versions for turn in turns] if repeat else versions)
    every = np.concatenate([np.stack(chosen, axis=1) for chosen in itertools.product(*columns)])
    return every, np.arange(len(every)) % len(points)
