"""What a selector is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpukde.bandwidth import Window, column_widths, resized
from gpukde.factors import Factors, Mixing
from gpukde.kernels import GAUSSIAN, Kernel, equivalent_width
from gpukde.rows import Rows, Sample
from gpukde.sums import Plan

FORMS = ("scalar", "diagonal", "full")

# A semi-metric's effective dimension is unknown. A guess on the high side changes a bandwidth little with n.
METRIC_DIMENSION = 4
USUAL_RTOL, FINE_RTOL = 1e-5, 1e-9
POOLED_WIDTH = 1000.0


def split_widths(bandwidth: np.ndarray, d: int) -> tuple[np.ndarray, tuple[float, ...]]:
    """Return the bandwidth of the first d columns, and the λ for which each further width is the root of the odds."""
    odds = column_widths(bandwidth)[d:] ** 2
    smoothing = np.where(odds < 0.99 * POOLED_WIDTH**2, odds / (1 + odds), 1.0)
    return bandwidth[(slice(d),) * bandwidth.ndim], tuple(smoothing.tolist())


class SelectionWarning(UserWarning):
    """A criterion had no optimum that can be trusted, so a fallback was taken."""


@dataclass(frozen=True)
class Problem:
    """The data, the window's kernel and norm, the form of bandwidth to choose, and the columns' names, if any.

    ``distance_range`` is the least, the typical and the greatest distance between rows. There is one where the
    metric leaves the coordinates no meaning.
    """

    plan: Plan
    kernel: Kernel
    p: float
    form: str
    rtol: float
    names: Sequence[str] | None
    distance_range: tuple[float, float, float] | None = None

    @staticmethod
    def of(plan: Plan, kernel: Kernel, form: str, rtol: float, names: Sequence[str] | None) -> "Problem":
        by_norm = plan.geometry.kind == "norm" or len(plan) < 2
        if not (by_norm or (distances := plan.searcher.distance_range())):
            raise ValueError(
                f"No bandwidth can be chosen: under this metric the {len(plan)} sample(s) in X are all alike. "
                "Give a bandwidth, or use another metric."
            )
        return Problem(plan, kernel, plan.geometry.p, form, rtol, names, None if by_norm else distances)

    @property
    def rows(self) -> Rows:
        return self.plan.unwrapped

    @property
    def columns(self) -> int:
        return len(self.plan.rows.low)

    @property
    def factors(self) -> Factors | None:
        return self.plan.geometry.factors

    @property
    def only_factors(self) -> bool:
        return bool(self.factors and self.factors.alone)

    @property
    def by_distances(self) -> bool:
        return self.distance_range is not None

    @property
    def dimension(self) -> int:
        return self.columns - (self.form == "sphere") if self.distance_range is None else METRIC_DIMENSION

    @property
    def rate(self) -> float:
        return self.rows.effective_size ** (-1 / (self.dimension + 4))

    @property
    def widest(self) -> np.ndarray:
        """The greatest useful bandwidth for each column, such as a period sets."""
        return np.broadcast_to(self.plan.geometry.widest, self.columns) * self.kernel_width

    @property
    def kernel_width(self) -> float:
        """The bandwidth at which this window smooths as much as a Euclidean Gaussian of bandwidth one."""
        return equivalent_width(self.kernel, self.dimension, self.p)

    def search_rtol(self, shallow: float = 5e-5) -> float:
        """Return a tolerance that resolves a valley ``n^(−4/(d+4))`` deep. Float32 would blur a ``shallow`` one."""
        return min(self.rtol, FINE_RTOL if self.rate**4 < shallow else USUAL_RTOL)

    def window(self, bandwidth: np.ndarray) -> Window:
        """A bandwidth with no widths for the factors pays no heed to them."""
        widths, smoothing = split_widths(bandwidth, self.columns)
        mixing = Mixing(self.factors, smoothing) if self.factors and smoothing else None
        return Window(self.kernel, widths, self.p, mixing=mixing, sphere=self.plan.geometry.sphere)

    def along_columns(self, multiple: float, bandwidth: np.ndarray) -> np.ndarray:
        """Return this multiple for each of the columns' widths, and one for the factors'."""
        return np.where(np.arange(len(bandwidth)) < self.columns, multiple, 1.0)

    def on(self, rows: Sample) -> "Problem":
        """Return the same problem on other rows."""
        return self if rows is self.rows else replace(self, plan=self.plan.over(rows))

    def with_gaussian(self) -> "Problem":
        return replace(self, kernel=GAUSSIAN, p=2.0)


class Loss(ABC):
    """A supervised estimator's cross-validation criterion.

    ``continuous`` is whether y may be continuous, so that rows identical in X and y are copies and not chance.
    ``surprise`` is a loss that the next row might add, however well all the others are predicted.
    """

    continuous: bool
    surprise = 0.0
    in_float64 = False

    @abstractmethod
    def scores(self, plan: Plan, windows: Sequence[Window], rtol: float) -> np.ndarray:
        """Return the mean leave-one-out loss for each window."""

    def tempered(self, rows: Sample) -> tuple["Loss", Sample]:
        """Return the loss and the rows by which "auto" goes, such that no single row can decide it."""
        return self, rows

    def cost(self, columns: int) -> float:
        """Return the time of one score over that of a local mean's, which sizes the subsample of "auto"."""
        return 1.0


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """How a bandwidth was chosen.

    Attributes
    ----------
    bandwidth : the choice, of shape (d,) or (d, d).
    method : the selector that made it. For ``"auto"``, the one that it settled on.
    candidates : the bandwidths tried, from narrow to wide. A rule tries only its own.
    scores : the ``criterion`` at each candidate, as ``cv_scores`` signs it; NaN for a rule.
    criterion : ``"lscv"``, ``"mlcv"``, ``"cv"``, or None for a rule.
    scanned : which candidates lie on the first scan, along which all columns widen together. They draw one curve.
    subsample : the number of rows used, if not all. The candidates are then scaled to the whole sample's size.
    fallback : why the criterion's optimum was not taken, or None.
    """

    bandwidth: Any
    method: str
    candidates: np.ndarray
    scores: np.ndarray
    criterion: str | None = None
    scanned: np.ndarray | None = None
    subsample: int | None = None
    fallback: str | None = None

    def __repr__(self) -> str:
        bandwidth = self.bandwidth.tolist() if isinstance(self.bandwidth, np.ndarray) else self.bandwidth
        shown = {"method": self.method, "bandwidth": bandwidth, "criterion": self.criterion, "tried": len(self.scores)}
        shown |= {"subsample": self.subsample, "fallback": self.fallback}
        return f"Selection({', '.join(f'{name}={value!r}' for name, value in shown.items() if value is not None)})"

    @staticmethod
    def by_rule(bandwidth: np.ndarray, method: str) -> "Selection":
        return Selection(bandwidth, method, bandwidth[None], np.full(1, np.nan), scanned=np.ones(1, dtype=bool))

    def scaled(self, factors: float | np.ndarray, floors: float | np.ndarray = 0.0) -> "Selection":
        """Return the record with each column's widths times its factor. None is narrowed past its floor."""

        def scale(h: np.ndarray) -> np.ndarray:
            return resized(h, np.maximum(column_widths(h) * factors, np.minimum(column_widths(h), floors)))

        return replace(self, bandwidth=scale(self.bandwidth), candidates=np.array(list(map(scale, self.candidates))))
