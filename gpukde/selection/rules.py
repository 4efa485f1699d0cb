"""Rules of thumb. Each returns the bandwidth for a Euclidean Gaussian, in the problem's form."""

import numpy as np

from gpukde.bandwidth import scale_bandwidth
from gpukde.selection.problem import Problem
from gpukde.selection.summary import Summary, check_independent


def pooled(form: str, scales: np.ndarray) -> np.ndarray:
    """Return the columns' scales, or for a round kernel their root mean square in every column.

    A sphere's three coordinates share theirs, as those of two columns.
    """
    if form == "sphere":
        return np.r_[np.full(3, np.hypot.reduce(scales[:3]) / np.sqrt(2)), scales[3:]]
    return np.full(len(scales), np.hypot.reduce(scales) / np.sqrt(len(scales))) if form == "scalar" else scales


def shaped(problem: Problem, scales: np.ndarray, summary: Summary) -> np.ndarray:
    """Return a bandwidth of the problem's form with these scales, and for a matrix the summary's correlation."""
    if problem.form != "full":
        return pooled(problem.form, scales)
    check_independent(problem, summary.correlation)
    return summary.correlation * np.outer(scales, scales)


def normal_factor(n: float, d: int) -> float:
    return (4 / ((d + 2) * n)) ** (1 / (d + 4))


def normal_reference(problem: Problem, summary: Summary) -> np.ndarray:
    """Return ``(4 / ((d + 2) n))^(1/(d+4)) sd``, the best bandwidth for normal data (Silverman 1986, section 4.3)."""
    factor = normal_factor(problem.rows.effective_size, problem.columns)
    return scale_bandwidth(shaped(problem, summary.deviations, summary), factor)


def scott(problem: Problem, summary: Summary) -> np.ndarray:
    """Return ``n^(−1/(d+4)) sd`` (Scott 1992, section 6.3)."""
    return scale_bandwidth(shaped(problem, summary.deviations, summary), problem.rate)


def robust_unit(problem: Problem, summary: Summary) -> np.ndarray:
    """Return a bandwidth as wide as the data, by a scale that outliers do not move."""
    return shaped(problem, summary.robust_scales(), summary.inner)


def silverman(problem: Problem, summary: Summary) -> np.ndarray:
    """Return ``0.9 min(sd, IQR / 1.34) n^(−1/(d+4))`` (Silverman 1986, equation 3.31)."""
    return scale_bandwidth(shaped(problem, summary.robust_scales(1.34), summary.inner), 0.9 * problem.rate)


RULES = {"normal_reference": normal_reference, "scott": scott, "silverman": silverman}
