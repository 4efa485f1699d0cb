"""The worked examples, at a small size, against the values that theory gives."""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

ROOT = Path(__file__).parent.parent


@pytest.fixture
def example(tmp_path, capsys):
    def run(name, **sizes):
        picture = tmp_path / "picture.png"
        figures = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"](picture=picture, **sizes)
        assert plt.imread(picture).std() > 0.05
        assert capsys.readouterr().out
        return figures

    plt.switch_backend("agg")
    yield run
    plt.close("all")


def test_the_middle_bandwidth_is_the_best(example):
    errors = example("density_estimates")
    assert errors["h = 0.5: about right"] < errors["h = 0.05: too rough"] / 2
    # N(0, 26) against N(0, 1).
    limit = (1 + 26**-0.5) / (2 * np.sqrt(np.pi)) - 2 / np.sqrt(2 * np.pi * 27)
    assert errors["h = 5: too smooth"] == pytest.approx(limit, rel=0.01)


def test_regression_on_a_line_finds_the_sine_and_the_noise(example):
    figures = example("regression_1d", n=600)
    # (R(K) σ² / (n μ₂² ∫r″²))^(1/5), for the Epanechnikov kernel.
    assert figures["bandwidth"] == pytest.approx((15 / (600 * (8 * np.pi) ** 4 / 2)) ** 0.2, rel=0.4)
    assert figures["error"] < 0.06
    assert figures["noise"] == pytest.approx(1, abs=0.15)


def test_regression_on_a_grid_finds_the_bowl_and_the_noise(example):
    figures = example("regression_2d", n=1500)
    assert figures["error"] < 0.02
    assert figures["noise"] == pytest.approx(0.25, abs=0.03)
    assert figures["centre"] == pytest.approx(1, abs=0.2)


def test_the_plugin_is_nearly_as_good_as_the_best_bandwidth(example):
    figures = example("plugin_bandwidth", repeats=4)
    assert figures["ratio"] < 1.1
    assert figures["plugin"] == pytest.approx(figures["best"], rel=0.25)


def test_a_derivative_beats_plain_l2(example):
    errors = example("curve_regression", n=120)
    assert errors["Second derivative"] < min(errors["L2"] / 10, 2 * 0.05**2)


def test_the_nearest_neighbours_error_climbs_to_one_and_is_bias(example):
    figures = example("curse_of_dimension", dimensions=[1, 5, 10], repeats=300)
    assert_allclose(figures["mse"], [0, 0.35, 0.99], atol=0.03)
    assert figures["mse"][2] == pytest.approx(0.99, abs=0.005)
    assert (figures["bias_squared"][1:] > 10 * figures["variance"][1:]).all()
    assert figures["distance"][0] == pytest.approx(1 / 1001, rel=0.2)


def test_least_squares_pays_p_over_n_and_the_neighbour_double(example):
    figures = example("least_squares", n=200, dimensions=[5, 10], repeats=80)
    assert_allclose(figures["least_squares"] - 1, [5 / 200, 10 / 200], rtol=0.2)
    assert (figures["nearest"] > 1.95).all()


def test_the_loss_decides_the_predictor(example):
    figures = example("losses")
    assert figures["mean"] == pytest.approx(0.15 * 4.5, abs=0.25)
    assert figures["median"] < 0.12
    # The Bayes rules miss 25% and 4% of the ill, and call 7% and 35% of the healthy ill.
    assert_allclose([figures["equal costs"], figures["a miss costs 10"]], [[0.25, 0.07], [0.04, 0.35]], atol=0.1)


def test_the_wage_equation_pools_the_region(example):
    figures = example("wage_equation", n=1500)
    assert figures["error"] < 0.07
    assert figures["region"] > 0.5 > 0.2 > figures["schooling"]


def test_the_conditional_density_has_two_branches(example):
    figures = example("conditional_density")
    assert figures["branch"] == pytest.approx(0.5 / (0.25 * np.sqrt(2 * np.pi)), rel=0.3)
    assert figures["between"] < 0.01


def test_the_gallery_shows_every_example():
    gallery = (ROOT / "docs" / "gallery.md").read_text()
    for script in (ROOT / "examples").glob("*.py"):
        assert f"(../examples/{script.name})" in gallery
        assert f"(images/{script.stem}.png)" in gallery
        assert (ROOT / "docs" / "images" / f"{script.stem}.png").exists()
