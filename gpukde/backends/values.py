"""The values that pass between the sums and a backend."""

import functools
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpukde.bandwidth import Window
from gpukde.factors import Affinity

Array = Any
"""A NumPy or CuPy array, whichever the backend uses."""

Extent = tuple[np.ndarray, np.ndarray]
"""Each column's least and greatest value, on the host."""

SINGLE_PRECISION_RTOL = 5e-6
"""The tightest tolerance at which pairs are computed in float32."""

ACCEPTED_SHARE = 0.85
"""The share of the tolerance that an error estimate may use. The rest is for skipping that it does not count."""

CELL = 4
"""Lattice nodes along each side of a cell. The points of a cell share one footprint."""


@dataclass(frozen=True, eq=False)
class Points:
    """``coordinates`` (n, d); ``weights`` (n,) in (0, 1], or None for ones; ``values`` (C, n) in [−1, 1], or None.

    ``low`` and ``high`` bound each column, on the host. ``keys`` (n, K) holds the factors' levels and ``groups`` (n,)
    each row's group, in int32, if there are any.
    """

    coordinates: Array
    weights: Array | None
    values: Array | None
    total_weight: float
    low: np.ndarray
    high: np.ndarray
    keys: Array | None = None
    groups: Array | None = None

    def __len__(self) -> int:
        return len(self.coordinates)

    def amounts(self: Any, column: int, rows: Any = slice(None)) -> Array:
        """Return weight times value for a value column, counted from 1, or for 0 the weights (or 1.0) alone."""
        weights = 1.0 if self.weights is None else self.weights[rows]
        if not column or self.values is None:
            return weights
        return self.values[column - 1][rows] if self.weights is None else self.values[column - 1][rows] * weights


@dataclass(frozen=True, eq=False)
class Queries:
    """Where to sum: ``coordinates`` (m, d), and optional settings with one entry per query.

    ``exclude``: a row to leave out. ``radii``: a factor on the bandwidth. ``origins`` (m, d): the point about which
    moments are taken, if not the query. ``log_floor``: the error need only be below ``rtol * exp(log_floor)``; above
    the backends it may be one number. ``keys`` (m, K): the factors' levels. ``groups``: a group to leave out, which
    is the excluded row's if there is one. ``weights``: the excluded rows', if not all one.

    ``own`` says that the queries are all the rows themselves, in order, and ``extent`` is theirs if it is known.
    """

    coordinates: Array
    exclude: Array | None = None
    radii: Array | None = None
    origins: Array | None = None
    log_floor: Array | float | None = None
    keys: Array | None = None
    groups: Array | None = None
    weights: Array | None = None
    own: bool = False
    extent: Extent | None = None

    def __len__(self) -> int:
        return len(self.coordinates)

    def mapped(self, function: Callable[[Array], Array]) -> "Queries":
        parts = (
            self.coordinates,
            self.exclude,
            self.radii,
            self.origins,
            self.log_floor,
            self.keys,
            self.groups,
            self.weights,
        )
        mapped: list[Any] = [part if part is None or isinstance(part, float) else function(part) for part in parts]
        return Queries(*mapped)

    @property
    def leave_out(self) -> bool:
        return self.exclude is not None or self.groups is not None

    amounts = Points.amounts

    def column(self, k: int) -> Array:
        return self.coordinates[:, k]

    def take(self, index: Any) -> "Queries":
        return self.mapped(lambda part: part[index])

    def subset(self, index: Array) -> "Queries":
        """Return `take` for increasing numbers. All of them are still `own`."""
        return self if len(index) == len(self) else self.take(index)

    def batches(self, index: Array | None = None) -> Iterator[tuple[Any, "Queries"]]:
        """Yield these queries, or all, with their numbers."""
        if index is None or len(index):
            yield (slice(None), self) if index is None else (index, self.take(index))

    def at_least(self, xp: Any, log_known: Array) -> "Queries":
        """Return the queries with their floors raised to what is known of their sums."""
        return replace(self, log_floor=log_known if self.log_floor is None else xp.fmax(log_known, self.log_floor))


class Comparison(NamedTuple):
    """One key of each row and of each query, and the weight between two of them."""

    affinity: Affinity
    of_rows: Array
    of_queries: Array


def comparisons(rows: Any, queries: Queries, window: Window) -> list[Comparison]:
    """Return what multiplies a pair's weight: the window's factors, and zero in the query's own group."""
    found = [Comparison(each, rows.keys[:, k], queries.keys[:, k]) for k, each in enumerate(window.affinities)]  # type: ignore[index]
    found = [each for each in found if not each.affinity.is_pooled]
    return found if queries.groups is None else [*found, Comparison(Affinity.apart(), rows.groups, queries.groups)]


def log_affinities(xp: Any, compared: list[Comparison], rows: Any, queries: Any) -> Array:
    """Return the logarithm of that multiple for rows and queries whose indices broadcast."""
    return sum(each.affinity.logs(xp, each.of_rows[rows], each.of_queries[queries]) for each in compared)


