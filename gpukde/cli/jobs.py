"""One run of ``density``, ``regress``, ``classify`` or ``conditional``."""

import itertools
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from gpukde.cli import estimates, maps, options, writing
from gpukde.cli.data import Data, read_like, read_training_rows
from gpukde.cli.estimates import QueryPoints, matrix
from gpukde.cli.machine import usable_backend
from gpukde.cli.messages import say
from gpukde.cli.names import listing
from gpukde.cli.reading import Column, Forms, Role, complete_rows
from gpukde.fitting.axes import scales_of
from gpukde.raster import read_crs
from gpukde.times import as_times

MOST_DEFAULT_GRID_COLUMNS = 3
MOST_GRID_COLUMNS = 16
MOST_LISTED = 20
DECIMAL_MARKS = {"point": ".", "comma": ","}


@dataclass(frozen=True)
class Job:
    """``settings`` are the other options that were given: the estimator's parameters, and `options.EXTRAS`."""

    command: str
    settings: dict[str, Any]
    file: Path
    x: Sequence[str]
    y: Sequence[str] = ()
    weights: Sequence[str] = ()
    groups: Sequence[str] = ()
    by: Sequence[str] = ()
    scale: Sequence[str] = ()
    at: Path | None = None
    grid: str | None = None
    out: Path | None = None
    plot: Path | None = None
    loo: bool = False
    region: str | None = None
    crs: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    exact_labels: bool = False

    @classmethod
    def of(cls, command: str, arguments: dict[str, Any]) -> Self:
        given = {name: value for name, value in arguments.items() if value is not None and value is not False}
        own = {field.name: given.pop(field.name) for field in fields(cls) if field.name in given}
        if "alpha" in given:
            given["adaptive"] = given.pop("alpha")
        return cls(command, given, **own)

    def writes(self, formats: tuple[str, ...]) -> bool:
        return self.out is not None and self.out.name.lower().endswith(formats)

    @property
    def forms(self) -> Forms:
        return Forms(DECIMAL_MARKS.get(self.decimal or ""), self.date_format, self.exact_labels)

    @property
    def roles(self) -> list[tuple[str, Role]]:
        response: Role = "label" if self.command == "classify" else "y"
        named: dict[Role, Sequence[str]] = {"x": self.x, response: self.y}
        named |= {"weights": self.weights, "groups": self.groups, "by": self.by}
        return [(name, role) for role, names in named.items() for name in names]


class Result(NamedTuple):
    """One fit, and its estimates. ``rows`` are those of ``--at`` that it answers, or the input's under ``--loo``."""

    model: Any
    places: Any
    columns: list[Column]
    rows: Any


