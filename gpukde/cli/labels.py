"""A column of class labels as codes."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from gpukde.cli.cells import MISSING_LABELS

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def encode(cells: Sequence[str], exact: bool) -> tuple[list[str], np.ndarray]:
    """Return the sorted classes, and each cell's class number, NaN if it is missing. Numbers sort by value."""
    cleaned = {cell: unicodedata.normalize("NFC", cell).replace("\0", "").strip() for cell in set(cells)}
    missing = ("",) if exact else MISSING_LABELS
    classes = sorted({label for label in cleaned.values() if label.lower() not in missing})
    if all(map(NUMBER.fullmatch, classes)):
        classes.sort(key=float)
    numbers = {label: float(k) for k, label in enumerate(classes)}
    codes = {cell: numbers.get(label, np.nan) for cell, label in cleaned.items()}
    return classes, np.fromiter(map(codes.__getitem__, cells), np.float64, len(cells))


def lookalikes(classes: Sequence[str]) -> tuple[int, int] | None:
    """Return two classes that are probably one, spelled two ways: 'Yes' and 'yes.', or 1 and 1.0."""
    seen: dict[object, int] = {}
    for k, label in enumerate(classes):
        plain = "".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".")
        if (first := seen.setdefault(float(plain) if NUMBER.fullmatch(plain) else plain, k)) != k:
            return first, k
    return None
