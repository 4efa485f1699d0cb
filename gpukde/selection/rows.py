"""The rows that a selector works on: copies merged, point masses counted once, or a seeded share."""

import math
from typing import Any, NamedTuple

import numpy as np

from gpukde.selection.summary import MOSTLY, POINT_MASS, Summary, count_true, varies
from gpukde.sums import Array, Sample

SEED = 0


class Groups(NamedTuple):
    """For each set of identical rows, in order of first appearance: that first row, the count and the weight."""

    rows: Array
    counts: Array
    weights: Array


def _keys(xp: Any, columns: list[Array]) -> Array:
    """Return a 64-bit hash of each row. Adding zero makes −0.0 equal to 0.0."""
    keys = xp.zeros(len(columns[0]), dtype=xp.uint64)
    for column in columns:
        keys ^= (column + 0.0).view(xp.uint64)
        keys ^= keys >> np.uint64(32)
        keys *= np.uint64(0x9E3779B97F4A7C15)
        keys ^= keys >> np.uint64(29)
    return keys


def _distinct(xp: Any, columns: list[Array]) -> int:
    keys = xp.sort(_keys(xp, columns))
    return 1 + count_true(xp, keys[1:] != keys[:-1])


def _groups(sample: Sample, columns: list[Array]) -> Groups:
    xp = sample.xp
    _, first, group, counts = xp.unique(_keys(xp, columns), return_index=True, return_inverse=True, return_counts=True)
    weights = xp.bincount(group, sample.points.weights).astype(xp.float64)
    order = xp.argsort(first)
    return Groups(first[order], counts[order], weights[order])


def _coordinates(sample: Sample) -> list[Array]:
    return [sample.points.coordinates[:, k] for k in range(len(sample.points.low))]


def _reweighted(sample: Sample, rows: Array, weights: Array) -> Sample:
    """Return these rows with these weights, or the sample itself if they would have lost a column's variation."""
    points, heaviest = sample.take(rows).points, float(weights.max())
    relative = None if float(weights.min()) == heaviest else weights / heaviest
    result = Sample(sample.backend, points.coordinates, relative, points.values, (points.low, points.high))
    return result if (varies(result) == varies(sample)).all() else sample


def merge_copies(sample: Sample, continuous: bool) -> Sample:
    """Return the rows with each set identical in X and y as one, so that leave-one-out leaves the set out.

    That is for copies. Labels and counts also agree by chance, which shows as rows that share X and differ in y.
    """
    xp, x, y = sample.xp, _coordinates(sample), [] if sample.points.values is None else list(sample.points.values)
    distinct = _distinct(xp, x + y)
    if not 2 < distinct < len(sample):
        return sample
    if (continuous and y and _distinct(xp, y) > MOSTLY * distinct) or _distinct(xp, x) > MOSTLY * distinct:
        groups = _groups(sample, x + y)
        return _reweighted(sample, groups.rows, groups.weights)
    return sample


def without_masses(summary: Summary) -> Sample:
    """Return the rows without the ties that would collapse a density's bandwidth.

    A row that is a point mass counts once, and copies are merged unless rounding explains them. Where only one column
    has the mass, the rows stay and take other values of that column.
    """
    rows = _counted_once(summary)
    if summary.d == 1 or not any(column.masses for column in summary.columns):
        return rows
    xp, points, rng = rows.xp, rows.points, np.random.default_rng(SEED)
    coordinates = points.coordinates.copy()
    for k, column in enumerate(summary.columns):
        if not column.masses:
            continue
        massed = xp.isin(points.coordinates[:, k], xp.asarray(column.masses))
        others, index = rows.backend.to_host(xp.sort(points.coordinates[:, k][~massed])), xp.flatnonzero(massed)
        if len(others) > 1 and len(index):
            coordinates[index, k] = xp.asarray(_draws(rng, others, len(index)))
    return Sample(rows.backend, coordinates, points.weights, points.values)


def _draws(rng: np.random.Generator, ordered: np.ndarray, count: int) -> np.ndarray:
    """Return draws from between these values, which therefore add no ties."""
    return np.interp(rng.uniform(0, len(ordered) - 1, count), np.arange(len(ordered)), ordered)


def _counted_once(summary: Summary) -> Sample:
    sample, xp, x = summary.sample, summary.xp, _coordinates(summary.sample)
    if not summary.may_repeat or _distinct(xp, x) == len(sample):
        return sample
    rows, counts, weights = _groups(sample, x)
    masses = weights > POINT_MASS * sample.points.total_weight
    if summary.d == 1 and summary.columns[0].masses:
        masses |= xp.isin(x[0][rows], xp.asarray(summary.columns[0].masses))
    masses &= counts > 1
    if any(column.copied for column in summary.columns):
        return _reweighted(sample, rows, xp.where(masses, weights / counts, weights))
    if not bool(masses.any()):
        return sample
    kept = ~xp.isin(keys := _keys(xp, x), keys[rows[masses]])
    kept[rows[masses]] = True
    rows = xp.flatnonzero(kept)
    return _reweighted(sample, rows, xp.ones(len(rows)) * sample.points.amounts(0, rows))


def subsample(sample: Sample, size: int) -> Sample:
    """Return a seeded share of the rows, in their order.

    Heavy rows are the likelier to be kept, and light ones stand in for those dropped (priority sampling: Duffield,
    Lund and Thorup 2007).
    """
    if size >= len(sample):
        return sample
    xp, rng, weights = sample.xp, np.random.default_rng(SEED), sample.points.weights
    if weights is None:
        rows, threshold = xp.asarray(np.sort(rng.choice(len(sample), size, replace=False, shuffle=False))), 1.0
    else:
        priorities = weights / xp.asarray(1 - rng.random(len(sample)))
        threshold = float(xp.sort(priorities)[-size - 1])
        rows = xp.flatnonzero(priorities > threshold)
    part = sample.take(rows)
    # A column that seldom varies must vary in the share too.
    for k in np.flatnonzero(varies(sample) & ~varies(part)).tolist():
        rare = xp.argmax(abs(sample.points.coordinates[:, k] - float(part.points.low[k])))
        part = sample.take(rows := xp.unique(xp.concatenate([rows, rare.reshape(1)])))
    if weights is None:
        return part
    points, raised = part.points, xp.maximum(part.points.weights, threshold) / max(threshold, 1.0)
    return Sample(sample.backend, points.coordinates, raised, points.values, (points.low, points.high))


def shrinkage(part: float, whole: float, dimension: float) -> float:
    """Return the factor that takes the best bandwidth for ``part`` rows to the best for ``whole``."""
    return math.pow(min(part / whole, 1.0), 1 / (dimension + 4))
