"""Regions, rasters and maps, read back as a GIS would."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
import shapely
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from shapely.geometry import shape

from gpukde import KernelDensity, Sphere, plot


def test_a_normal_region_has_its_known_size(backend):
    region = KernelDensity([1.0, 3.0], backend=backend).fit([[5.0, 0.0]]).region(0.9)
    area = 3 * np.pi * -2 * np.log(0.1)

    assert_allclose([region.size, shape(region).area], area, rtol=0.01)
    assert region.contains([[7, 0], [7.3, 0]]).tolist() == [True, False]


def test_intervals_are_found_however_narrow():
    region = KernelDensity(0.01).fit([0.0, 1e4]).region(0.95)

    assert_allclose(region.intervals, [[-0.0196, 0.0196], [1e4 - 0.0196, 1e4 + 0.0196]], atol=3e-4)


def test_an_outline_has_its_holes_and_its_far_specks():
    ring = 8 * np.c_[np.cos(turn := np.arange(60) * np.pi / 30), np.sin(turn)]
    region = KernelDensity(1.0).fit(np.r_[ring, [[4e4, -3e4]] * 4]).region(0.9)
    outline = shape(region)

    assert outline.is_valid and sorted(len(part.interiors) for part in outline.geoms) == [0, 1]
    assert outline.area == pytest.approx(region.size, rel=0.02)


@pytest.mark.parametrize(("centre", "pieces"), [((180, -17), 2), ((10, 90), 1), ((-30, 40), 1)])
def test_an_outline_on_a_sphere_is_cut_at_the_date_line(rng, centre, pieces):
    model = KernelDensity(200.0, metric=Sphere()).fit([centre])
    region, draws = model.region(0.8), model.sample(500, 0)
    outline = shape(region)

    assert outline.is_valid and len(outline.geoms) == pieces and np.abs(outline.bounds).max() <= 180
    assert region.size == pytest.approx(np.pi * 200**2 * -2 * np.log(0.2), rel=0.01)
    assert (shapely.contains_xy(outline, *draws.T) == region.contains(draws)).mean() > 0.99


def test_a_raster_has_each_value_at_its_place(tmp_path):
    model = KernelDensity([1.0, 2.0]).fit([[3.0, 7.0]])
    model.pdf_grid([np.arange(9.0), np.arange(0, 20, 2.0)]).to_raster(tmp_path / "a.tif", crs="EPSG:32736")

    with rasterio.open(tmp_path / "a.tif") as raster:
        assert (raster.crs.to_epsg(), tuple(raster.bounds)) == (32736, (-0.5, -1, 8.5, 19))
        assert_allclose(np.ravel(list(raster.sample([(2, 4), (6, 10)]))), model.pdf([[2, 4], [6, 10]]), rtol=2e-5)


@pytest.fixture
def herds(run, rng):
    places = np.repeat([[179.8, -17], [-178, -15]], [90, 30], axis=0) + rng.normal(0, 0.3, (120, 2))
    frame = pd.DataFrame({"lon": (places[:, 0] + 180) % 360 - 180, "lat": places[:, 1], "tag": np.arange(120)})
    frame.assign(herd=["big"] * 90 + ["small"] * 30).to_csv("herds.csv", index=False)
    return frame


MAP = "density herds.csv -x lon -x lat --metric sphere --bandwidth 20km"


def test_the_command_writes_a_band_of_events_for_each_label(run, herds):
    assert run(f"{MAP} --by herd --intensity --grid 60 --out map.tif").status == 0

    with rasterio.open("map.tif") as raster:
        assert (raster.crs.to_epsg(), raster.descriptions) == (4326, ("big intensity", "small intensity"))
        assert_allclose([raster.bounds.left, raster.bounds.right], [-180, 180])
        pixel = np.prod(raster.res) * 111.195**2 * np.cos(np.radians([17, 15]))
        assert_allclose(np.nansum(raster.read(), axis=(1, 2)) * pixel, [90, 30], rtol=0.015)
        assert np.argmax(list(raster.sample([(179.8, -17), (-178, -15)])), axis=1).tolist() == [0, 1]


def test_the_command_writes_outlines_or_their_sizes(run, herds):
    line = f"{MAP} --by herd --region 0.5,0.95"
    assert run(f"{line} --out range.geojson --plot range.png").status == 0
    features, sizes = json.loads(Path("range.geojson").read_text())["features"], pd.read_csv(io.StringIO(run(line).out))

    assert [(f["properties"]["herd"], f["properties"]["mass"]) for f in features] == list(
        zip(sizes.herd, sizes.mass, strict=True)
    )
    assert_allclose([f["properties"]["area"] for f in features], sizes["size"])
    inside = shapely.contains_xy(shape(features[1]["geometry"]), herds.lon, herds.lat)
    assert inside[:90].mean() > 0.94 and not inside[90:].any()


def test_the_command_scores_each_input_row(run, herds):
    Path("herds.csv").write_text(Path("herds.csv").read_text().replace("\n", "\n,1,-1,big\n", 1))
    model = KernelDensity(20.0, metric=Sphere(), adaptive=0.4)

    found = pd.read_csv(io.StringIO(run(f"{MAP} --by herd --alpha 0.4 --loo").out))

    expected = [model.fit(herds[["lon", "lat"]][rows]).loo_score_samples() for rows in (slice(90), slice(90, None))]
    assert found.tag.tolist() == list(range(-1, 120))
    assert_allclose(found.loo_log_density, np.r_[np.nan, *expected], atol=1e-4)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("density herds.csv -x lon -x lat --bandwidth 80km", "--metric sphere"),
        ("density herds.csv -x lat -x lon --metric sphere", "longitude, latitude"),
        ("density herds.csv -x lon --out a.tif", "two x columns"),
        ("density herds.csv -x lon --by herd --by tag", "--by takes one column"),
        (f"{MAP} --out a.geojson", "--region"),
        (f"{MAP} --region 95", "between 0 and 1"),
        (f"{MAP} --crs EPSG:32736 --out a.tif", "projection"),
        (f"{MAP} --loo --grid 9", "--grid has no meaning"),
    ],
)
def test_the_command_names_a_mistake(run, herds, line, words):
    outcome = run(line)

    assert outcome.status == 1 and words in outcome.err and [path.name for path in Path().iterdir()] == ["herds.csv"]


def test_a_map_keeps_a_cluster_whole_and_in_shape(herds):
    ax = plot.density(KernelDensity(20.0, metric=Sphere()).fit(herds[["lon", "lat"]]), Figure().subplots(), grid=48)

    assert np.ptp(ax.get_xlim()) < 8 and np.ptp(ax.collections[1].get_offsets()[:, 0]) < 5
    assert ax.get_aspect() == pytest.approx(1 / np.cos(np.radians(16)), rel=0.01)


def test_outlines_share_a_picture_and_a_legend(rng):
    ax = Figure().subplots()
    for k, name in enumerate(["Ann", "_Bo"]):
        plot.density(KernelDensity(0.5).fit(rng.normal(3 * k, 1, (30, 2))), ax, masses=[0.9], fill=False, label=name)

    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["Ann", "_Bo", "90% of the mass"]
    assert ax.get_aspect() == 1 and ax.lines[0].get_color() != ax.lines[1].get_color()
