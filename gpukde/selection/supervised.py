"""The selectors of a bandwidth for regression, quantiles and classification."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gpukde.backends.values import count_true, probe_rows
from gpukde.bandwidth import Window, column_widths, resized
from gpukde.geometry.refusals import refuse
from gpukde.kernels import GAUSSIAN
from gpukde.names import describe_columns
from gpukde.progress import progress
from gpukde.rows import Sample
from gpukde.selection.criteria import SquaredError
from gpukde.selection.problem import USUAL_RTOL, Loss, Problem, Selection, SelectionWarning
from gpukde.selection.regression_plugin import regression_plugin
from gpukde.selection.search import Search
from gpukde.selection.share import affordable_rows, affordable_summary, is_grouped, subsample
from gpukde.selection.smoothing import with_factors
from gpukde.selection.space import Space, capped, parameter_count, pinned, pooled_steps, search_space
from gpukde.selection.summary import Summary, summarise
from gpukde.selection.transfer import for_all_rows
from gpukde.selection.untied import merge_copies, merge_shared

SELECTORS = ("auto", "cv", "plugin")
# A column with so few values holds categories, not rounded numbers, so a named selector may go below its step.
MOST_CATEGORIES = 5
EXPLORED_ROWS, SLAB_ROWS = 2000, 1000
# Fine structure must leave at most this share of the loss within its slab.
FINE_GAIN = 0.8
MOST_ALONE, ALONE_PROBE = 0.05, 256


def select_supervised(name: str, problem: Problem, loss: Loss) -> Selection:
    """Return the bandwidth that the named selector chooses for an estimator with this loss."""
    if name not in SELECTORS:
        raise ValueError(f"bandwidth must be numbers, Nearest(k) or one of {list(SELECTORS)}, got {name!r}.")
    if name == "plugin" and not (isinstance(loss, SquaredError) and not problem.by_distances):
        raise ValueError("bandwidth='plugin' is for the conditional mean of rows with coordinates. Use 'cv'.")
    refuse(name == "plugin" and "response plugin", problem.form)
    summary = affordable_summary(summarise(problem)) if name == "auto" else summarise(problem)
    with progress(1, "choosing a bandwidth"):
        if name == "auto":
            return _automatic(problem, summary, loss)
        if problem.rows.resident and (rows := merge_copies(summary.sample, loss.continuous)) is not summary.sample:
            problem, summary = problem.on(rows), Summary(rows)
        steps = np.array([column.ties.step * (column.ties.levels > MOST_CATEGORIES) for column in summary.columns])
        steps = pooled_steps(problem, steps, np.min) if not problem.by_distances else 0 * steps
        steps[: 3 * (problem.form == "sphere")] = 0
        if isinstance(loss, SquaredError) and name == "plugin":
            return _plugin(problem, summary, loss, steps)
        search_of = _searches(problem, summary, loss, steps, polish=True)
        search, best, share, _ = _explored(search_of, summary.sample, EXPLORED_ROWS, problem.by_distances)
        if len(share) < len(problem.rows):
            search = search_of(None)
            best = search.descend(search.best([best, *search.scan()[:1]]))
    selection = search.record(best)
    if (on_step := search.space.on_floor(best)[: len(steps)] & (search.space.floors[: len(steps)] == steps)).any():
        reason = (
            f"the criterion still falls at the rounding step of {describe_columns(on_step, problem.names)}, so that "
            "step is used. If the values are exact and not rounded, give a narrower bandwidth as a number"
        )
        warnings.warn(f"bandwidth={name!r}: {reason}.", SelectionWarning, stacklevel=6)
        return replace(selection, fallback=reason)
    return selection


def _plugin(problem: Problem, summary: Summary, loss: SquaredError, steps: np.ndarray) -> Selection:
    """The formula is for numeric columns. Cross-validation then chooses the factors' λ."""
    found = (
        Selection.by_rule(np.ones(1), "plugin")
        if problem.only_factors
        else regression_plugin(problem, summary, loss, steps)
    )
    if not problem.factors:
        return found
    space = with_factors(problem, pinned(problem.form, found.bandwidth))
    search = Search("cv", partial(_scores, loss, problem), space, problem.rows.effective_size, False)
    return replace(search.record(search.descend(search.sweep(np.zeros(space.size)))), method="plugin")


def _scores(loss: Loss, problem: Problem, bandwidths: Sequence[np.ndarray]) -> np.ndarray:
    windows, found = [problem.window(h) for h in bandwidths], np.full(len(bandwidths), np.inf)
    if usable := [k for k, window in enumerate(windows) if _few_alone(problem, window)]:
        found[usable] = loss.scores(problem.plan, [windows[k] for k in usable], problem.search_rtol())
    return found


def _searches(
    whole: Problem, summary: Summary, loss: Loss, steps: np.ndarray, polish: bool
) -> Callable[[Sample | None], Search]:
    """Return the maker of searches on some rows, or for None on all. They share one space."""
    if whole.distance_range is None:
        space = with_factors(whole, search_space(whole, summary, steps, response=True))
    else:
        low, typical, high = (np.full(whole.columns, distance) for distance in whole.distance_range)
        typical, flat = typical if typical[0] > 0 else high, high * whole.kernel_width
        space = Space("scalar", typical / 2, np.clip(low / 4, typical * 1e-4, typical / 10), 25 * high, flat)

    def search_of(rows: Sample | None) -> Search:
        problem = whole if rows is None else whole.on(rows)
        return Search("cv", partial(_scores, loss, problem), space, problem.rows.effective_size, polish)

    return search_of


