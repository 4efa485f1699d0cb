"""The rows that selectors work on, with their repeats merged and their point masses set aside."""

import math
from statistics import geometric_mean

import numpy as np

from gpukde.rows import Sample
from gpukde.selection.share import SEED, seeded_order
from gpukde.selection.summary import Summary
from gpukde.selection.ties import count_distinct, most_levels, repeat_keys
from gpukde.sums import Array

MOSTLY = 0.9


def merge_copies(sample: Sample, continuous: bool) -> Sample:
    """Return the rows with each set identical in X and y as one, so that leave-one-out leaves the set out.

    That is for copies. Labels and counts also agree by chance, which shows as rows that share X and differ in y.
    """
    xp, x, y = (
        sample.xp,
        _columns(sample) + _labels(sample),
        [] if sample.points.values is None else list(sample.points.values),
    )
    distinct = count_distinct(xp, x + y)
    if not 2 < distinct < len(sample):
        return sample
    if (continuous and y and count_distinct(xp, y) > MOSTLY * distinct) or count_distinct(xp, x) > MOSTLY * distinct:
        return _merged(sample, repeat_keys(xp, x + y), math.inf)
    return sample


def merge_unexplained(summary: Summary, jittered: bool = False) -> Sample:
    """Return the rows with their repeats merged, unless rounding explains most of them."""
    sample = summary.sample
    if (unexplained := geometric_mean(summary.repeats())) < 1.2:
        return sample
    keys = _keys(sample, summary.line_widths if jittered else None)
    tied = float((sample.xp.unique(keys, return_counts=True)[1] ** 2).sum()) / len(sample)
    return _merged(sample, keys, math.sqrt(len(sample))) if 2 * unexplained > tied else sample


def merge_shared(sample: Sample, widths: np.ndarray | None) -> Sample:
    """Return the rows with those that share an X merged, unless X has so few values that each is a level."""
    keys, levels = repeat_keys(sample.xp, _columns(sample), widths), most_levels(len(sample))
    if len(sample.xp.unique(keys)) <= levels:
        return sample
    return _merged(sample, _keys(sample, widths) if _labels(sample) else keys, 3 * len(sample) / levels)


def without_ties(summary: Summary) -> Sample:
    """Return the rows with their point masses set aside, and their unexplained repeats merged."""
    rows = without_masses(summary)
    return merge_unexplained(summary if rows is summary.sample else Summary(rows))


def without_masses(summary: Summary) -> Sample:
    """Return the rows that are not a point mass in every column. Other masses take their column's other values."""
    sample, xp, rng = summary.sample, summary.xp, np.random.default_rng(SEED)
    if not any(column.ties.masses for column in summary.columns):
        return sample
    sample = sample.take(seeded_order(sample))
    coordinates, spared = sample.points.coordinates, xp.zeros(len(sample), dtype=bool)
    for k, column in enumerate(summary.columns):
        x, massed = coordinates[:, k], xp.zeros(len(sample), dtype=bool)
        for low, high in column.ties.masses:
            massed |= (x >= low) & (x <= high)
        spared |= ~massed
        if len(index := xp.flatnonzero(massed)):
            others = sample.backend.to_host(xp.sort(x[~massed]))
            # Draws from between the values add no ties.
            draws = np.interp(rng.uniform(0, len(others) - 1, len(index)), np.arange(len(others)), others)
            coordinates[index, k] = xp.asarray(draws)
    return sample.take(xp.flatnonzero(spared))


def _columns(sample: Sample) -> list[Array]:
    return [sample.points.coordinates[:, k] for k in range(len(sample.points.low))]


def _labels(sample: Sample) -> list[Array]:
    """Return the keys and groups as columns. Rows that differ in one are never the same row."""
    labels = [*([] if sample.keys is None else sample.keys.T), *([] if sample.groups is None else [sample.groups])]
    return [label.astype(np.float64) for label in labels]


def _keys(sample: Sample, widths: np.ndarray | None) -> Array:
    labels = _labels(sample)
    return repeat_keys(
        sample.xp, _columns(sample) + labels, None if widths is None else np.r_[widths, [1.0] * len(labels)]
    )


def _merged(sample: Sample, keys: Array, most: float) -> Sample:
    """Return each set of up to so many rows with one key as one row, with their mean and their weight."""
    xp, points, n = sample.xp, sample.points, len(sample)
    _, firsts, sets, counts = xp.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    firsts, alone, totals = firsts[sets], (counts > most)[sets], xp.bincount(sets, points.weights).astype(np.float64)
    if len(rows := xp.flatnonzero(alone | (firsts == xp.arange(n)))) == n:
        return sample

    def means(column: Array) -> Array:
        # Offsets from a set's first row keep the digits of a timestamp.
        offsets = xp.bincount(sets, (column - column[firsts]) * points.amounts(0)) / totals
        return (column + offsets[sets] * ~alone)[rows]

    weights = xp.where(alone, points.amounts(0), totals[sets])[rows]
    return Sample(
        sample.backend,
        xp.stack([means(x) for x in _columns(sample)], axis=1),
        None if float(weights.min()) == float(weights.max()) else weights / weights.max(),
        None if points.values is None else xp.stack([means(y) for y in points.values]),
        keys=None if sample.keys is None else sample.keys[rows],
        groups=None if sample.groups is None else sample.groups[rows],
    )
