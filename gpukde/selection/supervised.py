"""The selectors of a bandwidth for regression, quantiles and classification."""

import math
import warnings
from dataclasses import replace

import numpy as np

from gpukde.bandwidth import column_widths, scale_bandwidth
from gpukde.progress import progress
from gpukde.selection.budget import affordable_rows, search_rtol
from gpukde.selection.criteria import SquaredError, log_volume
from gpukde.selection.limits import capped, carried_over, pooled_steps, search_space
from gpukde.selection.problem import Loss, Problem, Selection, SelectionWarning
from gpukde.selection.rows import merge_copies, shrinkage, subsample
from gpukde.selection.rules import normal_factor, pooled, shaped
from gpukde.selection.search import Criterion, Search
from gpukde.selection.space import Space, parameter_count
from gpukde.selection.summary import Summary, list_columns, summarise

SELECTORS = ("auto", "cv", "plugin")
WIDEST_DEVIATIONS = 100
# A column whose bandwidth is this many standard deviations is all but smoothed away.
FLAT_DEVIATIONS = 1.5
# A column with so few values holds categories, not rounded numbers. This share of their gap keeps them apart.
MOST_CATEGORIES = 5
CATEGORY_FLOOR = 0.2
MOST_ITERATIONS = 30
SETTLED = 0.005
PILOT_SPACING = 0.05


def select_supervised(name: str, problem: Problem, loss: Loss) -> Selection:
    """Return the bandwidth that the named selector chooses for an estimator with this loss."""
    if name not in SELECTORS:
        raise ValueError(f"bandwidth must be numbers, Nearest(k) or one of {list(SELECTORS)}, got {name!r}.")
    if name == "plugin" and not (isinstance(loss, SquaredError) and problem.distance_range is None):
        raise ValueError("bandwidth='plugin' is for the conditional mean of rows with coordinates. Use 'cv'.")
    summary = summarise(problem)
    with progress(1, "choosing a bandwidth"):
        if name == "auto":
            return _automatic(problem, summary, loss)
        if not problem.streamed:
            problem = problem.on(merge_copies(summary.sample, loss.continuous))
        if isinstance(loss, SquaredError) and name == "plugin":
            return _plugin(problem, summary, loss)
        selection = _cross_validated(problem, summary, loss)
    if selection.fallback:
        warnings.warn(f"bandwidth='cv': {selection.fallback}.", SelectionWarning, stacklevel=6)
    return selection


def _floors(problem: Problem, summary: Summary) -> np.ndarray:
    """Return the rounding steps, below which a fit would be a staircase."""
    if problem.distance_range is not None:
        return np.zeros(problem.columns)
    return pooled_steps(problem, summary.steps * np.where(_categorical(summary), CATEGORY_FLOOR, 1.0), np.min)


def _categorical(summary: Summary) -> np.ndarray:
    return np.array([column.levels <= MOST_CATEGORIES for column in summary.columns])


def _flat_from(problem: Problem, summary: Summary) -> np.ndarray:
    if problem.distance_range is not None:
        return np.full(problem.columns, problem.distance_range[2] * problem.kernel_width)
    return FLAT_DEVIATIONS * problem.kernel_width * pooled(problem.form, summary.inner.deviations)


def _space(problem: Problem, summary: Summary) -> Space:
    if problem.distance_range is None:
        return search_space(problem, summary, _floors(problem, summary), WIDEST_DEVIATIONS)
    low, typical, high = (np.full(problem.columns, distance) for distance in problem.distance_range)
    typical = typical if typical[0] > 0 else high
    floors = np.clip(low / 4, typical * 1e-4, typical / 10)
    return Space("scalar", typical / 2, floors, high * WIDEST_DEVIATIONS / 4)


def _search(problem: Problem, summary: Summary, loss: Loss, space: Space) -> Search:
    rtol = search_rtol(problem)
    criterion = Criterion("cv", lambda tried: loss.scores(problem.sample, [problem.window(h) for h in tried], rtol))
    return Search(criterion, space, len(problem.sample), _flat_from(problem, summary))


def _cross_validated(problem: Problem, summary: Summary, loss: Loss) -> Selection:
    """With copies left out together the criterion is honest at every bandwidth, so the best one within limits wins."""
    space = _space(problem, summary)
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
    reason = f"the criterion is least at the rounding step of {list_columns(problem, on_step)}, which is used"
    return replace(selection, fallback=reason)


