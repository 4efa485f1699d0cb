"""A Gaussian sum on a grid as a matrix product.

The window is a product over the axes. So the grid is ``Lᵀ R``, where L and R hold each row's products over the first
and the last axes, and no pair needs an exponential. Rounding is relative to each pair. A GPU takes the product in
float32, a small tile of nodes at a time, over the rows that are near enough to matter.
"""

import logging
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from gpukde.backends.protocol import GridBackend
from gpukde.backends.values import Array, Request, Sums, Term
from gpukde.bandwidth import Magnitudes
from gpukde.progress import progress
from gpukde.rows import Sample
from gpukde.sums.nodes import Nodes
from gpukde.sums.paths.lattice.pricing import Pricing
from gpukde.sums.paths.lattice.run import Layers
from gpukde.sums.paths.magnitudes import known_magnitudes

# Products of two such numbers are still normal ones, on which a CPU keeps its speed.
SMALLEST = 1e-150
MOST_SUMS = 2**27
# A pair of the tiled product takes this share of the instructions of a pair in other tiles.
TILED_SHARE = 0.3

log = logging.getLogger("gpukde.sums")


def by_product(plan: Any, nodes: Nodes, request: Request) -> Sums | None:
    """Return a fast pass, or None if it does not apply or tiles cost less."""
    window, geometry, xp, costs = request.window, plan.geometry, plan.xp, plan.backend.costs
    n, m, terms = len(plan), len(nodes), request.terms
    splits = window.is_normal and window.bandwidth.ndim == 1 and len(nodes.axes) > 1
    if not splits or window.neighbours or window.mixing or geometry.distances or geometry.domain:
        return None
    sizes = np.cumprod([len(axis) for axis in nodes.axes])
    cut = 1 + int(np.argmin(len(terms) * sizes[:-1] + m // sizes[:-1]))
    width = int(len(terms) * sizes[cut - 1] + m // sizes[cut - 1])
    cost = n * (m * len(terms) * costs.product + 2 * width * costs.lattice_node)
    if n * m <= costs.direct_pairs or m * len(terms) > MOST_SUMS:
        return None
    spacing = np.array([np.ptp(axis) / len(axis) for axis in nodes.axes])
    by_tiles = Pricing(plan.rows, None, request, Layers.of(request, 0)).by_tiles(m, spacing)
    if request.single and not request.order and len(nodes.axes) in costs.grid_dims and cost > TILED_SHARE * by_tiles:
        return _in_tiles(plan, nodes, request)
    if cost > by_tiles:
        return None
    log.debug("product")
    # Each node's scale is that of the nearest place within the rows' box.
    box = zip(nodes.axes, plan.rows.sketch.low, plan.rows.sketch.high, window.bandwidth, strict=True)
    gaps = [0.5 * ((axis - axis.clip(low, high)) / h) ** 2 for axis, low, high, h in box]
    step = max(costs.product_numbers // width, 256)
    scaled = plan.rows.reduce(operator.add, _part_sums, nodes.axes, gaps, request, cut, step)
    log_scale = -Nodes(xp, gaps).column(0)
    for k in range(1, len(gaps)):
        log_scale -= Nodes(xp, gaps).column(k)
    # Moments weigh what was flushed by its distance, and the exponents of far nodes are rounded.
    flushed = n * SMALLEST * (2e3 - 2 * log_scale) ** (request.order / 2) / window.magnitudes.least
    return Sums(log_scale, scaled, flushed - 1e-15 * log_scale * scaled[0])


def _in_tiles(plan: Any, nodes: Nodes, request: Request) -> Sums:
    """It goes as deep as all but a few windows need: those whose mean is nearly zero."""
    log.debug("tiled product")
    xp, (least, usual) = plan.xp, request.window.magnitudes
    first = replace(request, window=replace(request.window, magnitudes=Magnitudes(max(least, usual / 1000))))
    sums = Sums(xp.zeros(len(nodes)), plan.rows.reduce(operator.add, _tiled_part, nodes.axes, first))
    underflow = 2.0**-180 if plan.rows.lightest * least > 2.0**-125 else 2.0**-125
    with np.errstate(over="ignore"):
        lost = (sums.total * first.skip_share + len(plan) * underflow) / known_magnitudes(xp, sums, request, least)
    return replace(sums, error=sums.total * 2e-6 + lost)


def _tiled_part(part: Sample, axes: Sequence[np.ndarray], request: Request) -> Array:
    if not len(part):
        return 0.0
    return cast(GridBackend, part.backend).grid_sums(part.tree(request.window.bandwidth, math.inf), axes, request)


def _part_sums(
    part: Sample, axes: Sequence[np.ndarray], gaps: Sequence[np.ndarray], request: Request, cut: int, step: int
) -> Array:
    xp, terms, points = part.xp, request.terms, part.points
    nodes, shifts = [xp.asarray(axis) for axis in axes], [xp.asarray(gap) for gap in gaps]
    # Terms with the same moments along the last axes share R.
    sharing: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for number, term in enumerate(terms):
        sharing[tuple(sorted(k for k in term.axes if k >= cut))].append(number)
    first, last = (math.prod(map(len, some)) for some in (axes[:cut], axes[cut:]))
    totals = {key: xp.zeros((len(numbers) * first, last)) for key, numbers in sharing.items()}
    with progress(math.ceil(len(part) / step)) as advance:
        for start in range(0, len(part), step):
            rows = slice(start, start + step)
            offsets = [
                (points.coordinates[rows, k] - axis[:, None]) / float(request.window.bandwidth[k])
                for k, axis in enumerate(nodes)
            ]
            logs = [shift[:, None] - 0.5 * u * u for shift, u in zip(shifts, offsets, strict=True)]
            factors = [xp.exp(xp.clip(each, math.log(SMALLEST) - 1, 0.0)) for each in logs]
            factors = [factor * (factor >= SMALLEST) for factor in factors]
            for key, numbers in sharing.items():
                left = [
                    _products(xp, factors[:cut], offsets[:cut], terms[k], points.amounts(terms[k].value, rows))
                    for k in numbers
                ]
                right = _products(xp, factors[cut:], offsets[cut:], Term(0, tuple(k - cut for k in key)), 1.0)
                totals[key] += xp.concatenate(left) @ right.T
            advance()
    scaled = xp.empty((len(terms), first * last))
    for key, numbers in sharing.items():
        scaled[xp.asarray(numbers)] = totals.pop(key).reshape(len(numbers), -1)
    return scaled


def _products(xp: Any, factors: Sequence[Array], offsets: Sequence[Array], term: Term, amounts: Any) -> Array:
    """Return (nodes, rows) products over these axes, with the term's moments along them."""
    found = amounts * xp.ones((1, factors[0].shape[1]))
    for k, (factor, u) in enumerate(zip(factors, offsets, strict=True)):
        factor = factor * u ** term.axes.count(k)
        found = (found[:, None] * factor).reshape(-1, factor.shape[1])
        found *= abs(found) >= SMALLEST
    return found
