"""What the plots draw is what the models say."""

import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import LineCollection, PathCollection, PolyCollection, QuadMesh
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError

import gpukde
from gpukde import plot
from tests import oracle

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def ax():
    return Figure(figsize=(4, 3), dpi=50).subplots()


def marks(ax, kind):
    return [artist for artist in ax.collections if isinstance(artist, kind)]


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def by_row(points):
    points = np.asarray(points)
    return points[np.lexsort(points.T[::-1])]


def test_a_density_curve_follows_the_formula_over_its_ticks(ax, rng, engine):
    x = rng.normal(size=40)
    model = gpukde.KernelDensity(0.4, backend=engine.name).fit(engine.asarray(x))
    assert plot.density(model, ax, grid=30, color="red") is ax
    nodes, heights = ax.lines[0].get_data()
    assert_allclose(heights, np.exp(oracle.log_density(nodes, x, 0.4)), 1e-5)
    assert_allclose(sorted(segment[0, 0] for segment in marks(ax, LineCollection)[0].get_segments()), np.sort(x))
    assert (ax.lines[0].get_color(), ax.get_ylabel(), ax.get_ylim()[0]) == ("red", "density", 0)


def test_many_rounded_weighted_rows_give_a_histogram_without_stripes(ax, rng):
    x = np.tile(np.arange(300) / 10, 20)
    plot.density(gpukde.KernelDensity(0.37).fit(x, sample_weight=np.where(x < 15, 3, 1)), ax)
    bars, edges, _ = ax.patches[0].get_data()
    assert_allclose(bars @ np.diff(edges), 1)
    assert_allclose(bars[(edges[:-1] > 0) & (edges[1:] < 14.9)], 0.05)


def test_a_periodic_column_has_its_ticks_under_the_curve(ax):
    plot.density(gpukde.KernelDensity(1, periods=[24]).fit([23, 23.5, 0.5, 25]), ax)
    assert sorted(segment[0, 0] for segment in marks(ax, LineCollection)[0].get_segments()) == [0.5, 1, 23, 23.5]


@pytest.mark.parametrize("settings", [{}, {"metric": "manhattan"}])
def test_a_densitys_plugin_is_drawn_among_cross_validated_scores(ax, rng, settings):
    model = gpukde.KernelDensity(**settings).fit(rng.normal(size=(80, 2)))
    sizes, scores = plot.selection(model, ax).lines[0].get_data()

    assert_allclose(sizes[6], np.sqrt(model.bandwidth_.prod()))
    assert_allclose(scores[6], model.cv_scores([model.bandwidth_], "mlcv" if settings else "lscv"), rtol=1e-4)


def test_tight_clusters_show_and_no_contour_covers_them(ax, rng):
    centres, sizes = rng.uniform(0, 100, (12, 2)), np.r_[2000, [20] * 11]
    plot.density(gpukde.KernelDensity(0.01).fit(np.repeat(centres, sizes, axis=0) + rng.normal(0, 0.02, (2220, 2))), ax)
    [mesh] = marks(ax, QuadMesh)
    shades, corners = mesh.norm(mesh.get_array()), mesh.get_coordinates()
    cells = np.searchsorted(corners[:, 0, 1], centres[:, 1]) - 1, np.searchsorted(corners[0, :, 0], centres[:, 0]) - 1

    assert shades[cells].min() > 0.2
    assert max(shades.shape) < 200
    assert not any(len(path) for contour in marks(ax, ContourSet) for path in contour.get_paths())
    assert ax.get_legend() is None


def test_an_outlier_does_not_squeeze_a_histogram(ax, rng):
    plot.density(gpukde.Histogram().fit(np.append(rng.normal(size=1000), 1e3)), ax)

    assert 2 < ax.get_xlim()[1] < 5


def test_a_density_map_has_contours_that_hold_their_mass(ax, engine):
    model = gpukde.KernelDensity([1, 3], backend=engine.name).fit(engine.asarray(np.array([[5.0, 0.0]])))
    plot.density(model, ax, grid=[np.linspace(1, 9, 41), np.linspace(-12, 12, 45)], masses=[0.9, 0.5])
    assert marks(ax, QuadMesh)[0].get_array().shape == (45, 41)
    for contour, mass in zip(marks(ax, ContourSet), [0.5, 0.9], strict=True):
        radii = np.hypot(*((contour.get_paths()[0].vertices - [5, 0]) / [1, 3]).T)
        assert_allclose(1 - np.exp(-(radii**2) / 2), mass, atol=0.01)
    assert legend(ax) == ["50% of the mass", "90% of the mass"]


