"""A histogram's edges: given, counted, by a rule or by cross-validation. Samples here are `ranked`."""

import math
import warnings
from numbers import Integral
from typing import Any

import numpy as np

from gpukde.backends.values import Array
from gpukde.rows import Sample
from gpukde.selection.problem import SelectionWarning
from gpukde.selection.summary import Summary, sorted_column
from gpukde.selection.ties import count_distinct
from gpukde.selection.untied import without_ties
from gpukde.sums.cumulative.ranks import count_up_to, ranked, share_between, value_at_share

MOST_BINS = 100_000
"""The most bins that a rule or a count gives. Edges may be any number."""

RULES = ("auto", "fd", "scott", "cv")
CV_WIDTHS = 2.0 ** np.linspace(-5, 7, 193)
"""The widths that cross-validation tries, in units of Freedman and Diaconis's."""


def check_bins(bins: Any) -> str | int | np.ndarray:
    """Return a rule's name, a count, or edges as a float64 array."""
    if isinstance(bins, str) and bins in RULES:
        return bins
    if isinstance(bins, Integral) and not isinstance(bins, bool):
        if not 1 <= int(bins) <= MOST_BINS:
            raise ValueError(f"A number of bins must be from 1 to {MOST_BINS:,}, got {bins}. For more, give the edges.")
        return int(bins)
    try:
        edges = np.array(bins.tolist() if hasattr(bins, "tolist") else bins, dtype=np.float64)
    except (TypeError, ValueError):
        edges = np.empty(())
    if edges.ndim != 1:
        raise ValueError(f"bins must be one of {list(RULES)}, a whole number or a list of edges, got {bins!r}.")
    if len(edges) < 2 or not np.isfinite(edges).all() or (np.diff(edges) <= 0).any():
        raise ValueError("Edges given as bins must be two or more finite, strictly increasing numbers.")
    return edges


def choose_edges(data: Sample, bins: str | int | np.ndarray) -> np.ndarray:
    if isinstance(bins, np.ndarray):
        return bins
    low, high = float(data.points.low[0]), float(data.points.high[0])
    if low == high:
        margin = max(0.5, abs(low) * 1e-6)
        return _even(low - margin, high + margin, bins if isinstance(bins, int) else 1)
    if isinstance(bins, int):
        return _even(low, high, bins)
    summary = Summary(data)
    if bins == "cv":
        return _cross_validated(summary)
    if bins == "auto":
        return _Cutter(data, summary.steps[0]).edges(freedman_diaconis_width(data, summary.columns[0].quartile_range))
    width = scott_width(data) if bins == "scott" else freedman_diaconis_width(data, sorted_column(data, 0)[1])
    return _Cutter(data, 0.0).edges(width)


def bin_shares(data: Sample, edges: np.ndarray) -> np.ndarray:
    """Return each bin's share of all the weight."""
    rows = _rows_before(data, [edges])
    return data.backend.to_host(share_between(data, rows[:-1], rows[1:]))


def scott_width(data: Sample) -> float:
    """Return ``(24 √π / n)^(1/3) sd``, the best width for normal data (Scott 1979). The divisor of sd is n."""
    n = data.effective_size
    sd = float(Summary(data).deviations[0]) * math.sqrt(max(1 - 1 / n, 1e-16))
    return (24 * math.sqrt(math.pi) / n) ** (1 / 3) * sd


def freedman_diaconis_width(data: Sample, spread: float) -> float:
    """Return ``2 IQR n^(−1/3)`` (Freedman and Diaconis 1981), or Scott's width if that ``spread`` is zero."""
    return 2 * spread * data.effective_size ** (-1 / 3) if spread else scott_width(data)


