"""Class labels, loss matrices and the Bayes decision."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.validation import column_or_1d

from gpukde.backends.protocol import Backend
from gpukde.inputs import Library, check_same_rows, is_on_device, on_host, read_table
from gpukde.names import as_lists, by_label
from gpukde.statistics.responses import require_responses
from gpukde.sums import Array

TIED_RISK = 1e-13
"""Risks that differ by less than this share are equal: the same sum, added in another order."""


class AccuracyMixin(ClassifierMixin):
    """A classifier whose ``score`` takes device arrays too."""

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the weighted share of the rows of X that are given their label in y."""
        return float(
            accuracy_score(on_host(y), on_host(self.predict(X)), sample_weight=on_host(sample_weight, "sample_weight"))
        )


def read_labels(y: Any, n: int, backend: Backend, weights: Array | None, owner: str) -> tuple[np.ndarray, Array]:
    """Return the sorted classes, on the host, and each row's class number, (n,) int64 on the backend.

    A label that only rows of weight zero have is no class, and its rows get the number 0.
    """
    require_responses(y, owner)
    xp = backend.xp
    classes, codes = _device_labels(y, backend) if is_on_device(y) else _host_labels(y)
    check_same_rows("y", len(codes), n)
    if classes.dtype.kind == "f" and (classes != np.floor(classes)).any():
        raise ValueError(
            f"Unknown label type: continuous. {owner} expects discrete classes in y, such as integers or strings. "
            "For a numeric response, use a regressor."
        )
    codes = xp.asarray(codes, dtype=np.int64)
    if weights is None:
        return classes, codes
    present = backend.to_host(xp.bincount(codes, weights, len(classes))) > 0
    return classes[present], xp.asarray((np.cumsum(present) - 1) * present)[codes]


def check_loss(loss: Any, classes: np.ndarray) -> np.ndarray | None:
    """Return ``loss[k, g]``, the cost of saying class g when k is true, as a float64 matrix. None is 0-1 loss."""
    if loss is None:
        return None
    count, loss = len(classes), by_label(loss, classes.tolist(), "loss")
    expected = (
        f"loss must be a {count}x{count} matrix of finite numbers, with a row for each true class and a column for "
        f"each decision, in the order {np.array2string(classes, separator=', ', threshold=12)}"
    )
    try:
        matrix = np.array(as_lists(loss), dtype=np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"{expected}; got {loss!r}.") from None
    if matrix.shape != (count, count):
        raise ValueError(f"{expected}; got shape {matrix.shape}.")
    if not np.isfinite(matrix).all():
        raise ValueError(f"{expected}; it holds NaN or infinity.")
    return matrix


def bayes_decision(xp: Any, probabilities: Array, loss: np.ndarray | None) -> Array:
    """Return the class g that minimises ``Σ_k loss[k, g] probabilities[k]``; of equal risks, the first.

    ``probabilities`` has shape (classes, ...), and need not add up to one. The result has the remaining shape.
    """
    if loss is None:
        return (probabilities >= probabilities.max(axis=0) * (1 - TIED_RISK)).argmax(axis=0)
    # A constant in a row changes no decision. Without it no term is negative, so no risk cancels.
    regrets = xp.asarray(np.ascontiguousarray((loss - loss.min(axis=1, keepdims=True)).T))
    risks = regrets @ xp.maximum(probabilities, 0).reshape(len(loss), probabilities.size // len(loss))
    return (risks <= risks.min(axis=0) * (1 + TIED_RISK)).argmax(axis=0).reshape(probabilities.shape[1:])


def export_labels(classes: np.ndarray, library: Library, backend: Backend, codes: Array) -> Any:
    """Return the labels with these class numbers: numbers as the library's array, others as a NumPy array."""
    if classes.dtype.kind in "biuf":
        return library.export(backend, backend.xp.asarray(classes)[codes])
    return classes[backend.to_host(codes)]


def _host_labels(y: Any) -> tuple[np.ndarray, np.ndarray]:
    labels = column_or_1d(on_host(y), warn=True)
    if labels.dtype.kind in "OUS":
        # Hashing is far quicker than sorting all the strings. NumPy would turn a list's NaN into "nan".
        items = (np.array(y, dtype=object).ravel() if isinstance(y, list | tuple) else labels).tolist()
        try:
            distinct = sorted(set(items))
        except TypeError:
            raise ValueError(
                "Unknown label type: y has missing labels, or mixes strings and numbers. Drop or convert such rows."
            ) from None
        numbers = {label: number for number, label in enumerate(distinct)}
        classes = np.array(distinct, dtype=labels.dtype if all(isinstance(c, str) for c in distinct) else None)
        codes = np.fromiter(map(numbers.__getitem__, items), np.int64, len(items))
    else:
        classes = np.unique(labels)
        codes = np.searchsorted(classes, labels)
    if classes.dtype.kind == "f" and not np.isfinite(classes).all():
        raise ValueError(f"y contains {'NaN' if np.isnan(classes).any() else 'infinity'}. Drop such rows.")
    return classes, codes


def _device_labels(y: Any, backend: Backend) -> tuple[np.ndarray, Array]:
    table = read_table(y, "y", backend)
    if table.array.shape[1] > 1:
        raise ValueError(f"y should be a 1d array, got an array of shape {table.array.shape} instead.")
    if max(-table.low[0], table.high[0]) >= 2**53:
        raise ValueError("Labels in y on a device must be below 2**53 in size. Pass them as a NumPy array.")
    labels = table.array.ravel()
    classes = backend.xp.unique(labels)
    dtype = np.sctypeDict.get(str(y.dtype).rpartition(".")[2], np.float64)
    return backend.to_host(classes).astype(dtype), backend.xp.searchsorted(classes, labels)