def test_counting_estimators_draw_their_steps(ax, rng):
    x = rng.normal(size=50)
    histogram, naive = gpukde.Histogram(5).fit(x), gpukde.NaiveDensity(0.5).fit(x)
    plot.cdf(gpukde.ECDF().fit(x), plot.density(naive, plot.density(histogram, ax)))
    assert_allclose(ax.patches[0].get_data().values, np.histogram(x, 5, density=True)[0])
    (nodes, heights), (places, shares) = (line.get_data() for line in ax.lines)
    assert_allclose(heights, (abs(nodes[:, None] - x) < 0.5).mean(axis=1))
    assert_allclose(shares, (x <= places[:, None]).mean(axis=1))
    assert set(x) < set(places)


def test_a_fit_has_its_band_and_its_data(ax, rng, engine):
    x = rng.uniform(size=60)
    y = 100 + np.sin(6 * x) + rng.normal(0, 0.2, 60)
    model = gpukde.KernelRegression(0.1, backend=engine.name).fit(engine.asarray(x), engine.asarray(y))
    plot.fit(model, ax, grid=20, level=0.8)
    nodes, heights = ax.lines[0].get_data()
    assert_allclose(heights, oracle.regression(nodes, x, y, 0.1), atol=1e-4)
    outline = marks(ax, PolyCollection)[0].get_paths()[0].vertices
    ends = [[f(outline[outline[:, 0] == node, 1]) for node in nodes] for f in (min, max)]
    assert_allclose(ends, model.confidence_band(nodes, 0.8))
    assert_allclose(by_row(marks(ax, PathCollection)[0].get_offsets()), by_row(np.c_[x, y]))
    assert legend(ax) == ["estimate", "80% band"]


@pytest.mark.parametrize(
    "model",
    [gpukde.KernelQuantileRegression(0.1, quantile=[0.1, 0.5]), gpukde.KNeighborsRegressor(9, quantile=[0.1, 0.5])],
)
def test_each_quantile_has_a_named_curve(ax, rng, model):
    x, y = rng.uniform(size=(2, 50)) * [[1], [1000]]
    plot.fit(model.fit(x, y), ax, names=["age", "height"])
    assert_array_equal(np.transpose([line.get_ydata() for line in ax.lines]), model.predict(ax.lines[0].get_xdata()))
    assert_array_equal(by_row(marks(ax, PathCollection)[0].get_offsets()), by_row(np.c_[x, y]))
    assert legend(ax) == ["height, 10% quantile", "height, median"]


def test_a_bandwidth_by_neighbours_has_a_band_too(ax, rng):
    plot.fit(gpukde.KernelRegression(gpukde.Nearest(9)).fit(*rng.uniform(size=(2, 50))), ax, grid=10, simultaneous=True)
    assert legend(ax) == ["estimate", "95% simultaneous band"]


def test_many_rows_are_shades_and_an_outlier_does_not_set_the_view(ax, rng):
    x, y = rng.uniform(size=(2, 50_000))
    y[7] = 100
    plot.fit(gpukde.KernelRegression(0.05).fit(x, y), ax, level=None)
    assert not marks(ax, PathCollection)
    assert marks(ax, QuadMesh)[0].get_array().sum() == 49_999
    assert -0.1 < ax.get_ylim()[0] < 0 and 1 < ax.get_ylim()[1] < 1.5


def test_a_surface_is_drawn_with_the_first_column_across_and_fades_far_from_data(ax, rng, engine):
    X, axes = rng.uniform(size=(40, 2)), [np.linspace(0, 1, 6), np.linspace(0, 3, 7)]
    model = gpukde.KernelRegression(0.2, backend=engine.name).fit(engine.asarray(X), engine.asarray(X * [1, 10]))
    with pytest.raises(ValueError, match="response must pick one of the model's 2 outputs"):
        plot.fit(model, ax, grid=axes)
    colours, veil = marks(plot.fit(model, ax, grid=axes, response=1), QuadMesh)
    nodes = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2)
    assert_allclose(colours.get_array().ravel(), oracle.regression(nodes, X, 10 * X[:, 1], 0.2), atol=1e-4)
    assert veil.get_array()[1, 3, 3] == 0 and veil.get_array()[-1, 3, 3] > 0.5