def least_squares_scores(data: Sample, partitions: list[np.ndarray]) -> np.ndarray:
    """Return ``∫f² − 2 mean f₋ᵢ(X_i)`` for the histogram on each list of edges (Rudemo 1982)."""
    xp, to_host, points = data.xp, data.backend.to_host, data.points
    rows = _rows_before(data, partitions)
    shares = to_host(share_between(data, rows[:-1], rows[1:]))
    if points.weights is None:
        left_out = shares * (shares * len(data) - 1) / (len(data) - 1)
    else:
        # A row of share s, in a bin of share p, adds s (p − s) / (1 − s).
        own = points.weights / points.total_weight
        odds = own / xp.maximum(1 - own, 1e-8)
        first, second = (
            np.diff(to_host(xp.concatenate([xp.zeros(1), xp.cumsum(a)])[rows])) for a in (odds, odds * own)
        )
        left_out = shares * first - second
    parts = np.split(shares**2 - 2 * left_out, np.cumsum([len(edges) for edges in partitions[:-1]], dtype=np.int64))
    return np.array(
        [(part[: len(edges) - 1] / np.diff(edges)).sum() for part, edges in zip(parts, partitions, strict=True)]
    )


def _cross_validated(summary: Summary) -> np.ndarray:
    """On rounded data, each bin holds the same number of steps: otherwise the criterion rewards the aliasing."""
    data, rule = summary.sample, freedman_diaconis_width(summary.sample, summary.columns[0].quartile_range)
    scored = without_ties(summary)
    cutter = _Cutter(data, summary.steps[0])
    # Narrower bins would hold about one row each, where the criterion is all noise.
    widths = np.unique([cutter.whole(w) for w in rule * CV_WIDTHS[data.effective_size ** (-1 / 2) <= CV_WIDTHS]])
    partitions = [cutter.edges(width) for width in widths]
    best = int(least_squares_scores(data if scored is data else ranked(scored), partitions).argmin())
    tied = count_distinct(data.xp, [scored.points.coordinates[:, 0]]) < 0.9 * len(scored)
    if tied and widths[best] < 2 * widths[0] and widths[0] > 1.5 * cutter.step:
        warnings.warn(
            "bins='cv' runs off towards width zero, because values repeat. The Freedman-Diaconis rule is used instead.",
            SelectionWarning,
            stacklevel=4,
        )
        return cutter.edges(rule)
    return partitions[best]


class _Cutter:
    """Cuts the data's range into bins of a width. With a ``step``, edges lie midway between the possible values."""

    def __init__(self, data: Sample, step: float = 0.0) -> None:
        self.data, self.step = data, step
        self.low, self.high = float(data.points.low[0]), float(data.points.high[0])
        self.median = value_at_share(data, data.xp.full(1, 0.5))

    def whole(self, width: float) -> float:
        return max(round(width / self.step), 1) * self.step if self.step else width

    def edges(self, width: float) -> np.ndarray:
        """Past the cap, the bins about the median keep their width, and what lies beyond is one bin on each side."""
        width = self.whole(width)
        if self.high - self.low < width * (MOST_BINS - 1):
            return self._across(self.low, self.high, width)
        data, reach = self.data, width * (MOST_BINS / 2 - 2)
        median = self.median
        rows = data.xp.concatenate([count_up_to(data, median - reach, False), count_up_to(data, median + reach) - 1])
        low, high = data.backend.to_host(data.points.coordinates[rows, 0]).tolist()
        # The last near value must stay out of the wide bin that starts there.
        near = self._across(low, high if self.step or high == self.high else high + width, width)
        return np.unique([min(self.low, near[0]), *near, max(self.high, near[-1])])

    def _across(self, low: float, high: float, width: float) -> np.ndarray:
        if not self.step:
            return _even(low, high, max(1, math.ceil((high - low) / width)))
        # The least value may be one of a few that lie off the steps.
        median = float(self.median[0])
        start = median + (math.floor((low - median) / self.step + 0.5) - 0.5) * self.step
        count = max(1, math.ceil((high - start) / width))
        return _even(start, max(start + count * width, high), count)


def _even(low: float, high: float, count: int) -> np.ndarray:
    """Edges closer than float64 can tell apart are one edge."""
    edges = np.linspace(low, high, count + 1)
    return edges[np.append(True, edges[1:] > edges[:-1])]


def _rows_before(data: Sample, partitions: list[np.ndarray]) -> Array:
    """Return how many rows come before each edge, partition after partition. A last edge closes its bin."""
    edges = [part for edges in partitions for part in (edges[:-1], np.nextafter(edges[-1:], math.inf))]
    return count_up_to(data, data.xp.asarray(np.concatenate(edges)), closed=False)
