"""The selectors of a bandwidth for regression, quantiles and classification."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gpukde.backends.values import Queries, probe_rows
from gpukde.bandwidth import Window, column_widths
from gpukde.progress import progress
from gpukde.selection.budget import affordable_rows, affordable_summary, search_rtol
from gpukde.selection.criteria import SquaredError
from gpukde.selection.limits import carried_over, pooled_steps, search_space
from gpukde.selection.problem import Loss, Problem, Selection, SelectionWarning
from gpukde.selection.regression_plugin import regression_plugin
from gpukde.selection.rows import merge_copies, shrinkage, subsample
from gpukde.selection.rules import pooled
from gpukde.selection.search import Criterion, Search
from gpukde.selection.space import Space, parameter_count
from gpukde.selection.summary import Summary, list_columns, summarise
from gpukde.sums import Sample

SELECTORS = ("auto", "cv", "plugin")
WIDEST_DEVIATIONS = 100
# A column whose bandwidth is this many standard deviations is all but smoothed away.
FLAT_DEVIATIONS = 1.5
# A column with so few values holds categories, not rounded numbers. This share of their gap keeps them apart.
MOST_CATEGORIES = 5
CATEGORY_FLOOR = 0.2
# "auto" also keeps weekdays, months, hours and days of the month apart, where that scores better.
MOST_AUTO_CATEGORIES = 31
MOST_ALONE = 0.05
# A compact kernel's criterion has no gradient, so a search along more columns than this is slow.
MOST_COMPACT_COLUMNS = 10
COVERAGE_PROBE = 256
COVERAGE_RTOL = 1e-5


def select_supervised(name: str, problem: Problem, loss: Loss) -> Selection:
    """Return the bandwidth that the named selector chooses for an estimator with this loss."""
    if name not in SELECTORS:
        raise ValueError(f"bandwidth must be numbers, Nearest(k) or one of {list(SELECTORS)}, got {name!r}.")
    if name == "plugin" and not (isinstance(loss, SquaredError) and problem.distance_range is None):
        raise ValueError("bandwidth='plugin' is for the conditional mean of rows with coordinates. Use 'cv'.")
    summary = affordable_summary(summarise(problem)) if name == "auto" else summarise(problem)
    with progress(1, "choosing a bandwidth"):
        if name != "auto" and not problem.streamed:
            problem = problem.on(_distinct_rows(problem, summary, loss))
        if isinstance(loss, SquaredError) and name == "plugin":
            return regression_plugin(problem, summary, loss, _floors(problem, summary))
        selection = (_automatic if name == "auto" else _cross_validated)(problem, summary, loss)
    if selection.fallback:
        warnings.warn(f"bandwidth={name!r}: {selection.fallback}.", SelectionWarning, stacklevel=6)
    return selection


def _distinct_rows(problem: Problem, summary: Summary, loss: Loss) -> Sample:
    if problem.distance_range is None and not summary.may_repeat:
        return summary.sample
    return merge_copies(summary.sample, loss.continuous)


def _floors(problem: Problem, summary: Summary, categories: int = MOST_CATEGORIES) -> np.ndarray:
    """Return the rounding steps, below which a fit would be a staircase."""
    if problem.distance_range is not None:
        return np.zeros(problem.columns)
    shares = [CATEGORY_FLOOR if column.levels <= categories else 1.0 for column in summary.columns]
    return pooled_steps(problem, summary.steps * shares, np.min)


def _flat_from(problem: Problem, summary: Summary) -> np.ndarray:
    if problem.distance_range is not None:
        return np.full(problem.columns, problem.distance_range[2] * problem.kernel_width)
    return FLAT_DEVIATIONS * problem.kernel_width * pooled(problem.form, summary.inner.deviations)


def _space(problem: Problem, summary: Summary, categories: int) -> Space:
    if problem.distance_range is None:
        return search_space(problem, summary, _floors(problem, summary, categories), WIDEST_DEVIATIONS)
    low, typical, high = (np.full(problem.columns, distance) for distance in problem.distance_range)
    typical = typical if typical[0] > 0 else high
    floors = np.clip(low / 4, typical * 1e-4, typical / 10)
    return Space("scalar", typical / 2, floors, high * WIDEST_DEVIATIONS / 4)


def _search(problem: Problem, summary: Summary, loss: Loss, space: Space) -> Search:
    rtol, covers = search_rtol(problem), _coverage(problem)

    def scores(bandwidths: Sequence[np.ndarray]) -> np.ndarray:
        windows, found = [problem.window(h) for h in bandwidths], np.full(len(bandwidths), np.inf)
        if usable := [k for k, window in enumerate(windows) if covers(window)]:
            found[usable] = loss.scores(problem.sample, [windows[k] for k in usable], rtol)
        return found

    return Search(Criterion("cv", scores), space, len(problem.sample), _flat_from(problem, summary))


def _coverage(problem: Problem) -> Callable[[Window], bool]:
    """Return the test that a window leaves few rows alone in it. One that leaves many would predict nothing."""
    if not problem.kernel.compact:
        return lambda window: True
    plain, xp = problem.sample.plain, problem.sample.xp
    probe = plain.take(xp.asarray(probe_rows(len(plain), COVERAGE_PROBE))).points
    allowed = max(MOST_ALONE * len(probe), 1)
    passed: list[np.ndarray] = []

    def covers(window: Window) -> bool:
        h = window.bandwidth
        if h.ndim == 1 and any((h >= narrower).all() for narrower in passed):
            return True
        totals = problem.sample.sums(Queries(probe.coordinates), window, COVERAGE_RTOL).log_total(xp)
        enough = int((xp.exp(totals) <= probe.amounts(0) * (1 + 10 * COVERAGE_RTOL)).sum()) <= allowed
        if enough and h.ndim == 1:
            passed.append(h)
        return enough

    return covers


def _cross_validated(problem: Problem, summary: Summary, loss: Loss, categories: int = MOST_CATEGORIES) -> Selection:
    """With copies left out together the criterion is honest at every bandwidth, so the best one within limits wins."""
    space = _space(problem, summary, categories)
    search = _search(problem, summary, loss, space)
    with progress(3) as advance:
        valleys = search.scan()
        advance()
        optima = search.optima(valleys)
    if not optima:
        return replace(search.record(None), fallback="the criterion is not finite, so a rule of thumb is used")
    selection = search.record(optima[0])
    if problem.distance_range is not None:
        return selection
    on_step = space.on_floor(optima[0]) & (space.floors == summary.steps)
    if not on_step.any():
        return selection
    reason = (
        f"the criterion still falls at the rounding step of {list_columns(problem, on_step)}, so that step is used. "
        "If the values are exact and not rounded, give a narrower bandwidth as a number"
    )
    return replace(selection, fallback=reason)


def _automatic(problem: Problem, summary: Summary, loss: Loss) -> Selection:
    evaluations = (20 + 15 * parameter_count(problem.form, problem.columns)) * loss.cost
    size, gaussian = affordable_rows(problem, summary, evaluations), problem.with_gaussian()
    # The Gaussian's sums can be so much cheaper that its choice on more rows is the better guide.
    too_wide = problem.kernel.compact and problem.form != "scalar" and problem.columns > MOST_COMPACT_COLUMNS
    if problem.distance_range is None and (too_wide or affordable_rows(gaussian, summary, evaluations) > 4 * size):
        return _automatic(gaussian, summary, loss).scaled(problem.kernel_width)
    rows = _distinct_rows(problem, summary, loss)
    part = problem.on(subsample(rows, size))
    selection = _cross_validated(part, summary, loss, MOST_AUTO_CATEGORIES)
    if len(part.sample) == len(rows) and len(summary.sample) == len(problem.sample):
        return selection
    # The variance grows with the columns that are not smoothed away, and only those narrow.
    active = column_widths(selection.bandwidth) < _flat_from(problem, summary)
    dimension = problem.dimension if problem.form == "scalar" else int(active.sum())
    whole = rows.effective_size * problem.sample.effective_size / summary.sample.effective_size
    factor = shrinkage(part.sample.effective_size, whole, dimension)
    floors = _floors(problem, summary, MOST_AUTO_CATEGORIES)
    return carried_over(selection, np.where(active, factor, 1.0), floors, len(part.sample))
