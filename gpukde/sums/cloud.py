"""What planning knows of a set of points: its extent, and a small probe of it on the host."""

import functools

import numpy as np

from gpukde.backends.protocol import Backend
from gpukde.backends.values import Array, probe_rows

PROBE = 2048


class Cloud:
    def __init__(
        self, backend: Backend, coordinates: Array, extent: tuple[np.ndarray, np.ndarray] | None = None
    ) -> None:
        self.backend, self.coordinates = backend, coordinates
        self._extent = extent

    def _measured(self) -> tuple[np.ndarray, np.ndarray]:
        self._extent = self._extent or self.backend.extent(self.coordinates)
        return self._extent

    @property
    def low(self) -> np.ndarray:
        return self._measured()[0]

    @property
    def high(self) -> np.ndarray:
        return self._measured()[1]

    def __len__(self) -> int:
        return len(self.coordinates)

    @functools.cached_property
    def probe(self) -> np.ndarray:
        return self.backend.to_host(self.coordinates[self.backend.xp.asarray(probe_rows(len(self), PROBE))])

    def crowding(self, widths: np.ndarray) -> np.ndarray:
        """Return for each probe point the share of the others that lie in its box of these widths."""
        boxes = np.floor((self.probe - self.probe[0]) / widths) @ np.sqrt([2.0, 3.0, 5.0][: len(widths)])
        _, box, counts = np.unique(boxes, return_inverse=True, return_counts=True)
        return (counts[box] - 1) / len(boxes)

    def least_crowding(self, widths: np.ndarray) -> float:
        """Return the mean crowding that points spread evenly over the extent would have. It needs no probe."""
        return float(np.prod(widths / np.maximum(self.high - self.low, widths)))
