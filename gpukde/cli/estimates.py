"""Where to estimate, and the result's columns there."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpukde.backends import HOST
from gpukde.cli import units
from gpukde.cli.cells import Kind
from gpukde.cli.options import Axis
from gpukde.cli.reading import Column, complete_rows
from gpukde.grid import Grid, default_nodes

# Of writing the table: a node's coordinates and estimates are each held about this many bytes.
BYTES_A_CELL = 32


def matrix(columns: Sequence[Column]) -> np.ndarray:
    """Return the columns side by side. The estimator makes its own copy, in the order that it needs."""
    return np.stack([column.values for column in columns]).T


@dataclass
class QueryPoints:
    """The rows of a file, or with ``on_grid`` the axes of a grid. Either way ``x`` has an entry for each column.

    ``averaged`` is whether a density there is the mean over each node's cell.
    """

    x: list[Column]
    on_grid: bool
    averaged: bool = False

    @property
    def axes(self) -> list[np.ndarray]:
        return [column.values for column in self.x]

    @cached_property
    def known(self) -> np.ndarray:
        return complete_rows(self.x)

    def evaluate(self, at_points: Callable[[np.ndarray], Any], on_axes: Callable[..., Any] | None = None) -> np.ndarray:
        """Return (outputs, places): one call's results, NaN at rows that miss a value."""
        if self.on_grid:
            count = math.prod(map(len, self.axes))
            if on_axes:
                return np.reshape(on_axes(self.axes).values, (count, -1)).T
            nodes = np.stack(np.meshgrid(*self.axes, indexing="ij"), axis=-1).reshape(count, -1)
            return np.reshape(at_points(nodes), (count, -1)).T
        # A point is needed to learn the number of outputs.
        points = matrix(self.x)[self.known] if self.known.any() else np.zeros((1, len(self.x)))
        found = np.reshape(at_points(points), (len(points), -1)).T
        result = np.full((len(found), len(self.known)), np.nan)
        result[:, self.known] = found[:, : self.known.sum()]
        return result


def estimate(
    model: Any, x: Sequence[Column], at: QueryPoints | None, asked: Sequence[Axis] | None
) -> tuple[QueryPoints, np.ndarray]:
    """Return where the model was evaluated, and its (outputs, places) densities, predictions or class numbers."""
    at_points, on_axes = (model.pdf, model.pdf_grid) if hasattr(model, "pdf") else (model.predict, model.predict_grid)
    if at is not None:
        return at, at.evaluate(at_points)
    asked = asked or [default_nodes(len(x))] * len(x)
    nodes = math.prod(axis if isinstance(axis, int) else axis[2] for axis in asked)
    if (needed := BYTES_A_CELL * nodes * (len(x) + 1)) > HOST.free_memory():
        raise ValueError(f"--grid has {nodes:,} nodes, needing {needed / 2**30:,.0f} GiB. Use fewer nodes, or --at.")
    grid = _grid(on_axes, x, asked)
    axes = [Column(c.name, axis, kind) for c, axis, kind in zip(x, grid.axes, shown_kinds(model, x), strict=True)]
    return QueryPoints(axes, True, grid.averaged), grid.values.reshape(nodes, -1).T


def _grid(on_axes: Callable[..., Grid], x: Sequence[Column], asked: Sequence[Axis]) -> Grid:
    """An axis asked for by count is the library's own, and if all are, a density may hold cell means."""
    counts = [axis if isinstance(axis, int) else 2 for axis in asked]
    counted, options = counts == list(asked), {"average": False} if on_axes.__name__ == "pdf_grid" else {}
    if counted and all(column.kind == "number" for column in x):
        return on_axes(counts)
    with warnings.catch_warnings(action="ignore"):
        picked = on_axes(counts) if counted else on_axes(counts, **options)
    axes = [
        _round_times(own, column) if isinstance(axis, int) else np.linspace(*axis)
        for own, column, axis in zip(picked.axes, x, asked, strict=True)
    ]
    return on_axes(axes, average=True) if picked.averaged else on_axes(axes)


def shown_kinds(model: Any, x: Sequence[Column]) -> list[Kind]:
    """Dates that repeat each day are times of day."""
    periods = getattr(model, "periods", None) or [None] * len(x)
    return ["clock" if c.kind == "date" and p == units.DAY else c.kind for c, p in zip(x, periods, strict=True)]


def _round_times(axis: np.ndarray, column: Column) -> np.ndarray:
    """Move nodes to whole seconds, where that is little of a step."""
    return np.round(axis, -6) if column.kind != "number" and axis[1] - axis[0] > 2e7 else axis


def density_columns(
    model: Any, places: QueryPoints, found: np.ndarray, log: bool = False, cdf: bool = False
) -> list[Column]:
    unit = units.volume(shown_kinds(model, places.x))
    columns = [Column("density", unit * found[0])]
    if log:
        with np.errstate(divide="ignore"):
            logs = np.log(found[0]) if places.averaged else places.evaluate(model.score_samples)[0]
        columns.append(Column("log_density", math.log(unit) + logs))
    if cdf:
        columns.append(Column("cdf", places.evaluate(model.cdf)[0]))
    return columns


def regression_columns(
    model: Any,
    places: QueryPoints,
    found: np.ndarray,
    y: Sequence[Column],
    std: bool = False,
    band: float | None = None,
    simultaneous: bool = False,
) -> list[Column]:
    names = [column.name for column in y]
    if getattr(model, "quantile", None) is not None:
        names = [f"{name}_q{level:g}" for name in names for level in model.quantile]
    values = list(found)
    suffixes = [""]
    if std:
        suffixes.append("_std")
        values += list(
            places.evaluate(
                lambda points: model.predict(points, return_std=True)[1],
                lambda axes: model.predict_grid(axes, return_std=True)[1],
            )
        )
    if band is not None:
        suffixes += ["_lower", "_upper"]
        values += list(
            places.evaluate(
                lambda points: np.column_stack(model.confidence_band(points, level=band, simultaneous=simultaneous))
            )
        )
    labels = [name + suffix for suffix in suffixes for name in names]
    return [Column(label, row) for label, row in zip(labels, values, strict=True)]


def class_columns(model: Any, places: QueryPoints, found: np.ndarray, y: Column) -> list[Column]:
    assert y.classes is not None
    shares = places.evaluate(model.predict_proba, model.predict_proba_grid)
    return [
        Column(y.name, found[0].astype(np.float64), classes=y.classes),
        *(Column(f"p_{y.classes[code]}", share) for code, share in zip(model.classes_, shares, strict=True)),
    ]
