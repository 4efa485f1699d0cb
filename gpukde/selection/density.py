"""The selectors of a density's bandwidth."""

import math
import warnings
from dataclasses import replace

import numpy as np

from gpukde.bandwidth import column_widths, log_determinant, scale_bandwidth
from gpukde.kernels import GAUSSIAN
from gpukde.progress import progress
from gpukde.selection.budget import affordable_rows, affordable_summary, search_rtol
from gpukde.selection.criteria import least_squares_scores, likelihood_scores
from gpukde.selection.density_plugin import density_plugin, log_ratio
from gpukde.selection.limits import capped, carried_over, pooled_steps, search_space
from gpukde.selection.problem import Problem, Selection, SelectionWarning
from gpukde.selection.rows import shrinkage, subsample, without_masses
from gpukde.selection.rules import RULES
from gpukde.selection.search import Criterion, Search
from gpukde.selection.space import Space, parameter_count
from gpukde.selection.summary import Summary, summarise
from gpukde.sums import Sample

SELECTORS = ("auto", "plugin", "lscv", "mlcv", *RULES)
WIDEST_DEVIATIONS = 4
# Cross-validation is noisy, so "auto" believes it only where it finds clearly finer structure than the plug-in.
FINER = (0.7, 0.9)
NOISE_MARGIN = 1.4
# With more columns, squared error is ruled by the few closest pairs, and "auto" goes by likelihood.
MOST_SQUARED_ERROR_COLUMNS = 4
COLLAPSED = 0.5
PATIENCE = 20
NO_OPTIMUM = "the criterion has no optimum above the narrowest bandwidth searched, as happens with ties or rounding"
TIES = "ties or rounding would collapse the bandwidth"


def select_density(name: str, problem: Problem) -> Selection:
    """Return the bandwidth that the named selector chooses for a density."""
    if name not in SELECTORS:
        raise ValueError(f"A density's bandwidth must be numbers or one of {list(SELECTORS)}, got {name!r}.")
    summary = affordable_summary(summarise(problem)) if name == "auto" else summarise(problem)
    with progress(1, "choosing a bandwidth"):
        if name in ("lscv", "mlcv"):
            return _cross_validated(name, problem, summary)
        gaussian = problem.with_gaussian()
        if name in RULES:
            selection = Selection.by_rule(RULES[name](gaussian, summary), name)
        else:
            selection = _plugin(gaussian, summary) if name == "plugin" else _automatic(gaussian, summary)
    return selection if (problem.kernel, problem.p) == (GAUSSIAN, 2) else selection.scaled(problem.kernel_width)


def _tie_proof_plugin(problem: Problem, summary: Summary, rows: Sample) -> np.ndarray:
    """Return the larger of the rounding step and the plug-in on these rows, which count point masses once."""
    cleaned = problem.on(rows)
    factor = shrinkage(summary.sample.effective_size, problem.sample.effective_size, problem.columns)
    bandwidth = scale_bandwidth(density_plugin(cleaned, Summary(cleaned.sample)), factor)
    return capped(problem, bandwidth, pooled_steps(problem, summary.steps))


def _plugin(problem: Problem, summary: Summary) -> Selection:
    bandwidth, rows = capped(problem, density_plugin(problem, summary)), without_masses(summary)
    if rows is summary.sample:
        guarded = capped(problem, bandwidth, pooled_steps(problem, summary.steps))
    else:
        guarded = _tie_proof_plugin(problem, summary, rows)
    if (column_widths(bandwidth) < COLLAPSED * column_widths(guarded)).any():
        return replace(Selection.by_rule(guarded, "plugin"), fallback=TIES)
    return Selection.by_rule(bandwidth, "plugin")


def _search(name: str, problem: Problem, space: Space, rough: bool = False) -> Search:
    scores, rtol = {"lscv": least_squares_scores, "mlcv": likelihood_scores}[name], search_rtol(problem)
    criterion = Criterion(
        name,
        lambda bandwidths: scores(problem.sample, [problem.window(h) for h in bandwidths], rtol),
        sign=-1 if name == "mlcv" else 1,
        logarithmic=name == "mlcv",
        patience=PATIENCE,
    )
    return Search(criterion, space, len(problem.sample), rough=rough)