class Term(NamedTuple):
    """The sum ``Σ_j w_j v_j K(‖u_j‖) Π_{k in axes} u_jk``, with ``u_j = (x_j − q) / h``.

    ``value`` counts the value columns from 1; 0 stands for v = 1. With ``slope = k``, K is replaced by its derivative
    with respect to the query's k-th coordinate, in units of the bandwidth.
    """

    value: int = 0
    axes: tuple[int, ...] = ()
    slope: int | None = None


TOTAL = (Term(),)


def value_terms(columns: int) -> tuple[Term, ...]:
    """Return the total weight and the weighted sum of each value column."""
    return tuple(Term(column) for column in range(columns + 1))


@dataclass(frozen=True, eq=False)
class Request:
    """Which sums, and how exactly. ``terms[0]`` is always the total weight, and every error is relative to it.

    ``far`` says that distant rows count: the queries lie far from the rows, or among very light ones.
    """

    window: Window
    terms: tuple[Term, ...]
    rtol: float
    far: bool = False

    def __post_init__(self) -> None:
        # A normal window's slope is its first moment, which every fast path serves.
        terms = (
            Term(t.value, (*t.axes, t.slope)) if self.window.is_normal and t.slope is not None else t
            for t in self.terms
        )
        object.__setattr__(self, "terms", tuple(terms))

    @property
    def order(self) -> int:
        return max(len(term.axes) + (term.slope is not None) for term in self.terms)

    @property
    def has_slopes(self) -> bool:
        return any(term.slope is not None for term in self.terms)

    @property
    def single(self) -> bool:
        return self.rtol >= SINGLE_PRECISION_RTOL and not self.far

    @property
    def skip_share(self) -> float:
        """The share of the total that skipped points may hold. Moments weigh far points more."""
        return self.rtol / 8 / 6**self.order * self.window.magnitudes.least

    @property
    def keeps_digits(self) -> bool:
        """Whether sums of values are to be right beside the sums of their own magnitudes."""
        return self.window.magnitudes.least < 1 and any(term.value for term in self.terms)


@dataclass(eq=False)
class Sums:
    """Sums as ``exp(log_scale) * scaled``, with shapes (m,) and (terms, m), so that far tails do not underflow.

    A fast pass adds ``error`` (m,), its estimate of the absolute error of ``scaled``.
    """

    log_scale: Array
    scaled: Array
    error: Array | None = None

    @property
    def total(self) -> Array:
        return self.scaled[0]

    def log_total(self, xp: Any) -> Array:
        with np.errstate(divide="ignore"):
            return xp.log(self.total) + self.log_scale

    def means(self) -> Array:
        """Return the other terms over the total: NaN in an empty window."""
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.scaled[1:] / self.total

    def mapped(self, function: Callable[[Array], Array]) -> "Sums":
        return Sums(
            function(self.log_scale), function(self.scaled), None if self.error is None else function(self.error)
        )

    def take(self, index: Any) -> "Sums":
        return Sums(self.log_scale[index], self.scaled[:, index], None if self.error is None else self.error[index])

    def put(self, index: Any, part: "Sums") -> None:
        self.log_scale[index] = part.log_scale
        self.scaled[:, index] = part.scaled
        if self.error is not None:
            self.error[index] = 0.0 if part.error is None else part.error

    def plus(self, other: "Sums") -> "Sums":
        """Return the sums over the points of both. An empty window's scale does not count."""
        xp = namespace(self.scaled)
        first, second = (xp.where(part._holds_something(), part.log_scale, -math.inf) for part in (self, other))
        log_scale = xp.maximum(first, second)
        log_scale = xp.where(log_scale > -math.inf, log_scale, 0.0)
        own, others = xp.exp(first - log_scale), xp.exp(second - log_scale)
        merged = Sums(log_scale, self.scaled * own + other.scaled * others)
        for error, factor in ((self.error, own), (other.error, others)):
            if error is not None:
                # An unknown sum stays unknown however small its scale.
                share = error * xp.maximum(factor, 1e-308)
                merged.error = share if merged.error is None else merged.error + share
        return merged

    def missed(self, xp: Any, rtol: float, log_floor: Array | float | None = None) -> Array:
        """Return the queries whose error estimate is not within the tolerance."""
        size = self.total
        if log_floor is not None:
            size = xp.maximum(size, xp.exp(xp.clip(log_floor - self.log_scale, -745, 700)))
        # An infinite total would excuse any error. The other terms are no larger, so they overflow with it.
        return xp.flatnonzero(~((self.error <= ACCEPTED_SHARE * rtol * size) & (self.total < math.inf)))

    def settled(self, xp: Any, rtol: float, targets: Any, redo: Callable[[Any, Queries], "Sums"]) -> "Sums":
        """Return this pass with its misses redone. ``redo`` takes some targets' numbers, and those as queries."""
        if self.error is not None:
            for index, queries in targets.batches(self.missed(xp, rtol, targets.log_floor)):
                self.put(index, redo(index, queries))
            self.error = None
        return self

    def log_least(self, xp: Any) -> Array:
        """Return the logarithm of what each total is at least, by its error estimate."""
        return Sums(self.log_scale, xp.fmax(self.total - self.error, 0.0)[None]).log_total(xp)

    def _holds_something(self) -> Array:
        return self.total != 0 if self.error is None else (self.total != 0) | (self.error != 0)

    @staticmethod
    def zeros(xp: Any, terms: int, m: int) -> "Sums":
        return Sums(xp.zeros(m), xp.zeros((terms, m)))

    @staticmethod
    def unknown(xp: Any, terms: int, m: int) -> "Sums":
        """Return sums that leave every query to the careful pass."""
        return Sums(xp.zeros(m), xp.zeros((terms, m)), xp.full(m, math.inf))


