"""Writing a grid as a GeoTIFF."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

DEGREES = "EPSG:4326"


def read_crs(crs: Any, on_sphere: bool) -> Any:
    """Return rasterio's form of a coordinate system, or None if there is none."""
    if find_spec("rasterio") is None:
        raise ModuleNotFoundError("Rasters need rasterio. Install gpukde with its 'geo' extra: gpukde[geo]")
    import rasterio

    try:
        # Outside an environment, GDAL prints its errors too.
        with rasterio.Env():
            known = None if crs is None else rasterio.CRS.from_user_input(crs)
    except ValueError as error:
        raise ValueError(f"crs {crs!r} is no known coordinate system: {error}") from None
    if on_sphere and known and not known.is_geographic:
        raise ValueError(f"On a sphere the axes are degrees, and crs {crs!r} is a projection. Leave it out.")
    return known or (rasterio.CRS.from_user_input(DEGREES) if on_sphere else None)


def write_raster(
    path: Any, axes: Sequence[np.ndarray], values: np.ndarray, crs: Any, on_sphere: bool, names: Sequence[str] = ()
) -> None:
    """``values`` is (x, y, ...), and ``names`` describe its bands. Longitudes past 180 go to the raster's other end."""
    system = read_crs(crs, on_sphere)
    import rasterio
    from rasterio.windows import Window

    if len(axes) < 2 or values.dtype.kind not in "fiub" or not all(map(_is_even, axes)):
        raise ValueError("A raster needs numbers on a grid whose first two axes are numeric and evenly spaced.")
    (x, y), (across, up) = axes, ((axis[-1] - axis[0]) / (len(axis) - 1) for axis in axes)
    bands = values.reshape(len(x), len(y), -1).T[:, ::-1].astype(np.float64)
    first, width, pieces = x[0], len(x), [(0, bands)]
    if on_sphere and abs(x).max() > 180:
        first = (first + 180) % 360 - 180
        if (last := first + x[-1] - x[0]) > 180:
            if abs(360 / across - (width := round(360 / across))) > 1e-3:
                raise ValueError(
                    f"Longitudes from {first:g} to {last:g} cross the date line, so their step must divide 360."
                )
            start, bands = int((first + 180) / across + 1e-6), bands[..., :width]
            first, pieces = (
                first - start * across,
                [(start, bands[..., : width - start]), (0, bands[..., width - start :])],
            )
    transform = rasterio.Affine(across, 0, first - across / 2, 0, -up, y[-1] + up / 2)
    layout = {"tiled": True, "compress": "deflate", "sparse_ok": True, "bigtiff": "if_safer"}
    with rasterio.open(
        Path(path), "w", "GTiff", width, len(y), len(bands), system, transform, "float64", np.nan, **layout
    ) as raster:
        for start, piece in pieces:
            if piece.size:
                raster.write(piece, window=Window(start, 0, piece.shape[2], len(y)))
        for number, name in enumerate(names, 1):
            raster.set_band_description(number, name)


def _is_even(axis: np.ndarray) -> bool:
    return axis.dtype.kind == "f" and len(axis) > 1 and np.ptp(steps := np.diff(axis)) <= 1e-3 * steps.mean()
