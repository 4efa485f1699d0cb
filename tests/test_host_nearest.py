import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukde.backends import HOST
from gpukde.geometry import Geometry
from gpukde.rows import Sample
from gpukde.sums import Neighbours, Plan, Queries
from tests.neighbour_oracle import distances

SHAPES = {
    "normal": lambda x: x,
    "sorted": lambda x: np.sort(x, axis=0),
    "timestamps": lambda x: x + 1.7e9,
    "tiny": lambda x: x * 1e-100,
    "far clusters": lambda x: x + 1e5 * (np.arange(len(x)) % 2)[:, None],
    "very far clusters": lambda x: x + 1e12 * (np.arange(len(x)) % 2)[:, None],
    "outliers": lambda x: x * np.where(np.arange(len(x)) % 97, 1, 1e40)[:, None],
    "rounded": lambda x: np.round(x),
    "copies": lambda x: x[np.arange(len(x)) % 7],
}


def check(points, queries, k, p=2, exclude=None, after=None):
    matrix, rows = distances(queries, points, p), np.arange(len(points))
    if exclude is not None:
        matrix[np.arange(len(queries)), exclude] = np.inf
    if after is not None:
        last, last_row = (part[:, None] for part in after)
        matrix[(matrix < last) | ((matrix == last) & (rows <= last_row))] = np.inf
    order = np.argsort(matrix, axis=1, kind="stable")[:, :k]
    expected = np.take_along_axis(matrix, order, axis=1)

    found = Plan(Sample(HOST, points), Geometry(p)).searcher.nearest(Queries(queries, exclude), k, after)

    assert_allclose(found.distances, expected, rtol=0 if p in (1, 2, math.inf) else 1e-15)
    assert_array_equal(found.rows, np.where(expected < np.inf, order, -1))
    return found


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("d", [1, 3, 20])
def test_the_search_is_exact_with_ties_in_row_order(rng, shape, d):
    points = SHAPES[shape](rng.normal(size=(2500, d)))
    check(points, points[:40] * (1 + 1e-9), 7)
    check(points, points[:40], 7, exclude=np.arange(40))


@pytest.mark.parametrize("p", [1, 3, math.inf])
@pytest.mark.parametrize("shape", ["normal", "timestamps", "rounded"])
@pytest.mark.parametrize("d", [2, 12])
def test_every_norm_is_exact(rng, p, shape, d):
    points = SHAPES[shape](rng.normal(size=(800, d)))
    check(points, points[:30], 5, p, np.arange(30))


@pytest.mark.parametrize("k", [1, 300, 700, 1499, 1500])
@pytest.mark.parametrize("d", [1, 2, 10])
def test_any_k_up_to_n_is_served(rng, k, d):
    points = np.round(rng.normal(size=(1500, d)), 1)
    check(points, points[:25], k, exclude=np.arange(25))


@pytest.mark.parametrize("shape", ["normal", "rounded", "copies"])
@pytest.mark.parametrize("d", [1, 2, 10])
@pytest.mark.parametrize("passed", [3, 200])
def test_a_search_resumes_after_a_neighbour(rng, shape, d, passed):
    points = SHAPES[shape](rng.normal(size=(1200, d)))
    first = check(points, points[:40], passed, exclude=np.arange(40))
    for rows in first.rows[:, -1], np.full(40, len(points)):
        check(points, points[:40], 4, exclude=np.arange(40), after=Neighbours(first.distances[:, -1], rows))


def test_many_queries_come_back_in_their_own_order(rng):
    points = np.round(rng.standard_cauchy(size=(20_000, 2)), 1)
    found = Plan(Sample(HOST, points)).searcher.nearest(Queries(points, np.arange(20_000)), 3)
    some = np.arange(0, 20_000, 500)
    assert_array_equal(found.rows[some], check(points, points[some], 3, exclude=some).rows)
