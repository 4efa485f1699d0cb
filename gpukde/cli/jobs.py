"""One run of ``density``, ``regress`` or ``classify``."""

import re
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from gpukde.cli import estimates, options, units, writing
from gpukde.cli.estimates import QueryPoints, matrix
from gpukde.cli.machine import usable_backend
from gpukde.cli.messages import say
from gpukde.cli.names import listing
from gpukde.cli.reading import Column, Forms, Role, complete_rows, read_columns

MOST_DEFAULT_GRID_COLUMNS = 3
MOST_GRID_COLUMNS = 16
EXTRAS = ("log", "cdf", "std", "band", "simultaneous")
DECIMAL_MARKS = {"point": ".", "comma": ","}
KIND_NAMES = {"number": "numbers", "date": "dates", "clock": "times of day"}


@dataclass(frozen=True)
class Job:
    """``settings`` are the other options that were given: the estimator's parameters, and the ``EXTRAS``."""

    command: str
    settings: dict[str, Any]
    file: Path
    x: Sequence[str]
    y: Sequence[str] = ()
    weights: str | None = None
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


def run(job: Job) -> None:
    _check_options(job)
    estimator = options.estimator_class(job.command, {n: v for n, v in job.settings.items() if n not in ("log", "cdf")})
    usable_backend(job.settings["backend"])
    started = time.perf_counter()
    x, y, weights, forms, left_out = _read_training_rows(job)
    _check_columns(job, x, y)
    parameters = options.parameters(job.settings, x)
    extras = {name: parameters.pop(name) for name in EXTRAS if name in parameters}
    axes = None if job.grid is None else options.grid_axes(job.grid, x)
    at, others = _read_places(job, job.at, x, forms) if job.at else (None, [])
    read = time.perf_counter()

    model = _fitted(estimator(**parameters), x, y, weights)
    places, found = estimates.estimate(model, x, at, axes)
    if job.command == "density":
        columns = estimates.density_columns(model, places, found, **extras)
    elif job.command == "regress":
        columns = estimates.regression_columns(model, places, found, y, **extras)
    else:
        columns = estimates.class_columns(model, places, found, y[0])
    estimated = time.perf_counter()

    with ExitStack() as drafts:
        if job.plot:
            from gpukde.cli.picture import save_picture

            draft = drafts.enter_context(writing.staged(job.plot))
            shown = None if not job.grid else [*map(len, places.axes)] if places.averaged else places.axes
            save_picture(draft, job.command, model, x, y, shown, extras)
        if job.out:
            writing.write_table(
                drafts.enter_context(writing.staged(job.out)), [*places.x, *others], columns, places.on_grid
            )
    if not job.out:
        writing.print_table([*places.x, *others], columns, places.on_grid)
    _summarise(job, model, x, y, left_out, places, np.diff([started, read, estimated, time.perf_counter()]))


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


def _check_columns(job: Job, x: Sequence[Column], y: Sequence[Column]) -> None:
    if job.command == "classify" and len(y) > 1:
        raise ValueError(f"classify takes one -y column, not {len(y)}.")
    if not job.at and len(x) > (MOST_GRID_COLUMNS if job.grid else MOST_DEFAULT_GRID_COLUMNS):
        raise ValueError(f"A grid over {len(x)} x columns is too coarse to use. Name the points with --at FILE.")
    if job.plot and (len(x) > 2 or (len(x) == 2 and (len(y) > 1 or "," in job.settings.get("quantile", "")))):
        raise ValueError("--plot draws curves over one x column, or one surface over two.")
    in_one_unit = "n_neighbors" in job.settings or job.settings.get("bandwidth", "").startswith("nearest:")
    if (in_one_unit or job.settings.get("bandwidth_form") == "scalar") and len({c.kind == "number" for c in x}) > 1:
        raise ValueError("Times and numbers share no unit of distance. Use a bandwidth for each column.")


