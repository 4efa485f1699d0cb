"""Results for a GIS: rasters, and regions with their outlines."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpukde.bandwidth import column_widths
from gpukde.cli.estimates import QueryPoints, grid_entries, matrix
from gpukde.cli.options import Axis
from gpukde.cli.reading import Column
from gpukde.density import KernelDensity
from gpukde.grid import Grid
from gpukde.raster import read_crs, write_raster
from gpukde.region import Region

RASTER_FORMATS = (".tif", ".tiff")
OUTLINE_FORMATS = (".geojson",)


def check_columns(x: Sequence[Column], is_raster: bool) -> None:
    what = "A raster" if is_raster else "An outline"
    if len(x) != 2 or any(c.is_factor or c.kind != "number" for c in x):
        raise ValueError(f"{what} needs two x columns of numbers: east, then north.")
    if is_raster and any(c.scale != "linear" for c in x):
        raise ValueError("A raster's pixels are evenly spaced, so its columns take no --scale.")


def common_grid(models: Sequence[Any], x: Sequence[Column], by: Column, asked: Sequence[Axis] | None) -> Grid:
    """Return a grid that holds every label's rows, each label counting alike."""
    first, labels = models[0], by.values.astype(np.int64)
    widest = (
        np.max([column_widths(m.bandwidth_) for m in models], axis=0) if (spread := hasattr(first, "pdf")) else 1e-9
    )
    settings: dict[str, Any] = {name: getattr(first, name, None) for name in ("bounds", "periods")}
    settings |= {"metric": first.metric} if first.model_.plan.geometry.sphere else {}
    pooled = KernelDensity(widest, backend=first.backend, **settings)
    pooled.fit(matrix(x), sample_weight=1 / np.bincount(labels)[labels])
    picked = not all(isinstance(axis, tuple) for axis in asked or [None])
    return pooled.pdf_grid(grid_entries(pooled, x, asked), average=spread and picked)


def save_raster(path: Path, places: QueryPoints, bands: Mapping[str, list[Column]], crs: Any, on_sphere: bool) -> None:
    """Write a band for each estimate of each label. A class is written as its number."""
    names = [f"{label} {column.name}".strip() for label, columns in bands.items() for column in columns]
    values = np.stack([column.values for columns in bands.values() for column in columns], axis=-1)
    write_raster(path, places.axes, values.reshape(*map(len, places.axes), -1), crs, on_sphere, names)


def save_outlines(
    path: Path, regions: Mapping[str, list[Region]], by: Column | None, crs: Any, on_sphere: bool
) -> None:
    features = [
        {
            "type": "Feature",
            "properties": {"mass": region.mass, "area": region.size, "level": region.level}
            | ({by.name + "_" * (by.name in ("mass", "area", "level")): label} if by else {}),
            "geometry": region.__geo_interface__,
        }
        for label, own in regions.items()
        for region in own
    ]
    collection: dict[str, Any] = {"type": "FeatureCollection", "features": features}
    if crs is not None:
        # Without this member a reader takes the coordinates for degrees.
        collection["crs"] = {"type": "name", "properties": {"name": read_crs(crs, on_sphere).to_string()}}
    path.write_text(json.dumps(collection, ensure_ascii=False, allow_nan=False), encoding="utf-8")


def region_table(regions: Mapping[str, list[Region]], x: Sequence[Column], by: Column | None) -> list[Column]:
    """Return a row for each region, or in one numeric column for each of its intervals."""
    ends = ["low", "high"] if len(x) == 1 and not x[0].is_factor else []
    rows = [
        (number, region.mass, region.level, region.size, *interval)
        for number, own in enumerate(regions.values())
        for region in own
        for interval in (region.intervals if ends else [()])
    ]
    labels, *values = np.array(rows, dtype=np.float64).T
    kinds: list[Any] = ["number"] * 3 + [x[0].kind] * len(ends)
    columns = list(map(Column, ["mass", "level", "size", *ends], values, kinds))
    return [replace(by, values=labels), *columns] if by else columns


def membership(regions: Sequence[Region], places: QueryPoints) -> list[Column]:
    return [Column(f"within_{region.mass:g}", places.evaluate(region.contains)[0]) for region in regions]
