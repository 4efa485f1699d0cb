"""A density's "auto": choose for the independent draws among the rows, then widen until the estimate covers them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import geometric_mean

import numpy as np

from gpukde.bandwidth import column_widths, log_determinant, scale_bandwidth, whitening
from gpukde.progress import progress
from gpukde.rows import Sample
from gpukde.selection.criteria import likelihood_scores
from gpukde.selection.density_plugin import density_plugin
from gpukde.selection.problem import USUAL_RTOL, Problem, Selection
from gpukde.selection.rules import normal_factor, robust_unit, scott
from gpukde.selection.search import Search
from gpukde.selection.share import SEED, affordable_rows, column_ranks, is_grouped, seeded_order, shrinkage, subsample
from gpukde.selection.space import capped, parameter_count, pooled_steps, search_space
from gpukde.selection.summary import Summary
from gpukde.selection.untied import merge_unexplained, without_masses
from gpukde.sums import Array, Queries
from gpukde.sums.own_rows import others_total

# At this share of the rounding step, the ripple from the rounding is 1e-4 of the density.
STEP_SHARE = 0.7
# With more columns, squared error is ruled by the few closest pairs.
MOST_PLUGIN_COLUMNS = 4
MOST_NARROWINGS, SETTLED = 6, 0.12
LEAST_FOLD_ROWS, MOST_FOLDS = 400, 6
# Of left-out rows, this share must lie in the region that holds this mass.
LEAST_INSIDE, MASS = 0.88, 0.95
PROBE, PROBE_RTOL = 2000, 1e-3
LONELIEST, COMPANY, FILLED_ROWS = 0.03, 15, 10
WITH_COMPANY = "widened until it covers rows left out with their company"


def automatic_density(problem: Problem, summary: Summary) -> Selection:
    d, rows = problem.columns, without_masses(summary.inner)
    few = d <= MOST_PLUGIN_COLUMNS
    floors = STEP_SHARE * pooled_steps(problem, summary.steps)
    size = affordable_rows(problem, 80 * parameter_count(problem.form, d) if few else 20)

    def known(share: Sample) -> Summary:
        own = summary if share is summary.sample else Summary(share)
        return own if few or (merged := merge_unexplained(own, jittered=True)) is share else Summary(merged)

    # Testing the cover costs far less than choosing, and a share would fail it where all the rows pass.
    tested = subsample(rows, size * (100 if few else 1))
    share, whole = subsample(tested, size), known(tested)
    part = whole if share is tested else known(share)
    with progress(2) as advance:
        first, selection = (_by_plugin if few else _by_likelihood)(problem.on(part.sample), part, floors)
        if share is not tested:
            independent = tested.effective_size / geometric_mean(whole.exact_repeats)
            factor = shrinkage(share.effective_size, independent, d)
            first, selection = scale_bandwidth(first, factor), selection.scaled(factor, floors)
        advance()
        factor, company = _covering_factor(problem.on(whole.sample), whole, selection.bandwidth, first)
    if factor > 1:
        bandwidth = capped(problem, scale_bandwidth(selection.bandwidth, factor))
        selection = replace(
            selection,
            bandwidth=bandwidth,
            fallback=WITH_COMPANY if company else "widened until it covers left-out rows",
        )
    every = rows.effective_size * problem.rows.effective_size / summary.sample.effective_size
    partial = share is not rows or len(summary.sample) < len(problem.rows)
    used = selection.subsample or (len(share) if partial else None)
    return replace(selection.scaled(shrinkage(tested.effective_size, every, d), floors), subsample=used)


def _by_plugin(problem: Problem, summary: Summary, floors: np.ndarray) -> tuple[np.ndarray, Selection]:
    """Return the plain plug-in, and where it settles when each choice sets the scale at which the next one looks.

    From the wide side that stops at the widest structure which the data confirm, and never reaches heaps within it.
    """
    n, d, repeats = problem.rows.effective_size, problem.columns, geometric_mean(summary.repeats())
    first = bandwidth = density_plugin(problem, robust_unit(problem, summary), floors, repeats)
    # Ties that only some columns have, as a chain's slow ones do, would draw those ever narrower.
    ties = summary.exact_repeats
    floors = np.where((2 * repeats < ties) & (ties < math.sqrt(len(summary.sample))), column_widths(first), floors)
    for _ in range(MOST_NARROWINGS):
        widths = column_widths(bandwidth)
        repeats = min(repeats, geometric_mean(summary.repeats(widths))) if repeats > 1 else 1.0
        unit = scale_bandwidth(bandwidth, 1 / normal_factor(n / repeats, d))
        bandwidth = density_plugin(problem, unit, floors, repeats)
        if (changes := np.log(column_widths(bandwidth) / widths)).min() > -SETTLED and np.ptp(changes) < SETTLED:
            break
    return first, Selection.by_rule(bandwidth, "plugin")


def _by_likelihood(problem: Problem, summary: Summary, floors: np.ndarray) -> tuple[np.ndarray, Selection]:
    """Score within folds so thin that a chain's rows seldom meet their neighbours. A column that repeats stays wide."""
    rows, d, repeats = summary.sample, problem.columns, summary.repeats(summary.line_widths / 2)
    count, order = max(1, round(len(rows) / max(LEAST_FOLD_ROWS, 5 * math.sqrt(len(rows))))), seeded_order(rows)
    parts = [rows.take(order[k::count]) for k in range(min(count, MOST_FOLDS))]
    folds = [problem.plan.over(part) for part in parts if part.groups is None or is_grouped(part)] or [problem.plan]
    size, used = rows.effective_size / count, sum(map(len, folds))

    def scores(bandwidths: Sequence[np.ndarray]) -> np.ndarray:
        windows = [problem.window(h) for h in bandwidths]
        return np.mean([likelihood_scores(fold, windows, USUAL_RTOL) for fold in folds], axis=0)

    least = pooled_steps(problem, summary.robust_scales() * size ** (-1 / (d + 4)) * np.maximum(1 - 2 / repeats, 0))
    search = Search("mlcv", scores, search_space(problem, summary, np.maximum(floors, least)), used, False)
    point = search.scan()[0]
    # A ridge can hide from a descent that one column wants a far narrower window.
    for axis in np.eye(search.space.axes):
        point = search.best([point, search.space.widened(point, -math.log(5) * axis)])
    selection = search.record(search.descend(point))
    factor = shrinkage(size, rows.effective_size / geometric_mean(repeats), d)
    selection = replace(selection.scaled(factor, floors), subsample=used if used < len(rows) else None)
    return selection.bandwidth, selection


