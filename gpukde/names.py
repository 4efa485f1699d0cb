"""The names of users' columns, and settings that have an entry for each."""

from collections.abc import Mapping, Sequence
from typing import Any


def column_names(table: Any) -> list[str] | None:
    """Return the names of a data frame's columns, or a series' own name."""
    if hasattr(table, "columns"):
        return [str(name) for name in table.columns]
    is_series = hasattr(table, "to_frame") and table.name not in (None, "")
    return [str(table.name)] if is_series else None


def describe_column(k: int, names: Sequence[str] | None) -> str:
    return f"column {k}" if names is None else f"column {names[k]!r}"


def as_lists(setting: Any) -> Any:
    """Return an array of any library, on any device, as nested lists, and anything else as it is."""
    return setting.tolist() if hasattr(setting, "tolist") else setting


def by_label(setting: Any, labels: Sequence[Any] | None, name: str) -> Any:
    """Return a dict, or a labelled pandas series or square frame, as lists in the order of ``labels``.

    A label that is left out gets None. Any other setting goes by position, and is returned as it is.
    """
    if labels is None:
        return setting
    if any(type(axis).__name__ != "RangeIndex" for axis in getattr(setting, "axes", ())):
        setting = setting.to_dict() if setting.ndim == 1 else setting.to_dict("index")
    if not isinstance(setting, Mapping):
        return setting
    if unknown := [key for key in setting if key not in labels]:
        raise ValueError(
            f"{name} has an entry for {unknown[0]!r}, which is not one of {list(labels)}. "
            "Use those labels, or give a plain list in that order."
        )
    return [by_label(setting.get(label), labels, name) for label in labels]
