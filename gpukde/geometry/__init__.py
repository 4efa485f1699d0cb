"""What the columns mean: their norm, their bounds and periods, or another metric altogether."""

from gpukde.geometry.domain import Domain
from gpukde.geometry.geometry import OPEN, Geometry

__all__ = ["OPEN", "Domain", "Geometry"]
