"""A density's λ, by likelihood, once a selector has chosen for the numeric columns alone."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpukde.bandwidth import column_widths, scale_bandwidth
from gpukde.factors import flat_index
from gpukde.rows import Sample
from gpukde.selection.criteria import likelihood_scores
from gpukde.selection.density_auto import STEP_SHARE
from gpukde.selection.problem import USUAL_RTOL, Problem, Selection
from gpukde.selection.search import Search
from gpukde.selection.share import affordable_rows, shrinkage, subsample
from gpukde.selection.smoothing import with_factors
from gpukde.selection.space import Space, capped, pinned, pooled_steps
from gpukde.selection.summary import Summary
from gpukde.selection.transfer import for_all_rows
from gpukde.selection.untied import without_masses

# This share of an even density over the data's extent is added to each row's, so that no lone row decides.
BACKGROUND = 0.01


def with_smoothing(problem: Problem, summary: Summary, found: Selection, together: bool) -> Selection:
    """If chosen ``together``, the widths may move from those found as far as separate fits to the cells would need."""
    factors, d = problem.factors, problem.columns
    assert factors
    free = together and not problem.only_factors
    rows = without_masses(summary.inner) if free else summary.sample
    share = subsample(rows, affordable_rows(problem, 20 + 25 * (len(factors) + d * free)))
    factor = shrinkage(share.effective_size, problem.rows.effective_size, d) if free else 1.0
    bandwidth = scale_bandwidth(found.bandwidth, 1 / factor)
    space = _between_cells(problem, summary, share, bandwidth) if free else pinned(problem.form, bandwidth)
    space = with_factors(problem, space)
    spans = 1.0 if problem.only_factors else rows.high - rows.low + 4 * column_widths(bandwidth)
    log_least = math.log(BACKGROUND) - float(np.log(spans).sum() + np.log(factors.sizes).sum())

    def scores(some: Problem, bandwidths: Sequence[np.ndarray]) -> np.ndarray:
        return likelihood_scores(some.plan, [some.window(h) for h in bandwidths], USUAL_RTOL, log_least)

    part = problem.on(share)
    search = Search("mlcv", lambda bandwidths: scores(part, bandwidths), space, share.effective_size, False)
    selection = search.record(search.descend(search.sweep(np.zeros(space.size))))
    selection = replace(selection, method=found.method, fallback=found.fallback)
    if len(share) == len(rows) and problem.rows.resident:
        return selection
    if not free:
        space.flat_widths = np.r_[np.zeros(d), np.asarray(space.flat_widths)[d:]]
    space.floors = np.r_[space.floors[:d] * factor, space.floors[d:]]
    return for_all_rows(problem, selection, space, share, rows, lambda *asked: np.exp(log_least - scores(*asked)))


def _between_cells(problem: Problem, summary: Summary, rows: Sample, bandwidth: np.ndarray) -> Space:
    """Cells have fewer rows than the table, which widens, and may be far tighter than it, which narrows."""
    xp, widths, factors = rows.xp, column_widths(bandwidth), problem.factors
    assert factors and rows.keys is not None
    keys = [key.astype(np.float64) for key in rows.keys.T]
    cells = xp.unique(
        flat_index(keys, [math.prod(factors.sizes[f] for f in pack) for pack in factors.packs]), return_inverse=True
    )[1]
    count, power = int(cells.max()) + 1, 1 / (problem.columns + 4)
    within = np.full(len(widths), np.inf)
    for k in range(len(widths) if count < len(rows) / 2 else 0):
        x = (rows.coordinates[:, k] - float(rows.low[k])) / float(widths[k])
        x -= (xp.bincount(cells, x) / xp.bincount(cells))[cells]
        within[k] = widths[k] * math.sqrt(float(x @ x) / (len(rows) - count)) * (count / len(rows)) ** power
    floors = np.minimum(
        widths, np.maximum(pooled_steps(problem, within), STEP_SHARE * pooled_steps(problem, summary.steps))
    )
    floors = np.maximum(floors, 1e-3 * widths)
    return Space(
        problem.form,
        bandwidth,
        floors,
        column_widths(capped(problem, scale_bandwidth(bandwidth, count**power))),
        np.inf,
    )
