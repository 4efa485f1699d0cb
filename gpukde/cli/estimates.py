"""Where to estimate, and the result's columns there."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gpukde.backends import HOST
from gpukde.cli.options import Axis
from gpukde.cli.reading import Column, at_nodes, complete_rows
from gpukde.fitting.axes import grid_axes, scales_of
from gpukde.grid import Grid, default_nodes

# Of writing the table: a node's coordinates and estimates are each held about this many bytes.
BYTES_A_CELL = 32


def matrix(columns: Sequence[Column]) -> np.ndarray:
    """Return the columns side by side. The estimator makes its own copy, in the order that it needs."""
    return np.stack([column.values for column in columns]).T


@dataclass
class QueryPoints:
    """The rows of a file, or with ``on_grid`` the axes of a grid. Either way ``x`` has an entry for each column.

    ``averaged`` is whether a density there is the mean over each node's cell. ``example`` is a training row.
    """

    x: list[Column]
    on_grid: bool
    averaged: bool = False
    example: Any = None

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
            return np.reshape(at_points(matrix(at_nodes(self.x))), (count, -1)).T
        # A point is needed to learn the number of outputs.
        points = matrix(self.x)[self.known] if self.known.any() else self.example
        found = np.reshape(at_points(points), (len(points), -1)).T
        result = np.full((len(found), len(self.known)), np.nan)
        result[:, self.known] = found[:, : self.known.sum()]
        return result


def estimate(
    model: Any, x: Sequence[Column], at: QueryPoints | None, asked: Sequence[Axis] | Grid | None
) -> tuple[QueryPoints, np.ndarray]:
    """Return where the model was evaluated, and its (outputs, places) densities, predictions or class numbers.

    A `Grid` stands for its axes, and for whether it holds cell means.
    """
    at_points, on_axes = (
        (_of_rows(model, "pdf"), model.pdf_grid) if hasattr(model, "pdf") else (model.predict, model.predict_grid)
    )
    if at is not None:
        return at, at.evaluate(at_points)
    if isinstance(asked, Grid):
        grid = on_axes(list(asked.axes), **{"average": True} if asked.averaged else {})
    else:
        grid = on_axes(grid_entries(model, x, asked))
    return _places(model, x, grid.axes, grid.averaged), grid.values.reshape(math.prod(map(len, grid.axes)), -1).T


def quantile_columns(
    model: Any,
    x: Sequence[Column],
    y: Column,
    at: QueryPoints | None,
    asked: Sequence[Axis] | None,
    levels: list[float],
) -> tuple[QueryPoints, list[Column]]:
    """Return where a conditional density's quantiles were taken, and those."""
    at = at or _places(model, x, grid_axes(model.model_, [*grid_entries(model, x, asked), 2]).shown[:-1])
    found = at.evaluate(lambda points: model.ppf(points, levels))
    return at, [Column(f"{y.name}_q{level:g}", row) for level, row in zip(levels, found, strict=True)]


def grid_entries(model: Any, x: Sequence[Column], asked: Sequence[Axis] | None) -> list[Any]:
    """Return the library's ``grid``, having checked that its table fits in memory."""
    scales, usual = scales_of(model.model_).columns, default_nodes(max(sum(not column.is_factor for column in x), 1))
    asked = asked or [None if column.is_factor else usual for column in x]
    sizes = [np.size(scale.levels) if axis is None else axis for axis, scale in zip(asked, scales, strict=False)]  # type: ignore[arg-type]
    nodes = math.prod(size if isinstance(size, int) else size[2] for size in sizes)
    if (needed := BYTES_A_CELL * nodes * (len(x) + 1)) > HOST.free_memory():
        raise ValueError(f"--grid has {nodes:,} nodes, needing {needed / 2**30:,.0f} GiB. Use fewer nodes, or --at.")
    return [np.linspace(*axis) if isinstance(axis, tuple) else axis for axis in asked]


def _places(model: Any, x: Sequence[Column], axes: Sequence[np.ndarray], averaged: bool = False) -> QueryPoints:
    """Dates that repeat each day are times of day."""
    kinds = ["clock" if scale.daily else c.kind for c, scale in zip(x, scales_of(model.model_).columns, strict=False)]
    columns = [
        replace(c, values=axis.astype(np.float64), kind=kind) for c, axis, kind in zip(x, axes, kinds, strict=True)
    ]  # type: ignore[arg-type]
    return QueryPoints(columns, True, averaged)


def _of_rows(model: Any, name: str) -> Callable[[np.ndarray], Any]:
    """Return a density's method for rows, whose last column is y if the density is conditional."""
    method = getattr(model, name)
    return method if hasattr(model, "level") else lambda rows: method(rows[:, :-1], rows[:, -1])


def density_columns(
    model: Any, places: QueryPoints, found: np.ndarray, log: bool = False, cdf: bool = False, intensity: float = 0.0
) -> list[Column]:
    """``intensity`` is the number of events, if the density is to be multiplied by it."""
    name, events = ("intensity", intensity) if intensity else ("density", 1.0)
    columns = [Column(name, found[0] * events)]
    if log:
        with np.errstate(divide="ignore"):
            logs = np.log(found[0]) if places.averaged else places.evaluate(_of_rows(model, "score_samples"))[0]
        columns.append(Column(f"log_{name}", logs + math.log(events)))
    if cdf:
        columns.append(Column("cdf", places.evaluate(_of_rows(model, "cdf"))[0]))
    return columns


def regression_columns(
    model: Any,
    places: QueryPoints,
    found: np.ndarray,
    y: Sequence[Column],
    std: bool = False,
    gradient: bool = False,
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
    columns = [Column(label, row) for label, row in zip(labels, values, strict=True)]
    if gradient:
        slopes = places.evaluate(lambda rows: np.stack(model.gradient(rows, True), 1) if std else model.gradient(rows))
        described = itertools.product(["", "_std"][: 1 + std], names, places.x)
        columns += [
            Column(f"{name}_slope_{along.name}{suffix}", row)
            for (suffix, name, along), row in zip(described, slopes, strict=True)
            if not along.is_factor
        ]
    return columns


def class_columns(model: Any, places: QueryPoints, found: np.ndarray, y: Column) -> list[Column]:
    assert y.classes is not None
    shares = places.evaluate(model.predict_proba, model.predict_proba_grid)
    # A part of the rows may lack some classes.
    every = np.where(np.isnan(shares[:1]), np.nan, np.zeros((len(y.classes), 1)))
    every[model.classes_] = shares
    return [
        Column(y.name, found[0].astype(np.float64), classes=y.classes),
        *(Column(f"p_{name}", share) for name, share in zip(y.classes, every, strict=True)),
    ]
