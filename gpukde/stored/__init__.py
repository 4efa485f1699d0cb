"""Stored estimators. A pickle calls `load` on plain data, and names nothing else of gpukde.

Format 2 holds an estimator's attributes as numbers, text, NumPy arrays and containers of these. Each of gpukde's own
values is a tag and its fields, so that classes may move. A change of tags or fields needs a new format and a migration.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import gpukde
from gpukde.backends import available_backend, get_backend
from gpukde.backends.protocol import Backend
from gpukde.bandwidth import Magnitudes, Nearest
from gpukde.curves import L2, PCA, PLS, Derivative, LinearMap
from gpukde.fitting.model import Columns, Model
from gpukde.geometry import Domain, Geometry
from gpukde.geometry.distances import Called, Precomputed
from gpukde.geometry.scale import Scale
from gpukde.geometry.scales import Scales
from gpukde.inputs import Library
from gpukde.metrics import Minkowski, Sphere
from gpukde.rows import Rows, Sample
from gpukde.rows.chunks import Chunked, Conversion, Outline, Stream
from gpukde.selection import Selection
from gpukde.statistics.responses import Responses
from gpukde.stored import format1 as format1
from gpukde.sums import Plan

FORMAT = 2
VALUES: dict[str, Any] = {
    "Called": Called,
    "Columns": Columns,
    "Derivative": Derivative,
    "Domain": Domain,
    "Geometry": Geometry,
    "L2": L2,
    "Library": Library,
    "LinearMap": LinearMap,
    "Magnitudes": Magnitudes,
    "Minkowski": Minkowski,
    "Nearest": Nearest,
    "Outline": Outline,
    "PCA": PCA,
    "PLS": PLS,
    "Precomputed": Precomputed,
    "Responses": Responses,
    "Scale": Scale,
    "Scales": Scales,
    "Selection": Selection,
    "Sphere": Sphere,
}
TAGS = {kind: tag for tag, kind in VALUES.items()}

Packed = tuple[str | None, Any]
"""A tag and its fields, or None and a value as it is."""


def reduced(estimator: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Return how to pickle an estimator. A user's subclass is named as any class is."""
    kind = type(estimator)
    ours = kind.__module__.startswith("gpukde.")
    return load, (FORMAT, kind.__name__ if ours else kind, _packed_fields(vars(estimator)))


def load(version: int, kind: Any, attributes: dict[str, Packed]) -> Any:
    if version > FORMAT:
        raise ValueError(f"This model is stored in format {version}, and the latest known is {FORMAT}. Upgrade gpukde.")
    estimator = object.__new__(getattr(gpukde, kind) if isinstance(kind, str) else kind)
    vars(estimator).update({name: _unpacked(value) for name, value in attributes.items()})
    return estimator


def model_state(model: Model) -> dict[str, Any]:
    geometry, rows = model.plan.geometry, model.plan.rows
    if isinstance(geometry.distances, Precomputed):
        geometry = dataclasses.replace(
            geometry, distances=Precomputed(model.backend.to_host(geometry.distances.matrix))
        )
    fields = {field.name: getattr(model, field.name) for field in dataclasses.fields(model) if field.name != "plan"}
    return _packed_fields({**fields, "geometry": geometry, "backend": rows.backend.name, **_rows_state(rows)})


def model_of(state: dict[str, Packed], setting: str | None = None) -> Model:
    """Return a stored model on the backend of that ``setting``, or on its own if this machine has it."""
    fields = {name: _unpacked(value) for name, value in state.items()}
    return assembled(get_backend(setting) if setting else available_backend(fields["backend"]), **fields)


def assembled(
    on: Backend, geometry: Geometry, arrays: list[Any], chunks: Any = None, outline: Any = None, **fields: Any
) -> Model:
    """``arrays`` are those of all the rows, or of a share of them if they are in ``chunks``."""
    rows: Rows = Sample.from_host(on, *arrays)
    if chunks is not None:
        conversion = Conversion(chunks["heaviest"], chunks["centre"], chunks["scale"])
        known = (
            chunks["tables"],
            conversion._replace(scales=geometry.scales, groups=chunks.get("groups")),
            outline,
            rows,
        )
        if chunks["on_dask"]:
            from gpukde.rows.cluster import Cluster

            rows = Cluster.of(fields["setting"], *known)
        else:
            rows = Stream(on, *known)  # type: ignore[arg-type]
    if isinstance(geometry.distances, Precomputed):
        geometry = dataclasses.replace(geometry, distances=Precomputed(on.asarray(geometry.distances.matrix)))
    fields.pop("backend", None)
    return Model(plan=Plan.of(rows, geometry), **fields)


def _rows_state(rows: Rows) -> dict[str, Any]:
    arrays = rows.share.replaced(numbers=None).on_host()
    if not isinstance(rows, Chunked):
        return {"arrays": arrays}
    for watch in getattr(rows, "watches", ()):
        watch.check()
    heaviest, centre, scale = rows.conversion[:3]
    chunks = {
        "tables": list(rows.tables),
        "heaviest": heaviest,
        "centre": centre,
        "scale": scale,
        "groups": rows.conversion.groups,
        "on_dask": rows.is_lazy,
    }
    return {"arrays": arrays, "chunks": chunks, "outline": rows.outline}


def _packed_fields(fields: dict[str, Any]) -> dict[str, Packed]:
    return {name: _packed(value) for name, value in fields.items()}


def _packed(value: Any) -> Packed:
    if isinstance(value, Model):
        return "Model", model_state(value)
    if tag := TAGS.get(type(value)):
        names = value._fields if hasattr(value, "_fields") else [field.name for field in dataclasses.fields(value)]
        return tag, _packed_fields({name: getattr(value, name) for name in names})
    if type(value) in (tuple, list) and any(type(item) in TAGS for item in value):
        return "Several", type(value)(map(_packed, value))
    return None, value


def _unpacked(packed: Packed) -> Any:
    tag, content = packed
    if tag is None or tag == "Model":
        return content if tag is None else model_of(content)
    if tag == "Several":
        return type(content)(map(_unpacked, content))
    return VALUES[tag](**{name: _unpacked(value) for name, value in content.items()})
