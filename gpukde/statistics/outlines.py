"""Where a function of one or two coordinates is zero or more, as intervals or polygons.

It is evaluated on small tiles of an even grid: first those that hold a seed, and then each that the region runs into.
So the work goes with the region's size, however far apart its pieces lie. Nodes past an end of the domain count as
outside, which closes the outline along that end.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from contourpy import contour_generator

from gpukde.progress import progress

TILE = 16
MOST_NODES = 2**27
BATCH_NODES = 2**21
# Values are clipped to this size, so that a jump is crossed about midway.
STEEPEST = 8.0
# No place along an axis may be this many steps from the origin, where its crossings would lose their digits.
FARTHEST = 2.0**46


@dataclass(frozen=True)
class Tiling:
    """Node i lies at ``origin + i * steps``, and those from ``first`` to ``last`` are in the domain."""

    origin: np.ndarray
    steps: np.ndarray
    first: np.ndarray
    last: np.ndarray

    @staticmethod
    def of(steps: np.ndarray, low: np.ndarray, high: np.ndarray, centre: np.ndarray) -> "Tiling":
        """The domain's finite ends fall on nodes."""
        origin = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high, centre))
        counts = np.ceil((high - low) / steps)
        steps = np.divide(high - low, counts, out=steps.copy(), where=np.isfinite(counts))
        return Tiling(origin, steps, np.rint((low - origin) / steps), np.rint((high - origin) / steps))

    def places(self, nodes: np.ndarray) -> np.ndarray:
        return self.origin + self.steps * np.clip(nodes, self.first, self.last)

    def tiles(
        self, function: Callable[[np.ndarray], np.ndarray], seeds: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the first node and the values of each tile that the region reaches."""
        d, starts = len(self.steps), np.floor((seeds - self.origin) / (self.steps * TILE))
        if abs(starts).max(initial=0) * TILE > FARTHEST:
            raise ValueError("The region's pieces lie too many bandwidths apart to outline. Drop the farthest rows.")
        pending = seen = set(map(tuple, np.unique(starts.astype(np.int64), axis=0).tolist()))
        offsets = np.moveaxis(np.indices((TILE + 1,) * d), 0, -1)
        with progress(4, "outlining") as advance:
            while pending:
                if len(seen) * offsets.size / d > MOST_NODES:
                    raise ValueError(
                        f"The region has too many pieces to outline: over {len(seen):,}. Widen the bandwidth."
                    )
                every, pending = np.array(sorted(pending)), set()
                for tiles in np.array_split(every, -(-len(every) * offsets.size // BATCH_NODES)):
                    nodes = tiles.reshape(-1, *[1] * d, d) * TILE + offsets
                    values = function(self.places(nodes).reshape(-1, d)).reshape(nodes.shape[:-1])
                    values = np.where(((nodes < self.first) | (nodes > self.last)).any(axis=-1), -np.inf, values)
                    yield from (
                        (tile * TILE, v) for tile, v in zip(tiles, values.clip(-STEEPEST, STEEPEST), strict=True)
                    )
                    for k, side in np.ndindex(d, 2):
                        reached = (values.take(-side, axis=k + 1) >= -0.01).reshape(len(tiles), -1).any(axis=1)
                        pending |= (
                            set(map(tuple, (tiles[reached] + (2 * side - 1) * (np.arange(d) == k)).tolist())) - seen
                        )
                seen = seen | pending
                advance()

    def intervals(self, function: Callable[[np.ndarray], np.ndarray], seeds: np.ndarray) -> np.ndarray:
        """Return the (k, 2) ends."""
        ends = [np.empty(0)]
        for [start], values in self._agreeing(function, seeds):
            crossed = np.flatnonzero((values[:-1] >= 0) != (values[1:] >= 0))
            ends.append(start + crossed + values[crossed] / (values[crossed] - values[crossed + 1]))
        return self.places(np.sort(np.concatenate(ends))).reshape(-1, 2)

    def polygons(self, function: Callable[[np.ndarray], np.ndarray], seeds: np.ndarray) -> list[list[np.ndarray]]:
        """Return each piece's closed rings: its outside, anticlockwise, and then its holes."""
        rings, open_ = [], {}
        for start, values in self._agreeing(function, seeds):
            # Contourpy keeps the higher values on the left. A crossing must not fall on a node, where lines would meet.
            values = np.where(values >= 0, np.maximum(values, 1e-6), np.minimum(values, -1e-6))
            found: Any = contour_generator(z=values.T, line_type="Separate").lines(0)
            for line in found:
                if (line[0] == line[-1]).all():
                    rings.append(line + start)
                else:
                    open_[_edge(line[0], start)] = _edge(line[-1], start), line + start
        while open_:
            first, (end, line) = open_.popitem()
            lines = [line]
            while end != first:
                end, line = open_.pop(end)
                lines.append(line[1:])
            rings.append(np.concatenate([*lines[:-1], lines[-1][:-1], lines[0][:1]]))
        rings = [ring[np.r_[True, np.diff(ring, axis=0).any(axis=1)]] for ring in map(self.places, rings)]
        return _nested([ring for ring in rings if len(ring) > 3 and _area(ring)])

    def _agreeing(
        self, function: Callable[[np.ndarray], np.ndarray], seeds: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the `tiles` with one value for each node. Within its tolerance, a shared one may have got two."""
        found = {tuple(start.tolist()): values for start, values in self.tiles(function, seeds)}
        d = len(self.steps)
        # A node belongs to the tile of which it is no far edge. Where that was never reached, the node is outside.
        for start, values in found.items():
            for beyond in list(np.ndindex((2,) * d))[1:]:
                own, theirs = (tuple(end if past else slice(TILE) for past in beyond) for end in (TILE, 0))
                owner = found.get(tuple(at + TILE * past for at, past in zip(start, beyond, strict=True)))
                values[own] = np.minimum(values[own], -1e-6) if owner is None else owner[theirs]
            if values.min() < 0 <= values.max():
                yield np.array(start), values


def _edge(point: np.ndarray, start: np.ndarray) -> tuple[int, int, bool]:
    """Return the side of a cell on which a line leaves its tile."""
    on_upright = bool(abs(point[0] - TILE / 2) > abs(point[1] - TILE / 2))
    x, y = (start + np.where([on_upright, not on_upright], np.rint(point), np.floor(point)).astype(np.int64)).tolist()
    return x, y, on_upright


def _area(ring: np.ndarray) -> float:
    x, y = (ring - ring[0]).T
    return float(x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2


def _nested(rings: list[np.ndarray]) -> list[list[np.ndarray]]:
    """Give each hole to the smallest ring around it."""
    polygons = [[ring] for ring in sorted(rings, key=_area) if _area(ring) > 0]
    low, high = (np.array([end(polygon[0], axis=0) for polygon in polygons]) for end in (np.min, np.max))
    for hole in (ring for ring in rings if _area(ring) < 0):
        around = np.flatnonzero(((low <= hole[0]) & (hole[0] <= high)).all(axis=1))
        next(polygons[k] for k in around.tolist() if _holds(polygons[k][0], hole[0])).append(hole)
    return polygons[::-1]


def _holds(ring: np.ndarray, point: np.ndarray) -> bool:
    """Count the sides that a ray from the point crosses."""
    x, y = (ring - point).T
    sides = np.flatnonzero((y[:-1] > 0) != (y[1:] > 0))
    return bool(np.count_nonzero(x[sides] + (x[sides + 1] - x[sides]) * y[sides] / (y[sides] - y[sides + 1]) > 0) % 2)