def _covering_factor(
    problem: Problem, summary: Summary, bandwidth: np.ndarray, first: np.ndarray
) -> tuple[float, bool]:
    """Return about the least factor, from one up, at which a Gaussian covers left-out rows, and if they are tracks.

    The rows of a track vouch for each other. That shows in that the bandwidth settles on nearly empty windows, while
    under the ``first`` one even the loneliest rows have more company than a thin tail would give. A row then leaves
    with several times that excess and its own repeats, unless the window is as wide as Scott's. Rows that come in
    groups leave with those instead.
    """
    plan, sample, xp, to_host = problem.plan, problem.rows.share, problem.plan.xp, problem.plan.backend.to_host
    order, rule, n = seeded_order(sample), scott(problem, summary), sample.effective_size
    weights = xp.ones(len(order)) * sample.points.amounts(0, order) / sample.total_weight
    picked = xp.searchsorted(xp.cumsum(weights), xp.asarray((np.arange(PROBE) + 0.5) / PROBE))
    distinct, copies = xp.unique(order[picked], return_inverse=True)
    rows, probe = sample.as_queries(leave_out=True).take(distinct), sample.take(order[picked])
    others = to_host(xp.ones(PROBE) * others_total(plan)(xp, probe)) / sample.total_weight
    offsets = np.random.default_rng(SEED).standard_normal((PROBE, problem.columns))[:, column_ranks(sample)]

    def counts(queries: Queries, h: np.ndarray) -> Array:
        return xp.exp(plan.sums(queries, problem.window(h), PROBE_RTOL).log_total(xp)) * (n / sample.total_weight)

    def level_and_left_out(h: np.ndarray) -> tuple[float, np.ndarray]:
        draws = rows.coordinates[copies] + xp.asarray(offsets @ np.linalg.inv(whitening(h)))
        level = np.quantile(to_host(counts(Queries(plan.geometry.folded(xp, draws)), h)), 1 - MASS) * (
            1 - 2 * PROBE_RTOL
        )
        return level, to_host(counts(rows, h)[copies])

    found, company = {1.0: level_and_left_out(bandwidth)}, summary.exact_repeats.min() - 1
    if sample.groups is not None:
        company = 0.0
    elif problem.columns > 1 and (doubt := min(2 - np.median(found[1.0][1]) / FILLED_ROWS, 1)) > 0:
        level, left_out = level_and_left_out(first)
        company += doubt * np.clip(COMPANY * (np.quantile(left_out, LONELIEST) - level / 2), 0, math.sqrt(n) / 3)

    def covers(factor: float) -> bool:
        h = scale_bandwidth(bandwidth, factor)
        level, left_out = found.get(factor) or level_and_left_out(h)
        inside = left_out >= level * others + company * (log_determinant(h) < log_determinant(rule))
        # The margin is the share's standard error.
        return bool(inside.mean() >= LEAST_INSIDE + math.sqrt(0.1 / n))

    low, high, widest = 1.0, 1.0, 2 * (column_widths(rule) / column_widths(bandwidth)).max()
    while high < widest and not covers(high):
        low, high = high, min(max(1.5 * high, high**1.5), widest)
    while high > 1.06 * low:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if covers(middle) else (middle, high)
    return high, company > summary.exact_repeats.min()
