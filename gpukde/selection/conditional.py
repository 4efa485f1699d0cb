"""The bandwidths of a conditional density, by the leave-one-out likelihood (Hall, Racine and Li 2004)."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gpukde.bandwidth import Window
from gpukde.geometry import Geometry
from gpukde.progress import progress
from gpukde.rows import Sample
from gpukde.selection.criteria import likelihood_scores
from gpukde.selection.density_auto import STEP_SHARE, automatic_density
from gpukde.selection.density_factors import BACKGROUND
from gpukde.selection.problem import USUAL_RTOL, Problem, Selection
from gpukde.selection.search import CLEAR_ROWS, Search
from gpukde.selection.share import affordable_rows, affordable_summary, subsample
from gpukde.selection.smoothing import with_factors
from gpukde.selection.space import Space, search_space
from gpukde.selection.summary import Summary, summarise
from gpukde.selection.transfer import for_all_rows
from gpukde.selection.untied import merge_unexplained
from gpukde.sums import Array, Plan
from gpukde.sums.marginal import likelihoods, log_densities, log_width

SELECTORS = ("auto", "mlcv")
# Heaps grow as n and the line between repeats and modes as √n, so enough rows would make modes of them.
MOST_HEAPED_ROWS = 2000
# A window along y holds this share of a row's neighbours in X when it is half as wide as their standard deviation.
MOST_HELD = 1 / 3


def select_conditional(name: str, problem: Problem) -> Selection:
    """y is the problem's last column. Its bandwidth stays above its rounding step, and copies of a row count once.

    "auto" works on a share of the rows, sets y's point masses aside, sees past its heaps, and lets no lone row decide.
    """
    if name not in SELECTORS:
        raise ValueError(
            f"A conditional density's bandwidth must be numbers or one of {list(SELECTORS)}, got {name!r}."
        )
    summary = affordable_summary(summarise(problem)) if name == "auto" else summarise(problem)

    def above(least: float) -> Space:
        floors = np.r_[np.zeros(problem.columns - 1), least]
        return with_factors(problem, search_space(problem, summary, floors, response=True))

    space = above(STEP_SHARE * summary.steps[-1])
    part, scores = problem, _textbook
    if name == "auto":
        rows = _without_masses(summary)
        share = subsample(rows, affordable_rows(problem, 2 * (20 + 25 * space.size)))
        spread = Summary(share).inner.rows
        part = problem.on(merge_unexplained(Summary(share)))
        log_least = math.log(BACKGROUND / (spread.high[-1] - spread.low[-1] or summary.deviations[-1]))
        scores = partial(_tempered, log_least)
    elif problem.rows.resident:
        part = problem.on(merge_unexplained(summary))

    def best_in(space: Space) -> Selection:
        search = Search("mlcv", partial(scores, part), space, part.rows.effective_size, polish=name != "auto")
        starts = search.scan()[:1] or [np.zeros(space.size)]
        return search.record(search.descend(search.sweep(starts[0])))

    with progress(1, "choosing a bandwidth"):
        selection = best_in(space)
        if name != "auto":
            return selection
        if least := _width_over_heaps(part, selection.bandwidth, log_least):
            selection = best_in(space := above(least))
        if len(share) == len(rows) and problem.rows.resident:
            return selection
        unit = float(selection.scores[np.isfinite(selection.scores)].max())
        return for_all_rows(problem, selection, space, share, rows, lambda *asked: np.exp(unit - scores(*asked)))


def _width_over_heaps(problem: Problem, bandwidth: np.ndarray, log_least: float) -> float:
    """Return the least bandwidth for y if this one has locked onto heaps, and else zero.

    It has if y alone is clearly likelier under it than under a density's "auto", which sees past heaps. Then y takes
    that width, or less where X narrows y down.
    """
    rows, place = subsample(problem.plan.sample, MOST_HEAPED_ROWS), problem.columns - 1
    y = rows.replaced(coordinates=rows.coordinates[:, -1:].copy(), keys=None)
    alone = replace(problem, plan=Plan(y, Geometry(groups=problem.plan.geometry.groups)), form="diagonal", names=None)
    found, least = bandwidth[place], automatic_density(alone, Summary(y)).bandwidth[0]
    # A width that has locked on goes as the gaps between the rows do.
    if least <= (locked := found * len(problem.plan) / len(rows)):
        return 0.0
    windows = [alone.window(np.array([h])) for h in (locked, least)]
    narrow, wide = likelihood_scores(alone.plan, windows, USUAL_RTOL, log_least)
    if narrow - wide < CLEAR_ROWS / y.effective_size:
        return 0.0
    while least > found:
        window = problem.window(np.r_[bandwidth[:place], least, bandwidth[place + 1 :]])
        logs = _left_out(problem.plan, window) + log_width(window)
        # An empty window about x has no neighbours to hold.
        if _mean(problem.plan, y.xp.exp(y.xp.fmax(logs, -np.inf))) <= MOST_HELD:
            return float(least)
        least /= math.sqrt(2)
    return 0.0


def _textbook(problem: Problem, bandwidths: Sequence[np.ndarray]) -> np.ndarray:
    return likelihoods(problem.plan, list(map(problem.window, bandwidths)), problem.search_rtol())


def _tempered(log_least: float, problem: Problem, bandwidths: Sequence[np.ndarray]) -> np.ndarray:
    plan, windows = problem.plan, map(problem.window, bandwidths)
    return np.array([_mean(plan, plan.xp.logaddexp(_left_out(plan, window), log_least)) for window in windows])


def _left_out(plan: Plan, window: Window) -> Array:
    return log_densities(plan, plan.own_queries(leave_out=True), window, 2 * USUAL_RTOL)


def _mean(plan: Plan, values: Array) -> float:
    """Return the weighted mean of a value for each scored row."""
    weights = plan.xp.ones(len(values)) * plan.sample.amounts(0, slice(None) if plan.scored is None else plan.scored)
    return float(weights @ values) / float(weights.sum())


def _without_masses(summary: Summary) -> Sample:
    rows, y = summary.sample, summary.sample.coordinates[:, -1]
    massed = [(y >= low) & (y <= high) for low, high in summary.columns[-1].ties.masses]
    return rows.take(rows.xp.flatnonzero(sum(massed) == 0)) if massed else rows
