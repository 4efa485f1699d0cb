"""A density's mean over each cell of a grid, for grids too coarse for its values at the nodes to stand for it."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from gpukde.backends.values import Fields
from gpukde.bandwidth import Window, whitening
from gpukde.geometry.domain import Domain
from gpukde.kernels import Tabulated
from gpukde.rows import Sample
from gpukde.statistics.distribution import TIGHTEST_TOLERANCE, Distribution
from gpukde.sums import Array, Plan
from gpukde.sums.cumulative.cells import normal_cell_masses
from gpukde.sums.cumulative.line import line_cumulative

# Up to these steps, in bandwidths, nodes add up to the mass: within 1e-3 for a Gaussian, and a percent or so otherwise.
NORMAL_STEP, OTHER_STEP = 1.5, 0.35
MOST_SUBNODES = 2**22
LOG2_OFFSETS, DRAWS = 12, 2**22


def steps_per_cell(window: Window, axes: Sequence[np.ndarray]) -> np.ndarray:
    """Return into how many parts each axis's widest cell must be cut to resolve the window. A matrix may be thin."""
    widths = 1 / np.linalg.norm(whitening(window.bandwidth), axis=1)
    steps = np.array([np.diff(axis).max() for axis in axes])
    return np.ceil(steps / widths / (NORMAL_STEP if window.is_normal else OTHER_STEP))


def cell_means(
    plan: Plan,
    window: Window,
    axes: Sequence[np.ndarray],
    rtol: float,
    at_nodes: Callable[[list[np.ndarray]], Array],
) -> Array:
    """Return the means over the cells, which meet midway between the nodes. ``at_nodes`` gives the density on axes."""
    xp, edges = plan.xp, [_edges(axis) for axis in axes]
    masses = plan.rows.reduce(_added, _part_masses, window, plan.geometry.domain, edges, rtol)
    means = masses[0] / plan.rows.total_weight
    volumes = functools.reduce(lambda volume, edge: volume[..., None] * xp.asarray(np.diff(edge)), edges, xp.ones(()))
    parts = steps_per_cell(window, axes)
    if not _is_exact(window) and volumes.size * parts.prod() <= MOST_SUBNODES:
        # Draws have the right total, and sums at finer nodes the smoother shape.
        counts = parts.astype(int).tolist()
        finer = at_nodes([_centres(edge, count) for edge, count in zip(edges, counts, strict=True)])
        finer = finer.reshape([n for axis, count in zip(axes, counts, strict=True) for n in (len(axis), count)])
        shape = finer.sum(axis=tuple(range(1, finer.ndim, 2))) * volumes
        means = shape * (means.sum() / xp.maximum(shape.sum(), 1e-300))
    return means / volumes


def cell_centres(axis: np.ndarray) -> np.ndarray:
    """Return the middles of as many even cells as the axis has nodes, which together just span it."""
    return _centres(axis[[0, -1]], len(axis))


def _centres(edges: np.ndarray, count: int) -> np.ndarray:
    return (edges[:-1, None] + np.diff(edges)[:, None] * ((np.arange(count) + 0.5) / count)).ravel()


def _edges(axis: np.ndarray) -> np.ndarray:
    middles = axis[:-1] / 2 + axis[1:] / 2
    return np.concatenate([2 * axis[:1] - middles[:1], middles, 2 * axis[-1:] - middles[-1:]])


def _is_exact(window: Window) -> bool:
    return window.bandwidth.ndim == 1 and (window.is_normal or len(window.bandwidth) == 1)


def _added(first: Fields, second: Fields) -> Fields:
    return Fields({0: first[0] + second[0]})


def _part_masses(rows: Sample, window: Window, domain: Domain | None, edges: list[np.ndarray], rtol: float) -> Fields:
    shape = [len(edge) - 1 for edge in edges]
    return Fields({0: _masses(window, domain, edges, rtol, rows) if len(rows) else rows.xp.zeros(shape)})


def _masses(window: Window, domain: Domain | None, edges: list[np.ndarray], rtol: float, rows: Sample) -> Array:
    """Return the weight that these rows put in each cell."""
    xp, tolerance = rows.xp, max(rtol / 1000, TIGHTEST_TOLERANCE)
    if domain is not None:
        edges = list(edges)
        for k in domain.columns:
            if domain.periodic[k]:
                edges[k] = edges[k] - (edges[k][0] - domain.low[k]) // domain.spans[k] * domain.spans[k]
            else:
                edges[k] = edges[k].clip(domain.low[k], domain.high[k])
        high = np.array([edge[-1] for edge in edges])
        # A mirror turns a matrix, so draws are folded at the bounds.
        imaged = domain if window.bandwidth.ndim == 1 else domain.only(periodic=True)
        rows = Distribution(rows, window, imaged).with_images(tolerance, high)
    if not _is_exact(window):
        return _drawn_masses(
            Distribution(rows, window, domain.only(periodic=False) if domain and window.bandwidth.ndim == 2 else None),
            edges,
        )
    if len(edges) > 1:
        return normal_cell_masses(rows, edges, window.bandwidth, tolerance)
    assert not isinstance(window.profile, Tabulated)
    tolerance = max(rtol / 8 / len(edges[0]), TIGHTEST_TOLERANCE)
    below = line_cumulative(rows, window.profile, float(window.bandwidth[0]), tolerance)(xp.asarray(edges[0]))
    return xp.maximum(below[1:] - below[:-1], 0)


def _drawn_masses(distribution: Distribution, edges: list[np.ndarray]) -> Array:
    """Move every row by evenly spread offsets from the kernel, and count where it lands."""
    from scipy.stats.qmc import Sobol

    rows, shape = distribution.sample, [len(edge) - 1 for edge in edges]
    xp, n, each = rows.xp, len(rows), min(-(-DRAWS // len(rows)), 2**LOG2_OFFSETS)
    offsets = distribution.offsets(Sobol(len(edges) + 1, seed=0).random_base2(LOG2_OFFSETS) + 2.0**-31)
    masses = xp.zeros(math.prod(shape))
    for start in range(0, n * each, DRAWS // 4):
        numbers = np.arange(start, min(start + DRAWS // 4, n * each))
        drawn_rows = xp.asarray(numbers // each)
        draws = distribution.draws(drawn_rows, offsets[numbers % len(offsets)])
        cells, weights = 0, xp.ones(len(draws)) * rows.points.amounts(0, drawn_rows) / each
        for k, edge in enumerate(edges):
            place = xp.searchsorted(xp.asarray(edge), xp.ascontiguousarray(draws[:, k]), side="right") - 1
            weights *= (place >= 0) & (place < len(edge) - 1)
            cells = cells * (len(edge) - 1) + place.clip(0, len(edge) - 2)
        masses += xp.bincount(cells, weights, len(masses))
    return masses.reshape(shape)
