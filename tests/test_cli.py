"""The commands give the library's answers, and leave the user's files whole."""

import csv
import re
import signal
import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpukde
import gpukde.cli
import gpukde.cli.machine
import gpukde.cli.writing
from tests import oracle

WELLS = "regress wells.csv -x east -x north -y depth"


def save(name, **columns):
    with open(name, "w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


@pytest.fixture
def wells(run, rng):
    X, weights = rng.normal(size=(60, 2)), rng.uniform(size=60)
    y = np.sin(2 * X[:, 0]) + X[:, 1] + rng.normal(0, 0.2, 60)
    save("wells.csv", east=X[:, 0], north=X[:, 1], depth=y, w=weights, soil=np.where(y > 0, "sand", "clay"))
    return X, y, weights


def test_a_coarse_density_grid_keeps_its_mass(run, wells):
    done = run("density wells.csv -x east --bandwidth 0.001 --grid 20")
    nodes, heights = done.numbers("east", "density").T

    assert "cell means" in done.err
    assert_allclose(heights.sum() * (nodes[1] - nodes[0]), 1, rtol=1e-4)


def test_density_on_a_grid_matches_the_formula(run, wells, backend):
    X, _, weights = wells
    options = "--bandwidth 1,2 --kernel biweight --metric manhattan --weights w --grid=-1..1:3,4"
    done = run(f"density wells.csv -x east -x north {options} --backend {backend}")
    nodes = done.numbers("east", "north")
    assert list(done.table) == ["east", "north", "density"]
    assert_array_equal(nodes[:, 0], np.repeat([-1, 0, 1], 4))
    assert_allclose(done.numbers("density"), np.exp(oracle.log_density(nodes, X, [1, 2], "biweight", 1, weights)), 1e-5)
    assert re.search(rf"rows: +60 used\n.*backend: +{backend}\nbandwidth: +1,2\ntime: ", done.err, re.DOTALL)


def test_missing_rows_are_counted_and_keep_their_place_in_the_result(run, wells, backend):
    X, y, _ = wells
    with open("wells.csv", "a") as file:
        file.write("1,,2,1,sand\n1,1,NA,1,sand\n")
    Path("sites.csv").write_text("Site;North;East\na;0,5;1\nb;;2\nc;-1;0\n")
    done = run(f"{WELLS} --at sites.csv --bandwidth 0.5 --backend {backend}")
    first, last = oracle.regression([[1, 0.5], [0, -1]], X, y, 0.5)
    assert_allclose(done.numbers("east", "north", "depth"), [[1, 0.5, first], [2, np.nan, np.nan], [0, -1, last]], 1e-5)
    assert done.table["depth"][1] == ""
    assert list(done.table) == ["east", "north", "Site", "depth"] and done.table["Site"] == ["a", "b", "c"]
    assert "60 used, 2 left out for a missing value (lines 62, 63)" in done.err and "3 rows, 1 left empty" in done.err


@pytest.mark.parametrize("rows", ["", "NA,1\n"])
def test_a_file_of_places_without_a_complete_row_gives_no_estimate(run, wells, rows):
    Path("sites.csv").write_text("east,north\n" + rows)
    done = run("classify wells.csv -x east -x north -y soil --at sites.csv --bandwidth 1 --kernel triangular")
    assert done.out.splitlines() == ["east,north,soil,p_clay,p_sand", *[",1.0,,,"] * bool(rows)]
    assert "warning" not in done.err


@pytest.mark.parametrize("choice", ["", "--bandwidth-form full", "--bandwidth nearest:cv", "--n-neighbors cv"])
def test_the_reported_choice_gives_the_same_fit(run, wells, choice):
    chosen = run(f"{WELLS} --at wells.csv {choice}")
    option, text = re.search(r"(bandwidth|n-neighbors): +(\S+) \(chosen by cv\)", chosen.err).groups()
    again = run(f"{WELLS} --at wells.csv --{option} {text}")
    assert_allclose(again.numbers("depth_estimate"), chosen.numbers("depth_estimate"), atol=1e-6)


def test_regression_options_reach_the_library(run, wells):
    X, y, weights = wells
    done = run(f"{WELLS} -y w --bandwidth 0.8 --degree 1 --std --band 0.9 --grid=-1..1:3")
    model, nodes = gpukde.KernelRegression(0.8, degree=1).fit(X, np.c_[y, weights]), done.numbers("east", "north")
    names = [name + part for part in ("", "_std", "_lower", "_upper") for name in ("depth", "w")]
    expected = np.hstack([*model.predict(nodes, return_std=True), *model.confidence_band(nodes, 0.9)])
    assert_allclose(done.numbers(*names), expected, atol=1e-5)
    done = run(f"{WELLS} --bandwidth 0.8 --quantile 0.1,0.5 --at wells.csv")
    expected = gpukde.KernelQuantileRegression(0.8, quantile=[0.1, 0.5]).fit(X, y).predict(X)
    assert_array_equal(done.numbers("depth_q0.1", "depth_q0.5"), expected)
    done = run("regress wells.csv -x east..north -y depth --metric pca:1 --bandwidth 0.5 --at wells.csv")
    expected = gpukde.KernelRegression(0.5, metric=gpukde.curves.PCA(1)).fit(X, y).predict(X)
    assert_allclose(done.numbers("depth_estimate"), expected, atol=1e-5)


def test_bounds_reflect_and_extra_columns_agree(run, wells):
    weights = wells[2]
    done = run("density wells.csv -x w --bandwidth 0.1 --bounds 0.. --grid 0..2:5 --log --cdf")
    mirrored = 2 * np.exp(oracle.log_density(done.numbers("w"), np.r_[weights, -weights], 0.1))
    assert_allclose(done.numbers("density"), mirrored, 1e-5)
    assert_allclose(done.numbers("log_density"), np.log(mirrored), 1e-5, 1e-5)
    assert_allclose(done.numbers("cdf")[[0, -1]], [0, 1], atol=1e-5)


def test_classes_follow_the_loss_in_sorted_order(run, wells, backend):
    X, y, _ = wells
    line = "classify wells.csv -x east -x north -y soil --bandwidth 0.7 --loss 0,1/4,0 --at wells.csv --backend "
    done, sand = run(line + backend), oracle.regression(X, X, 1.0 * (y > 0), 0.7)
    assert_allclose(done.numbers("p_clay", "p_sand"), np.c_[1 - sand, sand], atol=1e-5)
    assert done.table["soil_estimate"] == np.where(sand > 0.2, "sand", "clay").tolist()


def test_dates_take_a_bandwidth_in_time_and_give_a_density_per_day(run):
    days = np.array([0, 1, 5, 40])
    save("calls.csv", day=np.datetime64("2024-02-27") + days)
    done = run("density calls.csv -x day --bandwidth 72h --grid 2024-02-28..2024-03-01:3 --plot calls.svg")
    assert done.table["day"] == ["2024-02-28", "2024-02-29", "2024-03-01"]
    assert_allclose(done.numbers("density"), np.exp(oracle.log_density([1, 2, 3], days, 3)), 1e-5)
    assert re.search("bandwidth: +3d\n", done.err) and "density per day" in Path("calls.svg").read_text()
    assert "outside the bounds" in run("density calls.csv -x day --bounds 2024-02-28..").err
    assert "needs a unit of time" in run("density calls.csv -x day --bandwidth 3").err


def test_a_time_exactly_one_bandwidth_away_is_outside_the_window(run):
    save("load.csv", t=np.datetime64("2024-02-27T00:00") + 66 * np.arange(48), y=np.arange(48) ** 2)
    done = run("regress load.csv -x t -y y --bandwidth 1.1h --kernel rectangular --at load.csv")
    assert_allclose(done.numbers("y"), np.arange(48) ** 2, atol=1e-9)


def test_dates_that_repeat_daily_give_a_density_per_hour_of_the_day(run):
    save("calls.csv", t=["2024-01-01 23:30", "2024-03-09 00:30", "2025-07-04 22:00"])
    done = run("density calls.csv -x t --periods 1d --bandwidth 2h --grid 25")
    assert done.table["t"][::12] == ["00:00:00", "12:00:00", "24:00:00"]
    assert_allclose(done.numbers("density")[0], np.exp(oracle.log_density([0], [-0.5, 0.5, -2], 2)), 1e-5)


def test_a_daily_grid_runs_between_times_of_day(run):
    save("calls.csv", t=["2024-01-01 06:30", "2024-03-09 07:00", "2025-07-04 09:00"])
    line = "density calls.csv -x t --periods 1d --bandwidth 1h --grid"
    done = run(f"{line} 06:00..08:00:3")
    assert done.table["t"] == ["06:00:00", "07:00:00", "08:00:00"]
    assert_allclose(done.numbers("density"), np.exp(oracle.log_density([6, 7, 8], [6.5, 7, 9], 1)), 1e-5)
    for ends in ("2024-01-01T06:00..2024-01-01T08:00", "06:00..07:60"):
        assert "is not a time of day like 06:30" in run(f"{line} {ends}:3").err


def test_every_format_holds_the_same_result(run, wells):
    line = "classify wells.csv -x east -x north -y soil --bandwidth 0.5 --grid 3,4"
    printed = run(line)
    for name in ("a.csv", "a.tsv", "a.CSV.gz", "a.parquet"):
        assert run(f"{line} --out {name}")[:2] == (0, "")
        found = (duckdb.read_parquet if "parquet" in name else duckdb.read_csv)(name).fetchnumpy()
        assert_array_equal(found["p_sand"], printed.numbers("p_sand"))
    run(f"{line} --out a.npz")
    with np.load("a.npz") as arrays:
        assert_array_equal(arrays["north"], printed.numbers("north")[:4])
        assert_array_equal(arrays["p_sand"], printed.numbers("p_sand").reshape(3, 4))
        assert arrays["soil"].ravel().tolist() == printed.table["soil"]


def test_names_and_labels_stay_text_in_csv_and_exact_in_parquet(run):
    labels = ["=1+1", "@sum", "-1", 'it\'s, "so"', "a;=1"]
    save("t.csv", **{"=x": range(5), "+y": labels})
    line = "classify t.csv -x =x -y +y --bandwidth 0.1 --at t.csv"
    table = run(line).table
    assert list(table)[:2] == ["'=x", "'+y"]
    assert table["'+y"] == table["'+y_estimate"] == ["'=1+1", "'@sum", "-1", 'it\'s, "so"', "a;'=1"]
    run(f"{line} --out t.parquet")
    assert duckdb.read_parquet("t.parquet").fetchnumpy()["+y"].tolist() == labels


def test_other_columns_keep_their_types(run, wells):
    values = "0.5 east, 1 north, '007' id, 9007199254740993 big, DATE '2024-02-01' seen, [1, 2] tags, NULL::INT depth"
    duckdb.sql(f"SELECT {values}").write_parquet("sites.parquet")
    for out in ("t.parquet", "t.npz"):
        assert run(f"{WELLS} --at sites.parquet --bandwidth 1 --out {out}").status == 0
    given, written = (duckdb.read_parquet(name) for name in ("sites.parquet", "t.parquet"))

    assert written.columns == [*given.columns, "depth_estimate"]
    assert written.fetchall()[0][2:-1] == given.fetchall()[0][2:]
    assert np.load("t.npz")["id"].tolist() == ["007"]


@pytest.mark.parametrize(
    ("rows", "places", "expected"),
    [
        ("x;y\n1,5;3\n900,5;10\n1.200,5;20\n", "x\n1.200\n900\n", [20, 10]),
        ("x;y\n1,5;3\n900,5;10\n1.200,5;20\n", "x,id\n1.25,a\n900.5,b\n", [3, 10]),
        ("x;y\n1,5;3\n900,5;10\n1.200,5;20\n", "x,id\n1.200,a\n", "--decimal"),
        ("x;y\n1;3\n1200;20\n", "x\n1.200\n", "--decimal"),
        ("x,y\n13/01/2024,3\n01/06/2024,10\n", "x\n01/06/2024\n", [10]),
        ("x,y\n01/13/2024,3\n06/01/2024,10\n", "x\n01/06/2024\n", [3]),
    ],
    ids=range(6),
)
def test_places_are_read_as_the_training_file_was(run, rows, places, expected):
    Path("a.csv").write_text(rows)
    Path("b.csv").write_text(places)
    done = run("regress a.csv -x x -y y --n-neighbors 1 --at b.csv")

    assert expected in done.err if isinstance(expected, str) else done.numbers("y").ravel().tolist() == expected


def test_being_told_to_stop_leaves_no_temporary_folder(run, wells, monkeypatch):
    monkeypatch.setattr(gpukde.cli.writing, "write_table", lambda *_: signal.raise_signal(signal.SIGTERM))

    assert run(f"{WELLS} --bandwidth 1 --out t.csv").status == 130
    assert [path.name for path in Path().iterdir()] == ["wells.csv"]


def test_clashing_names_are_numbered(run):
    save("t.csv", Density=[1, 2], file=[3, 5])
    run("density t.csv -x Density -x file --bandwidth 1 --grid 2 --out t.npz")
    with np.load("t.npz") as arrays:
        assert arrays.files == ["Density", "file", "density_2"]


def test_an_input_is_never_overwritten(run, wells):
    before = Path("wells.csv").read_bytes()
    Path("link.csv").symlink_to("wells.csv")
    Path("sites.csv").write_bytes(before)
    for target in ("./wells.csv", "link.csv", "sites.csv"):
        assert "is an input" in run(f"{WELLS} --at sites.csv --out {target}").err
    assert Path("wells.csv").read_bytes() == Path("sites.csv").read_bytes() == before


def test_a_failed_write_leaves_the_old_files_alone(run, wells, monkeypatch):
    def fill_the_disk(path, *_):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    Path("old.csv").write_text("old")
    monkeypatch.setattr(gpukde.cli.writing, "write_table", fill_the_disk)
    done = run("regress wells.csv -x east -y depth --bandwidth 1 --out old.csv --plot new.png")
    assert done.status == 1 and "No space left" in done.err
    assert Path("old.csv").read_text() == "old"
    assert sorted(path.name for path in Path().iterdir()) == ["old.csv", "wells.csv"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("density nowhere.csv -x a", "nowhere.csv: no such file"),
        ("density wells.csv -x west", "Its columns are 'east', 'north', 'depth', 'w', 'soil'"),
        ("density wells.csv -x soil --scale soil=linear", "wells.csv, line 2, column 'soil'"),
        ("density wells.csv -x east -x East", "named twice"),
        ("density wells.csv -x east..w", "--at FILE"),
        ("density wells.csv -x east --bandwidth 0,5", "decimals with a point"),
        ("density wells.csv -x east -x north --periods 24", "not 1. Write none for a column without one"),
        ("density wells.csv -x east --bandwidth 3d", "plain numbers, not dates"),
        ("density wells.csv -x east --bandwidth -1", "must be positive"),
        ("density wells.csv -x east --bandwidth best", "plugin"),
        ("density wells.csv -x east --bounds 0,1", "LOW..HIGH"),
        ("density wells.csv -x east --bounds 0..", "column 'east'"),
        ("density wells.csv -x east --kernel box", "epanechnikov"),
        ("density wells.csv -x east --backend gpu", "cuda"),
        ("density wells.csv -x w --weights east", "column 'east': a weight is negative"),
        (f"{WELLS} --grid 1", "--grid 1: "),
        (f"{WELLS} --grid 9999999", "Use fewer nodes"),
        (f"{WELLS} --grid 9 --at wells.csv", "--at and --grid"),
        (f"{WELLS} --quantile 0.5 --degree 1", "--degree has no meaning with --quantile"),
        (f"{WELLS} --n-neighbors 3 --band 0.9", "--band has no meaning with --n-neighbors"),
        (f"{WELLS} --band 95", "between 0 and 1"),
        (f"{WELLS} --metric pca:1", "--at FILE"),
        (f"{WELLS} --simultaneous", "--band"),
        (f"{WELLS} --out a.xlsx", r"\.parquet"),
        (f"{WELLS} --out no/a.csv", "no folder"),
        ("density wells.csv -x east -x north -x w --plot a.png", "--plot draws"),
        ("classify wells.csv -x east -y soil --loss 0,1/1", "square"),
    ],
)
def test_a_mistake_gets_one_line_and_a_failing_status(run, wells, line, message):
    done = run(line)
    assert (done.status, done.out) == (1, "")
    assert re.fullmatch(f"error: .*({message}).*\n", done.err)