class Fields(dict[int, Array]):
    """Arrays on a lattice, by number."""

    def mapped(self, function: Callable[[Array], Array]) -> "Fields":
        return Fields({number: function(field) for number, field in self.items()})


@dataclass(frozen=True, eq=False)
class Frame:
    """A lattice, and the Gaussian window that links points to it.

    Along axis k, node i lies at ``(i + ½) * steps[k]`` and cell c holds nodes ``CELL * c`` to ``CELL * c + CELL − 1``.
    Only runs of cells are stored, so that gaps in the data cost nothing: ``runs[k]`` has a row (first cell, cells)
    for each. A point's window covers ``footprint`` nodes along each axis, centred on its cell, and has a standard
    deviation of ``sharpness`` steps. ``single`` asks for float32 windows. The lattice has ``layers`` copies, one for
    each combination of keys.
    """

    steps: np.ndarray
    runs: tuple[np.ndarray, ...]
    footprint: int
    sharpness: float
    single: bool
    layers: int = 1

    @property
    def margin(self) -> int:
        """The nodes of a footprint on either side of its cell."""
        return (self.footprint - CELL) // 2

    @functools.cached_property
    def offsets(self) -> tuple[np.ndarray, ...]:
        """Where each run starts in storage, in cells, followed by the axis's whole length."""
        padding = self.footprint // CELL - 1
        return tuple(np.concatenate([[0], np.cumsum(runs[:, 1] + padding)]) for runs in self.runs)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(int(offsets[-1]) * CELL for offsets in self.offsets)

    @property
    def stacked(self) -> tuple[int, ...]:
        """The shape of all the layers."""
        return self.layers * self.shape[0], *self.shape[1:]

    def nodes(self, k: int) -> np.ndarray:
        """Return the coordinates of the stored nodes along axis k. They increase."""
        spans = [np.arange(-self.margin, CELL * cells + self.margin) + CELL * first for first, cells in self.runs[k]]
        return (np.concatenate(spans) + 0.5) * self.steps[k]

    def holds(self, extent: Extent) -> bool:
        """Whether all points within this extent lie in stored cells."""
        first, last = (np.floor(end / (CELL * self.steps)) for end in extent)
        return all(
            ((runs[:, 0] <= a) & (b < runs.sum(axis=1))).any()
            for runs, a, b in zip(self.runs, first, last, strict=True)
        )

    def cells(self, coordinates: Array, k: int, xp: Any = np) -> Array:
        return xp.floor(coordinates / float(CELL * self.steps[k]))

    def outside(self, points: Array, xp: Any, inset: np.ndarray | None = None) -> Array:
        """Return which of the (n, d) points lie in no stored cell, or within ``inset[k]`` of a run's end."""
        mask = xp.zeros(len(points), dtype=bool)
        for k, runs in enumerate(self.runs):
            shrink = 0 if inset is None else math.ceil(inset[k] / (CELL * self.steps[k]))
            edges = (np.cumsum(runs, axis=1) + np.array([shrink, -shrink]))[runs[:, 1] > 2 * shrink].astype(np.float64)
            cells = self.cells(points[:, k], k, xp)
            if len(edges) > 1:
                mask |= xp.searchsorted(xp.asarray(edges.ravel()), cells, side="right") % 2 == 0
            else:
                first, stop = edges[0] if len(edges) else (0.0, 0.0)
                mask |= (cells < first) | (cells >= stop)
        return mask


def namespace(array: Array) -> Any:
    """Return NumPy or CuPy, whichever the array belongs to."""
    home = type(array).__module__
    return sys.modules[home if hasattr(sys.modules[home], "from_dlpack") else home.partition(".")[0]]


def count_true(xp: Any, mask: Array) -> int:
    """Summing booleans would make CuPy compile a reduction, which takes seconds."""
    return len(xp.flatnonzero(mask))


def probe_rows(n: int, count: int) -> np.ndarray:
    """Return at most ``count`` row numbers, spread by the golden ratio so that no period in the rows fools them."""
    return np.arange(n) if n <= count else (np.arange(count) * 0.6180339887498949 % 1 * n).astype(np.int64)
