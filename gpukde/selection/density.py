"""The selectors of a density's bandwidth."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpukde.bandwidth import scale_bandwidth
from gpukde.kernels import GAUSSIAN
from gpukde.progress import progress
from gpukde.selection.criteria import least_squares_scores, likelihood_scores
from gpukde.selection.density_auto import automatic_density
from gpukde.selection.density_factors import with_smoothing
from gpukde.selection.density_plugin import reshaped_plugin
from gpukde.selection.problem import Problem, Selection, SelectionWarning
from gpukde.selection.rules import RULES, robust_unit
from gpukde.selection.search import Search
from gpukde.selection.share import affordable_summary, shrinkage
from gpukde.selection.smoothing import with_factors
from gpukde.selection.space import pooled_steps, search_space
from gpukde.selection.summary import Summary, summarise
from gpukde.selection.untied import merge_unexplained, without_ties

SELECTORS = ("auto", "plugin", "lscv", "mlcv", *RULES)
NO_OPTIMUM = "the criterion has no optimum above the narrowest bandwidth searched, as happens with ties or rounding"


def select_density(name: str, problem: Problem) -> Selection:
    """Return the bandwidth that the named selector chooses for a density."""
    if name not in SELECTORS:
        raise ValueError(f"A density's bandwidth must be numbers or one of {list(SELECTORS)}, got {name!r}.")
    summary = affordable_summary(summarise(problem)) if name == "auto" else summarise(problem)
    with progress(1, "choosing a bandwidth"):
        if name in ("lscv", "mlcv"):
            return _cross_validated(name, problem, summary)
        gaussian = problem.with_gaussian()
        if problem.only_factors:
            selection = Selection.by_rule(np.ones(1), name)
        elif name in RULES:
            selection = Selection.by_rule(RULES[name](gaussian, summary), name)
        else:
            selection = _plugin(gaussian, summary) if name == "plugin" else automatic_density(gaussian, summary)
        return _completed(problem, summary, selection, together=name == "auto")


def _completed(problem: Problem, summary: Summary, selection: Selection, together: bool) -> Selection:
    """Return a Gaussian's selection for the numeric columns as one for the problem's own kernel and factors."""
    if problem.factors:
        selection = with_smoothing(problem.with_gaussian(), summary, selection, together)
    if (problem.kernel, problem.p) == (GAUSSIAN, 2):
        return selection
    return selection.scaled(problem.along_columns(problem.kernel_width, selection.bandwidth))


def _plugin(problem: Problem, summary: Summary) -> Selection:
    """Ties would collapse it, so point masses and copies count once, and it is no less than the rounding step."""
    rows, factor = without_ties(summary), 1.0
    if rows is not summary.sample:
        factor = shrinkage(summary.sample.effective_size, problem.rows.effective_size, problem.columns)
        problem, summary = problem.on(rows), Summary(rows)
    bandwidth = reshaped_plugin(problem, robust_unit(problem, summary), pooled_steps(problem, summary.steps) / factor)
    return Selection.by_rule(scale_bandwidth(bandwidth, factor), "plugin")


def _cross_validated(name: str, problem: Problem, summary: Summary) -> Selection:
    if problem.rows.resident and (rows := merge_unexplained(summary)) is not summary.sample:
        problem, summary = problem.on(rows), Summary(rows)
    plan, rtol = problem.plan, problem.search_rtol()

    def scores(bandwidths: Sequence[np.ndarray]) -> np.ndarray:
        windows = [problem.window(h) for h in bandwidths]
        return (likelihood_scores if name == "mlcv" else least_squares_scores)(plan, windows, rtol)

    space = with_factors(
        problem, search_space(problem, summary, pooled_steps(problem, summary.steps) * problem.kernel_width)
    )
    search, d = Search(name, scores, space, len(plan)), problem.columns * (not problem.only_factors)
    with progress(2) as advance:
        valleys = [point for point in search.scan() if not (d and space.on_floor(point)[:d].all())]
        advance()
        for point in map(search.descend, valleys):
            if not space.on_floor(point)[:d].any():
                return search.record(point)
    reason = NO_OPTIMUM
    if not np.isfinite(search.record(None).scores).any():
        reason = "the criterion is infinite at every bandwidth, as happens when a row has no other in its window"
    message = f"bandwidth={name!r}: {reason}. The plug-in bandwidth is used, and no less than the rounding step."
    warnings.warn(message, SelectionWarning, stacklevel=5)
    bandwidth = _completed(problem, summary, _plugin(problem.with_gaussian(), summary), together=False).bandwidth
    return replace(search.record(None), bandwidth=bandwidth, method="plugin", fallback=reason)
