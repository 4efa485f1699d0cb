"""What selectors know of the columns: their spread, quartiles and rounding."""

import functools
import math
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np

from gpukde.backends import get_backend
from gpukde.backends.values import count_true
from gpukde.geometry.sphere import DEGREE, in_degrees
from gpukde.names import describe_columns
from gpukde.rows import Rows, Sample
from gpukde.selection.problem import Problem
from gpukde.selection.ties import ROUNDING, Ties, read_ties, repeats_per_row
from gpukde.sums import Array

NORMAL_IQR = 1.349
STRAY_SHARE = 1e-3
STRAY_WIDTHS = 2.0
COLLINEAR = 1e-10
MOST_STREAMED_CORRELATIONS = 8
MOST_HOST_NUMBERS = 2**16


class Column(NamedTuple):
    """Rows outside ``fences`` are strays: few, and far from all the rest."""

    quartile_range: float
    fences: tuple[float, float]
    ties: Ties


def sorted_column(sample: Sample, k: int) -> tuple[Array, float]:
    """Return a column in order, and the range between its quartiles: zero if that is mere rounding."""
    xp, x, weights, n = sample.xp, sample.points.coordinates[:, k], sample.points.weights, len(sample)
    if weights is None:
        x, places = xp.sort(x), xp.arange(n, dtype=np.float64)
    else:
        order = xp.argsort(x)
        x, places = x[order], xp.cumsum(weights[order]) - weights[order] / 2
    # Between the middles of the values' weights: NumPy's linear quantiles at equal weights.
    first, third = xp.interp(places[0] + xp.asarray([0.25, 0.75]) * (places[-1] - places[0]), places, x).tolist()
    return x, third - first if third - first > ROUNDING * abs(first) else 0.0


def read_column(sample: Sample, k: int) -> Column:
    (x, quartile_range), n = sorted_column(sample, k), len(sample)
    few = max(int(n * STRAY_SHARE), int(n >= 8))
    low, high = float(x[few]), float(x[n - 1 - few])
    margin = STRAY_WIDTHS * (high - low) if high - low > ROUNDING * abs(low) else math.inf
    return Column(quartile_range, (low - margin, high + margin), read_ties(sample, x))


class Summary:
    """Weighted statistics of the columns, on the host. Each is computed when first asked for.

    Moments are of all the rows. What needs sorting is of ``sample``, which for streamed data is a share of them.
    """

    def __init__(self, rows: Rows) -> None:
        self.rows, self.sample = rows, rows.share
        self.xp, self.points, self.d = rows.xp, self.sample.points, len(rows.low)

    @functools.cached_property
    def columns(self) -> list[Column]:
        return [read_column(self._near.share, k) for k in range(self.d)]

    @property
    def steps(self) -> np.ndarray:
        return np.array([column.ties.step for column in self.columns])

    @property
    def spacings(self) -> np.ndarray:
        return np.array([column.ties.spacing for column in self.columns])

    @property
    def line_widths(self) -> np.ndarray:
        """The rule of thumb for each column on its own, beside which ties are judged. One for a constant column."""
        return np.where(varies(self.sample), self.robust_scales() * len(self.sample) ** -0.2, 1.0)

    @functools.cached_property
    def deviations(self) -> np.ndarray:
        """The standard deviations, with ``ddof=1`` at equal weights."""
        centred, freedom = self._centring, max(1 - 1 / self._near.effective_size, 1e-16)
        squares = self._near.means(lambda xp, rows: [x * x for x in centred(rows)])
        return self._ranges * np.sqrt(squares / freedom)

    @functools.cached_property
    def correlation(self) -> np.ndarray:
        centred = self._centring
        if not self.rows.resident and self.d <= MOST_STREAMED_CORRELATIONS:
            products = self.rows.means(lambda xp, rows: [x * y for x, y in product(centred(rows), repeat=2)])
            products = products.reshape(self.d, self.d)
        else:
            near = self._near.share
            table = near.xp.stack(centred(near))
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

    def repeats(self, widths: float | np.ndarray = np.inf) -> np.ndarray:
        """Return `repeats_per_row` within these widths. A column that is rounded more coarsely shows none."""
        widest = self.line_widths
        return np.where(self.steps < widest, repeats_per_row(self._near.share, np.minimum(widths, widest)), 1.0)

    @functools.cached_property
    def exact_repeats(self) -> np.ndarray:
        """The `repeats` that are too tight to be clusters."""
        return self.repeats(self.line_widths / 256)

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
    def _near(self) -> Rows:
        """The rows, on the host if they are few enough. On a GPU their operations would be all overhead."""
        points, to_host = self.points, self.sample.backend.to_host
        if self.xp is np or not self.rows.resident or points.coordinates.size > MOST_HOST_NUMBERS:
            return self.rows
        weights = None if points.weights is None else to_host(points.weights)
        return Sample(get_backend("numpy"), to_host(points.coordinates), weights, extent=(points.low, points.high))

    @property
    def _ranges(self) -> np.ndarray:
        return np.where(self.points.high > self.points.low, self.points.high - self.points.low, 1.0)

    @functools.cached_property
    def _centring(self) -> Callable[[Sample], list[Array]]:
        """The function that gives columns less their means, in units of their ranges, so that no square overflows."""
        ranges = self._ranges.tolist()

        def about(centres: list[float]) -> Callable[[Sample], list[Array]]:
            return lambda rows: [(rows.coordinates[:, k] - centres[k]) / ranges[k] for k in range(len(ranges))]

        near = self.sample.backend.to_host(self.points.coordinates[len(self.sample) // 2])
        shifted = about(near.tolist())
        return about((near + self._ranges * self._near.means(lambda xp, rows: shifted(rows))).tolist())


def place_step(rows: Sample, radius: float) -> float:
    """Return the rounding step of places on a sphere, as a length: that of their latitudes."""
    degrees = rows.xp.round(in_degrees(rows.xp, rows.coordinates[:, :3])[:, 1:], 9)
    return float(Summary(Sample(rows.backend, degrees, rows.weights)).steps[0]) * DEGREE * radius


def varies(rows: Rows) -> np.ndarray:
    return rows.high - rows.low > ROUNDING * abs(rows.low)


def summarise(problem: Problem) -> Summary:
    """Return the problem's summary, or say why no bandwidth exists."""
    if len(problem.rows) < 2:
        raise ValueError("No bandwidth can be chosen from 1 sample. Give more rows, or give bandwidth as a number.")
    summary = Summary(problem.rows)
    if problem.by_distances or problem.only_factors:
        return summary
    varying = varies(problem.rows)
    if problem.form == "sphere":
        varying[:3] = varying[:3].any()
    if not (varying.any() if problem.form == "scalar" else varying.all()):
        verb, pronoun = ("is", "it") if (~varying).sum() == 1 else ("are", "them")
        raise ValueError(
            f"No bandwidth can be chosen: {describe_columns(~varying, problem.names)} {verb} constant. "
            f"Drop {pronoun}, or give bandwidth as numbers."
        )
    return summary


def check_independent(problem: Problem, correlation: np.ndarray) -> None:
    values, vectors = np.linalg.eigh(correlation)
    if values[0] < COLLINEAR:
        involved = np.linalg.norm(vectors[:, values < COLLINEAR], axis=1) > 1e-3
        raise ValueError(
            f"No bandwidth matrix can be chosen: {describe_columns(involved, problem.names)} are collinear. "
            "Drop one of them, or use bandwidth_form='diagonal'."
        )
