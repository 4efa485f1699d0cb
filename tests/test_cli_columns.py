"""The commands on factors, scales, groups and labels to fit by."""

import io
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpukde

pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")
SIZES = ["small", "medium", "large"]


@pytest.fixture
def homes(run, rng):
    area, town, size = rng.lognormal(4, 0.5, 120), rng.choice(["Ash", "=Elm", "None"], 120), rng.choice(SIZES, 120)
    frame = pd.DataFrame({"area": area, "town": town, "size": pd.Categorical(size, SIZES, ordered=True)})
    frame["price"] = area * (1 + (town == "Ash")) * rng.lognormal(0, 0.2, 120)
    frame = frame.assign(street=np.arange(120) // 6, sold=pd.date_range("2024-01-01", periods=120))
    frame.to_csv("homes.csv", index=False)
    return frame


def table(outcome):
    assert outcome.status == 0, outcome.err
    return pd.read_csv(io.StringIO(outcome.out), keep_default_na=False, na_values=[""])


def test_a_regression_takes_factors_scales_groups_and_gives_slopes(run, homes):
    line = "regress homes.csv -x area -x town -x size -x sold -y price --scale area=log"
    line += " --scale size=ordinal:small,medium,large --groups street --gradient --std --at homes.csv"
    X = homes[["area", "town", "size", "sold"]]
    model = gpukde.KernelRegression(scales={"area": "log"}).fit(X, homes.price, groups=homes.street)

    found = table(outcome := run(line))

    assert_allclose(found[["price_estimate", "price_std"]].T, model.predict(X, True), rtol=1e-3)
    slopes = found[[f"price_slope_{name}{end}" for end in ("", "_std") for name in ("area", "sold")]]
    assert_allclose(slopes, np.hstack([part[:, [0, 3]] for part in model.gradient(X, True)]), rtol=0.01, atol=1e-6)
    chosen = outcome.err.partition("bandwidth:")[2].split()[0]
    assert_allclose(table(run(f"{line} --bandwidth {chosen}")).price_estimate, found.price_estimate, rtol=1e-5)


def test_a_grid_lists_a_factors_levels(run, homes):
    found = table(run("density homes.csv -x town -x street --scale street=ordinal --bandwidth 0,0.5"))

    assert (len(found), set(found.town)) == (60, {"Ash", "'=Elm", "None"})
    assert_allclose(
        found.groupby("town").density.sum(), homes.town.value_counts(normalize=True).sort_index(), rtol=1e-5
    )


def test_each_label_gets_a_fit_of_its_own(run, homes):
    at_rows, on_grid = (
        table(run(f"regress homes.csv -x area -y price --by size {where}")) for where in ("--at homes.csv", "--grid 5")
    )

    for size, rows in homes.groupby("size", observed=True):
        model = gpukde.KernelRegression().fit(rows.area, rows.price)
        assert_allclose(at_rows.price_estimate[rows.index], model.predict(rows.area), rtol=1e-4)
        assert_allclose(on_grid.price[on_grid["size"] == size], model.predict_grid(5).values, rtol=1e-4)


def test_a_part_that_lacks_a_class_gives_it_no_probability(run, homes):
    homes.assign(dear=homes.price > 100, part=np.where(homes.price < 60, "low", "rest")).to_csv(
        "parts.csv", index=False
    )

    found = table(run("classify parts.csv -x area -y dear --by part --grid 4 --bandwidth 20"))

    assert found.p_True[:4].tolist() == [0] * 4 and found.p_True[4:].max() > 0.5


def test_conditional_gives_densities_and_quantiles(run, homes):
    line = "conditional homes.csv -x area -x town -y price --scale price=log --bandwidth 10,0.1,0.2"
    X = homes[["area", "town"]]
    model = gpukde.ConditionalDensity([10, 0.1, 0.2], scales={"price": "log"}).fit(X, homes.price)

    found = table(run(f"{line} --at homes.csv --cdf --log"))

    assert_allclose(
        found[["density", "log_density", "cdf"]].T,
        [f(X, homes.price) for f in (model.pdf, model.score_samples, model.cdf)],
        rtol=1e-4,
    )
    assert_allclose(
        table(run(f"{line} --at homes.csv --quantile 0.2,0.7")).iloc[:, -2:], model.ppf(X, [0.2, 0.7]), rtol=1e-4
    )
    assert_allclose(table(run(f"{line} --grid 4")).density, model.pdf_grid(4).values.ravel(), rtol=1e-4)
    assert list(table(run(f"{line} --grid 4 --quantile 0.5"))) == ["area", "town", "price_q0.5"]


@pytest.mark.parametrize(
    "line",
    [
        "density homes.csv -x price -x town --scale price=log",
        "density homes.csv -x area --by town",
        "density homes.csv -x area -x sold --by town",
        "regress homes.csv -x area -x town -x sold -y price --by size --grid 3",
        "classify homes.csv -x area -x size -y town",
        "conditional homes.csv -x sold -y price --quantile 0.5 --grid 2024-01-01..2024-03-01:9",
        "conditional homes.csv -x town -y price",
        "conditional homes.csv -x town -x area -y price --grid 3",
    ],
)
def test_the_picture_names_the_levels(run, homes, monkeypatch, line):
    from matplotlib import rcParams

    monkeypatch.setitem(rcParams, "svg.fonttype", "none")

    assert (outcome := run(f"{line} --plot a.svg --out a.npz")).status == 0, outcome.err
    with open("a.svg") as picture:
        assert ("=Elm" if "town" in line else "median") in picture.read()


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["1", "2", "oops", "4"], "", "line 4, column 'x': 'oops' is not a finite number"),
        (["oops", "2", "3", "4"], "", "line 2, column 'x': 'oops' is not a finite number"),
        (["12 m", "3 m", "4 m"], "", "line 2, column 'x'.* pass --scale x=nominal"),
        (["unknown"] * 3000 + ["1", "2"], "", "line 2, column 'x': 'unknown' is not a finite number"),
        (["red", "Red", "red", "blue"], "", "line 3, column 'x': the label 'Red' looks like 'red'"),
        (["low", "high", "top"], "--scale x=ordinal:low,high", "'top' in column 'x', which --scale does not list"),
        (["low", "high"], "--scale x=ordinal", "line 2, column 'x'.* --scale x=ordinal:"),
        (["low", "high"], "--at b.csv", "b.csv has 'new' in column 'x', which a.csv lacks"),
        (["1", "0", "3"], "--scale x=log", "has 0 in column 'x'"),
        (["1", "2"], "--scale y=log", "--scale names 'y'"),
        (["1", "2"], "--scale x=logs", "write COLUMN=SCALE"),
        (["1", "2"], "--groups g", "column 'g' has the one label 'k'"),
        (["1", "1"], "--by g", "for g 'k': No bandwidth can be chosen: column 'x' is constant"),
    ],
)
def test_a_mistake_names_its_place(run, cells, options, message):
    pd.DataFrame({"x": cells, "y": np.arange(len(cells)), "g": "k"}).to_csv("a.csv", index=False)
    pd.DataFrame({"x": ["new"]}).to_csv("b.csv", index=False)

    outcome = run(f"regress a.csv -x x -y y {options}")

    assert outcome.status == 1 and re.search(message, outcome.err), outcome.err
