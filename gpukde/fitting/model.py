"""`Model`: what ``fit`` learns, in one value that never changes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpukde.backends.protocol import Backend
from gpukde.bandwidth import Nearest, Window, check_bandwidth, column_widths
from gpukde.frames import are_names, check_labels, column_labels, column_names, warn_of_unmatched_names
from gpukde.geometry.distances import refuse_negative
from gpukde.geometry.refusals import refuse
from gpukde.inputs import Library, read_table
from gpukde.kernels import get_kernel
from gpukde.names import by_label
from gpukde.rows.sizes import batch_size, row_bytes
from gpukde.statistics.counts import check_count
from gpukde.statistics.responses import Responses
from gpukde.sums import Array, Plan, Queries


class Columns(NamedTuple):
    """X's columns: a frame's ``labels``, its or a series' ``names``, and the ``library`` that X came in."""

    size: int
    labels: list[Any] | None
    names: list[str] | None
    library: Library

    @staticmethod
    def of(X: Any, size: int) -> "Columns":
        labels = column_labels(X)
        return Columns(size, labels, column_names(X) if labels is None or are_names(labels) else None, Library.of(X))

    def check(self, X: Any, owner: str) -> None:
        check_labels(labels := column_labels(X), self.labels, "X", "the training data")
        warn_of_unmatched_names(labels, are_names(self.labels), owner)


@dataclass(frozen=True, eq=False)
class Model:
    """The rows of positive weight, and how to read what an estimator is given and restore what it gives back.

    ``owner`` names the estimator, and ``setting`` is its ``backend``, which Dask's workers resolve for themselves.
    ``dropped`` holds the numbers and the given coordinates of rows of weight zero, for results at every training row.
    ``levels`` are those of quantiles. ``costs`` and ``frequencies`` are those of classes.
    """

    owner: str
    setting: str
    plan: Plan
    columns: Columns
    kernel: str = "gaussian"
    rtol: float = 1e-5
    dropped: tuple[np.ndarray, np.ndarray] | None = None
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
        widths = check_bandwidth(by_label(bandwidth, self.columns.names, "bandwidth"), len(self.plan.rows.low))
        if geometry.domain:
            geometry.domain.check_widths(column_widths(widths))
        return widths

    def window(self, bandwidth: Any) -> Window:
        rows, geometry, profile = self.plan.rows, self.plan.geometry, get_kernel(self.kernel)
        if not isinstance(bandwidth, Nearest):
            return Window(profile, self.widths(bandwidth), geometry.p)
        refuse(
            "nearest",
            bool(geometry.domain) and "periods",
            rows.share.values is None and "density",
            not rows.resident and "chunks",
        )
        k = check_count(bandwidth.k, "bandwidth=Nearest(k)", len(rows))
        return Window(profile, np.ones(len(rows.low)), geometry.p, neighbours=k)

    def queries(self, X: Any, log_floor: float | None = None) -> Queries:
        """Return the rows of X as queries of the plan. Their columns' names have been checked."""
        table, geometry, wanted = (
            read_table(X, "X", self.backend, allow_empty=True),
            self.plan.geometry,
            self.columns.size,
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
        extent = (table.low, table.high) if m and not geometry.projection else None
        return Queries(geometry.coordinates(self.xp, table.array), log_floor=log_floor, extent=extent)

    def kept_rows(self) -> np.ndarray:
        """Return the number that each of the plan's rows had in X."""
        dropped = np.empty(0, np.int64) if self.dropped is None else self.dropped[0]
        return np.delete(np.arange(len(self.plan) + len(dropped)), dropped)

    def export(self, result: Array, like: Any = None) -> Any:
        """Return a result in the library of ``like``, or of the training data."""
        return (self.columns.library if like is None else Library.of(like)).export(self.backend, result)

    def batch_size(self, count: int, numbers: int) -> int | None:
        """Return how many of ``count`` targets, of so many numbers beside their coordinates, to take at a time."""
        d, rows = self.columns.size, self.plan.rows
        return batch_size(self.backend, count, d + numbers, len(rows) * (row_bytes(d) - 8 * d) * rows.resident)
