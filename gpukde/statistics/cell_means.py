"""A density's mean over each cell of a grid, for grids too coarse for its values at the nodes to stand for it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpukde.backends.values import Fields
from gpukde.bandwidth import Window, whitening
from gpukde.factors import flat_index
from gpukde.geometry.domain import Domain
from gpukde.geometry.scale import Scale
from gpukde.geometry.sphere import DEGREE, in_degrees
from gpukde.kernels import Tabulated
from gpukde.rows import Sample
from gpukde.rows.members import Members
from gpukde.statistics.distribution import TIGHTEST_TOLERANCE, Distribution
from gpukde.sums import Array, Nodes, Plan
from gpukde.sums.cumulative.cells import normal_cell_masses
from gpukde.sums.cumulative.line import line_cumulative
from gpukde.sums.paths.rungs import rungs_of

# Up to these steps, in bandwidths, nodes add up to the mass: within 1e-3 for a Gaussian, and a percent or so otherwise.
NORMAL_STEP, OTHER_STEP = 1.5, 0.35
MOST_SUBNODES = 2**22
LOG_FLOOR = math.log(1e-300)
LOG2_OFFSETS, DRAWS = 12, 2**22


def steps_per_cell(window: Window, axes: Sequence[np.ndarray]) -> np.ndarray:
    """Return into how many parts each axis's widest cell must be cut to resolve the window. A matrix may be thin."""
    widths = 1 / np.linalg.norm(whitening(window.bandwidth), axis=1)
    widths = widths[1:] if window.sphere else widths
    steps = np.array([np.diff(axis).max() for axis in axes])
    if window.sphere:
        steps[:2] *= window.sphere * DEGREE * np.array([np.cos(abs(axes[1]).min() * DEGREE), 1])
    return np.ceil(steps / widths / (NORMAL_STEP if window.is_normal else OTHER_STEP))


def cell_means(plan: Plan, window: Window, nodes: Nodes, scales: Sequence[Scale], rtol: float) -> Array:
    """Return the means over the cells, which meet midway between the nodes, in the units of the axes' scales."""
    xp, axes, edges = plan.xp, nodes.axes, [cell_edges(axis) for axis in nodes.axes]
    if window.sphere:
        edges[1] = edges[1].clip(-90, 90)
    [masses] = plan.rows.reduce(_added, _part_masses, window, plan.geometry.domain, edges, rtol).values()
    for affinity in window.affinities:
        masses = affinity.mixed(xp, masses)
    masses = masses.reshape(*map(len, axes), -1)
    if window.mixing:
        wanted = flat_index(list(nodes.keys.T), [affinity.size for affinity in window.affinities])  # type: ignore[union-attr]
        masses = masses.take(xp.asarray(wanted), axis=-1) / math.exp(window.mixing.log_total)
    masses = xp.moveaxis(masses, -1, 0) / plan.rows.total_weight
    parts = steps_per_cell(narrowest(plan, window), axes)
    if not _is_exact(window) and len(nodes) * parts.prod() <= MOST_SUBNODES:
        # Draws have the right total, and sums at finer nodes the smoother shape.
        counts = parts.astype(int).tolist()
        finer = Nodes(
            xp,
            [_centres(edge, count) for edge, count in zip(edges, counts, strict=True)],
            LOG_FLOOR,
            nodes.keys,
            nodes.sphere,
        )
        sums = plan.sums(finer, window, rtol)
        shape = plan.backend.unscaled(sums.total, sums.log_scale, 0.0)
        shape = shape.reshape([-1, *(n for axis, count in zip(axes, counts, strict=True) for n in (len(axis), count))])
        shape = shape.sum(axis=tuple(range(2, shape.ndim, 2))) * _volumes(xp, edges, window.sphere)
        masses = shape * (masses.sum() / xp.maximum(shape.sum(), 1e-300))
    return masses / _volumes(
        xp, [s.backward(np, edge) / s.unit for s, edge in zip(scales, edges, strict=True)], window.sphere
    )


def narrowest(plan: Plan, window: Window) -> Window:
    return window.scaled(rungs_of(plan.rows.share)[-1][0])


def _volumes(xp: Any, edges: Sequence[np.ndarray], sphere: float) -> Array:
    widths = list(
        map(np.diff, [edges[0] * DEGREE * sphere, np.sin(edges[1] * DEGREE) * sphere, *edges[2:]] if sphere else edges)
    )
    return functools.reduce(lambda volume, along: volume[..., None] * xp.asarray(along), widths, xp.ones(()))


