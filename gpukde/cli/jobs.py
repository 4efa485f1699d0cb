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

from gpukde.cli import estimates, options, writing
from gpukde.cli.data import Data, read_like, read_training_rows
from gpukde.cli.estimates import QueryPoints, matrix
from gpukde.cli.machine import usable_backend
from gpukde.cli.messages import say
from gpukde.cli.names import listing
from gpukde.cli.reading import Column, Forms, Role, complete_rows
from gpukde.fitting.axes import scales_of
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
    weights: str | None = None
    groups: str | None = None
    by: str | None = None
    scale: Sequence[str] = ()
    at: Path | None = None
    grid: str | None = None
    out: Path | None = None
    plot: Path | None = None
    decimal: str | None = None
    date_format: str | None = None
    exact_labels: bool = False

    @classmethod
    def of(cls, command: str, arguments: dict[str, Any]) -> Self:
        given = {name: value for name, value in arguments.items() if value is not None and value is not False}
        own = {field.name: given.pop(field.name) for field in fields(cls) if field.name in given}
        return cls(command, given, **own)

    @property
    def forms(self) -> Forms:
        return Forms(DECIMAL_MARKS.get(self.decimal or ""), self.date_format, self.exact_labels)

    @property
    def roles(self) -> list[tuple[str, Role]]:
        response: Role = "label" if self.command == "classify" else "y"
        roles: list[tuple[Any, Role]] = [(name, "x") for name in self.x]
        roles += [(name, response) for name in self.y]
        roles += [(self.weights, "weights"), (self.groups, "groups"), (self.by, "by")]
        return [(name, role) for name, role in roles if name is not None]


class Result(NamedTuple):
    """One fit, and its estimates. ``rows`` are those of ``--at`` that it answers."""

    model: Any
    places: QueryPoints
    columns: list[Column]
    rows: Any


def run(job: Job) -> None:
    _check_options(job)
    estimator = options.estimator_class(job.command, job.settings)
    usable_backend(job.settings["backend"])
    started = time.perf_counter()
    data = read_training_rows(job.file, job.roles, job.forms, options.asked_scales(job.scale))
    x, y, by = data.of("x"), data.of("y", "label"), data.one("by")
    last = y if job.command == "conditional" else []
    placed = x if "quantile" in job.settings else [*x, *last]
    _check_columns(job, placed, x, y, by)
    parameters = options.parameters(job.settings, x, last)
    extras = {name: parameters.pop(name) for name in (*options.EXTRAS, *["quantile"] * len(last)) if name in parameters}
    axes = None if job.grid is None else options.grid_axes(job.grid, placed)
    at, others = read_like(job.at, [*placed, *data.of("by")], data.forms, job.file) if job.at else (None, [])
    read = time.perf_counter()

    results = {}
    for number, part in data.parts():
        label = "" if by is None or number is None else by.classes[number]  # type: ignore[index]
        rows = slice(None) if at is None or by is None else np.flatnonzero(at[-1].values == number)
        own = [
            column
            for column in part.columns
            if any(column.name == c.name for c in placed) and column.role in ("x", "y")
        ]
        example = matrix([column.take(slice(1)) for column in own])
        points = None if at is None else QueryPoints([c.take(rows) for c in at[: len(placed)]], False, example=example)
        with _in_users_words(x, f"for {by.name} {label!r}: " if by else ""):
            model = _fitted(estimator(**parameters), part)
            results[label] = Result(model, *_estimated(job.command, model, placed, y, points, axes, extras), rows)
    inputs, columns, on_grid = _joined(list(results.values()), by, at)
    estimated = time.perf_counter()

    with ExitStack() as drafts:
        if job.plot:
            from gpukde.cli.picture import save_picture

            shown = axes and [_drawn_axis(axis, c) for axis, c in zip(axes, placed, strict=True)] + [None] * (
                len(x + last) - len(placed)
            )
            models = {label: result.model for label, result in results.items()}
            save_picture(drafts.enter_context(writing.staged(job.plot)), job.command, models, x, y, shown, extras)
        if job.out:
            writing.write_table(drafts.enter_context(writing.staged(job.out)), [*inputs, *others], columns, on_grid)
    if not job.out:
        writing.print_table([*inputs, *others], columns, on_grid)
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
    inputs = [job.file, *([job.at] if job.at else [])]
    if job.out:
        writing.check_target("--out", job.out, list(writing.TABLE_FORMATS), inputs)
    if job.plot:
        writing.check_target("--plot", job.plot, writing.PICTURE_FORMATS, inputs)


def _check_columns(job: Job, placed: list[Column], x: list[Column], y: list[Column], by: Column | None) -> None:
    if job.command in ("classify", "conditional") and len(y) > 1:
        raise ValueError(f"{job.command} takes one -y column, not {len(y)}.")
    if job.command == "regress" and (scaled := [column.name for column in y if column.scale != "linear"]):
        raise ValueError(f"--scale names {scaled[0]!r}, which is not one of the x columns.")
    if not job.at and (count := sum(not c.is_factor for c in placed)) > (
        MOST_GRID_COLUMNS if job.grid else MOST_DEFAULT_GRID_COLUMNS
    ):
        raise ValueError(f"A grid over {count} x columns is too coarse to use. Name the points with --at FILE.")
    if job.plot:
        from gpukde.cli.picture import check_picture

        outputs = len(y) * (1 + job.settings.get("quantile", "").count(",")) if job.command == "regress" else 1 + len(y)
        check_picture(job.command, x, outputs, len(by.classes or ()) if by else 1)


@contextmanager
def _in_users_words(x: Sequence[Column], start: str) -> Iterator[None]:
    """The library is given a bare array, so it may know the columns by number."""
    try:
        yield
    except ValueError as mistake:
        named = re.sub(r"(?<=\bcolumn )\d+", lambda number: repr(x[int(number[0])].name), str(mistake))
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
    results: list[Result], by: Column | None, at: list[Column] | None
) -> tuple[list[Column], list[Column], bool]:
    """Return the table's input columns, its estimates, and whether the first are a grid's axes."""
    first = results[0]
    if by is None:
        return first.places.x, first.columns, first.places.on_grid
    if at is not None:
        found = np.full((len(first.columns), len(at[0].values)), np.nan)
        for result in results:
            found[:, result.rows] = [column.values for column in result.columns]
        return [at[-1], *at[:-1]], [replace(c, values=row) for c, row in zip(first.columns, found, strict=True)], False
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
    if at is None:
        averaged = any(result.places.averaged for result in results.values())
        lines.append(("grid", " x ".join(f"{len(axis):,}" for axis in places.axes) + ", cell means" * averaged))
    else:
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
    if job.command == "density" and (times := [scale for scale in scales_of(model.model_).columns if scale.time]):
        lines.append(("density", " ".join(f"per {scale.unit_name}" for scale in times)))
    lines.append(("time", "{:.2f} s (read {:.2f}, estimate {:.2f}, write {:.2f})".format(seconds.sum(), *seconds)))
    for name, line in lines:
        say(f"{name + ':':<13}{line}")
