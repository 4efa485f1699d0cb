"""The smallest region that holds a share of a density's mass."""

import functools
import math
from typing import Any

import numpy as np

from gpukde.bandwidth import Window, whitening
from gpukde.fitting import evaluate
from gpukde.fitting.axes import scales_of
from gpukde.fitting.job import Job
from gpukde.fitting.model import Model
from gpukde.geometry.sphere import DEGREE, in_degrees, placed
from gpukde.rows import Sample
from gpukde.statistics.outlines import Tiling
from gpukde.sums import Queries

# Nodes to a bandwidth, in one column and in two.
FINENESS = {1: 16, 2: 4}
CELLS_A_BANDWIDTH = 8
# A region that is so many nodes large takes a coarser grid.
MOST_INNER_NODES = 2**22
# The outline of a large region on the sphere has a point at least this often, in degrees.
LONGEST_STEP = 1.0


class Region:
    """The places where a density is at least ``level``, which hold its ``mass``. `KernelDensity.region` makes it.

    ``size`` is their length, area or volume in the data's units: on a sphere, in those of its radius.
    """

    def __init__(self, model: Model, window: Window, logs: Job, mass: float, draws: Queries, at_draws: Any) -> None:
        """``logs`` gives log densities, and ``at_draws`` holds those of evenly spread draws."""
        self._model, self._window, self._logs, self.mass = model, window, logs, mass
        xp, count = model.xp, len(at_draws)
        self._log_level = float(xp.sort(at_draws)[min(int((1 - mass) * count), count - 1)]) - 1e-12
        self._draws = draws.take(inside := xp.flatnonzero(at_draws >= self._log_level))
        self._volumes = xp.exp(-at_draws[inside]) / count
        self.level, self.size = math.exp(self._log_level), float(self._volumes.sum())

    def __repr__(self) -> str:
        return f"Region(mass={self.mass:g}, level={self.level:.4g}, size={self.size:.4g})"

    def contains(self, X: Any) -> Any:
        """Return whether each row of X lies in the region."""
        logs, level = self._logs, self._log_level
        with self._model.backend.selected():
            return evaluate.at_rows(self._model, logs._replace(finish=lambda *asked: logs.finish(*asked) >= level), X)

    @functools.cached_property
    def intervals(self) -> np.ndarray:
        """The (k, 2) ends of a region in one column, in order. A period's ends cut it."""
        [scale] = self._scales("intervals", 1)
        with self._model.backend.selected():
            return scale.shown(scale.backward(np, self._tiling().intervals(self._heights, self._seeds())))

    @functools.cached_property
    def __geo_interface__(self) -> dict[str, Any]:
        """A region in two columns as a GeoJSON MultiPolygon. On a sphere it is cut at the date line."""
        scales = self._scales("__geo_interface__", 2)
        with self._model.backend.selected():
            polygons = self._tiling().polygons(self._heights, self._seeds())

        def listed(ring: np.ndarray) -> list[list[float]]:
            return np.transpose([s.backward(np, x) / s.unit for s, x in zip(scales, ring.T, strict=True)]).tolist()

        return {"type": "MultiPolygon", "coordinates": [list(map(listed, rings)) for rings in polygons]}

    def _scales(self, name: str, d: int) -> Any:
        scales = scales_of(self._model)
        if len(scales.columns) != d or scales.keyed:
            raise AttributeError(f"Only a region in {['one numeric column', 'two numeric columns'][d - 1]} has {name}.")
        return scales.columns

    def _tiling(self) -> Tiling:
        plan, window, d = self._model.plan, self._window, self._model.columns.size
        rows, xp, domain = self._rows, plan.xp, plan.geometry.domain
        steps = (1 / np.linalg.norm(whitening(window.bandwidth), axis=1))[-d:] / (
            FINENESS[d] * (1 if window.is_normal else 3)
        )
        # Narrow windows lie where the density is high, and those well inside the region do not shape its outline.
        if rows.widths is not None:
            steps *= float(xp.where(self._at_rows < math.log(4), rows.widths, rows.widths.max()).min())
        volume = float((self._volumes * xp.exp(xp.zeros(1) + scales_of(self._model).log_slopes(xp, self._draws))).sum())
        steps *= max(volume / steps.prod() / MOST_INNER_NODES, 1) ** (1 / d)
        if window.sphere:
            ends = np.array([180.0, 90.0])
            return Tiling.of(np.minimum(steps / (window.sphere * DEGREE), LONGEST_STEP), -ends, ends, ends)
        low, high = (domain.low, domain.high) if domain else (np.full(d, -np.inf), np.full(d, np.inf))
        return Tiling.of(steps, low, high, np.median(plan.rows.sketch.probe, axis=0))

    @functools.cached_property
    def _rows(self) -> Sample:
        """One row of each small cell. Islands are sought about them."""
        xp, rows = self._model.xp, self._model.plan.sample
        units = rows.coordinates @ xp.asarray(whitening(self._window.bandwidth) * CELLS_A_BANDWIDTH)
        cells = xp.floor(units if rows.widths is None else units / rows.widths[:, None])
        places = cells @ xp.asarray(np.sqrt(np.arange(cells.shape[1]) + np.pi))
        return rows.take(xp.unique(places if rows.widths is None else places + rows.widths, return_index=True)[1])

    @functools.cached_property
    def _at_rows(self) -> Any:
        return self._logs.run(self._model, Queries(self._rows.coordinates)) - self._log_level

    def _seeds(self) -> np.ndarray:
        xp, rows = self._model.xp, self._rows
        seeds = xp.concatenate([self._draws.coordinates, rows.coordinates[self._at_rows > -0.5]])
        return self._model.backend.to_host(in_degrees(xp, seeds) if self._window.sphere else seeds)

    def _heights(self, places: np.ndarray) -> np.ndarray:
        model, radius = self._model, self._window.sphere
        coordinates = model.backend.asarray(places)
        # Far below the level, only the sign counts.
        floor = self._log_level + self._window.log_volume + math.log(model.plan.rows.total_weight) - 10
        floor -= float((model.xp.zeros(1) + scales_of(model).log_slopes(model.xp, Queries(coordinates))).max())
        queries = Queries(placed(model.xp, radius, coordinates) if radius else coordinates, log_floor=floor)
        return model.backend.to_host(self._logs.run(model, queries)) - self._log_level
