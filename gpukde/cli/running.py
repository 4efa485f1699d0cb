"""One run of ``density``, ``regress``, ``classify`` or ``conditional``."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from gpukde.cli import estimates, maps, options, writing
from gpukde.cli.data import Data, read_like, read_training_rows
from gpukde.cli.estimates import QueryPoints, matrix
from gpukde.cli.job import Job, Result, check_columns, check_options
from gpukde.cli.machine import usable_backend
from gpukde.cli.reading import Column, at_nodes
from gpukde.cli.summary import summarise
from gpukde.times import as_times


def run(job: Job) -> None:
    check_options(job)
    estimator = options.estimator_class(job.command, job.settings)
    usable_backend(job.settings["backend"])
    started = time.perf_counter()
    data = read_training_rows(job.file, job.roles, job.forms, options.asked_scales(job.scale), job.loo)
    x, y, by = data.of("x"), data.of("y", "label"), data.one("by")
    last = y if job.command == "conditional" else []
    placed = x if "quantile" in job.settings else [*x, *last]
    check_columns(job, placed, x, y, by)
    parameters = options.parameters(job.settings, x, last)
    extras = {name: parameters.pop(name) for name in (*options.EXTRAS, *["quantile"] * len(last)) if name in parameters}
    along = options.along_axes(placed, parameters.get("periods", []))
    axes = None if job.grid is None else options.grid_axes(job.grid, along)
    at, others = read_like(job.at, [*placed, *data.of("by")], data.forms, job.file) if job.at else (None, [])
    masses = options.masses(job.region) if job.region else []
    read = time.perf_counter()

    parts = {"" if by is None else by.classes[number]: (number, part) for number, part in data.parts()}  # type: ignore[index]
    models, regions, results = {}, {}, {}
    for label, (_, part) in parts.items():
        with _in_users_words(x, by, label):
            models[label] = _fitted(estimator(**parameters), part)
            regions[label] = [models[label].region(mass) for mass in masses]
    nodes = maps.common_grid([*models.values()], x, by, axes) if by and job.writes(maps.RASTER_FORMATS) else axes
    for label, (number, part) in parts.items():
        model, rows, points = models[label], part.rows, None
        if at is not None:
            rows = np.arange(len(at[0].values)) if by is None else np.flatnonzero(at[-1].values == number)
            example = matrix([c.take(slice(1)) for c in part.of("x", "y")[: len(placed)]])
            points = QueryPoints([c.take(rows) for c in at[: len(placed)]], False, example=example)
        if "intensity" in extras:
            extras["intensity"] = weights.values.sum() if (weights := part.one("weights")) else len(part.rows)
        with _in_users_words(x, by, label):
            if job.loo:
                found = [Column("loo_log_density", model.loo_score_samples())]
            elif masses and at is None:
                found = []
            else:
                points, found = _estimated(job.command, model, placed, y, points, nodes, extras)
                found += maps.membership(regions[label], points)
        results[label] = Result(model, points, found, rows)
    estimated = time.perf_counter()

    with ExitStack() as drafts:
        if job.plot:
            from gpukde.cli.picture import save_picture

            shown = axes and [_drawn_axis(axis, c) for axis, c in zip(axes, along, strict=True)] + [None] * (
                len(x + last) - len(placed)
            )
            marked = extras | ({"masses": masses} if masses else {}) | {"is_map": bool(job.crs)}
            save_picture(drafts.enter_context(writing.staged(job.plot)), job.command, models, x, y, shown, marked)
        out, sphere = job.out and drafts.enter_context(writing.staged(job.out)), options.on_sphere(job.settings)
        if out and job.writes(maps.RASTER_FORMATS):
            assert points
            maps.save_raster(out, points, {label: r.columns for label, r in results.items()}, job.crs, sphere)
        elif out and job.writes(maps.OUTLINE_FORMATS):
            maps.save_outlines(out, regions, by, job.crs, sphere)
        else:
            if masses and at is None:
                table: tuple[list[Column], list[Column], bool] = [], maps.region_table(regions, x, by), False
            else:
                listed = data.table or (at and [*at[len(placed) :], *at[: len(placed)], *others])
                table = _joined(list(results.values()), by, listed)
            if out:
                writing.write_table(out, *table)
    if not job.out:
        writing.print_table(*table)
    summarise(job, data, results, at, np.diff([started, read, estimated, time.perf_counter()]))


@contextmanager
def _in_users_words(x: Sequence[Column], by: Column | None, label: str) -> Iterator[None]:
    """The library is given a bare array, so it may know the columns by number."""
    try:
        yield
    except ValueError as mistake:
        named = re.sub(r"(?<=\bcolumn )\d+", lambda number: repr(x[int(number[0])].name), str(mistake))
        start = f"for {by.name} {label!r}: " if by else ""
        raise ValueError(start + named.replace("sample_weight", "--weights")) from None


def _fitted(model: Any, data: Data) -> Any:
    y, weights, groups = data.of("y", "label"), data.one("weights"), data.one("groups")
    target = None if not y else matrix(y) if len(y) > 1 else y[0].values
    if y and y[0].classes is not None:
        target = y[0].values.astype(np.int64)
    if groups and groups.classes and groups.values.min() == groups.values.max():
        only = groups.classes[int(groups.values[0])]
        raise ValueError(f"--groups: column {groups.name!r} has the one label {only!r}, and at least 2 are needed.")
    return model.fit(matrix(data.of("x")), target, weights and weights.values, groups and groups.values)


def _estimated(
    command: str,
    model: Any,
    x: list[Column],
    y: list[Column],
    at: QueryPoints | None,
    axes: Any,
    extras: dict[str, Any],
) -> tuple[QueryPoints, list[Column]]:
    if "quantile" in extras:
        return estimates.quantile_columns(model, x, y[0], at, axes, extras["quantile"])
    places, found = estimates.estimate(model, x, at, axes)
    if command == "regress":
        return places, estimates.regression_columns(model, places, found, y, **extras)
    if command == "classify":
        return places, estimates.class_columns(model, places, found, y[0])
    return places, estimates.density_columns(model, places, found, **extras)


def _joined(
    results: list[Result], by: Column | None, listed: list[Column] | None
) -> tuple[list[Column], list[Column], bool]:
    """Return the table's input columns, its estimates, and whether the first are a grid's axes.

    ``listed`` are the input columns, if the estimates stand at rows.
    """
    first = results[0]
    if listed is not None:
        found = np.full((len(first.columns), len(listed[0].values)), np.nan)
        for result in results:
            found[:, result.rows] = [column.values for column in result.columns]
        return listed, [replace(c, values=row) for c, row in zip(first.columns, found, strict=True)], False
    if by is None:
        return first.places.x, first.columns, True
    tables = [
        [
            replace(by, values=np.full(len(result.columns[0].values), float(k))),
            *at_nodes(result.places.x),
            *result.columns,
        ]
        for k, result in enumerate(results)
    ]
    joined = [replace(same[0], values=np.concatenate([c.values for c in same])) for same in zip(*tables, strict=True)]
    return joined[: -len(first.columns)], joined[-len(first.columns) :], False


def _drawn_axis(axis: options.Axis, column: Column) -> Any:
    if not isinstance(axis, tuple):
        return axis
    return np.linspace(*axis) if column.kind == "number" else as_times(np.linspace(*axis), column.kind)