def cell_centres(axis: np.ndarray) -> np.ndarray:
    """Return the middles of as many even cells as the axis has nodes, which together just span it."""
    return _centres(axis[[0, -1]], len(axis))


def _centres(edges: np.ndarray, count: int) -> np.ndarray:
    return (edges[:-1, None] + np.diff(edges)[:, None] * ((np.arange(count) + 0.5) / count)).ravel()


def cell_edges(axis: np.ndarray) -> np.ndarray:
    middles = axis[:-1] / 2 + axis[1:] / 2
    return np.concatenate([2 * axis[:1] - middles[:1], middles, 2 * axis[-1:] - middles[-1:]])


def _is_exact(window: Window) -> bool:
    return window.bandwidth.ndim == 1 and not window.sphere and (window.is_normal or len(window.bandwidth) == 1)


def _added(first: Fields, second: Fields) -> Fields:
    return Fields({0: first[0] + second[0]})


def _part_masses(rows: Sample, window: Window, domain: Domain | None, edges: list[np.ndarray], rtol: float) -> Fields:
    """Return the masses of the rows of each combination of keys, which make the first axes."""
    xp, sizes, plain = rows.xp, [affinity.size for affinity in window.affinities], replace(window, mixing=None)
    masses = xp.zeros((math.prod(sizes), *(len(edge) - 1 for edge in edges)))
    if len(rows) and not sizes:
        masses[0] = _masses(plain, domain, edges, rtol, rows)
    elif len(rows):
        cells = flat_index(list(rows.keys.T), sizes)  # type: ignore[union-attr]
        for cell, index in enumerate(Members.by(xp, cells).each()):
            if len(index):
                masses[cell] = _masses(plain, domain, edges, rtol, rows.take(index), len(rows))
    return Fields({0: masses.reshape(*sizes, *masses.shape[1:])})


def _masses(
    window: Window, domain: Domain | None, edges: list[np.ndarray], rtol: float, rows: Sample, among: int = 0
) -> Array:
    """Return the weight that these rows put in each cell. Rows ``among`` more get their share of the draws."""
    if rows.widths is not None:
        return sum(
            _masses(window.scaled(width), domain, edges, rtol, some, among or len(rows))
            for width, some, _ in rungs_of(rows)
        )
    if window.sphere:
        return _drawn_masses(Distribution(rows, window, domain), edges, DRAWS * len(rows) // (among or len(rows)))
    xp, draws, tolerance = rows.xp, DRAWS * len(rows) // (among or len(rows)), max(rtol / 1000, TIGHTEST_TOLERANCE)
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
            draws,
        )
    if len(edges) > 1:
        return normal_cell_masses(rows, edges, window.bandwidth, tolerance)
    assert not isinstance(window.profile, Tabulated)
    tolerance = max(rtol / 8 / len(edges[0]), TIGHTEST_TOLERANCE)
    below = line_cumulative(rows, window.profile, float(window.bandwidth[0]), tolerance)(xp.asarray(edges[0]))
    return xp.maximum(below[1:] - below[:-1], 0)


def _drawn_masses(distribution: Distribution, edges: list[np.ndarray], count: int) -> Array:
    """Move every row by evenly spread offsets from the kernel, and count where it lands."""
    from scipy.stats.qmc import Sobol

    rows, shape = distribution.sample, [len(edge) - 1 for edge in edges]
    xp, n, each = rows.xp, len(rows), min(-(-count // len(rows)), 2**LOG2_OFFSETS)
    offsets = distribution.offsets(Sobol(len(edges) + 1, seed=0).random_base2(LOG2_OFFSETS) + 2.0**-31)
    masses = xp.zeros(math.prod(shape))
    for start in range(0, n * each, DRAWS // 4):
        numbers = np.arange(start, min(start + DRAWS // 4, n * each))
        drawn_rows = xp.asarray(numbers // each)
        draws = distribution.draws(drawn_rows, offsets[numbers % len(offsets)])
        if distribution.window.sphere:
            draws = in_degrees(xp, draws)
            draws[:, 0] = float(edges[0][0]) + (draws[:, 0] - float(edges[0][0])) % 360
        cells, weights = 0, xp.ones(len(draws)) * rows.points.amounts(0, drawn_rows) / each
        for k, edge in enumerate(edges):
            place = xp.searchsorted(xp.asarray(edge), xp.ascontiguousarray(draws[:, k]), side="right") - 1
            weights *= (place >= 0) & (place < len(edge) - 1)
            cells = cells * (len(edge) - 1) + place.clip(0, len(edge) - 2)
        masses += xp.bincount(cells, weights, len(masses))
    return masses.reshape(shape)
