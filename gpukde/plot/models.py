"""What the plots read from a fitted model, brought to the host."""

import copy
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.validation import check_is_fitted

from gpukde.backends.values import probe_rows
from gpukde.fitting.axes import as_nodes, grid_axes, scales_of
from gpukde.fitting.empty_windows import EmptyWindowWarning
from gpukde.fitting.estimator import Estimator
from gpukde.geometry.scale import Scale

MOST_ROWS = 2**20
FADING_LOG_WEIGHT = 3.0


class DrawnRows(NamedTuple):
    """Some of a model's rows: ``x`` (d, n) as it is drawn, ``weights`` (n,) or None, and ``values`` (C, n) or None."""

    x: np.ndarray
    weights: np.ndarray | None
    values: np.ndarray | None


def check_model(model: Any, plot: str, method: str, kind: str, most_columns: float = 2) -> None:
    if not (hasattr(model, method) and isinstance(model, Estimator)):
        raise TypeError(f"plot.{plot} draws a gpukde {kind}, not {type(model).__name__}.")
    check_is_fitted(model)
    if model.n_features_in_ > most_columns:
        allowed = "one column" if most_columns == 1 else "one or two columns"
        remedy = "Use plot.effects." if hasattr(model, "predict") or plot == "conditional" else "Fit those to draw."
        raise ValueError(f"plot.{plot} draws {allowed}, and this model has {model.n_features_in_}. {remedy}")


def scales_in(model: Any) -> tuple[Scale, ...]:
    return scales_of(model.model_).columns


def with_scales(model: Any, columns: Iterable[Scale]) -> Any:
    """Return a twin of the model that takes and gives its values in other terms."""
    twin, plan = copy.copy(model), model.model_.plan
    scales = replace(scales_of(model.model_), columns=tuple(columns))
    twin.model_ = replace(model.model_, plan=replace(plan, geometry=replace(plan.geometry, scales=scales)))
    return twin


def as_drawn(model: Any, number_levels: bool = False) -> Any:
    """Return a twin whose times are days or hours, as Matplotlib's are, and if asked whose levels are their numbers."""
    if not model.model_.plan.geometry.scales:
        return model
    scales = scales_in(model)
    return with_scales(model, (s.numbered(s.unit) if number_levels else replace(s, tick=s.unit) for s in scales))


def column_names(model: Any, names: Sequence[str] | str | None, responses: int = 0) -> list[str]:
    """Return a name for each column of X and then each response. ``names`` may stop short of the responses."""
    d, given = model.model_.columns.size, [names] if isinstance(names, str) else list(map(str, names or ()))
    x = model.model_.columns.names or (["x"] if d == 1 else [f"x{k}" for k in range(d)])
    y = getattr(model.model_.responses, "names", None)
    known = [*x, *(y or (["y"] if responses == 1 else [f"y{k}" for k in range(responses)]))[:responses]]
    if given and not d <= len(given) <= len(known):
        raise ValueError(f"names must hold one name for each of {list(known)}, got {given}.")
    return [*given, *map(str, known[len(given) :])]


def on_host(model: Any, array: Any) -> np.ndarray:
    backend = model.model_.backend
    return array if type(array) is np.ndarray else backend.to_host(backend.asarray(array))


def rows_of(model: Any, axes: Sequence[np.ndarray], most: int = MOST_ROWS) -> DrawnRows:
    """Return at most ``most`` rows, with each periodic column turned into the period that starts with its axis."""
    sample = model.model_.plan.rows.share
    if len(sample) > most:
        sample = sample.take(sample.xp.asarray(probe_rows(len(sample), most)))
    points, to_host = sample.points, sample.backend.to_host
    scales, keys = scales_of(as_drawn(model, True).model_), None if sample.keys is None else to_host(sample.keys)
    x = np.array(scales.shown(to_host(points.coordinates), keys), dtype=np.float64)
    if scales.sphere:
        west = (axes[0][0] + axes[0][-1]) / 2 - 180
        x[0] = west + (x[0] - west) % 360
    if (domain := model.model_.plan.geometry.domain) is not None:
        for j in np.flatnonzero(domain.periodic).tolist():
            k = scales.sources[j]
            x[k] = axes[k][0] + (x[k] - axes[k][0]) % (domain.spans[j] / scales.columns[k].unit)
    return DrawnRows(x, *(None if array is None else to_host(array) for array in (points.weights, points.values)))


def responses_of(model: Any, rows: DrawnRows) -> np.ndarray:
    """Return the rows' (C, n) responses in their own units."""
    assert rows.values is not None
    count, responses = len(rows.values), model.model_.responses
    return rows.values * responses.scale[:count, None] + responses.centre[:count, None]


def classes_of(model: Any, rows: DrawnRows) -> np.ndarray:
    """Return the rows' class numbers, from a column for each class or from one column of number / classes."""
    assert rows.values is not None
    if hasattr(model, "n_neighbors"):
        return np.rint(rows.values[0] * len(model.classes_)).astype(np.int64)
    return rows.values.argmax(axis=0)


def remoteness(model: Any, axes: Sequence[np.ndarray]) -> np.ndarray | None:
    """Return 0 at nodes whose windows weigh as much as half a row, rising to 1 far from the data; None if unknown."""
    if not isinstance(getattr(model, "bandwidth_", None), np.ndarray):
        return None
    plan, window = model.model_.plan, model.model_.window(model.bandwidth_)
    near = math.log(0.5 * plan.rows.total_weight / len(plan))
    sums = plan.sums(
        as_nodes(model.model_, grid_axes(model.model_, list(axes)).placed, near - FADING_LOG_WEIGHT), window, 1e-2
    )
    logs = plan.backend.to_host(sums.log_total(plan.xp)).reshape([len(axis) for axis in axes])
    return np.clip((near - logs) / FADING_LOG_WEIGHT, 0, 1)


@contextmanager
def quietly() -> Iterator[None]:
    """The plots' own queries have no column names, and an empty window shows as a gap."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        warnings.simplefilter("ignore", EmptyWindowWarning)
        yield
