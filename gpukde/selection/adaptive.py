"""Each row's own width, ``h λ_i`` with ``λ_i = (pilot density / its geometric mean)^(−α)`` (Abramson 1982).

The pilot comes from the distance to about the (√n / 2)-th neighbour. A kernel estimate would count a row's own kernel.
"""

import functools
import math
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from gpukde.backends.values import probe_rows
from gpukde.bandwidth import Window, column_widths, whitening
from gpukde.geometry.domain import MOST_SPANS
from gpukde.progress import progress
from gpukde.rows import Sample
from gpukde.selection.criteria import likelihood_scores
from gpukde.selection.density_auto import STEP_SHARE, WITH_COMPANY
from gpukde.selection.density_factors import BACKGROUND
from gpukde.selection.problem import Problem, Selection
from gpukde.selection.share import affordable_rows, shrinkage, subsample
from gpukde.selection.space import rounding_steps
from gpukde.selection.summary import Summary
from gpukde.selection.untied import merge_unexplained, without_masses
from gpukde.sums import Array, Plan, Queries

RUNG = math.sqrt(2)
MOST_RUNGS_AWAY = 14
# With more neighbours than this, the pilot takes a share of the rows instead.
MOST_NEIGHBOURS = 16
# α times the dimension. At one, a row's width is in proportion to the distance to its neighbours.
POWERS = (0.0, 0.35, 0.7, 1.0, 1.4)
STEP, MOST_SCORED, SCORE_RTOL = 2**0.25, 4000, 1e-3


class Adapted(NamedTuple):
    """The rows' λ for this α, and the multiple of the fixed bandwidth that goes with them."""

    alpha: float
    multiple: float
    widths: Array


def check_adaptive(adaptive: Any) -> float | None:
    """Return α, or None if it is to be chosen."""
    if not (isinstance(adaptive, Real | np.bool_) and 0 <= float(adaptive) <= 1):
        raise ValueError(f"adaptive must be True, False, or a number from 0 to 1, got {adaptive!r}.")
    return None if isinstance(adaptive, bool | np.bool_) and adaptive else float(adaptive)


def adapted(problem: Problem, window: Window, alpha: float | None, selection: Selection | None) -> Adapted:
    """Choose α if it is None, by the leave-one-out likelihood, and under "auto", whose ``selection`` this is, h too."""
    multiple, least = 1.0, 0.0
    if alpha is None or selection:
        summary = Summary(problem.rows)
        least = float(
            (
                STEP_SHARE * rounding_steps(problem, summary) * problem.kernel_width / column_widths(window.bandwidth)
            ).max()
        )
        # The rows of a track would vouch for any narrower window.
        least = 1.0 if selection and selection.fallback == WITH_COMPANY else min(least, 1.0)
        alpha, multiple = _chosen(problem, summary, window, alpha, selection is not None, least)
    logs = _log_sparseness(problem.rows.share, window, problem.dimension)
    return Adapted(alpha, multiple, _widths(problem.plan, window.scaled(multiple), alpha * logs, least / multiple))


def _chosen(
    problem: Problem, summary: Summary, window: Window, alpha: float | None, resized: bool, least: float
) -> tuple[float, float]:
    rows, d = without_masses(summary), problem.dimension
    share = merge_unexplained(Summary(subsample(rows, affordable_rows(problem, 30))), jittered=True)
    if len(share) < 3:
        return alpha or 0.0, 1.0
    if len(rows) > len(share) / 0.9 and len(summary.sample) > MOST_SCORED:
        window = window.scaled(
            1 / shrinkage(min(share.effective_size, affordable_rows(problem, 30)), rows.effective_size, d)
        )
    logs, xp = _log_sparseness(share, window, d), share.xp
    scored = None if len(share) <= MOST_SCORED else xp.asarray(np.unique(probe_rows(len(share), MOST_SCORED)))
    # The background is even over twice the rows' extent.
    spans = (2 * (share.high - share.low) + 4 * window.box)[len(window.box) - d :]
    log_least = math.log(BACKGROUND) - float(np.log(spans).sum()) - (window.mixing.log_total if window.mixing else 0.0)

    @functools.cache
    def score(alpha: float, steps: int) -> float:
        wider = window.scaled(STEP**steps)
        plan = problem.plan.over(share.replaced(widths=_widths(problem.plan, wider, alpha * logs, least / STEP**steps)))
        return float(likelihood_scores(replace(plan, scored=scored), [wider], SCORE_RTOL, log_least)[0])

    best, steps, alphas = None, 0, [min(power / d, 1.0) for power in POWERS] if alpha is None else [alpha]
    with progress(len(alphas), "choosing the widths") as advance:
        for tried in alphas:
            for move in (2, -2, 1, -1) if resized else ():
                while least <= STEP ** (steps + move) < 1e3 and score(tried, steps + move) > score(tried, steps) + 1e-9:
                    steps += move
            if best and score(tried, steps) < score(*best):
                break
            best = tried, steps
            advance()
    assert best
    return best[0], STEP ** best[1]


def _log_sparseness(rows: Sample, window: Window, d: int) -> Array:
    """Return minus the logarithm of the pilot density at each row, less its mean."""
    xp, n = rows.xp, len(rows)
    wanted = min(max(math.sqrt(n) / 2, 5), n - 1)
    k, round_ = (
        round(min(wanted, MOST_NEIGHBOURS)),
        Sample(rows.backend, rows.coordinates @ xp.asarray(whitening(window.bandwidth)), rows.weights),
    )
    if k < 1:
        return xp.zeros(n)
    share = subsample(round_, max(round(n * k / wanted), k + 1))
    distances, found = Plan(share).searcher.nearest(Queries(round_.coordinates), min(k + 1, len(share)))
    radii = distances[:, -1]
    # Within a heap the neighbours are no distance away, and its rows are as dense as the densest others.
    radii = xp.maximum(radii, float(xp.where(radii > 0, radii, max(float(radii.max()), 1.0)).min()))
    logs = d * xp.log(radii) - (0.0 if share.weights is None else xp.log(share.weights[found].sum(axis=1)))
    return logs - float(rows.totals([logs])[0]) / rows.total_weight


def _widths(plan: Plan, window: Window, logs: Array, least: float) -> Array:
    """Return the nearest rungs, from ``least`` up to the widest that the domain takes."""
    xp, domain, unit = plan.xp, plan.geometry.domain, math.log(RUNG)
    widest = float((MOST_SPANS * domain.spans / window.box).min()) if domain else math.inf
    low = max(-MOST_RUNGS_AWAY, math.ceil(math.log(least) / unit - 1e-9)) if least else -MOST_RUNGS_AWAY
    high = MOST_RUNGS_AWAY if widest == math.inf else min(MOST_RUNGS_AWAY, math.floor(math.log(widest) / unit))
    return RUNG ** xp.clip(xp.rint(logs / unit), min(low, high), high)
