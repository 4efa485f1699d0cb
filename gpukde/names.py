"""The names of users' columns, and settings that have an entry for each."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class LeftOut:
    """Stands for a column that a bandwidth leaves out. It is no number, so the bandwidth's check shows it."""

    label: Any

    def __repr__(self) -> str:
        return f"nothing for column {self.label!r}"


def describe_column(k: int, names: Sequence[str] | None) -> str:
    return f"column {k}" if names is None else f"column {names[k]!r}"


def describe_columns(chosen: Iterable[bool], names: Sequence[str] | None) -> str:
    listed = [describe_column(k, names) for k, is_chosen in enumerate(chosen) if is_chosen]
    if len(listed) > 8:
        listed[7:] = [f"{len(listed) - 7} more"]
    return " and ".join(filter(None, [", ".join(listed[:-1]), listed[-1]]))


def needs_gradient(array: Any) -> bool:
    return getattr(array, "requires_grad", False) is True and sys.modules["torch"].is_grad_enabled()


def refuse_gradient(array: Any, name: str) -> None:
    """Results are no part of PyTorch's graph, so ``backward()`` would silently leave this path out."""
    if needs_gradient(array):
        raise ValueError(
            f"{name} requires a gradient, and this call gives none. Call detach() on it, or use no_grad()."
        )
    if type(array).__name__.endswith("Tracer"):
        raise ValueError(f"{name} is being traced by JAX. Call gpukde outside jit, grad and vmap.")


def as_lists(setting: Any) -> Any:
    """Return an array of any library, on any device, as nested lists, and anything else as it is."""
    refuse_gradient(setting, "A setting")
    if getattr(getattr(setting, "dtype", None), "kind", "f") in "Mm":
        # NumPy would give times in fine units as bare counts.
        return list(map(as_lists, setting)) if setting.ndim else setting
    return setting.tolist() if hasattr(setting, "tolist") else setting


def with_response(setting: Any, labels: Sequence[str], name: str) -> Any:
    """Return the setting with an entry for "y" under the last label, unless a column has that name."""
    if "y" in labels or not isinstance(entries := _labelled(setting), Mapping):
        return setting
    if "y" in entries and labels[-1] in entries:
        raise ValueError(f"{name} has entries for both 'y' and {labels[-1]!r}, which are one column. Keep one.")
    return {labels[-1] if key == "y" else key: value for key, value in entries.items()}


def by_label(setting: Any, labels: Sequence[Any] | None, name: str) -> Any:
    """Return a dict, or a labelled pandas series or square frame, as lists in the order of ``labels``.

    A label that is left out gets None, or `LeftOut` in a bandwidth, which has no default. Any other setting goes by
    position, and is returned as it is.
    """
    if labels is None:
        return setting
    if not isinstance(setting := _labelled(setting), Mapping):
        return setting
    if unknown := [key for key in setting if key not in labels]:
        raise ValueError(
            f"{name} has an entry for {unknown[0]!r}, which is not one of {list(labels)}. "
            "Use those labels, or give a plain list in that order."
        )
    return [
        by_label(setting.get(label, LeftOut(label) if name == "bandwidth" else None), labels, name) for label in labels
    ]


def _labelled(setting: Any) -> Any:
    if any(type(axis).__name__ != "RangeIndex" for axis in getattr(setting, "axes", ())):
        return setting.to_dict() if setting.ndim == 1 else setting.to_dict("index")
    return setting
