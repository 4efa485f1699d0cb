"""Numeric responses, centred and scaled into the value columns of a sample."""

import math
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from gpukde.backends.protocol import Backend
from gpukde.inputs import check_same_rows, on_host, read_table
from gpukde.names import column_names
from gpukde.sums import Array


class R2Mixin(RegressorMixin):
    """A regressor whose ``score`` takes device and Dask arrays too."""

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², one minus the weighted squared error over that of the mean, averaged over the responses.

        It is NaN if some row's window is empty.
        """
        predicted = np.asarray(on_host(self.predict(X)))
        if np.isnan(predicted).any():
            return math.nan
        return float(r2_score(on_host(y), predicted, sample_weight=on_host(sample_weight)))


class Responses(NamedTuple):
    """``y = centre + scale * value``, with values in [−1, 1]. Sums then lose nothing to an offset in y."""

    centre: np.ndarray
    scale: np.ndarray
    flat: bool
    names: tuple[str, ...] | None = None

    @staticmethod
    def spanning(y: Any, low: np.ndarray, high: np.ndarray, flat: bool) -> "Responses":
        """Return the scaling of a y whose columns have these extremes."""
        names = column_names(y)
        scale = np.where(high > low, high / 2 - low / 2, 1.0)
        return Responses(low / 2 + high / 2, scale, flat, tuple(names) if names else None)

    def restore(self, xp: Any, values: Array, centred: bool = False) -> Array:
        """Return (C, m) values in y's units and shape. ``centred`` is for differences, such as standard errors."""
        if len(self.scale) == 1:
            result = values[0] * float(self.scale[0]) + (0.0 if centred else float(self.centre[0]))
            return result if self.flat else result[:, None]
        return values.T * xp.asarray(self.scale) + (0.0 if centred else xp.asarray(self.centre))


def require_responses(y: Any, owner: str) -> Any:
    if y is None:
        raise ValueError(f"{owner} requires y to be passed, but the target y is None.")
    return y


def read_responses(y: Any, n: int, backend: Backend, weights: Array | None, owner: str) -> tuple[Responses, Array]:
    """Return how y, (n,) or (n, C), is scaled, and its (C, n) values. Rows of weight zero do not set the scale."""
    require_responses(y, owner)
    table, xp = read_table(y, "y", backend), backend.xp
    check_same_rows("y", len(table.array), n)
    low, high = (table.low, table.high) if weights is None else backend.extent(table.array[weights > 0])
    responses = Responses.spanning(y, low, high, table.flat)
    if len(low) == 1:
        return responses, ((table.array - float(responses.centre[0])) / float(responses.scale[0])).reshape(1, n)
    return responses, xp.ascontiguousarray(
        ((table.array - xp.asarray(responses.centre)) / xp.asarray(responses.scale)).T
    )
