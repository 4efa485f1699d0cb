"""Pickles of version 0.1.0, which name its classes and private attributes.

Its modules that are gone get stand-ins, whose classes only keep what they are given. A pickle names its estimator's
class before the rest, and importing that brings in this module. `migrated` then makes today's attributes.
"""

import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from gpukde.backends import available_backend
from gpukde.fitting.model import Columns, Model
from gpukde.geometry import Domain, Geometry
from gpukde.geometry.distances import Called, Precomputed
from gpukde.rows.chunks import Outline
from gpukde.statistics import uncertainty


class _Kept:
    """An object that was pickled with its attributes, or with no state."""


def _sample(backend: str, *arrays: Any) -> dict[str, Any]:
    return {"backend": backend, "arrays": list(arrays)}


def _stream(backend: str, tables: Any, reading: Any, on_dask: bool = False) -> dict[str, Any]:
    chunks = {"tables": tables, "heaviest": reading.heaviest or 1.0, "centre": reading.centre, "scale": reading.scale}
    return {"backend": backend, "chunks": {**chunks, "on_dask": on_dask}}


def _chunked(source: dict[str, Any], old: Any, share: dict[str, Any]) -> dict[str, Any]:
    outline = Outline(
        old.count, old.total_weight, old.effective_size, old.lightest or 1.0, old.low, old.high, old.workers
    )
    return {**share, **source, "outline": outline}


def _measured(sample: dict[str, Any], old: Any) -> dict[str, Any]:
    called = hasattr(old, "function")
    return {
        **sample,
        "distances": Called(old.function, old.library) if called else Precomputed(old.matrix["arrays"][0]),
    }


GONE: dict[str, dict[str, Any]] = {
    "distributed": {
        "Cluster": SimpleNamespace(of=lambda tables, setting, reading: _stream(setting, tables, reading, True))
    },
    "domain": {"Domain": Domain},
    "fitting.space": {"_Called": _Kept, "_Precomputed": _Kept},
    "sums.adaptive": {"Adaptive": lambda inner: inner},
    "sums.chunked.chunk": {"Reading": _Kept},
    "sums.chunked.sample": {"Chunked": _chunked, "Outline": _Kept},
    "sums.chunked.source": {"restore_stream": _stream},
    "sums.folded.sample": {"Folded": lambda inner, domain: inner},
    "sums.measured": {"Measured": _measured},
    "sums.sample": {"restore": _sample},
}

for _name, _members in GONE.items():
    vars(sys.modules.setdefault(f"gpukde.{_name}", ModuleType(f"gpukde.{_name}"))).update(_members)
vars(uncertainty)["KeptNoise"] = _Kept


def migrated(owner: str, state: dict[str, Any], assemble: Any) -> dict[str, Any]:
    """Return the attributes of an estimator with this stored state. ``assemble`` is `gpukde.stored.assembled`."""
    old = {name: state.pop(name) for name in PRIVATE if name in state}
    if "bandwidth_form" in state:
        # Classes and quantiles took no periods, and none took scales.
        state = {"periods": None, "scales": None, **state}
    if owner == "KernelDensity":
        state = {"adaptive": False, **state}
    if "n_neighbors" in state:
        state = {"scales": None, **state}
    if (rows := old.get("_sample")) is None:
        return state
    rows, labels = dict(rows), state.get("feature_names_in_")
    geometry = Geometry(old.get("_p", 2.0), old.get("_domain"), old.get("_map"), rows.pop("distances", None))
    levels, responses = old.get("_levels"), old.get("_responses")
    if isinstance(levels, tuple):
        levels = np.array(levels).reshape(() if responses.flat else -1)  # type: ignore[union-attr]
    model: Model = assemble(
        available_backend(rows["backend"]),
        geometry,
        **rows,
        owner=owner,
        setting=rows["backend"] if rows.get("chunks", {}).get("on_dask") else state["backend"],
        columns=Columns(
            state["n_features_in_"], None if labels is None else list(labels), old["_names"], old["_library"]
        ),
        kernel=old.get("_kernel_name", "gaussian"),
        rtol=old.get("_rtol", 1e-5),
        dropped=old.get("_dropped"),
        responses=responses,
        degree=int(old.get("_linear", False)),
        levels=levels,
        costs=old.get("_costs", old.get("_loss")),
        frequencies=old.get("_frequencies"),
    )
    return {**state, "model_": model}


PRIVATE = (
    *("_sample", "_p", "_domain", "_map", "_fitted_metric", "_names", "_library", "_kernel_name", "_rtol", "_dropped"),
    *(
        "_responses",
        "_linear",
        "_noise",
        "_levels",
        "_scale",
        "_shape",
        "_costs",
        "_loss",
        "_frequencies",
        "_sklearn_version",
    ),
)
