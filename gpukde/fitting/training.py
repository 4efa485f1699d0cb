"""`Training`: the steps of one call of ``fit``."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gpukde.backends import get_backend
from gpukde.bandwidth import Nearest
from gpukde.curves import PLS, SemiMetric
from gpukde.fitting.model import Columns, Model
from gpukde.frames import are_names
from gpukde.geometry import Domain, Geometry
from gpukde.geometry.distances import Called, Precomputed, refuse_negative
from gpukde.geometry.domain import read_domain
from gpukde.geometry.refusals import refuse
from gpukde.inputs import Table, check_rtol, is_dask, read_table, read_weights
from gpukde.kernels import get_kernel
from gpukde.metrics import NAMED_EXPONENTS, is_norm, norm_exponent
from gpukde.names import by_label, describe_column
from gpukde.rows import Rows, Sample
from gpukde.rows.survey import is_streamed, outlined, require_room, surveyed
from gpukde.selection import FORMS, Loss, Problem, Selection, select_supervised
from gpukde.statistics.counts import COSTLY_REACH, choose_count
from gpukde.statistics.responses import Responses, surveyed_responses
from gpukde.sums import Array, Plan

SCORED_NEIGHBOURS = 2**21
DEFAULTS = {"kernel": "gaussian", "rtol": 1e-5, "bandwidth_form": "diagonal", "metric": "euclidean", "degree": 0}


class Training:
    """Checks an estimator's settings before any data is moved. The estimator counts as unfitted until `finish`.

    The rows come by `take_chunks` or `take_table`. ``learnt`` collects the attributes that the estimator will get.
    """

    def __init__(self, estimator: Any, X: Any, sample_weight: Any, *features: str) -> None:
        for name in ("model_", "feature_names_in_"):
            vars(estimator).pop(name, None)
        self.estimator, self.X, self.sample_weight, self.owner = estimator, X, sample_weight, type(estimator).__name__
        self.learnt: dict[str, Any] = {}
        self.bandwidth, self.metric, self.form = map(self._setting, ("bandwidth", "metric", "bandwidth_form"))
        self.kernel, self.rtol, self.kind = (
            self._setting("kernel"),
            check_rtol(self._setting("rtol")),
            _kind(self.metric),
        )
        get_kernel(self.kernel)
        if self.form not in FORMS:
            raise ValueError(f"bandwidth_form must be one of {list(FORMS)}, got {self.form!r}.")
        self.by_count = isinstance(self.bandwidth, Nearest)
        selector = self.bandwidth if isinstance(self.bandwidth, str) else None
        self.features = (*features, self.kind, self.form, selector, self.by_count and "nearest")
        refuse(*self.features)

    def may_stream(self, y: Any = None) -> bool:
        """Whether the rows are better met in chunks. Nearest rows and other metrics need them all at once."""
        lazy = any(map(is_dask, (self.X, self.sample_weight, y)))
        return self.kind == "norm" and not self.by_count and (lazy or is_streamed(self.X, y, self.estimator.backend))

    def take_chunks(self, y: Any = None, scaled: bool = True) -> Responses | None:
        """Take the rows in chunks, and return how y is scaled."""
        chunks, survey = surveyed(self.X, self.sample_weight, y, self.estimator.backend)
        d = chunks.tables[0].shape[1]
        responses = surveyed_responses(y, survey, d) if y is not None and scaled else None
        self._take(
            outlined(chunks, survey, *(responses[:2] if responses else ())), Geometry(norm_exponent(self.metric)), d
        )
        return responses

    @functools.cached_property
    def given(self) -> Sample:
        """A copy of all the rows on the backend, with weights from 0 to 1."""
        require_room(self.X, backend := get_backend(self.estimator.backend), self.owner)
        table: Table = read_table(self.X, "X", backend, copy=True)
        weights = read_weights(self.sample_weight, len(table.array), backend)
        return Sample(backend, table.array, weights, extent=(table.low, table.high))

    def take_table(
        self, values: Array | None = None, targets: Callable[[Array], Array] = lambda values: values
    ) -> None:
        """Take the rows whole. ``targets`` makes of the value columns what a supervised semi-metric learns from."""
        given, metric, dropped = self.given, self.metric, None
        backend, xp, d = given.backend, given.xp, len(given.low)
        geometry, every = Geometry(norm_exponent(metric) if self.kind == "norm" else 2.0), given.with_values(values)
        if self.kind == "precomputed":
            if d != len(given):
                raise ValueError(
                    f"With metric='precomputed', X must be a square matrix of distances, got {(len(given), d)}."
                )
            refuse_negative(given.low.min())
            geometry = Geometry(distances=(matrix := Precomputed(given.coordinates)))
            every = Sample(backend, matrix.points(xp), given.weights, values)
        rows = every.without_weightless()
        if rows is not every:
            numbers = xp.flatnonzero(given.weights == 0)
            dropped = backend.to_host(numbers), backend.to_host(every.coordinates[numbers])
        if self.kind == "curves":
            curves = rows.with_values(targets(rows.values) if isinstance(metric, PLS) else None)
            geometry = Geometry(projection=metric.learn(backend, curves.points))
            rows = Sample(backend, geometry.coordinates(xp, rows.coordinates), rows.weights, rows.values)
        if self.kind == "callable":
            geometry = Geometry(distances=(called := Called(metric, Columns.of(self.X, d).library)))
            # A function that returns the wrong thing is better refused now than at the first prediction.
            called(backend, rows.coordinates[:2], rows.coordinates[:3])
        self._take(rows, geometry, d, dropped)

    def choose_bandwidth(self, select: Callable[[str, Problem], Selection]) -> None:
        """Set ``bandwidth_``: an array under a norm, and one number under any other metric."""
        model, bandwidth, selection, by_norm = self.model, self.bandwidth, None, self.kind == "norm"
        if isinstance(bandwidth, str):
            form = self.form if by_norm else "scalar"
            selection = select(
                bandwidth, Problem.of(model.plan, get_kernel(self.kernel), form, self.rtol, model.columns.names)
            )
            if not by_norm:
                selection = replace(
                    selection, bandwidth=float(selection.bandwidth[0]), candidates=selection.candidates[:, 0]
                )
            bandwidth = selection.bandwidth
        widths = model.widths(bandwidth)
        self.learnt |= {"bandwidth_": widths if by_norm else float(widths[0]), "selection_": selection}

    def choose_window(self, loss: Loss) -> None:
        """Set ``bandwidth_`` for an estimator of a response, where it may be ``Nearest(k)``."""
        if not self.by_count:
            return self.choose_bandwidth(functools.partial(select_supervised, loss=loss))
        model, bandwidth, selection = self.model, self.bandwidth, None

        def scores(plan: Plan, ks: np.ndarray) -> np.ndarray:
            return loss.scores(plan, [model.window(Nearest(int(k))) for k in ks], self.rtol)

        if bandwidth.k == "cv":
            every = COSTLY_REACH if len(model.plan) <= COSTLY_REACH else 0
            selection = choose_count(
                model.plan, scores, every=every, budget=SCORED_NEIGHBOURS, continuous=loss.continuous
            )
            selection = replace(selection, bandwidth=(bandwidth := Nearest(int(selection.bandwidth))))
        self.learnt |= {"bandwidth_": Nearest(model.window(bandwidth).neighbours), "selection_": selection}
        return None

    def finish(self, **fields: Any) -> Any:
        """Give the estimator what was learnt, with these fields in its model, and return it."""
        columns = self.model.columns
        names = {"feature_names_in_": np.array(columns.labels, dtype=object)} if are_names(columns.labels) else {}
        vars(self.estimator).update(
            self.learnt, **names, n_features_in_=columns.size, model_=replace(self.model, **fields)
        )
        return self.estimator

    def _setting(self, name: str) -> Any:
        return getattr(self.estimator, name, DEFAULTS.get(name))

    def _take(self, rows: Rows, geometry: Geometry, d: int, dropped: Any = None) -> None:
        columns = Columns.of(self.X, d)
        plan = Plan.of(rows, replace(geometry, domain=self._domain(rows, columns)))
        self.model = Model(self.owner, self.estimator.backend, plan, columns, self.kernel, self.rtol, dropped)

    def _domain(self, rows: Rows, columns: Columns) -> Domain | None:
        labels = [describe_column(k, columns.names) for k in range(columns.size)]
        settings = (by_label(self._setting(name), columns.names, name) for name in ("bounds", "periods"))
        if not (domain := read_domain(*settings, labels)):  # type: ignore[call-arg, arg-type]
            return None
        refuse(*self.features, "periods")
        domain.check_rows(rows.low, rows.high, labels)
        return domain.around(rows.low, rows.high)


def _kind(metric: Any) -> str:
    if isinstance(metric, type):
        raise ValueError(f"metric must be an instance, such as {metric.__name__}(...), and not the class itself.")
    if isinstance(metric, SemiMetric) or callable(metric):
        return "curves" if isinstance(metric, SemiMetric) else "callable"
    if not (is_norm(metric) or (isinstance(metric, str) and metric == "precomputed")):
        raise ValueError(
            f"metric must be one of {[*NAMED_EXPONENTS, 'precomputed']}, Minkowski(p), a semi-metric from "
            f"gpukde.curves or a callable, got {metric!r}."
        )
    return "norm" if is_norm(metric) else metric
