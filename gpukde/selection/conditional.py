"""The bandwidths of a conditional density, by the leave-one-out likelihood (Hall, Racine and Li 2004)."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from gpukde.progress import progress
from gpukde.rows import Sample
from gpukde.selection.density_auto import STEP_SHARE
from gpukde.selection.density_factors import BACKGROUND
from gpukde.selection.problem import USUAL_RTOL, Problem, Selection
from gpukde.selection.search import Search
from gpukde.selection.share import affordable_rows, affordable_summary, subsample
from gpukde.selection.smoothing import with_factors
from gpukde.selection.space import search_space
from gpukde.selection.summary import Summary, summarise
from gpukde.selection.transfer import for_all_rows
from gpukde.selection.untied import merge_unexplained
from gpukde.sums.marginal import likelihoods, log_densities

SELECTORS = ("auto", "mlcv")


def select_conditional(name: str, problem: Problem) -> Selection:
    """y is the problem's last column. Its bandwidth stays above its rounding step, and copies of a row count once.

    "auto" works on a share of the rows, sets y's point masses aside, and lets no lone row decide.
    """
    if name not in SELECTORS:
        raise ValueError(
            f"A conditional density's bandwidth must be numbers or one of {list(SELECTORS)}, got {name!r}."
        )
    summary = affordable_summary(summarise(problem)) if name == "auto" else summarise(problem)
    steps = STEP_SHARE * summary.steps * (np.arange(problem.columns) == problem.columns - 1)
    space = with_factors(problem, search_space(problem, summary, steps, response=True))
    part, scores = problem, _textbook
    if name == "auto":
        rows = _without_masses(summary)
        share = subsample(rows, affordable_rows(problem, 2 * (20 + 25 * space.size)))
        spread = Summary(share).inner.rows
        part = problem.on(merge_unexplained(Summary(share)))
        scores = partial(_tempered, math.log(BACKGROUND / (spread.high[-1] - spread.low[-1] or summary.deviations[-1])))
    elif problem.rows.resident:
        part = problem.on(merge_unexplained(summary))
    search = Search("mlcv", partial(scores, part), space, part.rows.effective_size, polish=name != "auto")
    with progress(1, "choosing a bandwidth"):
        starts = search.scan()[:1] or [np.zeros(space.size)]
        selection = search.record(search.descend(search.sweep(starts[0])))
        if name != "auto" or (len(share) == len(rows) and problem.rows.resident):
            return selection
        unit = float(selection.scores[np.isfinite(selection.scores)].max())
        return for_all_rows(problem, selection, space, share, rows, lambda *asked: np.exp(unit - scores(*asked)))


def _textbook(problem: Problem, bandwidths: Sequence[np.ndarray]) -> np.ndarray:
    return likelihoods(problem.plan, list(map(problem.window, bandwidths)), problem.search_rtol())


def _tempered(log_least: float, problem: Problem, bandwidths: Sequence[np.ndarray]) -> np.ndarray:
    plan, xp = problem.plan, problem.plan.xp
    queries = plan.own_queries(leave_out=True)
    weights = xp.ones(len(queries)) * plan.sample.amounts(0, queries.exclude)
    logs = (
        xp.logaddexp(log_densities(plan, queries, problem.window(h), 2 * USUAL_RTOL), log_least) for h in bandwidths
    )
    return np.array([float(weights @ each) for each in logs]) / float(weights.sum())


def _without_masses(summary: Summary) -> Sample:
    rows, y = summary.sample, summary.sample.coordinates[:, -1]
    massed = [(y >= low) & (y <= high) for low, high in summary.columns[-1].ties.masses]
    return rows.take(rows.xp.flatnonzero(sum(massed) == 0)) if massed else rows