def run(job: Job) -> None:
    _check_options(job)
    estimator = options.estimator_class(job.command, job.settings)
    usable_backend(job.settings["backend"])
    started = time.perf_counter()
    data = read_training_rows(job.file, job.roles, job.forms, options.asked_scales(job.scale), job.loo)
    x, y, by = data.of("x"), data.of("y", "label"), data.one("by")
    last = y if job.command == "conditional" else []
    placed = x if "quantile" in job.settings else [*x, *last]
    _check_columns(job, placed, x, y, by)
    parameters = options.parameters(job.settings, x, last)
    extras = {name: parameters.pop(name) for name in (*options.EXTRAS, *["quantile"] * len(last)) if name in parameters}
    axes = None if job.grid is None else options.grid_axes(job.grid, placed)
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

            shown = axes and [_drawn_axis(axis, c) for axis, c in zip(axes, placed, strict=True)] + [None] * (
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
    _summarise(job, data, results, at, np.diff([started, read, estimated, time.perf_counter()]))


def _check_options(job: Job) -> None:
    if job.at and job.grid:
        raise ValueError("--at and --grid both say where to estimate. Leave one of them out.")
    if job.decimal is not None and job.decimal not in DECIMAL_MARKS:
        raise ValueError(f"--decimal must be point or comma, got {job.decimal!r}.")
    if "simultaneous" in job.settings and "band" not in job.settings:
        raise ValueError("--simultaneous describes a band. Add --band 0.95.")
    if not 0 < job.settings.get("band", 0.5) < 1:
        raise ValueError(f"--band must lie between 0 and 1, such as 0.95, got {job.settings['band']:g}.")
    if not job.at and job.settings.get("metric", "").lower().partition(":")[0] in options.SEMI_METRICS:
        raise ValueError("Curves have no grid. Name the curves to estimate at with --at FILE.")
    if job.loo and (other := [name for name in ("at", "grid", "region") if getattr(job, name)]):
        raise ValueError(f"--loo scores the input's own rows, so --{other[0]} has no meaning. Leave one of them out.")
    if (job.loo or (job.region and not job.at)) and (unused := job.settings.keys() & options.EXTRAS):
        raise ValueError(f"--{min(unused)} has no meaning with --{'loo' if job.loo else 'region'}. Leave one out.")
    if job.writes(maps.RASTER_FORMATS) and (job.at or job.loo or job.region):
        raise ValueError("A raster holds a grid, so it does not go with --at, --loo or --region.")
    if job.writes(maps.OUTLINE_FORMATS) and (job.at or not job.region):
        raise ValueError("A .geojson file holds outlines. Pass --region 0.5,0.95, without --at.")
    if job.crs and not job.writes(maps.RASTER_FORMATS + maps.OUTLINE_FORMATS):
        raise ValueError("--crs describes a map. Add --out with a .tif or .geojson file.")
    if job.crs or job.writes(maps.RASTER_FORMATS):
        read_crs(job.crs, options.on_sphere(job.settings))
    inputs = [job.file, *([job.at] if job.at else [])]
    if job.out:
        writing.check_target(
            "--out", job.out, [*writing.TABLE_FORMATS, *maps.RASTER_FORMATS, *maps.OUTLINE_FORMATS], inputs
        )
    if job.plot:
        writing.check_target("--plot", job.plot, writing.PICTURE_FORMATS, inputs)


def _check_columns(job: Job, placed: list[Column], x: list[Column], y: list[Column], by: Column | None) -> None:
    if job.command in ("classify", "conditional") and len(y) > 1:
        raise ValueError(f"{job.command} takes one -y column, not {len(y)}.")
    if job.command == "regress" and (scaled := [column.name for column in y if column.scale != "linear"]):
        raise ValueError(f"--scale names {scaled[0]!r}, which is not one of the x columns.")
    if job.writes(maps.RASTER_FORMATS + maps.OUTLINE_FORMATS):
        maps.check_columns(placed, "An outline" if job.region else "A raster")
    if not (job.at or job.loo or job.region) and (count := sum(not c.is_factor for c in placed)) > (
        MOST_GRID_COLUMNS if job.grid else MOST_DEFAULT_GRID_COLUMNS
    ):
        raise ValueError(f"A grid over {count} x columns is too coarse to use. Name the points with --at FILE.")
    if job.plot:
        from gpukde.cli.picture import check_picture

        outputs = len(y) * (1 + job.settings.get("quantile", "").count(",")) if job.command == "regress" else 1 + len(y)
        check_picture(job.command, x, outputs, len(by.classes or ()) if by else 1)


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
        [replace(by, values=np.full(len(result.columns[0].values), float(k))), *result.places.listed(), *result.columns]
        for k, result in enumerate(results)
    ]
    joined = [replace(same[0], values=np.concatenate([c.values for c in same])) for same in zip(*tables, strict=True)]
    return joined[: -len(first.columns)], joined[-len(first.columns) :], False


def _drawn_axis(axis: options.Axis, column: Column) -> Any:
    if not isinstance(axis, tuple):
        return axis
    return np.linspace(*axis) if column.kind == "number" else as_times(np.linspace(*axis), column.kind)


def _summarise(job: Job, data: Data, results: dict[str, Result], at: list[Column] | None, seconds: np.ndarray) -> None:
    [(model, places, *_), *_], label, by = results.values(), data.one("label"), data.one("by")
    lines = [("rows", f"{len(data.columns[0].values):,} used{data.left_out}")]
    if at is None and places:
        averaged = any(result.places and result.places.averaged for result in results.values())
        lines.append(("grid", " x ".join(f"{len(axis):,}" for axis in places.axes) + ", cell means" * averaged))
    elif at is not None:
        unknown = int(np.count_nonzero(~complete_rows(at)))
        lines.append(
            ("at", f"{len(at[0].values):,} rows" + f", {unknown:,} left empty for a missing value" * (unknown > 0))
        )
    lines += [("factor", f"{c.name}: {listing(c.classes)}") for c in data.of("x") if c.classes]
    lines += [(c.role, f"{len(c.classes):,} in {c.name}") for c in data.of("groups", "by") if c.classes]
    if label and label.classes:
        lines.append(("classes", listing(label.classes if by else [label.classes[code] for code in model.classes_])))
    lines.append(("backend", model.backend_))
    for name, result in itertools.islice(results.items(), MOST_LISTED):
        (option, text), selection = options.chosen_text(result.model), getattr(result.model, "selection_", None)
        lines.append(
            (option, text + (f" (chosen by {selection.method})" if selection else "") + f" for {name}" * bool(by))
        )
        if hasattr(result.model, "alpha_"):
            lines.append(("alpha", f"{result.model.alpha_:.9g}" + f" for {name}" * bool(by)))
    if job.command == "density":
        scales = scales_of(model.model_)
        per = ["km²"] * bool(scales.sphere) + [scale.unit_name for scale in scales.columns if scale.time]
        lines += [("density", " ".join(f"per {unit}" for unit in per))] * bool(per)
    lines.append(("time", "{:.2f} s (read {:.2f}, estimate {:.2f}, write {:.2f})".format(seconds.sum(), *seconds)))
    for name, line in lines:
        say(f"{name + ':':<13}{line}")