def test_the_boundary_of_the_regions_moves_with_the_loss(ax, engine):
    model = gpukde.KernelClassifier(1, loss=[[0, 1], [4, 0]], backend=engine.name)
    model.fit(engine.asarray(np.array([[-1.0, 0], [1, 0]])), ["no", "yes"])
    plot.regions(model, ax, grid=[np.linspace(-2, 2, 41), np.linspace(-1, 1, 3)])
    [boundary] = marks(ax, ContourSet)
    assert_allclose(boundary.get_paths()[0].vertices[:, 0], -np.log(4) / 2, atol=0.01)
    assert legend(ax) == ["no", "yes"]


@pytest.mark.parametrize("model", [gpukde.KernelClassifier(0.3), gpukde.KNeighborsClassifier(3)])
def test_each_row_has_the_colour_of_its_class(ax, rng, model):
    X = rng.normal(size=(40, 2))
    plot.regions(model.fit(X, np.digitize(X[:, 0], [-0.5, 0.5])), ax, grid=20)
    [dots], keys = marks(ax, PathCollection), np.array([key.get_facecolor() for key in ax.get_legend().get_patches()])
    assert_allclose(dots.get_facecolors(), keys[np.digitize(dots.get_offsets()[:, 0], [-0.5, 0.5])])
    ax.clear()
    plot.regions(model.fit(X[:, 0], X[:, 1] > 0), ax, grid=20)
    assert_allclose(ax.lines[1].get_ydata(), model.predict_proba(ax.lines[1].get_xdata())[:, 1], atol=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        gpukde.KernelDensity("mlcv"),
        gpukde.KernelRegression("cv"),
        gpukde.KernelRegression(gpukde.Nearest("cv")),
        gpukde.KNeighborsRegressor("cv"),
    ],
)
def test_the_choice_is_marked_at_the_best_score(ax, rng, model):
    x = rng.normal(size=80)
    plot.selection(model.fit(x, np.sin(3 * x) + rng.normal(0, 0.3, 80)), ax)
    (sizes, scores), mark = ax.lines[0].get_data(), ax.lines[1].get_xdata()[0]
    best = np.nanargmax(scores) if isinstance(model, gpukde.KernelDensity) else np.nanargmin(scores)
    assert_allclose(mark, sizes[best], 0.02)
    assert ax.get_ylim()[0] < scores[best] < ax.get_ylim()[1] and ax.get_xlim()[0] < mark < ax.get_xlim()[1]


def test_names_are_drawn_as_plain_text(ax, rng):
    frame = pd.DataFrame(rng.normal(size=(30, 2)), columns=["$ in_$", r"$\nonsense$"])
    plot.regions(gpukde.KernelClassifier(1).fit(frame, np.tile(["_a", "$^$"], 15)), ax, grid=8)
    assert [ax.get_xlabel(), ax.get_ylabel(), *legend(ax)] == [*frame.columns, "$^$", "_a"]
    ax.figure.savefig(io.BytesIO())
    ax.clear()
    plot.fit(gpukde.KernelRegression(0.1, kernel="biweight").fit(frame.iloc[:, :1], frame.iloc[:, 1]), ax)
    assert [ax.get_xlabel(), ax.get_ylabel()] == list(frame.columns)
    ax.figure.savefig(io.BytesIO())


def test_one_row_a_constant_response_and_one_class_can_be_drawn(ax, rng):
    X = rng.normal(size=(10, 2))
    for columns in (X[:, :1], X):
        plot.fit(gpukde.KernelRegression(1).fit(columns, np.full(10, 3.0)), ax, grid=5)
        plot.regions(gpukde.KernelClassifier(1).fit(columns, ["a"] * 10), ax, grid=5)
        plot.density(gpukde.KernelDensity(1).fit(columns[:1]), ax, grid=5)
    assert_allclose(ax.lines[0].get_ydata(), 3)
    ax.figure.savefig(io.BytesIO())


def test_what_cannot_be_drawn_is_refused_by_name(ax, rng):
    X = rng.normal(size=(20, 3))
    density = gpukde.KernelDensity(1).fit(X)
    for draw, model, error, message in [
        (plot.density, density, ValueError, "one or two columns"),
        (plot.density, gpukde.KernelDensity(), NotFittedError, "not fitted"),
        (plot.fit, density, TypeError, "draws a gpukde regression"),
        (plot.fit, gpukde.KernelClassifier(), TypeError, "plot.regions"),
        (plot.selection, density, ValueError, "bandwidth was given"),
        (plot.selection, gpukde.KernelRegression("plugin").fit(X, X[:, 0]), ValueError, "came from 'plugin'"),
    ]:
        with pytest.raises(error, match=message):
            draw(model, ax)
