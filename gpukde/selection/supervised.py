"""The selectors of a bandwidth for regression, quantiles and classification."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from gpukde.backends.values import Queries, count_true, probe_rows
from gpukde.bandwidth import Window, column_widths, scale_bandwidth
from gpukde.kernels import GAUSSIAN
from gpukde.names import describe_columns
from gpukde.progress import progress
from gpukde.rows import Sample
from gpukde.selection.criteria import SquaredError
from gpukde.selection.problem import USUAL_RTOL, Loss, Problem, Selection, SelectionWarning
from gpukde.selection.regression_plugin import regression_plugin
from gpukde.selection.search import Search
from gpukde.selection.share import affordable_rows, affordable_summary, shrinkage, subsample
from gpukde.selection.space import Space, capped, parameter_count, pooled_steps, search_space
from gpukde.selection.summary import Summary, summarise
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
    summary = affordable_summary(summarise(problem)) if name == "auto" else summarise(problem)
    with progress(1, "choosing a bandwidth"):
        if name == "auto":
            return _automatic(problem, summary, loss)
        if problem.rows.resident and (rows := merge_copies(summary.sample, loss.continuous)) is not summary.sample:
            problem, summary = problem.on(rows), Summary(rows)
        steps = np.array([column.ties.step * (column.ties.levels > MOST_CATEGORIES) for column in summary.columns])
        steps = pooled_steps(problem, steps, np.min) if not problem.by_distances else 0 * steps
        if isinstance(loss, SquaredError) and name == "plugin":
            return regression_plugin(problem, summary, loss, steps)
        search_of = _searches(problem, summary, loss, steps, polish=True)
        search, best, share, _ = _explored(search_of, summary.sample, EXPLORED_ROWS, problem.by_distances)
        if len(share) < len(problem.rows):
            search = search_of(None)
            best = search.descend(search.best([best, *search.scan()[:1]]))
    selection = search.record(best)
    if (on_step := search.space.on_floor(best) & (search.space.floors == steps)).any():
        reason = (
            f"the criterion still falls at the rounding step of {describe_columns(on_step, problem.names)}, so that "
            "step is used. If the values are exact and not rounded, give a narrower bandwidth as a number"
        )
        warnings.warn(f"bandwidth={name!r}: {reason}.", SelectionWarning, stacklevel=6)
        return replace(selection, fallback=reason)
    return selection


def _searches(
    whole: Problem, summary: Summary, loss: Loss, steps: np.ndarray, polish: bool
) -> Callable[[Sample | None], Search]:
    """Return the maker of searches on some rows, or for None on all. They share one space."""
    if whole.distance_range is None:
        space = search_space(whole, summary, steps, response=True)
    else:
        low, typical, high = (np.full(whole.columns, distance) for distance in whole.distance_range)
        typical, flat = typical if typical[0] > 0 else high, high * whole.kernel_width
        space = Space("scalar", typical / 2, np.clip(low / 4, typical * 1e-4, typical / 10), 25 * high, flat)

    def search_of(rows: Sample | None) -> Search:
        problem = whole if rows is None else whole.on(rows)

        def scores(bandwidths: Sequence[np.ndarray]) -> np.ndarray:
            windows, found = [problem.window(h) for h in bandwidths], np.full(len(bandwidths), np.inf)
            if usable := [k for k, window in enumerate(windows) if _few_alone(problem, window)]:
                found[usable] = loss.scores(problem.plan, [windows[k] for k in usable], problem.search_rtol())
            return found

        return Search("cv", scores, space, problem.rows.effective_size, polish)

    return search_of


def _few_alone(problem: Problem, window: Window) -> bool:
    """Return whether a window leaves few rows alone in it. One that leaves many would predict nothing."""
    if not window.profile.compact:
        return True
    plain, xp = problem.rows.share, problem.rows.xp
    probe = plain.take(xp.asarray(probe_rows(len(plain), ALONE_PROBE))).points
    totals = xp.exp(problem.plan.sums(Queries(probe.coordinates), window, USUAL_RTOL).log_total(xp))
    return count_true(xp, totals <= probe.amounts(0) * (1 + 10 * USUAL_RTOL)) <= max(MOST_ALONE * len(probe), 1)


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
    d, by_distances = problem.columns, problem.by_distances
    if not by_distances and (problem.kernel, problem.p) != (GAUSSIAN, 2):
        selection = _automatic(problem.with_gaussian(), summary, loss).scaled(problem.kernel_width)
        while not _few_alone(problem, problem.window(selection.bandwidth)):
            selection = replace(selection, bandwidth=scale_bandwidth(selection.bandwidth, 1.2))
        return replace(selection, bandwidth=capped(problem, selection.bandwidth))
    loss, rows = loss.tempered(summary.sample)
    search_of, widths = (
        _searches(problem, summary, loss, np.zeros(d), False),
        None if by_distances else summary.line_widths,
    )
    size = affordable_rows(problem, (20 + 25 * parameter_count(problem.form, d)) * loss.cost(d))
    search, point, share, each = _explored(lambda some: search_of(merge_shared(some, widths)), rows, size, by_distances)
    allowed, step = search.score(point) + max(search.score(point), loss.surprise) / search.rows, 0.1
    while step >= 0.1 and (point < search.space.high)[: search.space.axes].any():
        wider = search.space.widened(point, step)
        point, step = (wider, 2 * step) if search.score(wider) <= allowed else (point, step / 4)
    selection = search.record(point)
    if len(share) == len(problem.rows):
        return selection
    # The variance grows with the columns that are not smoothed away, and only those narrow.
    active = column_widths(selection.bandwidth) < search.space.flat_widths
    whole = problem.rows.effective_size if each is None else share.effective_size * each
    factor = shrinkage(share.effective_size, whole, problem.dimension if problem.form == "scalar" else active.sum())
    return replace(selection.scaled(np.where(active, factor, 1.0), search.space.floors), subsample=len(share))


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
            if high > low:
                yield k, subsample(rows.take(xp.flatnonzero((x >= low) & (x <= high))), size), thinning, widths
