"""The change of coordinates in which a matrix bandwidth is round."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpukde.backends.values import Array, Extent, Queries, Request
from gpukde.bandwidth import column_widths, whitening

# The change moves a sum by about this share, times a query's distances from the centre and from the data.
DRIFT = 2e-15


class Whitening(NamedTuple):
    """``(x − centre) @ matrix``. One serves all multiples of its bandwidth."""

    centre: np.ndarray
    matrix: np.ndarray

    @staticmethod
    def matrix_for(bandwidth: np.ndarray, triangular: bool) -> np.ndarray:
        """A ``triangular`` one turns the axes of `whitening`, so it serves Euclidean windows with no moments."""
        matrix = whitening(bandwidth)
        if not triangular:
            return matrix / matrix[0, 0]
        widths = column_widths(bandwidth)
        root = np.linalg.cholesky(bandwidth / widths / widths[:, None])
        return np.triu(np.linalg.inv(root).T) / widths[:, None] / matrix[0, 0]

    def place(self, xp: Any, coordinates: Array) -> Array:
        return (coordinates - xp.asarray(self.centre)) @ xp.asarray(self.matrix)

    def extent(self, low: np.ndarray, high: np.ndarray) -> Extent:
        ends = (np.stack([low, high]) - self.centre)[:, :, None] * self.matrix
        slack = 1e-12 * abs(ends).sum(axis=(0, 1))
        return ends.min(axis=0).sum(axis=0) - slack, ends.max(axis=0).sum(axis=0) + slack

    def queries(self, xp: Any, queries: Queries) -> Queries:
        origins = None if queries.origins is None else self.place(xp, queries.origins)
        return replace(queries, coordinates=self.place(xp, queries.coordinates), origins=origins, extent=None)

    @staticmethod
    def request(request: Request) -> Request:
        bandwidth = request.window.bandwidth
        widths = np.full(len(bandwidth), 1 / whitening(bandwidth)[0, 0])
        return replace(request, window=replace(request.window, bandwidth=widths))
