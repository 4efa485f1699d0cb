"""`Training`: the steps of one call of ``fit``."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gpukde.backends import HOST, get_backend
from gpukde.backends.values import Extent
from gpukde.bandwidth import Nearest
from gpukde.curves import PLS, SemiMetric
from gpukde.fitting.groups import read_groups
from gpukde.fitting.model import Columns, Model
from gpukde.frames import are_names, column_names
from gpukde.geometry import Domain, Geometry
from gpukde.geometry.distances import Called, Precomputed, refuse_negative
from gpukde.geometry.domain import read_domain
from gpukde.geometry.learning import completed, on_sphere, read_scales, read_with_last
from gpukde.geometry.refusals import refuse
from gpukde.geometry.scales import Scales
from gpukde.inputs import Table, check_rtol, is_dask, is_on_device, on_host, read_table, read_weights
from gpukde.kernels import get_kernel
from gpukde.metrics import NAMED_EXPONENTS, Sphere, is_norm, norm_exponent, our_word
from gpukde.names import by_label, describe_column
from gpukde.rows import Rows, Sample
from gpukde.rows.chunks import Conversion
from gpukde.rows.survey import is_streamed, outlined, require_room, surveyed
from gpukde.selection import FORMS, Loss, Problem, Selection, select_supervised
from gpukde.selection.smoothing import as_given
from gpukde.statistics.counts import COSTLY_REACH, choose_count
from gpukde.statistics.responses import Responses, surveyed_responses
from gpukde.sums import Array, Plan

SCORED_NEIGHBOURS = 2**21
DEFAULTS = {"kernel": "gaussian", "rtol": 1e-5, "bandwidth_form": "diagonal", "metric": "euclidean", "degree": 0}


class Training:
    """Checks an estimator's settings before any data is moved. The estimator counts as unfitted until `finish`.

    The rows come by `take_chunks` or `take_table`. ``learnt`` collects the attributes that the estimator will get.
    ``numbers`` is X as plain numbers, and then ``last``, if that is given as a further column.
    """

    def __init__(
        self, estimator: Any, X: Any, sample_weight: Any, *features: str, groups: Any = None, last: Any = None
    ) -> None:
        for name in ("model_", "feature_names_in_", "alpha_", "local_factors_"):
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
        self.sphere = float(self.metric.radius) if isinstance(self.metric, Sphere) else 0.0
        self.p = norm_exponent(self.metric) if is_norm(self.metric) else 2.0
        selector = self.bandwidth if isinstance(self.bandwidth, str) else None
        self.features = (
            *features,
            self.kind,
            self.form,
            selector,
            self.by_count and "nearest",
            self.sphere > 0 and "sphere",
        )
        refuse(*self.features, self._setting("scales") is not None and "scales")
        self.groups, self.names, self.drafts, self.numbers = groups, Columns.names_of(X), [], X  # type: ignore[var-annotated]
        self.periods = self._setting("periods")
        if last is not None:
            refuse(
                "whole",
                any(map(is_dask, (X, last))) and "dask",
                whole=f"{self.owner} needs all the rows in one place, so it",
            )
            home = get_backend(estimator.backend) if is_on_device(X) else HOST
            self.drafts, self.numbers, self.names, self.periods = read_with_last(
                X, last, estimator.scales, self.periods, self.names, home
            )
        elif self.kind == "norm" and hasattr(estimator, "scales"):
            self.drafts, self.numbers = read_scales(X, estimator.scales, self.periods, self.names)
        if self.sphere:
            self.drafts = on_sphere(self.drafts, self.numbers, self.names)

    def may_stream(self, y: Any = None) -> bool:
        """Whether the rows are better met in chunks. Nearest rows and other metrics need them all at once."""
        lazy = any(map(is_dask, (self.X, self.sample_weight, y)))
        return (
            self.kind == "norm" and not self.by_count and (lazy or is_streamed(self.numbers, y, self.estimator.backend))
        )

    def take_chunks(self, y: Any = None, scaled: bool = True) -> Responses | None:
        """Take the rows in chunks, and return how y is scaled."""
        chunks, survey = surveyed(self.numbers, self.sample_weight, y, self.estimator.backend, column_names(self.X))
        d = chunks.tables[0].shape[1]
        responses = surveyed_responses(y, survey, d) if y is not None and scaled else None
        scales, groups, count = self._scales(chunks, survey.share[0], (survey.low, survey.high)), None, 0
        if self.groups is not None:
            n = len(chunks.tables[0])
            weights = None if self.sample_weight is None else read_weights(on_host(self.sample_weight), n, HOST)
            groups, count = read_groups(self.groups, n, HOST, weights)
        conversion = Conversion(1.0, *(responses[:2] if responses else ()))._replace(scales=scales, groups=groups)
        geometry = Geometry(self.p, scales=scales, groups=count)
        self._take(outlined(chunks, survey, conversion), geometry, (survey.low[:d], survey.high[:d]))
        return responses

    @functools.cached_property
    def given(self) -> Sample:
        """A copy of all the rows on the backend, with weights from 0 to 1."""
        require_room(self.numbers, backend := get_backend(self.estimator.backend), self.owner)
        table: Table = read_table(self.numbers, "X", backend, copy=True, names=column_names(self.X))
        weights = read_weights(self.sample_weight, len(table.array), backend)
        return Sample(backend, table.array, weights, extent=(table.low, table.high))

    def take_table(
        self, values: Array | None = None, targets: Callable[[Array], Array] = lambda values: values
    ) -> None:
        """Take the rows whole. ``targets`` makes of the value columns what a supervised semi-metric learns from."""
        given, metric, dropped = self.given, self.metric, None
        backend, xp, d = given.backend, given.xp, len(given.low)
        geometry, every = Geometry(self.p), given.with_values(values)
        if self.kind == "precomputed":
            if d != len(given):
                raise ValueError(
                    f"With metric='precomputed', X must be a square matrix of distances, got {(len(given), d)}."
                )
            refuse_negative(given.low.min())
            geometry = Geometry(distances=(matrix := Precomputed(given.coordinates)))
            every = Sample(backend, matrix.points(xp), given.weights, values)
        plain, count = given.without_weightless() if self.drafts else given, 0
        if scales := self._scales(given, plain, plain.sketch.extent):
            coordinates, keys = scales.split(xp, given.coordinates)
            every = every.replaced(coordinates=coordinates, keys=keys)
        if self.groups is not None:
            groups, count = read_groups(self.groups, len(given), backend, given.weights)
            every = every.replaced(groups=groups)
        rows = every.without_weightless()
        if rows is not every:
            numbers = xp.flatnonzero(given.weights == 0)
            coordinates, *_, keys, groups, _ = every.take(numbers).on_host()
            dropped = backend.to_host(numbers), coordinates, keys, groups
        if self.kind == "curves":
            curves = rows.with_values(targets(rows.values) if isinstance(metric, PLS) else None)
            geometry = Geometry(projection=metric.learn(backend, curves.points))
            rows = rows.replaced(coordinates=geometry.coordinates(xp, rows.coordinates))
        if self.kind == "callable":
            geometry = Geometry(distances=(called := Called(metric, Columns.of(self.X, d).library)))
            # A function that returns the wrong thing is better refused now than at the first prediction.
            called(backend, rows.coordinates[:2], rows.coordinates[:3])
        self._take(rows, replace(geometry, scales=scales, groups=count), plain.sketch.extent, dropped)

    def problem(self) -> Problem:
        plan, form = self.model.plan, "sphere" if self.sphere else self.form if self.kind == "norm" else "scalar"
        names: Any = self.names
        if scales := plan.geometry.scales:
            names = [names[k] if names else k for k in scales.sources]
        return Problem.of(plan, get_kernel(self.kernel), form, self.rtol, names)

    def choose_bandwidth(self, select: Callable[[str, Problem], Selection]) -> None:
        """Set ``bandwidth_``: an array under a norm, and one number under any other metric."""
        model, bandwidth, selection, by_norm = self.model, self.bandwidth, None, self.kind == "norm"
        if isinstance(bandwidth, str):
            selection = select(bandwidth, self.problem())
            selection = as_given(selection, scales) if (scales := model.plan.geometry.scales) else selection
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

    def _scales(self, every: Rows, share: Sample, extent: Extent) -> Scales | None:
        if not self.drafts:
            return None
        scales = replace(
            completed(self.drafts, every, share, extent[0], "density" in self.features), sphere=self.sphere
        )
        scales.check_places(*extent, "X")
        unlike = len({scale.width_unit > 1 for scale in scales.along}) > 1 or (
            self.sphere > 0 and len(scales.numeric) > 2
        )
        refuse(
            *self.features,
            bool(scales.factors) and "factor",
            unlike and "unlike units",
            self.form == "scalar" and isinstance(self.bandwidth, str) and "round",
        )
        return scales

    def _take(self, rows: Rows, geometry: Geometry, extent: Extent, dropped: Any = None) -> None:
        """``extent`` is that of the plain numbers."""
        columns = Columns.of(self.X, len(extent[0]))._replace(names=self.names)
        plan = Plan.of(rows, replace(geometry, domain=self._domain(rows, columns, geometry.scales, extent)))
        self.model = Model(self.owner, self.estimator.backend, plan, columns, self.kernel, self.rtol, dropped)

    def _domain(self, rows: Rows, columns: Columns, scales: Scales | None, extent: Extent) -> Domain | None:
        if not scales and self._setting("bounds") is None and self.periods is None:
            return None
        labels = [describe_column(k, columns.names) for k in range(columns.size)]
        bounds, periods = (
            by_label(self._setting("bounds"), self.names, "bounds"),
            by_label(self.periods, self.names, "periods"),
        )
        if not (domain := scales.domain(bounds, periods, *extent) if scales else read_domain(bounds, periods, labels)):
            return None
        refuse(*self.features, "periods")
        if not scales:
            domain.check_rows(rows.low, rows.high, labels)
        return domain.around(rows.low, rows.high)


def _kind(metric: Any) -> str:
    if isinstance(metric, type):
        raise ValueError(f"metric must be an instance, such as {metric.__name__}(...), and not the class itself.")
    if isinstance(metric, SemiMetric) or callable(metric):
        return "curves" if isinstance(metric, SemiMetric) else "callable"
    if isinstance(metric, Sphere):
        return "norm"
    if not (is_norm(metric) or (isinstance(metric, str) and metric == "precomputed")):
        raise ValueError(
            f"metric must be one of {[*NAMED_EXPONENTS, 'precomputed']}, Minkowski(p), Sphere(), a semi-metric from "
            f"gpukde.curves or a callable, got {metric!r}.{our_word(metric)}"
        )
    return "norm" if is_norm(metric) else metric
