"""The three ways in which rows tie: a column's rounding step, its point masses, and repeats of whole rows.

One line divides artefact from structure. Up to √n rows that coincide are repeats of one draw, as a chain or a panel
makes them. More are a level, a mass or a mode of their own.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpukde.backends.values import count_true, probe_rows
from gpukde.rows import Sample
from gpukde.sums import Array

# Values that differ by this share of their size are one value, reached by different arithmetic.
ROUNDING = 4 * np.finfo(float).eps
PROBE = 4096
# Fewer tight heaps than this are modes, however evenly they lie.
LEAST_HEAPS = 7
# In quartile ranges times n^(-1/5): about five bandwidths. Heaps that crowd within it blend, as rounding does.
REACH = 4
# Among so few values, unless they outnumber √n, a common one is a level like the rest.
FEW_LEVELS = 50
CLUMPED, SPLIT_SHARE = 0.55, 1.25


class Ties(NamedTuple):
    """A column has ``levels`` distinct values, usually ``spacing`` apart.

    ``step`` is the usual gap between repeated values if those hold half the rows, and else zero. ``masses`` are the
    ranges (low, high) of values that are far commoner than those about them, as zero and round numbers often are.
    """

    levels: int
    spacing: float
    step: float
    masses: list[tuple[float, float]]


def read_ties(sample: Sample, x: Array) -> Ties:
    """Describe a sorted column. Values much closer than most neighbours are one value."""
    xp, to_host, n = sample.xp, sample.backend.to_host, len(x)

    def probe(array: Array) -> np.ndarray:
        return to_host(array[xp.asarray(np.sort(probe_rows(len(array), PROBE)))])

    gaps = x[1:] - x[:-1]
    apart = gaps > ROUNDING * abs(x[1:])
    if n > 1 and (resolution := np.quantile(probe(gaps), 0.9, method="lower") / 100):
        cells = xp.rint(x / resolution)
        apart &= cells[1:] != cells[:-1]
    if not len(cuts := xp.flatnonzero(apart)):
        return Ties(1, 0.0, 0.0, [])
    edges = xp.concatenate([xp.zeros(1, np.int64), cuts + 1, xp.full(1, n)])
    counts, step = edges[1:] - edges[:-1], _heap_step(probe(x))
    repeated = xp.flatnonzero(counts > 2)
    lows, highs, rows = (to_host(array) for array in (x[edges[repeated]], x[edges[repeated + 1] - 1], counts[repeated]))
    spacing, reach = float(np.median(probe(gaps[cuts]))), REACH * float(x[3 * n // 4] - x[n // 4]) * n**-0.2
    common = np.flatnonzero((rows > math.sqrt(n)) & (len(counts) > np.clip(math.sqrt(n), LEAST_HEAPS, FEW_LEVELS)))
    # The values of a rounded column are each other's neighbours, however far apart they lie.
    massed = _standing_out(lows, rows, common, reach, LEAST_HEAPS)
    values, held = np.delete(lows, massed), np.delete(rows, massed)
    if not step and held.sum() >= (n - rows[massed].sum()) / 2:
        weights = np.minimum(held[1:], held[:-1])
        step = np.quantile(np.diff(values), 0.5, weights=weights, method="inverted_cdf") if len(weights) else spacing
    massed = massed if step else _standing_out(lows, rows, common, reach, 1)
    return Ties(len(counts), spacing, float(step), [(float(lows[k]), float(highs[k])) for k in massed])


def _standing_out(values: np.ndarray, rows: np.ndarray, places: np.ndarray, reach: float, least: int) -> list[int]:
    """Return the places that hold far more rows than all but three of their neighbours.

    Those are the values within reach, and the ``least`` nearest. Heaps farther off do not hide a heap from a window.
    """

    def fourth(k: int) -> int:
        low, high = np.searchsorted(values, [values[k] - reach, values[k] + reach])
        first = max(min(k - least // 2, len(rows) - least), 0)
        return np.partition(np.r_[2, 2, 2, 2, rows[min(low, first) : max(high, first + least)]], -4)[-4]

    return [k for k in places.tolist() if rows[k] > 3 * fourth(k)]


def _heap_step(x: np.ndarray) -> float:
    """Return the distance between many evenly spaced heaps of sorted values, as jitter after rounding leaves."""
    x = x[len(x) // 20 : len(x) - len(x) // 20]
    if len(x) < 3 * LEAST_HEAPS:
        return 0.0
    gaps = np.diff(x)
    edges = np.r_[0, np.flatnonzero(gaps > np.sort(gaps)[1 - LEAST_HEAPS] / 2) + 1, len(x)]
    if not LEAST_HEAPS < len(edges) < len(x) / 3:
        return 0.0
    steps = np.diff(x[(edges[1:] + edges[:-1]) // 2])
    step = np.sort(steps)[len(steps) // 2]
    return step if np.mean(abs(steps / step - 1) < 0.15) > 0.8 else 0.0


def most_levels(n: int) -> float:
    """Return how many distinct rows among n are still the levels of a design, to which new rows will return."""
    return max(math.sqrt(n), 50)


def count_distinct(xp: Any, columns: Sequence[Array]) -> int:
    keys = xp.sort(_keys(xp, columns))
    return 1 + count_true(xp, keys[1:] != keys[:-1])


def repeat_keys(xp: Any, columns: Sequence[Array], widths: np.ndarray | None = None) -> Array:
    """Return a key that rows share if they agree in these columns: exactly, or far more closely than is usual.

    For that, cells shrink from ``widths`` until they are many, hold several rows each, and a halving splits few.
    """
    cells, count, distinct = columns, 0, 0 if widths is None else count_distinct(xp, columns)
    while widths is not None and count < CLUMPED * distinct and (widths := widths / 2).all():
        coarser, cells = cells, [xp.rint(x / float(width)) for x, width in zip(columns, widths, strict=True)]
        before, count = count, count_distinct(xp, cells)
        if before > most_levels(len(cells[0])) and count < SPLIT_SHARE * before:
            return _keys(xp, coarser)
    return _keys(xp, columns)


def repeats_per_row(sample: Sample, widths: np.ndarray) -> np.ndarray:
    """Return for each column how many rows stand for one independent draw, as windows of these widths see it.

    Beyond a window's reach in frequency, a column's periodogram is noise, whose level is that number. Rounding and
    heaping add only peaks, which its lower quartile ignores. The nearer band sees through jitter, and the farther is
    the less noisy. Each loses what chance could add.
    """
    levels = [
        max(_noise_level(sample, x, width) - 0.4, _noise_level(sample, x, width / 16) - 0.1)
        for x, width in zip(sample.points.coordinates.T, widths.tolist(), strict=True)
    ]
    return np.clip(levels, 1, math.sqrt(len(sample)))


def _noise_level(sample: Sample, x: Array, width: float) -> float:
    xp, bins, fineness = sample.xp, 2**14, 64
    weights, place = xp.ones(len(x)) * sample.points.amounts(0), (x - x[0]) * (fineness / width) % bins
    below, above = place.astype(np.int64), place % 1 * weights
    binned = xp.bincount(below, weights - above, bins + 2) + xp.bincount(below + 1, above, bins + 2)
    binned[:2] += binned[bins:]
    first, last = (int(frequency * bins / fineness / (2 * math.pi)) for frequency in (4, 32))
    power = abs(np.fft.rfft(sample.backend.to_host(binned[:bins]))[first:last]) ** 2
    return np.sort(power)[len(power) // 4] / math.log(4 / 3) / float(weights @ weights)


def _keys(xp: Any, columns: Sequence[Array]) -> Array:
    """Return a 64-bit hash of each row. Adding zero makes −0.0 equal to 0.0."""
    keys = xp.zeros(len(columns[0]), dtype=xp.uint64)
    for column in columns:
        keys ^= (column + 0.0).view(xp.uint64)
        keys ^= keys >> np.uint64(32)
        keys *= np.uint64(0x9E3779B97F4A7C15)
        keys ^= keys >> np.uint64(29)
    return keys
