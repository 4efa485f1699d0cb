"""The bandwidths that a search may try, as vectors of parameters."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from gpukde.bandwidth import column_widths, resized, scale_bandwidth, whitening
from gpukde.selection.problem import Problem
from gpukde.selection.rules import pooled, robust_unit
from gpukde.selection.summary import Summary, place_step, varies

# Past this many columns a matrix keeps the axes of its reference, and only their lengths are searched.
MOST_FREE_COLUMNS = 6
# At this share of the distance between two values, each weighs 4e-6 at the other.
APART = 0.2
FLAT_DEVIATIONS = 1.5

Widths = float | np.ndarray


def parameter_count(form: str, d: int) -> int:
    return d * (d + 1) // 2 if form == "full" and d <= MOST_FREE_COLUMNS else d + 1 - sharing(form, d)


def sharing(form: str, d: int) -> int:
    """Return how many of the first columns share one width."""
    return {"scalar": d, "sphere": 3}.get(form, 1)


class Space:
    """Bandwidths about a ``reference``, whose width along each column stays between ``floors`` and ``ceilings``.

    The first ``axes`` parameters are logarithms of factors on the reference's axes; a round window has one. A matrix
    is ``B exp(2S) Bᵀ``, where ``B Bᵀ`` is the reference and S is symmetric with the parameters as its entries.
    Past the widths ``flat`` a column is all but smoothed away, and if it still gains it is tried at its ceiling.
    """

    factor_axes: Sequence[int] = ()

    def __init__(
        self, form: str, reference: np.ndarray, floors: np.ndarray, ceilings: np.ndarray, flat: Widths
    ) -> None:
        d = len(reference)
        self.floors, self.ceilings = floors, np.maximum(ceilings, floors)
        self.reference = resized(reference, np.clip(column_widths(reference), self.floors, self.ceilings))
        self.axis_of = np.maximum(np.arange(d) + 1 - sharing(form, d), 0)
        self.axes, firsts = int(self.axis_of[-1]) + 1, np.unique(self.axis_of, return_index=True)[1]
        self.pairs = np.triu_indices(d if reference.ndim == 2 and d <= MOST_FREE_COLUMNS else 0, 1)
        widths = column_widths(self.reference)
        low, high = np.log(self.floors / widths)[firsts], np.log(self.ceilings / widths)[firsts]
        if reference.ndim == 2:
            self.root = np.linalg.inv(whitening(self.reference) * widths[:, None]) * widths[:, None]
            low, high = np.full(d, low.min()), np.full(d, high.max())
        turn = np.full(len(self.pairs[0]), (high - low).max() / 2)
        self.low, self.high = np.concatenate([low, -turn]), np.concatenate([high, turn])
        self.size = len(self.low)
        self.flat_widths: Widths = flat
        self.flat = np.log(flat / widths)[firsts] if reference.ndim == 1 else np.full(self.size, np.inf)

    def clip(self, point: np.ndarray) -> np.ndarray:
        return np.clip(point, self.low, self.high)

    def widened(self, point: np.ndarray, log_factors: float | np.ndarray) -> np.ndarray:
        moved = point.copy()
        moved[: self.axes] += log_factors
        return self.clip(moved)

    def bandwidth(self, point: np.ndarray) -> np.ndarray:
        if self.reference.ndim == 1:
            return self.reference * np.exp(point[self.axis_of])
        logarithm = np.diag(point[: self.axes])
        logarithm[self.pairs] = logarithm[self.pairs[::-1]] = point[self.axes :]
        values, vectors = np.linalg.eigh(logarithm)
        # Axes more unequal than this would leave the matrix singular to rounding.
        factor = self.root @ vectors * np.exp(np.maximum(values, values[-1] - math.log(1e4)))
        matrix = factor @ factor.T
        matrix = (matrix + matrix.T) / 2 + 1e-13 * np.diag(matrix.diagonal())
        return resized(matrix, np.maximum(column_widths(matrix), self.floors))

    def on_floor(self, point: np.ndarray) -> np.ndarray:
        """Return which columns are as narrow as they may be."""
        narrowest = column_widths(self.bandwidth(point)) <= self.floors * (1 + 1e-9)
        return narrowest | (point <= self.low)[self.axis_of]


def pinned(form: str, bandwidth: np.ndarray) -> Space:
    """Return the space of one bandwidth."""
    space = Space(form, bandwidth, column_widths(bandwidth), column_widths(bandwidth), np.inf)
    space.flat = space.low
    return space


def pooled_steps(problem: Problem, steps: np.ndarray, pick: Callable[[np.ndarray], float] = np.max) -> np.ndarray:
    """Return the columns' rounding steps, or for a round kernel one of them in every column."""
    count = sharing(problem.form, len(steps))
    varying = steps[:count][varies(problem.rows)[:count]]
    return np.r_[np.full(count, pick(varying)), steps[count:]] if len(varying) else steps


def rounding_steps(problem: Problem, summary: Summary) -> np.ndarray:
    if problem.form == "sphere":
        return np.r_[np.full(3, place_step(summary.sample, problem.plan.geometry.sphere)), summary.steps[3:]]
    return pooled_steps(problem, summary.steps)


def capped(problem: Problem, bandwidth: np.ndarray, floors: Widths = 0.0) -> np.ndarray:
    """Return the bandwidth with its widths no less than ``floors``, and no more than is of use."""
    widest = problem.widest.max() if problem.form == "scalar" else problem.widest
    widths, d = column_widths(bandwidth).copy(), problem.columns
    widths[:d] = np.minimum(np.maximum(widths[:d], floors), widest)
    return resized(bandwidth, widths)


def search_space(problem: Problem, summary: Summary, steps: np.ndarray, response: bool = False) -> Space:
    """Return the bandwidths from the spacing of the values, or the steps, to 4 sd, or 100 for a response."""
    width, form = problem.kernel_width, problem.form
    if problem.only_factors:
        return pinned("diagonal", np.ones(1))
    rule = scale_bandwidth(robust_unit(problem, summary), problem.rate * width)
    floors = np.maximum(APART * pooled_steps(problem, summary.spacings, np.min), steps)
    ceilings = capped(problem, (100 if response else 4) * width * pooled(form, summary.deviations))
    flat = FLAT_DEVIATIONS * width * pooled(form, summary.inner.deviations) if response else np.inf
    return Space(form, rule, floors, ceilings, flat)
