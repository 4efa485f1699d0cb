"""Data frames and series of any library that Narwhals knows."""

import warnings
from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np


def as_frame(data: Any) -> nw.DataFrame | nw.Series | None:
    if isinstance(data, np.ndarray | list | tuple) or data is None or hasattr(type(data), "__dlpack__"):
        return None
    found = nw.from_native(data, pass_through=True, eager_only=True, allow_series=True)
    return found if isinstance(found, nw.DataFrame | nw.Series) else None


def column_labels(data: Any) -> list[Any] | None:
    """Return the labels of a data frame's columns, which pandas lets be anything."""
    return list(frame.columns) if isinstance(frame := as_frame(data), nw.DataFrame) else None


def column_names(data: Any) -> list[str] | None:
    """Return the names of a data frame's columns, or a series' own name."""
    if isinstance(frame := as_frame(data), nw.Series):
        return None if frame.name in (None, "") else [str(frame.name)]
    return None if frame is None else [str(label) for label in frame.columns]


def frame_package(data: Any) -> str | None:
    return None if (frame := as_frame(data)) is None else str(frame.implementation.value)


def new_frame(package: str, labels: Sequence[Any], columns: Sequence[np.ndarray]) -> Any:
    listed = (column.tolist() if column.dtype.kind == "O" else column for column in columns)
    return nw.from_dict(dict(zip(labels, listed, strict=True)), backend=package).to_native()  # type: ignore[arg-type]


def frame_numbers(frame: nw.DataFrame | nw.Series, name: str) -> np.ndarray:
    """Return a frame's or a series' values as numbers, with NaN for those that are missing."""
    if isinstance(frame, nw.Series):
        return _column_numbers(frame, name)
    if all(dtype.is_numeric() for dtype in frame.schema.values()) and (whole := frame.to_numpy()).dtype.kind in "fiu":
        return whole
    return np.stack([_column_numbers(column, name) for column in frame.iter_columns()]).T


def _column_numbers(column: Any, name: str) -> np.ndarray:
    values = column.to_numpy()
    if column.dtype.is_temporal() or values.dtype.kind in "Mm":
        raise ValueError(dates_message(name))
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported in {name}.")
    if values.dtype.kind == "O":
        refuse_period(next(iter(column.drop_nulls()), None), f"column {column.name!r}" if column.name else name)
        values = np.where(column.is_null().to_numpy(), np.nan, values)
    try:
        return values.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers only, so encode or drop column {column.name!r}: {error}") from None


def dates_message(name: str) -> str:
    return f"{name} holds dates or durations, where numbers are needed. Convert them to a unit such as days."


def refuse_period(value: Any, label: str) -> None:
    if type(value).__name__ == "Period":
        raise ValueError(
            f"The pandas periods in {label}, such as {value}, are spans of time, not dates. Convert them with "
            "to_timestamp(), or for a series with .dt.to_timestamp()."
        )


def are_names(labels: Sequence[Any] | None) -> bool:
    """Columns that are merely numbered have no names."""
    return labels is not None and all(isinstance(label, str) for label in labels)


def check_labels(given: Sequence[Any] | None, expected: Sequence[Any] | None, name: str, source: str) -> None:
    """Refuse other names than those expected, and any labels in another order."""
    if given is None or expected is None or list(given) == list(expected):
        return
    if set(given) == set(expected) or (are_names(given) and are_names(expected)):
        detail = _as_scikit_learn_says(given, expected) if name == "X" else f"It has {list(given)[:30]}."
        raise ValueError(f"{name} must have the columns of {source}, in their order: {list(expected)[:30]}. {detail}")


def _as_scikit_learn_says(given: Sequence[Any], expected: Sequence[Any]) -> str:
    """Its estimator checks ask for these words."""
    differences = {
        "unseen at fit time": {*given} - {*expected},
        "seen at fit time, yet now missing": {*expected} - {*given},
    }
    lists = [
        f"Feature names {kind}:\n" + "".join(f"- {label}\n" for label in sorted(labels)[:5])
        for kind, labels in differences.items()
        if labels
    ]
    found = "".join(lists) or "Feature names must be in the same order as they were in fit."
    return f"The feature names should match those that were passed during fit.\n{found}"


def warn_of_unmatched_names(given: Sequence[Any] | None, fitted_with_names: bool, owner: str) -> None:
    """These are scikit-learn's words, which users filter by."""
    if fitted_with_names and not are_names(given):
        warnings.warn(f"X does not have valid feature names, but {owner} was fitted with feature names", stacklevel=2)
    elif are_names(given) and not fitted_with_names:
        warnings.warn(f"X has feature names, but {owner} was fitted without feature names", stacklevel=2)
