"""What selectors know of the columns: their spread, quartiles and rounding."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from gpukde.backends import get_backend
from gpukde.backends.values import Points
from gpukde.inputs import describe_column
from gpukde.selection.problem import Problem
from gpukde.sums import Array, Sample, Summable

NORMAL_IQR = 1.349
# Values that differ by this share of their size are one value, reached by different arithmetic.
ROUNDING = 4 * np.finfo(float).eps
POINT_MASS = 0.1
# Among values that seldom repeat, a much smaller share is a point mass too.
LONE_POINT_MASS = 0.005
LONE_POINT_ROWS = 20
MOSTLY = 0.9
FAR_MORE = 10
STRAY_SHARE = 1e-3
STRAY_WIDTHS = 2.0
# All of a normal sample but the share of strays at each end lies within this many quartile ranges.
NORMAL_SPAN = 4.6
COLLINEAR = 1e-10
MOST_STREAMED_CORRELATIONS = 8
MOST_HOST_NUMBERS = 2**16


@dataclass(frozen=True)
class Column:
    """``step`` is the smallest gap between distinct values, or zero if none repeats; ``levels`` counts those values.

    ``copied`` is whether values repeat far more often than rounding to that step explains. Rows outside ``fences``
    are strays: few, and far from all the rest. ``masses`` are values far commoner than the others, as zero often is.
    """

    quartile_range: float
    step: float
    levels: int
    copied: bool
    fences: tuple[float, float]
    masses: list[float]


def read_column(xp: Any, x: Array, weights: Array | None) -> Column:
    n = len(x)
    if weights is None:
        x, places = xp.sort(x), None
    else:
        order = xp.argsort(x)
        x, places = x[order], xp.cumsum(weights[order]) - weights[order] / 2
    first, third = (_quantile(xp, x, places, share) for share in (0.25, 0.75))
    quartile_range = third - first if third - first > ROUNDING * abs(first) else 0.0

    gaps = x[1:] - x[:-1]
    tied = gaps <= ROUNDING * abs(x[1:])
    levels, step, copied, masses = n - count_true(xp, tied), 0.0, False, []
    if 1 < levels < n:
        gaps = gaps[~tied]
        step = float(gaps.min())
        ends = xp.concatenate([xp.flatnonzero(~tied), xp.full(1, n - 1)])
        counts = xp.concatenate([ends[:1] + 1, ends[1:] - ends[:-1]])
        copied = count_true(xp, counts > 1) > FAR_MORE * count_true(xp, gaps < 1.5 * step)
        masses = x[ends[_stand_out(xp, counts, n)]].tolist()

    few = max(int(n * STRAY_SHARE), int(n >= 8))
    low, high = float(x[few]), float(x[n - 1 - few])
    margin = STRAY_WIDTHS * (high - low) if high - low > ROUNDING * abs(low) else math.inf
    return Column(quartile_range, step, levels, copied, (low - margin, high + margin), masses)


def _stand_out(xp: Any, counts: Array, n: int) -> Array:
    """Return which of the values, counted so often, are point masses among many ordinary values."""
    lone, large = counts > max(LONE_POINT_MASS * n, LONE_POINT_ROWS), counts > POINT_MASS * n
    if count_true(xp, counts == 1) > MOSTLY * len(counts):
        return lone | (large & (counts > 1))
    others = counts[~large]
    return large & (counts > (FAR_MORE * float(others.mean()) if len(others) >= FAR_MORE else n))


def _quantile(xp: Any, x: Array, places: Array | None, share: float) -> float:
    """Interpolate between the middles of the sorted values' weights: NumPy's linear quantile at equal weights."""
    if places is None:
        position = share * (len(x) - 1)
        k, fraction = int(position), position % 1
    else:
        target = places[:1] + share * (places[-1:] - places[:1])
        k = min(max(int(xp.searchsorted(places, target)[0]) - 1, 0), len(x) - 2)
        fraction = float(target[0] - places[k]) / max(float(places[k + 1] - places[k]), 1e-300)
    below, above = float(x[k]), float(x[min(k + 1, len(x) - 1)])
    return below + fraction * (above - below)


def count_true(xp: Any, mask: Array) -> int:
    """Summing booleans would make CuPy compile a reduction, which takes seconds."""
    return len(xp.flatnonzero(mask))


class Summary:
    """Weighted statistics of the columns, on the host. Each is computed when first asked for.

    Moments are of all the rows. What needs sorting is of ``sample``, which for streamed data is a share of them.
    """

    def __init__(self, rows: Summable) -> None:
        self.rows, self.sample = rows, rows.plain
        self.xp, self.points, self.d = rows.xp, self.sample.points, len(rows.points.low)

    @functools.cached_property
    def columns(self) -> list[Column]:
        xp, points = self._near.xp, self._near.plain.points
        return [read_column(xp, points.coordinates[:, k], points.weights) for k in range(self.d)]

    @property
    def may_repeat(self) -> bool:
        """Whether two rows can be identical."""
        return all(column.levels < len(self.sample) for column in self.columns)

    @property
    def steps(self) -> np.ndarray:
        return np.array([column.step for column in self.columns])

    @functools.cached_property
    def deviations(self) -> np.ndarray:
        """The standard deviations, with ``ddof=1`` at equal weights."""
        centred, freedom = self._centring, max(1 - 1 / self._near.effective_size, 1e-16)
        squares = self._near.row_means(lambda xp, rows: [x * x for x in centred(rows)])
        return self._ranges * np.sqrt(squares / freedom)

    @functools.cached_property
    def correlation(self) -> np.ndarray:
        centred = self._centring
        if len(self.sample) < len(self.rows) and self.d <= MOST_STREAMED_CORRELATIONS:
            products = self.rows.row_means(lambda xp, rows: [x * y for x, y in product(centred(rows), repeat=2)])
            products = products.reshape(self.d, self.d)
        else:
            near = self._near.plain
            table = near.xp.stack(centred(near.points))
            products = near.backend.to_host((table * near.points.amounts(0)) @ table.T)
        sizes = np.sqrt(np.maximum(products.diagonal(), 1e-300))
        correlation = (products + products.T) / 2 / sizes / sizes[:, None]
        np.fill_diagonal(correlation, 1.0)
        return correlation

    def robust_scales(self, normal_iqr: float = NORMAL_IQR) -> np.ndarray:
        """Return ``min(sd, IQR / normal_iqr)``, or the standard deviation alone where the quartiles meet."""
        ranges = np.array([column.quartile_range for column in self.columns])
        if ranges.all():
            return np.minimum(self.deviations, ranges / normal_iqr)
        return np.where(ranges > 0, np.minimum(self.deviations, ranges / normal_iqr), self.inner.deviations)

    @property
    def long_tailed(self) -> bool:
        """Whether the rows that are not strays span far more room than normal data with their quartiles would."""
        spans = [(c.fences[1] - c.fences[0]) / c.quartile_range for c in self.columns if c.quartile_range > 0]
        return math.prod(span / (1 + 2 * STRAY_WIDTHS) / NORMAL_SPAN for span in spans) > FAR_MORE

    @functools.cached_property
    def inner(self) -> "Summary":
        """The summary of the rows that are not strays."""
        kept, x = None, self.points.coordinates
        for k, column in enumerate(self.columns):
            low, high = column.fences
            if low > self.points.low[k] or high < self.points.high[k]:
                inside = (x[:, k] >= low) & (x[:, k] <= high)
                kept = inside if kept is None else kept & inside
        if kept is None or count_true(self.xp, kept) < len(x) / 2:
            return self
        inner = self.sample.take(self.xp.flatnonzero(kept))
        return Summary(inner) if (varies(inner) == varies(self.sample)).all() else self

    @functools.cached_property
    def _near(self) -> Summable:
        """The rows, on the host if they are few enough. On a GPU their operations would be all overhead."""
        points, to_host = self.points, self.sample.backend.to_host
        if self.xp is np or len(self.sample) < len(self.rows) or points.coordinates.size > MOST_HOST_NUMBERS:
            return self.rows
        weights = None if points.weights is None else to_host(points.weights)
        return Sample(get_backend("numpy"), to_host(points.coordinates), weights, None, (points.low, points.high))

    @property
    def _ranges(self) -> np.ndarray:
        return np.where(self.points.high > self.points.low, self.points.high - self.points.low, 1.0)

    @functools.cached_property
    def _centring(self) -> Callable[[Points], list[Array]]:
        """The function that gives columns less their means, in units of their ranges, so that no square overflows."""
        ranges = self._ranges.tolist()

        def about(centres: list[float]) -> Callable[[Points], list[Array]]:
            return lambda rows: [(rows.coordinates[:, k] - centres[k]) / ranges[k] for k in range(len(ranges))]

        near = self.sample.backend.to_host(self.points.coordinates[len(self.sample) // 2])
        shifted = about(near.tolist())
        return about((near + self._ranges * self._near.row_means(lambda xp, rows: shifted(rows))).tolist())


def varies(sample: Summable) -> np.ndarray:
    low, high = sample.points.low, sample.points.high
    return high - low > ROUNDING * abs(low)


def summarise(problem: Problem) -> Summary:
    """Return the problem's summary, or say why no bandwidth exists."""
    if len(problem.sample) < 2:
        raise ValueError("No bandwidth can be chosen from 1 sample. Give more rows, or give bandwidth as a number.")
    summary = Summary(problem.sample)
    if problem.distance_range is not None:
        return summary
    varying = varies(problem.sample)
    if not (varying.any() if problem.form == "scalar" else varying.all()):
        verb, pronoun = ("is", "it") if (~varying).sum() == 1 else ("are", "them")
        raise ValueError(
            f"No bandwidth can be chosen: {list_columns(problem, ~varying)} {verb} constant. "
            f"Drop {pronoun}, or give bandwidth as numbers."
        )
    if problem.form == "full":
        check_independent(problem, summary.inner.correlation)
    return summary


def check_independent(problem: Problem, correlation: np.ndarray) -> None:
    values, vectors = np.linalg.eigh(correlation)
    if values[0] < COLLINEAR:
        involved = np.linalg.norm(vectors[:, values < COLLINEAR], axis=1) > 1e-3
        raise ValueError(
            f"No bandwidth matrix can be chosen: {list_columns(problem, involved)} are collinear. "
            "Drop one of them, or use bandwidth_form='diagonal'."
        )


def list_columns(problem: Problem, chosen: np.ndarray) -> str:
    names = [describe_column(k, problem.names) for k in np.flatnonzero(chosen).tolist()]
    if len(names) > 8:
        names[7:] = [f"{len(names) - 7} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
