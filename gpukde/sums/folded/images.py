"""The images of points under a domain's reflections and periods that come within reach of a box."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpukde.backends.values import Array
from gpukde.bandwidth import Window
from gpukde.domain import Domain

BATCH = 2**22


class Images(NamedTuple):
    """Images ``coordinates`` (M, d) of the points ``rows``. ``slack`` is what is left of each one's squared reach.

    ``signs`` (M, d) is −1 along the mirrored columns, or None if nobody asked.
    """

    rows: Array
    coordinates: Array
    slack: Array
    signs: Array | None

    def take(self, index: Any) -> "Images":
        return Images(*(None if part is None else _rows(part, index) for part in self))


def _rows(array: Array, index: Any) -> Array:
    # NumPy takes rows several times faster than it indexes them.
    return array[index] if isinstance(index, slice) else array.take(index, axis=0)


class Mirrors:
    """The maps of ``domain`` that bring a point within ``reach[k]`` bandwidths of the box from ``low`` to ``high``."""

    def __init__(
        self, xp: Any, domain: Domain, window: Window, low: np.ndarray, high: np.ndarray, reach: np.ndarray
    ) -> None:
        self.xp, self.window, self.low, self.high = xp, window, low, high
        self.maps = {k: domain.images(k, reach[k] * window.bandwidth[k]) for k in domain.columns}

    def gaps(self, xp: Any, moved: Array, k: int) -> Array:
        """Return the squared distances from the box along column k, in bandwidths."""
        gaps = xp.clip(moved, float(self.low[k]), float(self.high[k]))
        gaps -= moved
        gaps *= 1 / float(self.window.bandwidth[k])
        gaps *= gaps
        return gaps

    def of(self, coordinates: Array, squared_reach: Array, signed: bool = False) -> Iterator[Images]:
        """Yield, in batches, each point's images within its own reach. The points themselves are not among them."""
        xp = self.xp
        points = Images(
            xp.arange(len(coordinates)), coordinates, squared_reach, xp.ones_like(coordinates) if signed else None
        )
        held: list[Images] = []
        for images in self._along(points, list(self.maps)):
            held.append(images)
            if sum(part.coordinates.size for part in held) >= 2 * BATCH:
                yield self._joined(held)
                held = []
        if held:
            yield self._joined(held)

    def _joined(self, parts: Sequence[Images]) -> Images:
        return Images(*(None if same[0] is None else self.xp.concatenate(same) for same in zip(*parts, strict=True)))

    def _along(self, points: Images, columns: Sequence[int]) -> Iterator[Images]:
        """Move the points along each of the columns in turn, and those images along the later columns."""
        for position, k in enumerate(columns):
            step = max(1, BATCH // len(self.maps[k][0]))
            for start in range(0, len(points.rows), step):
                images = self._moved(points.take(slice(start, start + step)), k)
                if len(images.rows):
                    yield images
                    yield from self._along(images, columns[position + 1 :])

    def _moved(self, points: Images, k: int) -> Images:
        xp = self.xp
        signs, offsets = xp.asarray(np.stack(self.maps[k]))
        moved = signs[:, None] * points.coordinates[:, k]
        moved += offsets[:, None]
        gaps = self.gaps(xp, moved, k)
        near = xp.flatnonzero(gaps <= points.slack)
        which = near // len(points.rows)
        images = points.take(near - which * len(points.rows))
        images.coordinates[:, k] = moved.take(near)
        if images.signs is not None:
            images.signs[:, k] = signs.take(which)
        # Only up to p = 2 is a norm at least the Euclidean one.
        return images._replace(slack=images.slack - gaps.take(near)) if self.window.p <= 2 else images


class AxisImages:
    """``nodes`` holds, in increasing order, the coordinates ``own`` along column k and their images within reach."""

    def __init__(self, own: np.ndarray, k: int, mirrors: Mirrors, squared_reach: float) -> None:
        self.own, self.k, self.images = own, k, []
        for sign, offset in zip(*mirrors.maps.get(k, ((), ())), strict=True):
            moved = sign * own + offset
            if len(near := np.flatnonzero(mirrors.gaps(np, moved, k) <= squared_reach)):
                self.images.append((sign, near, moved[near]))
        self.count = sum(len(near) for _, near, _ in self.images)
        self.nodes = np.unique(np.concatenate([own, *(moved for _, _, moved in self.images)]))

    @functools.cached_property
    def table(self) -> tuple[np.ndarray, np.ndarray]:
        """Each own coordinate's positions in ``nodes``, its own first, and their signs: 0 for an image out of reach."""
        shape = 1 + len(self.images), len(self.own)
        positions, signs = np.zeros(shape, dtype=np.int64), np.zeros(shape)
        for j, (sign, near, moved) in enumerate([(1.0, np.arange(len(self.own)), self.own), *self.images]):
            positions[j, near], signs[j, near] = np.searchsorted(self.nodes, moved), sign
        return positions, signs
