"""Sums of the normal distribution function in any dimension, ``Σ_j w_j Π_k Φ((q_k − x_jk) / h_k)``.

A lattice serves up to three columns, as for densities, with Φ in place of the middle Gaussian. Data too spread out
for one are cut along an axis: points far above the queries count for nothing, and for those far below that axis's
factor is one, which leaves a problem in one dimension less.
"""

import math

import numpy as np

from gpukde.backends.values import CELL, TOTAL, Array, Frame, Request
from gpukde.bandwidth import Window
from gpukde.kernels import GAUSSIAN
from gpukde.progress import progress
from gpukde.rows import Sample
from gpukde.rows.sketch import Sketch
from gpukde.sums.cumulative.line import gaussian_reach, line_cumulative
from gpukde.sums.cumulative.pairs import FACTOR_COST, pair_cumulative
from gpukde.sums.paths.lattice import layout
from gpukde.sums.paths.lattice.design import design

MOST_NODES = 2**24
MOST_AXIS_NODES = 2048
CALLS_PER_CUT = 8


def normal_cumulative(sample: Sample, queries: Array, h: np.ndarray, tolerance: float) -> Array:
    """Return the sum at each of the (m, d) queries, within ``tolerance`` times the total weight."""
    backend, xp, costs, (m, d) = sample.backend, sample.xp, sample.backend.costs, queries.shape
    pairs_cost = len(sample) * m * d * FACTOR_COST * costs.pair
    if pairs_cost <= CALLS_PER_CUT * costs.call:
        return pair_cumulative(sample, queries, h, tolerance)
    if d == 1:
        return line_cumulative(sample, GAUSSIAN, float(h[0]), tolerance)(queries[:, 0])
    # Only where points and queries overlap does a coordinate's exact value matter.
    margin, asked = gaussian_reach(tolerance / d) * h, Sketch(backend, queries)
    low = np.maximum(sample.points.low, asked.low) - margin
    high = np.minimum(sample.points.high, asked.high) + margin
    overlap = np.minimum(low, high - margin), np.maximum(high, low + margin)
    frame = _frame(Sketch(backend, queries, overlap), h, tolerance) if d <= 3 else None
    if frame is not None and _lattice_cost(sample, m, frame) < pairs_cost:
        ends = [xp.asarray(end) for end in overlap]
        clipped = Sample(backend, xp.clip(sample.points.coordinates, *ends), sample.points.weights, extent=overlap)
        return _by_lattice(clipped, xp.clip(queries, *ends), h, frame)
    k = int(np.argmax((high - low) / margin))
    cut = float(low[k] / 2 + high[k] / 2)
    if high[k] - low[k] < 6 * margin[k] or not asked.low[k] < cut <= asked.high[k]:
        return pair_cumulative(sample, queries, h, tolerance)
    total, upper = xp.empty(m), queries[:, k] >= cut
    with progress(2) as advance:
        for rows in (xp.flatnonzero(~upper), xp.flatnonzero(upper)):
            total[rows] = _in_slab(sample, queries.take(rows, axis=0), k, float(margin[k]), h, tolerance)
            advance()
    return total


def _in_slab(sample: Sample, queries: Array, k: int, margin: float, h: np.ndarray, tolerance: float) -> Array:
    xp, points = sample.xp, sample.points
    x, total = points.coordinates[:, k], xp.zeros(len(queries))
    below = x < queries[:, k].min() - margin
    if len(rows := xp.flatnonzero(~below & (x <= queries[:, k].max() + margin))):
        total += normal_cumulative(sample.take(rows), queries, h, tolerance)
    if len(rows := xp.flatnonzero(below)):
        others = xp.asarray(np.delete(np.arange(len(h)), k))
        weights = None if points.weights is None else points.weights[rows]
        flat = Sample(sample.backend, points.coordinates.take(rows, axis=0).take(others, axis=1), weights)
        total += normal_cumulative(flat, queries.take(others, axis=1), np.delete(h, k), tolerance)
    return total


def _frame(box: Sketch, h: np.ndarray, tolerance: float) -> Frame | None:
    # The error is absolute, so the windows need no reach.
    wanted = design(Request(Window(GAUSSIAN, h), TOTAL, tolerance), 0.0)
    whole = layout.whole(box, wanted, wanted.steps(h), 0.0)
    if whole is None or max(whole.frame.shape) > MOST_AXIS_NODES or math.prod(whole.frame.shape) > MOST_NODES:
        return None
    return whole.frame


def _lattice_cost(sample: Sample, m: int, frame: Frame) -> float:
    costs, nodes, window = sample.backend.costs, math.prod(frame.shape), frame.footprint ** len(frame.shape)
    return (
        (len(sample) + m) * (costs.lattice_point + window * costs.window_node)
        + min(len(sample) + m, nodes / CELL ** len(frame.shape)) * window * costs.cell_node
        + sum(
            nodes * (costs.lattice_node + size * costs.multiply_add) + size**2 * FACTOR_COST * costs.pair
            for size in frame.shape
        )
    )


def _by_lattice(sample: Sample, queries: Array, h: np.ndarray, frame: Frame) -> Array:
    backend, xp = sample.backend, sample.xp
    field = backend.spread(sample.points, [0], frame)[0]
    for k, (width, step) in enumerate(zip(h, frame.steps, strict=True)):
        nodes, middle = xp.asarray(frame.nodes(k)), math.sqrt(width**2 - 2 * (frame.sharpness * step) ** 2)
        matrix = backend.ndtr((nodes - nodes[:, None]) / middle) / (2 * math.pi * frame.sharpness**2)
        field = (field.reshape(len(nodes), -1).T @ matrix).reshape(*field.shape[1:], len(nodes))
    return backend.gather(queries, xp.ascontiguousarray(field[None]), frame)[0]
