"""Making small data go the way of data that do not fit."""

import numpy as np

from gpukde import limits
from gpukde.rows import sizes


def mapped(folder, array, name="X"):
    """Return the array as a read-only memory map."""
    np.save(folder / f"{name}.npy", array)
    return np.load(folder / f"{name}.npy", mmap_mode="r")


def shrink_memory(monkeypatch, engine, rows, columns):
    """Leave the backend so little memory that a chunk holds this many rows."""
    monkeypatch.setattr(sizes, "SMALL_BYTES", 0)
    monkeypatch.setattr(limits, "SMALL_BYTES", 0)
    monkeypatch.setattr(sizes, "LEAST_ROWS", 4)
    monkeypatch.setattr(engine, "free_memory", lambda: 4 * rows * sizes.row_bytes(columns))
