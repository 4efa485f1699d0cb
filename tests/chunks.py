"""Making small data go the way of data that do not fit."""

import math

import numpy as np

from gpukde import limits
from gpukde.sums.chunked import source
from gpukde.sums.chunked.shared import SharedPlanner


def mapped(folder, array, name="X"):
    """Return the array as a read-only memory map."""
    np.save(folder / f"{name}.npy", array)
    return np.load(folder / f"{name}.npy", mmap_mode="r")


def shrink_memory(monkeypatch, engine, rows, columns):
    """Leave the backend so little memory that a chunk holds this many rows."""
    monkeypatch.setattr(source, "SMALL_BYTES", 0)
    monkeypatch.setattr(limits, "SMALL_BYTES", 0)
    monkeypatch.setattr(source, "LEAST_ROWS", 4)
    monkeypatch.setattr(engine, "free_memory", lambda: 4 * rows * source.row_bytes(columns))


def prefer_lattice(monkeypatch):
    """Make the chunks share a lattice wherever one applies, however few their rows."""
    monkeypatch.setattr(SharedPlanner, "_tile_cost", lambda *_: math.inf)
