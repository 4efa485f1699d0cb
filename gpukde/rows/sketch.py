"""What planning knows of a set of points: their number, their extent, and a small probe of them on the host."""

import functools

import numpy as np

from gpukde.backends.protocol import Backend
from gpukde.backends.values import Array, Extent, probe_rows

PROBE = 2048


class Sketch:
    """If ``count`` is given, the coordinates are a share of so many points, and ``extent`` is that of all."""

    def __init__(self, backend: Backend, coordinates: Array, extent: Extent | None = None, count: int = 0) -> None:
        self.backend, self.coordinates, self.known_extent = backend, coordinates, extent
        self.count = count or len(coordinates)

    def __len__(self) -> int:
        return self.count

    @property
    def extent(self) -> Extent:
        self.known_extent = self.known_extent or self.backend.extent(self.coordinates)
        return self.known_extent

    @property
    def low(self) -> np.ndarray:
        return self.extent[0]

    @property
    def high(self) -> np.ndarray:
        return self.extent[1]

    @functools.cached_property
    def probe(self) -> np.ndarray:
        rows = self.backend.xp.asarray(probe_rows(len(self.coordinates), PROBE))
        return self.backend.to_host(self.coordinates[rows])

    def crowding(self, widths: np.ndarray) -> np.ndarray:
        """Return for each probe point the share of the others that lie in its box of these widths."""
        boxes = np.floor((self.probe - self.probe[0]) / widths) @ np.sqrt(np.arange(len(widths)) + np.pi)
        _, box, counts = np.unique(boxes, return_inverse=True, return_counts=True)
        return (counts[box] - 1) / len(boxes)

    def least_crowding(self, widths: np.ndarray) -> float:
        """Return the mean crowding that points spread evenly over the extent would have. It needs no probe."""
        return float(np.prod(widths / np.maximum(self.high - self.low, widths)))
