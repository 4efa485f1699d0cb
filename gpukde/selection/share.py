"""The seeded share of the rows that "auto" can afford, and the return from it to all of them."""

import math

import numpy as np

from gpukde.rows import Sample
from gpukde.selection.density_plugin import SHALLOW
from gpukde.selection.problem import Problem
from gpukde.selection.summary import Summary, varies
from gpukde.sums import Array

SEED = 0
LEAST_ROWS = 500
MOST_SUMMARISED_NUMBERS = 2**23


def affordable_summary(summary: Summary) -> Summary:
    """Return the summary, or for a large table of many columns that of a share, which still exceeds any search's."""
    rows = max(MOST_SUMMARISED_NUMBERS // summary.d, 10 * LEAST_ROWS)
    return Summary(subsample(summary.sample, rows)) if summary.d > 3 and rows < len(summary.sample) else summary


def affordable_rows(problem: Problem, evaluations: float) -> int:
    """Return the number of rows on which so many leave-one-out sums of a Euclidean Gaussian fit in the time."""
    sample, d = problem.rows.share, problem.columns
    costs = sample.backend.costs
    seconds = costs.selection / evaluations / problem.plan.geometry.slowdown
    fields = 1 if sample.points.values is None else 1 + len(sample.points.values)
    rows = math.sqrt(seconds / (costs.pair * (0.8 + 0.2 * fields) + d * costs.pair_axis))
    if d < 3 and not problem.by_distances:
        # A search takes in windows too narrow for a lattice, whose sums cost about as much as ordering the rows.
        # With a layer for each cell, more of them are.
        cells = math.prod(problem.factors.sizes) if problem.factors else 1
        rows = max(rows, seconds / (d * costs.ordered_point * (0.8 + 0.2 * fields) * math.sqrt(min(cells, 1e6))))
    if fields == 1 and d > 1:
        # On more rows the plug-in would need float64.
        rows = min(rows, 0.99 * SHALLOW ** (-(min(d, 8) + 4) / 4))
    return max(int(rows), LEAST_ROWS)


def column_ranks(sample: Sample) -> np.ndarray:
    """Return numbers for the columns that hang on neither their order nor their units."""
    points, means = sample.points, sample.backend.to_host(sample.xp.ones(len(sample)) @ sample.points.coordinates)
    return np.argsort(np.argsort((means / len(sample) - points.low) / (points.high - points.low + 1e-300)))


def seeded_order(sample: Sample) -> Array:
    """Return the rows in order along a slanted line. Draws in that order hang on neither the rows' order nor units."""
    xp, points = sample.xp, sample.points
    slant = np.sqrt(2 + column_ranks(sample)) / np.where(varies(sample), points.high - points.low, 1.0)
    places = points.coordinates @ xp.asarray(slant)
    if sample.keys is not None:
        places += sample.keys.astype(np.float64) @ xp.asarray(np.sqrt(np.arange(sample.keys.shape[1]) + np.pi))
    return xp.argsort(places)


def subsample(sample: Sample, size: int) -> Sample:
    """Return a seeded share of the rows.

    Heavy rows are the likelier to be kept, and light ones stand in for those dropped (priority sampling: Duffield,
    Lund and Thorup 2007).
    """
    if size >= len(sample):
        return sample
    xp, rng, weights = sample.xp, np.random.default_rng(SEED), sample.points.weights
    order = seeded_order(sample)
    if weights is None:
        rows, threshold = order[xp.asarray(rng.choice(len(sample), size, replace=False, shuffle=False))], 1.0
    else:
        priorities = weights[order] / xp.asarray(1 - rng.random(len(sample)))
        threshold = float(xp.sort(priorities)[-size - 1])
        rows = order[priorities > threshold]
    part = sample.take(rows)
    # A column that seldom varies must vary in the share too.
    for k in np.flatnonzero(varies(sample) & ~varies(part)).tolist():
        rare = xp.argmax(abs(sample.points.coordinates[:, k] - float(part.points.low[k])))
        part = sample.take(rows := xp.unique(xp.concatenate([rows, rare.reshape(1)])))
    if part.groups is not None and not is_grouped(part):
        other = xp.argmax(sample.groups != part.groups[0])
        part = sample.take(rows := xp.concatenate([rows, other.reshape(1)]))
    if weights is None:
        return part
    return part.weighted(xp.maximum(part.weights, threshold) / max(threshold, 1.0), part.values)


def is_grouped(sample: Sample) -> bool:
    """Return whether the rows are of several groups, so that one can be left out."""
    return sample.groups is not None and int(sample.groups.min()) < int(sample.groups.max())


def shrinkage(part: float, whole: float, dimension: float) -> float:
    """Return the factor that takes the best bandwidth for ``part`` rows to the best for ``whole``."""
    return math.pow(min(part / whole, 1.0), 1 / (dimension + 4))
