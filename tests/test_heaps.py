"""Smooth data of which some rows are rounded get about the bandwidth that they would have had."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

from gpukde import KernelDensity
from gpukde.backends import HOST
from gpukde.rows import Sample
from gpukde.selection.summary import Summary


def heaped(rng, x, step, share=0.4):
    return np.where(rng.random(x.shape) < share, step * np.rint(x / step), x)


def ties_of(x):
    return Summary(Sample(HOST, x[:, None].astype(float))).columns[0].ties


@pytest.mark.parametrize("decimals", [2, 12])
@pytest.mark.parametrize(("d", "step"), [(1, 1), (1, 1.25), (2, 1)])
def test_large_heaps_leave_the_bandwidth_of_smooth_rows(rng, d, step, decimals):
    X = rng.normal(step / 2, 1, (2000, d)).round(decimals)
    X[:, 0] = heaped(rng, X[:, 0], step)

    assert_allclose(KernelDensity().fit(X).bandwidth_, 2000 ** (-1 / (d + 4)), rtol=0.45)


def test_many_heaps_leave_no_spikes(rng):
    at = np.linspace(-2, 2, 81)

    assert_allclose(KernelDensity().fit(heaped(rng, rng.normal(size=2000), 0.7)).pdf(at), norm.pdf(at), atol=0.05)


def test_heaps_stand_out_among_fewer_values_than_the_root_of_n(rng):
    ties = ties_of(heaped(rng, rng.integers(0, 81, 20_000), 20))

    assert ties.step == 1
    assert ties.masses == [(value, value) for value in range(0, 81, 20)]


def test_heaps_that_a_window_blends_are_no_masses(rng):
    assert not ties_of(heaped(rng, rng.uniform(0, 4, 2000), 0.25, share=0.45)).masses


def test_a_common_level_among_few_is_no_mass(rng):
    assert not ties_of(np.r_[rng.integers(0, 20, 2000), np.full(1000, 12)]).masses


def test_a_few_exact_rows_do_not_make_masses_of_rounded_ones(rng):
    ties = ties_of(heaped(rng, rng.normal(size=20_000), 0.5, share=0.9))

    assert (ties.step, ties.masses) == (0.5, [])
