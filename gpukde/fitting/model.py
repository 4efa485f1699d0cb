"""`Model`: what ``fit`` learns, in one value that never changes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpukde.backends.protocol import Backend
from gpukde.bandwidth import Nearest, Window, check_bandwidth, column_widths
from gpukde.frames import (
    are_names,
    check_labels,
    column_labels,
    column_names,
    frame_package,
    new_frame,
    warn_of_unmatched_names,
)
from gpukde.geometry.distances import refuse_negative
from gpukde.geometry.refusals import refuse
from gpukde.geometry.scale import Scale
from gpukde.inputs import Library, read_table
from gpukde.kernels import get_kernel
from gpukde.names import by_label
from gpukde.rows.sizes import batch_size, row_bytes
from gpukde.statistics.counts import check_count
from gpukde.statistics.responses import Responses
from gpukde.sums import Array, Plan, Queries


class Columns(NamedTuple):
    """X's columns: a frame's ``labels``, its or a series' ``names``, and the ``library`` that X came in.

    ``frame`` names the package of a frame or series.
    """

    size: int
    labels: list[Any] | None
    names: list[str] | None
    library: Library
    frame: str | None = None

    @staticmethod
    def of(X: Any, size: int) -> "Columns":
        return Columns(size, column_labels(X), Columns.names_of(X), Library.of(X), frame_package(X))

    @staticmethod
    def names_of(X: Any) -> list[str] | None:
        return column_names(X) if (labels := column_labels(X)) is None or are_names(labels) else None

    def check(self, X: Any, owner: str) -> None:
        check_labels(labels := column_labels(X), self.labels, "X", "the training data")
        warn_of_unmatched_names(labels, are_names(self.labels), owner)


@dataclass(frozen=True, eq=False)
class Model:
    """The rows of positive weight, and how to read what an estimator is given and restore what it gives back.

    ``owner`` names the estimator, and ``setting`` is its ``backend``, which Dask's workers resolve for themselves.
    ``dropped`` holds the numbers and the given coordinates of rows of weight zero, and any keys and groups, for results
    at every training row.
    ``levels`` are those of quantiles. ``costs`` and ``frequencies`` are those of classes.
    """

    owner: str
    setting: str
    plan: Plan
    columns: Columns
    kernel: str = "gaussian"
    rtol: float = 1e-5
    dropped: tuple[Any, ...] | None = None
    responses: Responses | None = None
    degree: int = 0
    levels: np.ndarray | None = None
    costs: np.ndarray | None = None
    frequencies: np.ndarray | None = None

    @property
    def backend(self) -> Backend:
        return self.plan.backend

    @property
    def xp(self) -> Any:
        return self.plan.xp

    def widths(self, bandwidth: Any) -> np.ndarray:
        """Return a bandwidth in any form that users give as an array of shape (d,) or (d, d)."""
        geometry = self.plan.geometry
        if isinstance(bandwidth, list | tuple | dict) or getattr(bandwidth, "shape", None):
            refuse("widths", geometry.kind)
        given, scales = by_label(bandwidth, self.columns.names, "bandwidth"), geometry.scales
        widths = scales.checked_bandwidth(given) if scales else check_bandwidth(given, len(self.plan.rows.low))
        if geometry.domain:
            own = column_widths(scales.window_parts(widths)[0] if scales else widths)
            described = [(scale.label, scale.width_unit) for scale in scales.along] if scales else None
            geometry.domain.check_widths(own, described)
        return widths

    def window(self, bandwidth: Any) -> Window:
        rows, geometry, profile = self.plan.rows, self.plan.geometry, get_kernel(self.kernel)
        if not isinstance(bandwidth, Nearest):
            widths = self.widths(bandwidth)
            widths, mixing = geometry.scales.window_parts(widths) if geometry.scales else (widths, None)
            return Window(profile, widths, geometry.p, mixing=mixing, sphere=geometry.sphere)
        refuse(
            "nearest",
            bool(geometry.domain) and "periods",
            rows.share.values is None and "density",
            not rows.resident and "chunks",
            bool(geometry.factors) and "factor",
        )
        k = check_count(bandwidth.k, "bandwidth=Nearest(k)", len(rows))
        return Window(profile, np.ones(len(rows.low)), geometry.p, neighbours=k)

    def queries(self, X: Any, log_floor: float | None = None) -> Queries:
        """Return the rows of X as queries of the plan. Their columns' names have been checked."""
        geometry, wanted, scales = self.plan.geometry, self.columns.size, self.plan.geometry.scales
        numbers = scales.read(X, "X") if scales else X
        table = read_table(
            numbers, "X", self.backend, allow_empty=True, names=None if numbers is X else column_names(X)
        )
        m, d = table.array.shape
        if table.flat and wanted > 1:
            raise ValueError(
                f"Expected 2D array, got 1D array instead: this model has {wanted} columns. "
                "Reshape your data using array.reshape(1, -1) if it contains a single sample."
            )
        if d != wanted:
            raise ValueError(
                f"X has {d} features, but {self.owner} is expecting {wanted} features as input."
                + " If it has a row for each variable, transpose it." * (m == wanted)
            )
        if geometry.kind == "precomputed":
            refuse_negative(table.low.min())
        if scales:
            # Outside its scale a density is zero.
            if m and not scales.normalised:
                scales.check_least(table.low, "X")
            scales.check_places(table.low, table.high, "X")
            coordinates, keys = scales.split(self.xp, table.array)
            return Queries(coordinates, log_floor=log_floor, keys=keys)
        extent = (table.low, table.high) if m and not geometry.projection else None
        return Queries(geometry.coordinates(self.xp, table.array), log_floor=log_floor, extent=extent)

    def kept_rows(self) -> np.ndarray:
        """Return the number that each of the plan's rows had in X."""
        dropped = np.empty(0, np.int64) if self.dropped is None else self.dropped[0]
        return np.delete(np.arange(len(self.plan) + len(dropped)), dropped)

    def export(self, result: Array, like: Any = None) -> Any:
        """Return a result in the library of ``like``, or of the training data."""
        return (self.columns.library if like is None else Library.of(like)).export(self.backend, result)

    def export_along(self, j: int, coordinates: Array, like: Any = None) -> Any:
        """Return values of the j-th coordinate as users' values. Times come as a NumPy array."""
        scale = self.plan.geometry.scales.along[j] if self.plan.geometry.scales else Scale()
        values = scale.backward(self.xp, coordinates)
        return self.export(values, like) if scale.takes_numbers else scale.shown(self.backend.to_host(values))

    def export_rows(self, rows: Queries) -> Any:
        """Return rows as the training data came: as an array, or with text or times as a frame if X was one."""
        if not (scales := self.plan.geometry.scales):
            return self.export(rows.coordinates)
        on_host = rows.mapped(self.backend.to_host)
        columns, (_, labels, names, _, package) = scales.shown(on_host.coordinates, on_host.keys), self.columns
        if all(scale.takes_numbers for scale in scales.columns):
            return self.export(self.backend.asarray(np.stack(columns, axis=1)))
        if package:
            return new_frame(package, labels or names or ["x"], columns)
        alike = len({column.dtype for column in columns}) == 1
        return np.stack([column if alike else column.astype(object) for column in columns], axis=1)

    def batch_size(self, count: int, numbers: int) -> int | None:
        """Return how many of ``count`` targets, of so many numbers beside their coordinates, to take at a time."""
        d, rows = self.columns.size, self.plan.rows
        return batch_size(self.backend, count, d + numbers, len(rows) * (row_bytes(d) - 8 * d) * rows.resident)