def test_a_constant_column_is_called_by_its_name(run):
    save("t.csv", a=[1, 2, 4], b=[3, 3, 3])
    assert "column 'b'" in run("density t.csv -x a -x b").err


def test_an_empty_window_is_one_warning_and_an_empty_cell(run, wells):
    done = run("regress wells.csv -x east -y depth --bandwidth 1 --kernel triangular --grid 0..50:2")
    assert done.table["depth"][1] == ""
    assert done.err.count("warning: 1 of 2 queries have no data") == 1


@pytest.mark.parametrize("line", ["density wells.csv", "classify wells.csv -y soil", "regress wells.csv -y depth"])
def test_each_command_saves_its_picture(run, wells, line):
    assert run(f"{line} -x east -x north --bandwidth 0.5 --grid 20 --plot a.svg").status == 0
    assert "<!-- north -->" in Path("a.svg").read_text()


def test_the_demo_recovers_its_surface(run):
    done = run("demo --rows 3000 --backend numpy")
    assert float(re.search(r"error: +(\S+)", done.out)[1]) < 0.15
    assert all(f"\n{word}:" in done.out for word in ("backend", "bandwidth", "time"))
    assert Path("demo.png").read_bytes().startswith(b"\x89PNG")


def test_info_names_the_backend_or_says_why_no_gpu_is_used(run, monkeypatch):
    monkeypatch.delenv("GPUKDE_BACKEND", raising=False)
    assert re.search(f"backend: +{gpukde.backends.get_backend().name}\ndevice: .*GiB free", run("info").out)
    for module in (gpukde.backends, gpukde.cli.machine):
        monkeypatch.setattr(module, "cuda_problem", lambda: "the driver is too old")
    monkeypatch.setenv("GPUKDE_BACKEND", "cuda")
    assert "not in use: the driver is too old" in run("info").out
    assert re.match("error: .*the driver is too old.*--backend numpy", run("density a.csv -x a").err)


def test_a_missing_extra_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    done = run("info")
    assert done.status == 1 and "needs duckdb" in done.err and "gpukde[cli]" in done.err


def test_help_shows_examples_without_importing_the_library():
    command = [sys.executable, "-X", "importtime", "-m", "gpukde", "regress", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "gpukde regress wells.csv" in done.stdout
    assert not re.search(r"\| +(numpy|duckdb|matplotlib)\b", done.stderr)