def _automatic(problem: Problem, summary: Summary, loss: Loss) -> Selection:
    rows = merge_copies(summary.sample, loss.continuous)
    size = affordable_rows(problem, (20 + 15 * parameter_count(problem.form, problem.columns)) * loss.cost)
    part = problem.on(subsample(rows, size))
    selection = _cross_validated(part, summary, loss)
    if len(part.sample) == len(rows) and not problem.streamed:
        return selection
    # The variance grows with the columns that are not smoothed away, and only those narrow.
    active = column_widths(selection.bandwidth) < _flat_from(problem, summary)
    dimension = problem.dimension if problem.form == "scalar" else int(active.sum())
    whole = rows.effective_size * problem.sample.effective_size / summary.sample.effective_size
    factor = shrinkage(part.sample.effective_size, whole, dimension)
    return carried_over(selection, np.where(active, factor, 1.0), _floors(problem, summary), len(part.sample))


def _plugin(problem: Problem, summary: Summary, loss: SquaredError) -> Selection:
    """Iterate ``h^(d+4) = d R(K) S / (n B)`` on standardised columns, from the best bandwidth of a coarse scan.

    That h minimises the error weighted by the squared density g² of X. ``S = ∫ σ² g`` is the mean squared
    leave-one-out residual, and ``B = ∫ (g ∂r/∂p / p)²`` comes from the change of the fit with a wider pilot p.
    """
    gaussian, sample = problem.with_gaussian(), problem.sample
    n, d, rtol = sample.effective_size, problem.columns, search_rtol(problem)
    unit = shaped(problem, summary.inner.deviations, summary.inner)
    widths, floors = column_widths(unit), _floors(problem, summary)
    highest = min(4.0, (gaussian.widest / widths).max())
    lowest = max(1e-3 * normal_factor(n, d), (floors / widths).min())
    ones = np.ones(1)
    line = Space("scalar", normal_factor(n, d) * ones, lowest * ones, highest * ones)

    def noise(sizes: list[float]) -> np.ndarray:
        return loss.scores(sample, [gaussian.window(scale_bandwidth(unit, size)) for size in sizes], rtol)

    with progress(8) as advance:
        search = Search(Criterion("cv", lambda tried: noise([h[0] for h in tried])), line, len(sample))
        size = float(line.bandwidth(search.scan()[0])[0])
        for _ in range(MOST_ITERATIONS):
            advance()
            pilot = size * n ** (2 / ((d + 4) * (d + 6)))
            variance = math.log(max(d * noise([size])[0] / n, 1e-300)) - d / 2 * math.log(4 * math.pi)
            proposed = (variance - _log_bias(gaussian, loss, unit, pilot, rtol)) / (d + 4) - math.log(size)
            before, size = (
                size,
                float(np.clip(size * math.exp(np.clip(proposed, -0.5, 0.5)), lowest, max(lowest, highest))),
            )
            if abs(math.log(size / before)) < SETTLED:
                break
    return Selection.by_rule(capped(problem, scale_bandwidth(unit, size * problem.kernel_width), floors), "plugin")


def _log_bias(problem: Problem, loss: SquaredError, unit: np.ndarray, pilot: float, rtol: float) -> float:
    """Return ``log B`` in coordinates where the bandwidth ``unit`` has size one."""
    sample, rows, xp = problem.sample, problem.sample.plain, problem.sample.xp
    windows = [problem.window(scale_bandwidth(unit, pilot * (1 + side * PILOT_SPACING))) for side in (-1, 1)]
    (narrow_sums, narrow), (wide_sums, wide) = (loss.fitted(sample, rows.own_queries(False), w, rtol) for w in windows)
    changes = sum((float(scale) * (wide[c] - narrow[c])) ** 2 for c, scale in enumerate(loss.scales)) / len(loss.scales)
    heights = xp.exp((narrow_sums.log_total(xp) + wide_sums.log_total(xp)) / 2) / sample.total_weight
    mean = float((heights * changes * rows.points.amounts(0)).sum()) / rows.total_weight
    volume = log_volume(problem.window(np.full(len(unit), pilot)))
    return math.log(max(mean, 1e-300)) - volume - 2 * math.log(2 * PILOT_SPACING * pilot**2)