def _few_alone(problem: Problem, window: Window) -> bool:
    """Return whether a window leaves few rows alone in it. One that leaves many would predict nothing."""
    if not window.profile.compact:
        return True
    plain, xp = problem.rows.share, problem.rows.xp
    probe = plain.take(xp.asarray(probe_rows(len(plain), ALONE_PROBE)))
    queries = replace(probe.as_queries(leave_out=True), exclude=None, own=False)
    totals, own = xp.exp(problem.plan.sums(queries, window, USUAL_RTOL).log_total(xp)), probe.groups is None
    return count_true(xp, totals <= probe.amounts(0) * own * (1 + 10 * USUAL_RTOL)) <= max(MOST_ALONE * len(probe), 1)


def _explored(
    search_on: Callable[[Sample], Search], rows: Sample, size: int, by_distances: bool
) -> tuple[Search, np.ndarray, Sample, float | None]:
    """Search a share of the rows at all scales, and slabs of them at those that are too fine for the share.

    Return the search that did best, its optimum, its rows, and for a slab how many rows each of those stands for.
    """
    search, thinning = search_on(share := subsample(rows, size)), None
    space, starts = search.space, search.scan()[:2] or [np.zeros(search.space.size)]
    point = search.best([search.descend(search.sweep(start)) for start in starts])
    for k, slab, each, widths in (
        _slabs(rows, len(share)) if space.size == len(space.floors) and not by_distances else ()
    ):
        closer, axis = search_on(slab), np.eye(space.size)[k]
        best = closer.best([space.widened(space.high, axis * np.log(h / space.ceilings[k])) for h in widths])
        if closer.score(best) < min(FINE_GAIN * closer.score(space.high), search.score(point)):
            search, point, share, thinning = closer, closer.descend(best), slab, each
    return search, point, share, thinning


def _automatic(problem: Problem, summary: Summary, loss: Loss) -> Selection:
    """Cross-validate a tempered loss, leaving a shared X out together, and take the widest of the nearly best."""
    d, by_distances, factors = problem.columns, problem.by_distances, len(problem.factors or ())
    if not by_distances and (problem.kernel, problem.p) != (GAUSSIAN, 2):
        selection = _automatic(problem.with_gaussian(), summary, loss)
        selection = selection.scaled(problem.along_columns(problem.kernel_width, selection.bandwidth))
        while not _few_alone(problem, problem.window(h := selection.bandwidth)):
            selection = replace(selection, bandwidth=resized(h, column_widths(h) * problem.along_columns(1.2, h)))
        return replace(selection, bandwidth=capped(problem, selection.bandwidth))
    loss, rows = loss.tempered(summary.sample)
    search_of, widths = (
        _searches(problem, summary, loss, np.zeros(d), False),
        None if by_distances else summary.line_widths,
    )
    cost = loss.cost(d) * (rows.backend.costs.double if loss.in_float64 else 1)
    size = affordable_rows(problem, (20 + 25 * (parameter_count(problem.form, d) + factors)) * cost)
    search, point, share, each = _explored(lambda some: search_of(merge_shared(some, widths)), rows, size, by_distances)
    allowed, step = search.score(point) + max(search.score(point), loss.surprise) / search.rows, 0.1
    for axis in search.space.factor_axes:
        pooled = search.space.widened(point, np.where(np.arange(search.space.axes) == axis, np.inf, 0))
        point = pooled if search.score(pooled) <= allowed else point
    while step >= 0.1 and (point < search.space.high)[: search.space.axes].any():
        wider = search.space.widened(point, step)
        point, step = (wider, 2 * step) if search.score(wider) <= allowed else (point, step / 4)
    selection = search.record(point)
    if len(share) == len(problem.rows):
        return selection
    return for_all_rows(problem, selection, search.space, share, rows, partial(_scores, loss), each)


def _slabs(rows: Sample, shared: int) -> Iterator[tuple[int, Sample, float, np.ndarray]]:
    """Yield ever thinner slices across each column, which show the structure that is too fine for a share of the rows.

    With a slice come its column, how many rows each of its own stands for, and the bandwidths that it alone resolves.
    """
    xp, n, size = rows.xp, len(rows), min(SLAB_ROWS, shared)
    for k in range(len(rows.points.low) if shared < n else 0):
        x, thinning = rows.points.coordinates[:, k], n / shared
        ordered = xp.sort(x)
        while thinning > 1:
            count = int(min(max(size, 20 * thinning), n / 2))
            low, high = float(ordered[(n - count) // 2]), float(ordered[(n + count) // 2])
            widths = (high - low) / count * 2.0 ** np.arange(-1, math.log2(4 * thinning))
            thinning = max(min(count / size, thinning / 2), 1)
            slab = rows.take(xp.flatnonzero((x >= low) & (x <= high))) if high > low else None
            if slab and (slab.groups is None or is_grouped(slab)):
                yield k, subsample(slab, size), thinning, widths
