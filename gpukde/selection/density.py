"""The selectors of a density's bandwidth."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpukde.bandwidth import scale_bandwidth
from gpukde.geometry import Geometry
from gpukde.geometry.sphere import flattened
from gpukde.kernels import GAUSSIAN
from gpukde.progress import progress
from gpukde.selection.criteria import least_squares_scores, likelihood_scores
from gpukde.selection.density_auto import STEP_SHARE, automatic_density
from gpukde.selection.density_factors import with_smoothing
from gpukde.selection.density_plugin import reshaped_plugin
from gpukde.selection.problem import Problem, Selection, SelectionWarning
from gpukde.selection.rules import RULES, robust_unit
from gpukde.selection.search import Search
from gpukde.selection.share import affordable_summary, shrinkage
from gpukde.selection.smoothing import with_factors
from gpukde.selection.space import pooled_steps, rounding_steps, search_space
from gpukde.selection.summary import Summary, place_step, summarise
from gpukde.selection.untied import merge_unexplained, without_ties
from gpukde.sums import Plan

SELECTORS = ("auto", "plugin", "lscv", "mlcv", *RULES)
NO_OPTIMUM = "the criterion has no optimum above the narrowest bandwidth searched, as happens with ties or rounding"


def select_density(name: str, problem: Problem) -> Selection:
    """Return the bandwidth that the named selector chooses for a density."""
    if name not in SELECTORS:
        raise ValueError(f"A density's bandwidth must be numbers or one of {list(SELECTORS)}, got {name!r}.")
    summary = affordable_summary(summarise(problem)) if name == "auto" else summarise(problem)
    with progress(1, "choosing a bandwidth"):
        if problem.form == "sphere" and name != "mlcv":
            return _completed(problem, summary, _on_a_map(name, problem.with_gaussian()), together=False)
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


def _on_a_map(name: str, problem: Problem) -> Selection:
    """Choose for places on a sphere as for those on an equal-area map about their centre."""
    rows, xp, radius = problem.rows.share, problem.rows.xp, problem.plan.geometry.sphere
    centre = rows.totals(list(rows.coordinates[:, :3].T))
    flat = rows.replaced(
        coordinates=flattened(xp, radius, rows.coordinates, centre if centre.any() else np.ones(3)), keys=None
    )
    geometry, names = Geometry(groups=problem.plan.geometry.groups), problem.names and problem.names[1:]
    found = select_density(
        name,
        replace(problem, plan=Plan(flat, geometry), form="scalar" if problem.columns == 3 else "diagonal", names=names),
    )
    factor = shrinkage(rows.effective_size, problem.rows.effective_size, problem.dimension)
    least = 0.0 if name in RULES else STEP_SHARE * place_step(rows, radius)

    def placed(h: np.ndarray) -> np.ndarray:
        return np.r_[np.full(3, max(math.sqrt(h[0] * h[1]) * factor, least)), h[2:] * factor]

    return replace(found, bandwidth=placed(found.bandwidth), candidates=np.array(list(map(placed, found.candidates))))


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
        problem, search_space(problem, summary, rounding_steps(problem, summary) * problem.kernel_width)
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
    gaussian = problem.with_gaussian()
    found = _on_a_map("plugin", gaussian) if problem.form == "sphere" else _plugin(gaussian, summary)
    bandwidth = _completed(problem, summary, found, together=False).bandwidth
    return replace(search.record(None), bandwidth=bandwidth, method="plugin", fallback=reason)
