"""Settings that carry labels go by them, in whatever order they are written."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukde import KernelClassifier, KernelDensity, KNeighborsClassifier, Sphere, kernel_sum
from tests import oracle

BACKWARDS = ["hour", "wait"]


@pytest.fixture
def frame(rng):
    return pd.DataFrame({"wait": rng.exponential(size=40), "hour": rng.uniform(0, 24, 40)})


@pytest.mark.parametrize("labelled", [dict, pd.Series])
def test_bandwidths_bounds_and_periods_go_by_column_name(frame, labelled):
    widths = labelled({"hour": 3.0, "wait": 0.5})
    model = KernelDensity(widths, bounds=labelled({"wait": (0, None)}), periods=labelled({"hour": 24})).fit(frame)
    listed = KernelDensity([0.5, 3], bounds=[(0, None), None], periods=[None, 24]).fit(frame)

    assert_array_equal(model.pdf(frame), listed.pdf(frame))
    assert_array_equal(model.cv_scores([widths]), listed.cv_scores([[0.5, 3]]))
    assert_allclose(
        kernel_sum(frame, frame, bandwidth=widths), np.exp(oracle.log_weights(frame, frame, [0.5, 3])).sum(axis=1)
    )


def test_a_covariance_frame_goes_by_column_name(frame):
    assert_allclose(KernelDensity(frame[BACKWARDS].cov()).fit(frame).bandwidth_, frame.cov())


def test_without_labels_on_both_sides_position_counts(frame):
    assert_array_equal(KernelDensity(pd.Series([1.0, 2.0])).fit(frame).bandwidth_, [1, 2])
    assert_array_equal(KernelDensity(frame.std()).fit(frame.to_numpy()).bandwidth_, frame.std())


def test_a_grids_axes_go_by_column_name(frame):
    grid = KernelDensity(1).fit(frame).pdf_grid({"hour": [0, 12, 24], "wait": [1, 2]})

    assert repr(grid) == "Grid(wait: 1 to 2, hour: 0 to 24, shape=(2, 3))"


def test_a_series_names_its_axis(frame):
    assert KernelDensity().fit(frame["wait"]).pdf_grid(4).names == ("wait",)


@pytest.mark.parametrize("model", [KernelClassifier(100), KNeighborsClassifier(4)], ids=repr)
def test_a_loss_frame_goes_by_class(model):
    loss = pd.DataFrame([[0, 10], [1, 0]], index=["yes", "no"], columns=["yes", "no"])

    assert model.set_params(loss=loss).fit([0, 1, 2, 3], ["no", "no", "no", "yes"]).predict([0]) == ["yes"]


def test_labels_that_do_not_match_are_refused(frame):
    with pytest.raises(ValueError, match="periods has an entry for 'hours'"):
        KernelDensity(periods={"hours": 24}).fit(frame)
    with pytest.raises(ValueError, match="queries must have the columns of points"):
        kernel_sum(frame[BACKWARDS], frame, bandwidth=1)


@pytest.mark.parametrize("scales", [None, "log", {"hour": "nominal"}])
def test_a_column_that_a_bandwidth_leaves_out_is_named(frame, scales):
    with pytest.raises(ValueError, match="nothing for column 'hour'"):
        KernelDensity({"wait": 0.3}, scales=scales).fit(frame)


def test_on_a_sphere_either_column_may_name_the_bandwidth(frame):
    assert_array_equal(KernelDensity({"hour": 50}, metric=Sphere()).fit(frame).bandwidth_, [50, 50])
