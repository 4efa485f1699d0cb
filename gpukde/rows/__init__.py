"""Weighted rows, in parts: a `Sample` in memory is the one-part case, and `chunks` and `cluster` have more."""

from gpukde.rows.base import Pending, Rows
from gpukde.rows.sample import Sample

__all__ = ["Pending", "Rows", "Sample"]
