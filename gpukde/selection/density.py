"""The selectors of a density's bandwidth."""

import math
import warnings
from dataclasses import replace

import numpy as np

from gpukde.bandwidth import log_determinant, scale_bandwidth
from gpukde.kernels import GAUSSIAN
from gpukde.progress import progress
from gpukde.selection.budget import affordable_rows, search_rtol
from gpukde.selection.criteria import least_squares_scores, likelihood_scores
from gpukde.selection.limits import capped, carried_over, pooled_steps, search_space
from gpukde.selection.plugin import density_plugin
from gpukde.selection.problem import Problem, Selection, SelectionWarning
from gpukde.selection.rows import shrinkage, subsample, without_masses
from gpukde.selection.rules import RULES
from gpukde.selection.search import MOST_COUPLED, Criterion, Search
from gpukde.selection.space import Space
from gpukde.selection.summary import Summary, summarise

SELECTORS = ("auto", "plugin", "lscv", "mlcv", *RULES)
WIDEST_DEVIATIONS = 4
# Cross-validation is noisy, so "auto" believes it only where it finds much finer structure than the plug-in.
FINER = 0.7
# With more columns, squared error is ruled by the few closest pairs, and "auto" goes by likelihood.
MOST_SQUARED_ERROR_COLUMNS = 4
COLLAPSED = 0.5
NO_OPTIMUM = "the criterion has no optimum above the narrowest bandwidth searched, as happens with ties or rounding"
TIES = "ties or rounding would collapse the bandwidth"


def select_density(name: str, problem: Problem) -> Selection:
    """Return the bandwidth that the named selector chooses for a density."""
    if name not in SELECTORS:
        raise ValueError(f"A density's bandwidth must be numbers or one of {list(SELECTORS)}, got {name!r}.")
    summary = summarise(problem)
    with progress(1, "choosing a bandwidth"):
        if name in ("lscv", "mlcv"):
            return _cross_validated(name, problem, summary)
        gaussian = _with_gaussian(problem)
        if name in RULES:
            selection = Selection.by_rule(RULES[name](gaussian, summary), name)
        else:
            selection = _plugin(gaussian, summary) if name == "plugin" else _automatic(gaussian, summary)
    selection = selection.scaled(problem.kernel_width) if problem.kernel_width != 1 else selection
    return selection if name in RULES else replace(selection, bandwidth=capped(problem, selection.bandwidth))


def _with_gaussian(problem: Problem) -> Problem:
    return replace(problem, kernel=GAUSSIAN, p=2.0)


def _log_ratio(bandwidth: np.ndarray, other: np.ndarray) -> float:
    """Return the log of the ratio of two windows' geometric mean widths."""
    return (log_determinant(bandwidth) - log_determinant(other)) / len(bandwidth)


def _summary_of(problem: Problem, known: Summary) -> Summary:
    return known if problem.sample.plain is known.sample else Summary(problem.sample.plain)


def _tie_proof_plugin(problem: Problem, summary: Summary) -> np.ndarray:
    """Return the larger of the rounding step and the plug-in with point masses counted once."""
    cleaned = problem.on(without_masses(summary))
    return capped(problem, density_plugin(cleaned, _summary_of(cleaned, summary)), pooled_steps(problem, summary.steps))


def _plugin(problem: Problem, summary: Summary) -> Selection:
    bandwidth = density_plugin(problem, summary)
    if without_masses(summary) is summary.sample:
        guarded = capped(problem, bandwidth, pooled_steps(problem, summary.steps))
    else:
        guarded = _tie_proof_plugin(problem, summary)
    if _log_ratio(bandwidth, guarded) * problem.columns < math.log(COLLAPSED):
        return replace(Selection.by_rule(guarded, "plugin"), fallback=TIES)
    return Selection.by_rule(bandwidth, "plugin")


def _search(name: str, problem: Problem, space: Space) -> Search:
    scores, rtol = {"lscv": least_squares_scores, "mlcv": likelihood_scores}[name], search_rtol(problem)
    criterion = Criterion(
        name,
        lambda bandwidths: scores(problem.sample, [problem.window(h) for h in bandwidths], rtol),
        sign=-1 if name == "mlcv" else 1,
        logarithmic=name == "mlcv",
    )
    return Search(criterion, space, len(problem.sample))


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
    bandwidth = scale_bandwidth(_tie_proof_plugin(_with_gaussian(problem), summary), problem.kernel_width)
    return replace(search.record(None), bandwidth=capped(problem, bandwidth), method="plugin", fallback=reason)


def _automatic(problem: Problem, summary: Summary) -> Selection:
    d = problem.columns
    by_likelihood = d > MOST_SQUARED_ERROR_COLUMNS
    steps = pooled_steps(problem, summary.steps)
    # Leaving strays out changes the sums by no more than their share, and spares the searches their range.
    rows = without_masses(summary.inner)
    whole = problem.sample.effective_size * rows.effective_size / summary.sample.effective_size
    parameters = {"scalar": 1, "diagonal": d, "full": min(d * (d + 1) // 2, max(d, 21))}[problem.form]
    size = affordable_rows(problem, 20 + 10 * parameters)
    part = problem.on(subsample(rows, size)) if size < len(problem.sample.plain) else problem.on(rows)
    known = _summary_of(part, summary.inner)
    if (known.deviations > 0).sum() < (summary.deviations > 0).sum():
        known = summary.inner
    selection = (_by_likelihood if by_likelihood else _by_squared_error)(part, known, steps)
    if len(part.sample) == len(rows) and len(problem.sample) == len(summary.sample):
        return selection
    factor = shrinkage(part.sample.effective_size, whole, d)
    return carried_over(selection, np.full(d, factor), steps, len(part.sample))


def _by_squared_error(problem: Problem, summary: Summary, steps: np.ndarray) -> Selection:
    with progress(3) as advance:
        plugin = density_plugin(problem, summary)
        bandwidth = capped(problem, plugin, steps)
        advance()
        search = _search("lscv", problem, search_space(problem, summary, steps, WIDEST_DEVIATIONS, bandwidth))
        valleys = _valleys(search)
        advance()
        best = _best_above_floor(search, valleys)
    selection = search.record(best)
    if best is not None and _log_ratio(selection.bandwidth, bandwidth) < math.log(FINER):
        return selection
    return replace(selection, bandwidth=bandwidth, method="plugin", fallback=NO_OPTIMUM if best is None else None)


def _by_likelihood(problem: Problem, summary: Summary, steps: np.ndarray) -> Selection:
    search = _search("mlcv", problem, search_space(problem, summary, steps, WIDEST_DEVIATIONS))
    with progress(2) as advance:
        valleys = _valleys(search)
        advance()
        optima = search.optima(valleys) if search.space.size <= MOST_COUPLED**2 else valleys
    # A rounded column may rest on its step while the others find their optimum.
    space = search.space
    best = next((point for point in optima if not (space.on_floor(point) & (space.floors > steps)).any()), None)
    if best is not None:
        return search.record(best)
    bandwidth = capped(problem, density_plugin(problem, summary), steps)
    return replace(search.record(None), bandwidth=bandwidth, method="plugin", fallback=NO_OPTIMUM)
