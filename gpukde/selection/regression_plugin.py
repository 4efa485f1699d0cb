"""The regression plug-in: the bandwidth of least error weighted by the squared density of X."""

import math

import numpy as np

from gpukde.bandwidth import column_widths, scale_bandwidth
from gpukde.progress import progress
from gpukde.selection.criteria import SquaredError
from gpukde.selection.problem import Problem, Selection
from gpukde.selection.rules import normal_factor, shaped
from gpukde.selection.search import Search
from gpukde.selection.space import APART, Space, capped
from gpukde.selection.summary import Summary, varies

WIDEST_DEVIATIONS = 4.0
MOST_ITERATIONS = 30
SETTLED = 0.005
PILOT_SPACING = 0.05


def regression_plugin(problem: Problem, summary: Summary, loss: SquaredError, floors: np.ndarray) -> Selection:
    """Iterate ``h^(d+4) = d R(K) S / (n B)`` on standardised columns, from the best bandwidth of a coarse scan.

    With g the density of X, ``S = ∫ σ² g`` is the mean squared leave-one-out residual. By the heat equation,
    ``B = ∫ (g ∂r/∂p / p)²`` comes from how the fit r changes with a pilot bandwidth p, which must be wider than h.
    """
    gaussian, rows = problem.with_gaussian(), problem.rows
    n, d, rtol = rows.effective_size, problem.columns, problem.search_rtol()
    unit = shaped(problem, summary.inner.deviations, summary.inner)
    widths = column_widths(unit)
    highest = min(WIDEST_DEVIATIONS, (gaussian.widest / widths).max())
    lowest = (np.maximum(APART * summary.spacings, floors) / widths)[varies(rows)].min()
    line = Space("scalar", np.full(1, normal_factor(n, d)), np.full(1, lowest), np.full(1, highest), np.inf)

    def noise(sizes: list[float]) -> np.ndarray:
        return loss.scores(problem.plan, [gaussian.window(scale_bandwidth(unit, size)) for size in sizes], rtol)

    with progress(8) as advance:
        search = Search("cv", lambda tried: noise([h[0] for h in tried]), line, len(rows))
        size = float(line.bandwidth(search.scan()[0])[0])
        for _ in range(MOST_ITERATIONS):
            advance()
            pilot = size * n ** (2 / ((d + 4) * (d + 6)))
            variance = math.log(max(d * noise([size])[0] / n, 1e-300)) - d / 2 * math.log(4 * math.pi)
            proposed = (variance - _log_bias(gaussian, loss, unit, pilot, rtol)) / (d + 4) - math.log(size)
            before, size = size, max(min(size * math.exp(np.clip(proposed, -0.5, 0.5)), highest), lowest)
            if abs(math.log(size / before)) < SETTLED:
                break
    return Selection.by_rule(capped(problem, scale_bandwidth(unit, size * problem.kernel_width), floors), "plugin")


def _log_bias(problem: Problem, loss: SquaredError, unit: np.ndarray, pilot: float, rtol: float) -> float:
    """Return ``log B`` in coordinates where the bandwidth ``unit`` has size one."""
    plan, rows, xp = problem.plan, problem.plan.rows.share, problem.plan.xp
    windows = [problem.window(scale_bandwidth(unit, pilot * (1 + side * PILOT_SPACING))) for side in (-1, 1)]
    (narrow_sums, narrow), (wide_sums, wide) = (loss.fitted(plan, rows.as_queries(False), w, rtol) for w in windows)
    changes = sum((float(scale) * (wide[c] - narrow[c])) ** 2 for c, scale in enumerate(loss.scales)) / len(loss.scales)
    heights = xp.exp((narrow_sums.log_total(xp) + wide_sums.log_total(xp)) / 2) / plan.rows.total_weight
    mean = float((heights * changes * rows.points.amounts(0)).sum()) / rows.total_weight
    volume = problem.window(np.full(len(unit), pilot)).log_volume
    return math.log(mean) - volume - 2 * math.log(2 * PILOT_SPACING * pilot**2) if mean > 0 else -math.inf
