"""Choosing a number of neighbours by leave-one-out cross-validation."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral

import numpy as np

from gpukde.backends.values import probe_rows
from gpukde.selection import Selection
from gpukde.selection.untied import merge_copies
from gpukde.sums import Plan

FIRST_REACH = 128
COSTLY_REACH = 256
"""The longest range worth trying whole where each k needs a pass of its own."""

FEWEST_SCORED = 4096
RUNGS = 24

CountScores = Callable[[Plan, np.ndarray], np.ndarray]
"""From a plan and increasing values of k to the mean loss at each, over its scored rows."""


def check_count(k: object, name: str, rows: int) -> int:
    if isinstance(k, bool) or not isinstance(k, Integral) or int(k) < 1:
        raise ValueError(f"{name} must be a positive integer, got {k!r}.")
    if int(k) > rows:
        raise ValueError(
            f"{name} asks for {k} neighbours, but there are only {rows} sample(s) of positive weight to choose from."
        )
    return int(k)


def choose_count(plan: Plan, score: CountScores, *, every: int, budget: int, continuous: bool) -> Selection:
    """Return the k of least loss; of equals, the smallest.

    The range of k grows fourfold while its upper half holds the best. A range within ``every`` is tried whole, and
    a longer one by a geometric ladder, then a finer one about its best rung. Rows times k is kept near ``budget`` by
    scoring a share of the rows, each still predicted from all the others. Copies of a row are left out together.
    """
    given = len(plan)
    if given < 2:
        raise ValueError("Cross-validation needs at least 2 rows of positive weight, got 1 sample.")
    if (merged := merge_copies(plan.sample, continuous)) is not plan.sample:
        plan = plan.over(merged)
    n, others = len(plan), plan.others
    least, most = 1, others if others < 4 * FIRST_REACH else FIRST_REACH
    while True:
        count = max(FEWEST_SCORED, budget // most)
        rows = None if n <= count else plan.xp.asarray(np.unique(probe_rows(n, count)))
        ks = np.arange(1, most + 1) if most <= every else _ladder(least, most, RUNGS)
        scores = score(replace(plan, scored=rows), ks)
        # Ties among the distances make the scores level, and a level stretch is no minimum.
        if most == others or scores.min() == 0 or scores[2 * ks > most].min() > scores.min() * (1 + 1e-9):
            break
        least, most = most // 4, min(4 * most, others)
    best = int(scores.argmin())
    if len(finer := np.setdiff1d(_ladder(ks[max(best - 1, 0)], ks[min(best + 1, len(ks) - 1)], RUNGS // 2), ks)):
        order = np.argsort(ks := np.concatenate([ks, finer]))
        ks, scores = ks[order], np.concatenate([scores, score(replace(plan, scored=rows), finer)])[order]
    # A merged row stands for given / n of the rows that the model will search.
    ks = np.rint(ks * (given / n)).astype(np.int64)
    scored = None if rows is None else len(rows)
    return Selection(ks[scores.argmin()], "cv", ks, scores, "cv", np.ones(len(ks), dtype=bool), scored)


def _ladder(low: int, high: int, rungs: int) -> np.ndarray:
    return np.unique(np.rint(np.geomspace(low, high, rungs)).astype(np.int64))
