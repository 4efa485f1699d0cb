"""The images of points under a domain's reflections and periods that come within reach of a box."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpukde.backends.values import Array, Extent, Request, namespace
from gpukde.bandwidth import Window
from gpukde.geometry.domain import Domain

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


def _joined(xp: Any, parts: Sequence[Images]) -> Images:
    return Images(*(None if same[0] is None else xp.concatenate(same) for same in zip(*parts, strict=True)))


class Mirrors:
    """The maps of ``domain`` that bring a point within ``reach[k]`` bandwidths of the box from ``low`` to ``high``."""

    def __init__(self, domain: Domain, window: Window, low: np.ndarray, high: np.ndarray, reach: np.ndarray) -> None:
        self.widths, self.hides_columns, self.low, self.high = window.box, window.hides_columns, low, high
        self.maps = {k: domain.images(k, reach[k] * self.widths[k]) for k in domain.columns}

    @property
    def copies(self) -> int:
        """The most images that a point can have, itself included."""
        return math.prod(len(signs) + 1 for signs, _ in self.maps.values())

    def gaps(self, xp: Any, moved: Array, k: int) -> Array:
        """Return the squared distances from the box along column k, in bandwidths."""
        gaps = xp.clip(moved, float(self.low[k]), float(self.high[k]))
        gaps -= moved
        gaps *= 1 / float(self.widths[k])
        gaps *= gaps
        return gaps

    def of(self, xp: Any, coordinates: Array, squared_reach: Array, signed: bool = False) -> Iterator[Images]:
        """Yield, in batches, each point's images within its own reach. The points themselves are not among them."""
        points = Images(
            xp.arange(len(coordinates)), coordinates, squared_reach, xp.ones_like(coordinates) if signed else None
        )
        held: list[Images] = []
        for images in self._along(xp, points, list(self.maps)):
            held.append(images)
            if sum(part.coordinates.size for part in held) >= 2 * BATCH:
                yield _joined(xp, held)
                held = []
        if held:
            yield _joined(xp, held)

    def _along(self, xp: Any, points: Images, columns: Sequence[int]) -> Iterator[Images]:
        """Move the points along each of the columns in turn, and those images along the later columns."""
        for position, k in enumerate(columns):
            step = max(1, BATCH // len(self.maps[k][0]))
            for start in range(0, len(points.rows), step):
                images = self._moved(xp, points.take(slice(start, start + step)), k)
                if len(images.rows):
                    yield images
                    yield from self._along(xp, images, columns[position + 1 :])

    def _moved(self, xp: Any, points: Images, k: int) -> Images:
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
        return images if self.hides_columns else images._replace(slack=images.slack - gaps.take(near))


def squared_reach(domain: Domain, request: Request, total_weight: float, log_known: Array) -> Array:
    """Return the squared distance past which an image of all the rows is negligible beside a known sum."""
    if request.window.profile.compact:
        return namespace(log_known).full(len(log_known), 1 + 1e-9)
    return -2 * (log_known + math.log(8 * request.skip_share / total_weight) + log_image_share(domain, request.window))


def log_image_share(domain: Domain, window: Window) -> float:
    """Return the log of the share of the tolerance for one image: a sixteenth, over those that can be close."""
    return -math.log(16) - float(np.log((2 + 2 * window.box / domain.spans)[domain.columns]).sum())


def mirrors_for(domain: Domain, request: Request, extent: Extent, reaches: Array | None = None) -> Mirrors:
    """Return the maps that matter to a request. Where columns can hide, that goes by the squared ``reaches``."""
    window, d = request.window, len(domain.low)
    # A row's image is negligible beside that row's nearest image, at most a span away, however small the sum.
    reach = squared_reach(domain, request, 1.0, np.zeros(d))
    if not window.profile.compact:
        reach += np.minimum(domain.spans / window.box, 1e150) ** 2
        if window.hides_columns:
            reach[:] = max(float(reaches.max()), 0.0)  # type: ignore[union-attr]
    return Mirrors(domain, window, *extent, np.sqrt(reach))


class AxisImages:
    """``nodes`` holds, in increasing order, the coordinates ``own`` along column k and their images within reach."""

    def __init__(self, own: np.ndarray, k: int, mirrors: Mirrors, squared_reach: float) -> None:
        self.own, self.k, self.images = own, k, []
        for sign, offset in zip(*mirrors.maps.get(k, ((), ())), strict=True):
            moved = sign * own + offset
            if len(near := np.flatnonzero(mirrors.gaps(np, moved, k) <= squared_reach)):
                self.images.append((sign, near, moved[near]))
        self.nodes = np.unique(np.concatenate([own, *(moved for _, _, moved in self.images)]))

    @functools.cached_property
    def table(self) -> tuple[np.ndarray, np.ndarray]:
        """Each own coordinate's positions in ``nodes``, its own first, and their signs: 0 for an image out of reach."""
        shape = 1 + len(self.images), len(self.own)
        positions, signs = np.zeros(shape, dtype=np.int64), np.zeros(shape)
        for j, (sign, near, moved) in enumerate([(1.0, np.arange(len(self.own)), self.own), *self.images]):
            positions[j, near], signs[j, near] = np.searchsorted(self.nodes, moved), sign
        return positions, signs
