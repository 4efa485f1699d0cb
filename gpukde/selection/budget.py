"""How many rows "auto" can afford, and how exactly a criterion must be computed."""

import math

from gpukde.kernels import Gaussian
from gpukde.selection.problem import Problem
from gpukde.selection.rows import subsample
from gpukde.selection.summary import Summary
from gpukde.sums import Sample

# The time that "auto" aims at. It is reckoned from the backend's fixed costs and never from a clock, so that the
# choice can be repeated.
SECONDS = 2.0
LEAST_ROWS = 500
MOST_SUMMARISED_NUMBERS = 2**23
FOOTPRINT = 16
SOLID_LATTICE_GAIN = 8
COMPACT_SLOWDOWN = 3
IMAGE_SLOWDOWN = 3
OTHER_NORM_SLOWDOWN = 4
MEASURED_SLOWDOWN = 20

USUAL_RTOL = 1e-5
FINE_RTOL = 1e-9
# Below this relative depth of a criterion's valley, rounding in float32 would move its lowest point by a percent.
SHALLOW = 5e-5


def affordable_summary(summary: Summary) -> Summary:
    """Return the summary, or for a large table of many columns that of a share, which still exceeds any search's."""
    rows = max(MOST_SUMMARISED_NUMBERS // summary.d, 10 * LEAST_ROWS)
    return Summary(subsample(summary.sample, rows)) if summary.d > 3 and rows < len(summary.sample) else summary


def affordable_rows(problem: Problem, summary: Summary, evaluations: float) -> int:
    """Return the number of rows on which so many leave-one-out sums fit in the time, or all if nearly all do."""
    sample, d = problem.sample.plain, problem.columns
    domain = getattr(problem.sample, "domain", None)
    images = 1.0 if domain is None else IMAGE_SLOWDOWN ** len(domain.columns)
    costs, seconds = sample.backend.costs, SECONDS / evaluations / images
    fields = 1 if sample.points.values is None else 1 + len(sample.points.values)
    gaussian, euclidean = isinstance(problem.kernel, Gaussian), problem.p == 2 or d == 1

    pair = costs.pair * (0.8 + 0.2 * fields) + d * costs.pair_axis
    # Under a function or a matrix of distances, every pair is met in float64.
    measured = problem.distance_range is not None and not isinstance(problem.sample, Sample)
    if measured:
        pair = MEASURED_SLOWDOWN * pair
    elif not euclidean:
        pair = OTHER_NORM_SLOWDOWN * (pair + d * costs.pair / 4)
    elif not gaussian:
        pair *= COMPACT_SLOWDOWN
    rows = math.sqrt(seconds / pair)

    if not measured and gaussian and euclidean and d <= 3:
        point = 2 * (costs.lattice_point + fields * FOOTPRINT**d * costs.window_node)
        # Long tails leave many rows to the tiles, and a lattice over three columns pays only for very many rows.
        if d == 2 and problem.distance_range is None and summary.long_tailed:
            point += 3 * costs.ordered_point
        if d < 3 or seconds / point > SOLID_LATTICE_GAIN * rows:
            rows = max(rows, seconds / point)
    elif not measured and d == 1:
        rows = max(rows, seconds / (fields * costs.ordered_point))
    rows = max(rows, LEAST_ROWS)
    return len(sample) if len(sample) < 1.25 * rows else int(float(f"{rows:.1e}"))


def search_rtol(problem: Problem, shallow: float = SHALLOW) -> float:
    """Return a tolerance that resolves a criterion, whose valley is about ``n^(−4/(d+4))`` of its value deep."""
    depth = problem.sample.effective_size ** (-4 / (problem.dimension + 4))
    return min(problem.rtol, FINE_RTOL if depth < shallow else USUAL_RTOL)
