"""Factors in a window: the weight between the level of a query and that of a row (Racine and Li 2004).

It is λ between different levels of a nominal factor, and ``λ^|i − j|`` between levels of an ordinal one. Factors with
few levels are packed into one key, so that a pair costs one look-up for all of them.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.linalg import toeplitz
from scipy.special import xlogy

MOST_PACKED = 128
MOST_ORDINAL_LEVELS = 4096
# Up to this size a matrix product beats running sums.
MOST_MULTIPLIED = 512


class Affinity(NamedTuple):
    """The log weight, zero at most, between two keys below ``size``.

    It is ``table[row's key, query's key]``. With no table it is ``same`` for equal keys, and else ``other``.
    """

    size: int
    table: np.ndarray | None = None
    same: float = 0.0
    other: float = 0.0

    @staticmethod
    def apart(groups: int = 0) -> "Affinity":
        """Return the affinity that leaves a query's own group out."""
        return Affinity(groups, same=-math.inf)

    @property
    def is_pooled(self) -> bool:
        return not (self.same or self.other) if self.table is None else not self.table.any()

    def logs(self, xp: Any, of_rows: Any, of_queries: Any) -> Any:
        """Return the log weights between keys that broadcast."""
        if self.table is None:
            return xp.where(of_rows == of_queries, self.same, self.other)
        return xp.asarray(self.table)[of_rows, of_queries]

    def tabled(self) -> np.ndarray:
        return self.logs(np, *np.ogrid[: self.size, : self.size])

    def mixed(self, xp: Any, field: Any) -> Any:
        """Contract a field's first axis, of rows' keys, and append that of queries' keys. Nothing is subtracted."""
        flat = field.reshape(self.size, -1)
        if self.table is not None or self.size <= MOST_MULTIPLIED:
            return (flat.T @ xp.asarray(np.exp(self.tabled()))).reshape(*field.shape[1:], -1)
        others = xp.zeros(flat.shape)
        others[1:] = xp.cumsum(flat[:-1], axis=0)
        others[:-1] += xp.cumsum(flat[:0:-1], axis=0)[::-1]
        return (others * math.exp(self.other) + flat * math.exp(self.same)).T.reshape(*field.shape[1:], -1)


@dataclass(frozen=True)
class Factors:
    """Each factor's number of levels, and whether they are in order.

    If ``normalised``, a row's weights add up to the same total over each factor's levels, as a density needs. Factors
    that are ``alone`` come with one coordinate, which is zero everywhere.
    """

    sizes: tuple[int, ...]
    ordered: tuple[bool, ...]
    normalised: bool = False
    alone: bool = False

    def __len__(self) -> int:
        return len(self.sizes)

    @functools.cached_property
    def packs(self) -> list[list[int]]:
        """The factors in each key."""
        packs: list[list[int]] = []
        for f, size in enumerate(self.sizes):
            roomy = (pack for pack in packs if size * math.prod(self.sizes[g] for g in pack) <= MOST_PACKED)
            if (pack := next(roomy, None)) is None:
                packs.append(pack := [])
            pack.append(f)
        return packs

    def keys(self, xp: Any, levels: Sequence[Any]) -> Any:
        """Return the (n, K) keys of rows with these level numbers."""
        keys = xp.empty((len(levels[0]), len(self.packs)), np.int32)
        for k, pack in enumerate(self.packs):
            keys[:, k] = flat_index([levels[f] for f in pack], [self.sizes[f] for f in pack])
        return keys

    def levels(self, keys: Any) -> list[Any]:
        """Undo `keys`."""
        found = {}
        for k, pack in enumerate(self.packs):
            key = keys[:, k]
            for f in reversed(pack):
                key, found[f] = key // self.sizes[f], key % self.sizes[f]
        return [found[f] for f in range(len(self))]


@dataclass(frozen=True)
class Mixing:
    """The factors' part of a window, with each one's λ in ``smoothing``.

    ``form`` may ask for the weights' squares, or for their products summed over the levels.
    """

    factors: Factors
    smoothing: tuple[float, ...]
    form: Literal["plain", "squared", "convolved"] = "plain"

    @functools.cached_property
    def affinities(self) -> tuple[Affinity, ...]:
        """One for each key."""
        return tuple(functools.reduce(_joint, (self._parts[f][0] for f in pack)) for pack in self.factors.packs)

    @property
    def log_total(self) -> float:
        """The logarithm of a row's total weight over all cells, if they are normalised."""
        return sum(total for _, total in self._parts)

    def drawn(self, keys: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """Return keys drawn about these, by the weights, from (m, factors) evenly spread numbers between 0 and 1."""
        factors, drawn = self.factors, []
        for f, (level, size) in enumerate(zip(factors.levels(keys), factors.sizes, strict=True)):
            steps = np.arange(size) if factors.ordered[f] else np.arange(size) > 0
            running = np.cumsum(self.smoothing[f] ** steps)
            # A nominal level steps down and round. An ordinal one steps down, or once those levels are used up, up.
            below = running[level] if factors.ordered[f] else running[-1]
            total = below + running[size - 1 - level] - 1 if factors.ordered[f] else below
            weight = shares[:, f] * total
            down, up = (np.searchsorted(running, w, side="right") for w in (weight, weight - below + 1))
            drawn.append(np.where(weight < below, (level - down) % size, np.minimum(level + up, size - 1)))
        return factors.keys(np, drawn)

    @functools.cached_property
    def _parts(self) -> list[tuple[Affinity, float]]:
        return list(map(self._part, self.factors.sizes, self.factors.ordered, self.smoothing))

    def _part(self, size: int, ordered: bool, smoothing: float) -> tuple[Affinity, float]:
        power = 2 if self.form == "squared" else 1
        if not ordered:
            total = 1 + (size - 1) * smoothing
            if self.form == "convolved":
                peak = 1 + (size - 1) * smoothing**2
                smoothing, total = min(smoothing * (2 + (size - 2) * smoothing) / peak, 1.0), total**2 / peak
            return Affinity(size, other=float(xlogy(power, smoothing))), math.log(total)
        logs = xlogy(np.arange(size), smoothing)
        running = np.cumsum(np.exp(logs))
        totals = np.log(running + running[::-1] - 1)
        table, least = toeplitz(logs), float(totals.min())
        if self.factors.normalised:
            table += (least - totals)[:, None]
        if self.form != "convolved":
            return Affinity(size, table * power), least
        products = np.exp(table) @ np.exp(table).T
        return Affinity(size, xlogy(1, products / products.max())), 2 * least - math.log(products.max())


def flat_index(keys: Sequence[Any], sizes: Sequence[int]) -> Any:
    """Return the place of each tuple of keys in a C array of these sizes."""
    index = keys[0]
    for key, size in zip(keys[1:], sizes[1:], strict=True):
        index = index * size + key
    return index


def _joint(first: Affinity, second: Affinity) -> Affinity:
    size = first.size * second.size
    return Affinity(size, (first.tabled()[:, None, :, None] + second.tabled()[:, None]).reshape(size, size))
