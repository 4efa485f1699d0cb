"""The range that a search covers, and the return from a share of the rows to all of them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpukde.bandwidth import column_widths, scale_bandwidth
from gpukde.selection.problem import Problem, Selection
from gpukde.selection.rules import pooled, robust_reference
from gpukde.selection.space import Space, resized
from gpukde.selection.summary import Summary, varies

NARROWEST = 1e-3


def pooled_steps(problem: Problem, steps: np.ndarray, pick: Callable[[np.ndarray], float] = np.max) -> np.ndarray:
    """Return the columns' rounding steps, or for a round kernel one of them in every column."""
    return np.full(len(steps), pick(steps[varies(problem.sample)])) if problem.form == "scalar" else steps


def capped(problem: Problem, bandwidth: np.ndarray, floors: float | np.ndarray = 0.0) -> np.ndarray:
    """Return the bandwidth with its widths no less than ``floors``, and no more than is of use."""
    widest = problem.widest.max() if problem.form == "scalar" else problem.widest
    widths = np.minimum(np.maximum(column_widths(bandwidth), floors), widest)
    return resized(bandwidth, widths)


def search_space(
    problem: Problem, summary: Summary, steps: np.ndarray, deviations: float, start: np.ndarray | None = None
) -> Space:
    """Return the bandwidths from a thousandth of the rule of thumb, or the steps, to so many standard deviations."""
    rule = scale_bandwidth(robust_reference(problem, summary), problem.kernel_width)
    floors = np.maximum(NARROWEST * column_widths(rule), steps)
    ceilings = capped(problem, deviations * problem.kernel_width * pooled(problem.form, summary.deviations))
    return Space(problem.form, rule if start is None else start, floors, ceilings)


def carried_over(selection: Selection, factors: np.ndarray, floors: np.ndarray, rows: int) -> Selection:
    """Return a selection made on so many rows, with each column's widths times its factor."""

    def carry(bandwidth: np.ndarray) -> np.ndarray:
        widths = column_widths(bandwidth)
        return resized(bandwidth, np.maximum(widths * factors, np.minimum(widths, floors)))

    candidates = np.array([carry(candidate) for candidate in selection.candidates])
    return replace(selection, bandwidth=carry(selection.bandwidth), candidates=candidates, subsample=rows)