def _read_training_rows(job: Job) -> tuple[list[Column], list[Column], Column | None, Forms, str]:
    """Return x, y and the weights of the complete rows, how cells were written, and a word on the other rows."""
    response: Role = "label" if job.command == "classify" else "y"
    names: list[tuple[str, Role]] = [(name, "x") for name in job.x]
    names += [(name, response) for name in job.y]
    if job.weights is not None:
        names.append((job.weights, "weights"))
    columns, _, forms, gaps = read_columns(job.file, names, job.forms)
    complete = complete_rows(columns)
    if not len(complete):
        raise ValueError(f"{job.file} has no rows below its header.")
    if not complete.any():
        empty = [f"Column {column.name!r} is empty." for column in columns if np.isnan(column.values).all()]
        raise ValueError(" ".join([f"{job.file} has no row with a value in every used column.", *empty[:1]]))
    if left_out := len(complete) - int(np.count_nonzero(complete)):
        columns = [column.take(complete) for column in columns]
    x, y, weights = ([column for column in columns if column.role == role] for role in ("x", response, "weights"))
    if len(weights) > 1:
        raise ValueError(f"--weights takes one column, not {len(weights)}.")
    note = f", {left_out:,} left out for a missing value ({gaps})" if left_out else ""
    return x, y, weights[0] if weights else None, forms, note


def _read_places(job: Job, path: Path, x: Sequence[Column], forms: Forms) -> tuple[QueryPoints, list[Column]]:
    columns, others, *_ = read_columns(path, [(column.name, "x") for column in x], forms, whole=True)
    for found, fitted in zip(columns, x, strict=True):
        if found.kind != fitted.kind and not np.isnan(found.values).all():
            raise ValueError(
                f"Column {found.name!r} holds {KIND_NAMES[fitted.kind]} in {job.file} "
                f"but {KIND_NAMES[found.kind]} in {path}."
            )
    columns = [replace(found, kind=fitted.kind) for found, fitted in zip(columns, x, strict=True)]
    return QueryPoints(columns, on_grid=False), others


def _fitted(model: Any, x: Sequence[Column], y: Sequence[Column], weights: Column | None) -> Any:
    target = None if not y else matrix(y) if len(y) > 1 else y[0].values
    if y and y[0].classes is not None:
        target = y[0].values.astype(np.int64)
    try:
        return model.fit(matrix(x), target, sample_weight=None if weights is None else weights.values)
    except ValueError as mistake:
        # The library was given a bare array, so it knows the columns by number.
        named = re.sub(r"(?<=\bcolumn )\d+", lambda number: repr(x[int(number[0])].name), str(mistake))
        if any(f"column {column.name!r}" in named for column in x if column.kind != "number"):
            named += " Times are in microseconds here."
        raise ValueError(named.replace("sample_weight", "--weights")) from None


def _summarise(
    job: Job,
    model: Any,
    x: Sequence[Column],
    y: Sequence[Column],
    left_out: str,
    places: QueryPoints,
    seconds: np.ndarray,
) -> None:
    lines = {"rows": f"{len(x[0].values):,} used{left_out}"}
    if places.on_grid:
        lines["grid"] = " x ".join(f"{len(axis):,}" for axis in places.axes) + ", cell means" * places.averaged
    else:
        unknown = int(np.count_nonzero(~places.known))
        lines["at"] = f"{len(places.known):,} rows" + (
            f", {unknown:,} left empty for a missing value" if unknown else ""
        )
    if y and y[0].classes is not None:
        lines["classes"] = listing([y[0].classes[code] for code in model.classes_])
    lines["backend"] = model.backend_
    option, text = options.chosen_text(model, x)
    selection = getattr(model, "selection_", None)
    lines[option] = text + (f" (chosen by {selection.method})" if selection else "")
    if job.command == "density" and (per := units.per_text(estimates.shown_kinds(model, x))):
        lines["density"] = per
    lines["time"] = "{:.2f} s (read {:.2f}, estimate {:.2f}, write {:.2f})".format(seconds.sum(), *seconds)
    for name, line in lines.items():
        say(f"{name + ':':<13}{line}")
