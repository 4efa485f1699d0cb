"""Bandwidth selection."""

from collections.abc import Callable, Sequence

import numpy as np

from gpukde.bandwidth import Window
from gpukde.inputs import describe_column
from gpukde.kernels import equivalent_width
from gpukde.selection.criteria import least_squares_scores, likelihood_scores
from gpukde.selection.problem import FORMS, Loss, Problem, Selection

__all__ = ["FORMS", "Loss", "Problem", "Selection", "select_density", "select_supervised"]


def normal_reference(problem: Problem) -> np.ndarray:
    sample = problem.sample
    d = len(sample.points.low)
    if len(constant := np.flatnonzero(sample.points.low == sample.points.high)):
        raise ValueError(
            f"No bandwidth can be chosen: {describe_column(constant[0], problem.names)} is constant (1 sample)."
        )
    spread = sample.backend.to_host(sample.plain.points.coordinates).std(axis=0, ddof=1)
    return (
        (4 / ((d + 2) * sample.effective_size)) ** (1 / (d + 4))
        * spread
        * equivalent_width(problem.kernel, d, problem.p)
    )


def _scan(method: str, problem: Problem, score: Callable[[Sequence[Window]], np.ndarray]) -> Selection:
    candidates = np.geomspace(0.05, 3, 16)[:, None] * normal_reference(problem)
    scores = score([Window(problem.kernel, h, problem.p) for h in candidates])
    return Selection(candidates[scores.argmin()], method, candidates, scores)


def select_density(name: str, problem: Problem) -> Selection:
    if name in ("normal_reference", "auto"):
        bandwidth = normal_reference(problem)
        return Selection(bandwidth, "normal_reference", bandwidth[None], np.full(1, np.nan))
    if name == "lscv":
        return _scan(name, problem, lambda windows: least_squares_scores(problem.sample, windows, problem.rtol))
    if name == "mlcv":
        return _scan(name, problem, lambda windows: -likelihood_scores(problem.sample, windows, problem.rtol))
    raise ValueError(f"bandwidth must be numbers or a selector's name, got {name!r}.")


def select_supervised(name: str, problem: Problem, loss: Loss) -> Selection:
    if name not in ("auto", "cv"):
        raise ValueError(f"bandwidth must be numbers or a selector's name, got {name!r}.")
    return _scan("cv", problem, lambda windows: loss.scores(problem.sample, windows, problem.rtol))
