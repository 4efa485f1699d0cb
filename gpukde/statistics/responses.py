"""Numeric responses, centred and scaled into the value columns of a sample."""

import math
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from gpukde.backends.values import probe_rows
from gpukde.bandwidth import Magnitudes
from gpukde.frames import check_labels, column_labels, column_names
from gpukde.inputs import check_same_rows, least_magnitude, on_host, read_table
from gpukde.rows import Sample
from gpukde.rows.survey import Survey
from gpukde.sums import Array

PROBE = 1024
# Times the tightest tolerance, this is still a number.
SMALLEST_SHARE = 1e-280


class R2Mixin(RegressorMixin):
    """A regressor whose ``score`` takes device and Dask arrays too."""

    model_: Any

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², one minus the weighted squared error over that of the mean, averaged over the responses.

        It is NaN if some row's window is empty.
        """
        predicted = np.asarray(on_host(self.predict(X)))
        if (labels := column_labels(y)) and len(labels) > 1:
            check_labels(list(map(str, labels)), self.model_.responses.names, "y", "the training y")
        if np.isnan(predicted).any():
            return math.nan
        return float(r2_score(on_host(y), predicted, sample_weight=on_host(sample_weight, "sample_weight")))


class Responses(NamedTuple):
    """``y = centre + scale * value``, with values in [−1, 1].

    The centre is the point nearest zero in the central 98% of y. Sums then lose nothing to an offset or to a far
    value, and positive responses keep their digits.
    """

    centre: np.ndarray
    scale: np.ndarray
    flat: bool
    names: tuple[str, ...] | None = None
    magnitudes: Magnitudes = Magnitudes()

    @staticmethod
    def exact(y: Any, scale: np.ndarray, flat: bool) -> "Responses":
        """Return a scaling with no centre."""
        names = column_names(y)
        return Responses(np.zeros(len(scale)), scale, flat, tuple(names) if names else None)

    @staticmethod
    def centred(y: Any, xp: Any, columns: Array, low: np.ndarray, high: np.ndarray, flat: bool) -> "Responses":
        """Return the scaling of y, given (C, n) ``columns`` of its rows and the extremes of all."""
        centre, least, usual = np.transpose([_centre_and_sizes(xp, column) for column in columns])
        with np.errstate(over="ignore"):
            centre = np.where(np.isfinite(high - low), centre, 0.0)
        scale = np.where(high > low, np.maximum(high - centre, centre - low), 1.0)
        sizes = (float(np.clip(np.min(size / scale), SMALLEST_SHARE, 1.0)) for size in (least, usual))
        return Responses.exact(y, scale, flat)._replace(centre=centre, magnitudes=Magnitudes(*sizes))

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


def read_responses(y: Any, rows: Sample) -> tuple[Responses, Array]:
    """Return how y, (n,) or (n, C), is scaled, and its (C, n) values. Rows of weight zero do not set the scale."""
    backend, n, weights = rows.backend, len(rows), rows.weights
    table, xp = read_table(y, "y", backend), backend.xp
    check_same_rows("y", len(table.array), n)
    kept = table.array if weights is None else table.array[weights > 0]
    low, high = (table.low, table.high) if weights is None else backend.extent(kept)
    responses = Responses.centred(y, xp, kept.T, low, high, table.flat)
    if len(low) == 1:
        return responses, ((table.array - float(responses.centre[0])) / float(responses.scale[0])).reshape(1, n)
    return responses, xp.ascontiguousarray(
        ((table.array - xp.asarray(responses.centre)) / xp.asarray(responses.scale)).T
    )


def read_exact_responses(y: Any, rows: Sample) -> tuple[Responses, Array]:
    """Return `read_responses` with a power of two as the scale, so that a quantile is exactly one of the y."""
    table = read_table(y, "y", rows.backend)
    check_same_rows("y", len(table.array), len(rows))
    scale = math.ldexp(1.0, min(math.frexp(max(-table.low.min(), table.high.max()))[1], 1023))
    return Responses.exact(y, np.full_like(table.low, scale), table.flat), rows.xp.ascontiguousarray(
        table.array.T / scale
    )


def surveyed_responses(y: Any, survey: Survey, d: int) -> Responses:
    """The centre comes from the survey's share. Any row may hold the value nearest to it."""
    [share] = survey.share
    found = Responses.centred(y, share.xp, share.values, survey.low[d:], survey.high[d:], len(np.shape(y)) == 1)
    if len(share) == survey.kept:
        return found
    least = np.where(found.centre == 0, survey.smallest, abs(np.spacing(found.centre))) / found.scale
    return found._replace(magnitudes=found.magnitudes._replace(least=float(np.clip(least.min(), SMALLEST_SHARE, 1))))


def _centre_and_sizes(xp: Any, y: Array) -> tuple[float, float, float]:
    """Return a response's centre, and the least and the lower quartile of its non-zero distances from that."""
    probe = np.sort(y[xp.asarray(probe_rows(len(y), PROBE))].tolist())
    centre, outer = 0.0, len(y) // 100
    for sign, edge in ((1, probe[len(probe) // 20]), (-1, probe[-1 - len(probe) // 20])):
        if sign * edge > 0:
            tail = xp.sort(sign * y[sign * y < sign * edge])
            centre = sign * max(float(tail[outer]) if len(tail) > outer else sign * edge, 0.0) or centre
    with np.errstate(over="ignore"):
        sizes, least = np.sort(abs(probe[probe != centre] - centre)), least_magnitude(xp, y - centre if centre else y)
    return centre, least, sizes[len(sizes) // 4] if len(sizes) else least
