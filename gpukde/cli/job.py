"""What a command was asked to do, and the refusal of options that do not go together."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, Self

from gpukde.cli import maps, options, writing
from gpukde.cli.reading import Column, Forms, Role
from gpukde.raster import read_crs

MOST_DEFAULT_GRID_COLUMNS = 3
MOST_GRID_COLUMNS = 16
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


def check_options(job: Job) -> None:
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


def check_columns(job: Job, placed: list[Column], x: list[Column], y: list[Column], by: Column | None) -> None:
    if job.command in ("classify", "conditional") and len(y) > 1:
        raise ValueError(f"{job.command} takes one -y column, not {len(y)}.")
    if job.command == "regress" and (scaled := [column.name for column in y if column.scale != "linear"]):
        raise ValueError(f"--scale names {scaled[0]!r}, which is not one of the x columns.")
    if job.writes(maps.RASTER_FORMATS + maps.OUTLINE_FORMATS):
        maps.check_columns(placed, is_raster=not job.region)
    if not (job.at or job.loo or job.region) and (count := sum(not c.is_factor for c in placed)) > (
        MOST_GRID_COLUMNS if job.grid else MOST_DEFAULT_GRID_COLUMNS
    ):
        raise ValueError(f"A grid over {count} x columns is too coarse to use. Name the points with --at FILE.")
    if job.plot:
        from gpukde.cli.picture import check_picture

        outputs = len(y) * (1 + job.settings.get("quantile", "").count(",")) if job.command == "regress" else 1 + len(y)
        check_picture(job.command, x, outputs, len(by.classes or ()) if by else 1)