def _valleys(search: Search) -> list[np.ndarray]:
    return [point for point in search.scan() if not search.space.on_floor(point).all()]


def _best_above_floor(search: Search, valleys: list[np.ndarray]) -> np.ndarray | None:
    return next((point for point in search.optima(valleys) if not search.space.on_floor(point).any()), None)


def _cross_validated(name: str, problem: Problem, summary: Summary) -> Selection:
    steps = pooled_steps(problem, summary.steps) * problem.kernel_width
    search = _search(name, problem, search_space(problem, summary, steps, WIDEST_DEVIATIONS))
    with progress(2) as advance:
        valleys = _valleys(search)
        advance()
        best = _best_above_floor(search, valleys)
    if best is not None:
        return search.record(best)
    reason = NO_OPTIMUM
    if not np.isfinite(search.record(None).scores).any():
        reason = "the criterion is infinite at every bandwidth, as happens when a row has no other in its window"
    message = f"bandwidth={name!r}: {reason}. The plug-in bandwidth is used, and no less than the rounding step."
    warnings.warn(message, SelectionWarning, stacklevel=5)
    plugin = _tie_proof_plugin(problem.with_gaussian(), summary, without_masses(summary))
    bandwidth = scale_bandwidth(plugin, problem.kernel_width)
    return replace(search.record(None), bandwidth=bandwidth, method="plugin", fallback=reason)


def _automatic(problem: Problem, summary: Summary) -> Selection:
    d, steps = problem.columns, pooled_steps(problem, summary.steps)
    rows = without_masses(summary.inner)
    size = affordable_rows(problem, summary, 20 + 10 * parameter_count(problem.form, d))
    part = problem.on(subsample(rows, size))
    known = summary if part is problem else Summary(part.sample)
    selection = (_by_likelihood if d > MOST_SQUARED_ERROR_COLUMNS else _by_squared_error)(part, known, steps)
    if len(part.sample) == len(rows) and len(summary.sample) == len(problem.sample):
        return selection
    whole = rows.effective_size * problem.sample.effective_size / summary.sample.effective_size
    return carried_over(selection, np.full(d, shrinkage(part.sample.effective_size, whole, d)), steps, len(part.sample))


def _by_squared_error(problem: Problem, summary: Summary, steps: np.ndarray) -> Selection:
    with progress(3) as advance:
        plugin = density_plugin(problem, summary)
        bandwidth = capped(problem, plugin, steps)
        advance()
        space = search_space(problem, summary, steps, WIDEST_DEVIATIONS, bandwidth)
        search = _search("lscv", problem, space, rough=True)
        valleys = _valleys(search)
        advance()
        best = _best_above_floor(search, valleys)
    selection = search.record(best)
    if best is not None and log_ratio(selection.bandwidth, bandwidth) < _clearly_finer(bandwidth, search.score(best)):
        return selection
    return replace(selection, bandwidth=bandwidth, method="plugin", fallback=NO_OPTIMUM if best is None else None)


def _clearly_finer(bandwidth: np.ndarray, score: float) -> float:
    """Return the log ratio to the plug-in below which cross-validation's choice is no accident of the sample.

    Its relative variance is in proportion to ``h^d R(f)`` (Scott and Terrell 1987), and the score is about ``−R(f)``.
    """
    noise = math.sqrt(len(bandwidth) * abs(score) * math.exp(log_determinant(bandwidth)))
    return float(np.clip(-NOISE_MARGIN * noise, *np.log(FINER)))


def _by_likelihood(problem: Problem, summary: Summary, steps: np.ndarray) -> Selection:
    search = _search("mlcv", problem, search_space(problem, summary, steps, WIDEST_DEVIATIONS))
    with progress(2) as advance:
        valleys = _valleys(search)
        advance()
        optima = search.optima(valleys)
    # A rounded column may rest on its step while the others find their optimum.
    space = search.space
    best = next((point for point in optima if not (space.on_floor(point) & (space.floors > steps)).any()), None)
    if best is not None:
        return search.record(best)
    bandwidth = capped(problem, density_plugin(problem, summary), steps)
    return replace(search.record(None), bandwidth=bandwidth, method="plugin", fallback=NO_OPTIMUM)
