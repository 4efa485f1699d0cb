"""From the bandwidth chosen on a share of the rows to that for all of them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gpukde.backends.values import probe_rows
from gpukde.bandwidth import column_widths, resized
from gpukde.rows import Sample
from gpukde.selection.problem import Problem, Selection
from gpukde.selection.share import shrinkage
from gpukde.selection.space import Space

# The rule gives way to a bandwidth that gains this many rows' shares, which is two standard errors.
CONVINCING_ROWS = 4
LEAST_SCORED = 2000
# All the rows are scored this many times less often than the share was.
SCORED_SHARE = 8

Scores = Callable[[Problem, Sequence[np.ndarray]], np.ndarray]
"""A criterion for which less is better, and differences count in proportion."""


def for_all_rows(
    problem: Problem,
    selection: Selection,
    space: Space,
    share: Sample,
    rows: Sample,
    scores: Scores,
    each: float | None = None,
) -> Selection:
    """``share`` was drawn from ``rows``, which are all those at hand. Each row of a slab stands for ``each``.

    The variance grows with the columns that are not smoothed away, and only those narrow. The best λ goes as the
    variance does.
    """
    d, widths = problem.columns, column_widths(selection.bandwidth)
    active, is_column = widths < space.flat_widths, np.arange(len(widths)) < d
    whole = problem.rows.effective_size if each is None else share.effective_size * each
    dimension = problem.dimension if problem.form == "scalar" else active[:d].sum() * (not problem.only_factors)
    factor = shrinkage(share.effective_size, whole, dimension - (problem.form == "sphere" and active[0]))
    multiples = np.where(active, np.where(is_column, factor, factor**2), 1.0)
    if (problem.factors or problem.plan.geometry.groups) and factor < 0.95:
        # More rows of the same groups may add nothing, and a share may hold too few of a level to show its worth.
        count = max(LEAST_SCORED, SCORED_SHARE * len(share) ** 2 // len(rows))
        scored = None if count >= len(rows) else rows.xp.asarray(np.unique(probe_rows(len(rows), count)))
        tested = replace(problem, plan=replace(problem.plan.over(rows), scored=scored))

        def score(tried: np.ndarray) -> float:
            return float(scores(tested, [resized(selection.bandwidth, widths * tried)])[0])

        moves = [np.where(np.arange(len(widths)) == k, factor**2, 1.0) for k in range(d, len(widths))]
        moves.insert(0, np.where(is_column & active, factor**0.5, 1.0))
        limits = space.floors / widths, space.ceilings / widths
        multiples = _walked(score, multiples, moves, limits, CONVINCING_ROWS / min(count, len(rows)))
    return replace(selection.scaled(multiples, space.floors), subsample=len(share))


def _walked(
    score: Callable[[np.ndarray], float],
    start: np.ndarray,
    moves: list[np.ndarray],
    limits: tuple[np.ndarray, np.ndarray],
    gain: float,
) -> np.ndarray:
    """Repeat each move, or undo it, while the score falls. Keep the result if that gains this share of the score."""
    least = score(start)
    for move in moves:
        for step in (1 / move, move):
            point, found = start, least
            while (
                not np.allclose(tried := np.clip(point * step, *limits), point, atol=0)
                and (new := score(tried)) < found
            ):
                point, found = tried, new
            if point is not start:
                start, least = (point, found) if found < least * (1 - gain) else (start, least)
                break
    return start
