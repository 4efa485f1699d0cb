"""`Geometry`: from users' rows to the coordinates that are summed over."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpukde.backends.values import Array
from gpukde.curves import LinearMap
from gpukde.factors import Factors
from gpukde.geometry.distances import Distances
from gpukde.geometry.domain import Domain
from gpukde.geometry.scales import Scales

DENSE_SLOWDOWN = 20.0


@dataclass(frozen=True, eq=False)
class Geometry:
    """Distances are the ``p``-norm of the columns, or of their ``projection``; or else ``distances`` gives them.

    There are ``scales`` unless all columns are plain and linear. The rows come in so many ``groups``, if in any.
    """

    p: float = 2.0
    domain: Domain | None = None
    projection: LinearMap | None = None
    distances: Distances | None = None
    scales: Scales | None = None
    groups: int = 0

    @property
    def factors(self) -> Factors | None:
        return self.scales.factors if self.scales else None

    @property
    def sphere(self) -> float:
        """The sphere's radius, or zero in flat space."""
        return self.scales.sphere if self.scales else 0.0

    @property
    def kind(self) -> str:
        """ "norm", "curves", "callable" or "precomputed". Only under a norm do single coordinates mean anything."""
        return self.distances.kind if self.distances else "curves" if self.projection else "norm"

    @property
    def slowdown(self) -> float:
        """About how many times as long a sum takes as in open space."""
        keys = (len(self.factors.packs) if self.factors else 0) + bool(self.groups)
        return (
            DENSE_SLOWDOWN
            if self.distances
            else (1 + keys / 2) * 3.0 ** (len(self.domain.columns) if self.domain else 0)
        )

    @property
    def widest(self) -> np.ndarray | float:
        """The Gaussian bandwidth past which each column is all but flat."""
        return self.domain.repeats / 2 if self.domain else np.inf

    def coordinates(self, xp: Any, rows: Array) -> Array:
        return self.projection(xp, rows) if self.projection else rows

    def folded(self, xp: Any, coordinates: Array) -> Array:
        """Bring the coordinates into the domain, in place."""
        for k in self.domain.columns if self.domain else ():
            coordinates[:, k] = self.domain.fold(xp, coordinates[:, k], k)  # type: ignore[union-attr]
        return coordinates


OPEN = Geometry()
