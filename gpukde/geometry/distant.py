"""The images of a query far from every row, for a Gaussian under a matrix or a norm with p > 2.

A long way along one column then hides the way along the others, so images count from about as far off. Under the
Chebyshev norm all that lie nearer than the nearest row weigh the same. Two of them stand for the rest: they have the
same total, mean and variance, which is all that the terms ask.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpukde.backends.values import Array
from gpukde.bandwidth import Window
from gpukde.geometry.domain import Domain
from gpukde.geometry.images import BATCH, Images

MOST_IMAGES = 10**5


def distant_images(
    xp: Any, domain: Domain, window: Window, queries: Array, nearest: Array, reach: Array
) -> Iterator[tuple[Images, Array]]:
    """Yield batches of images, the queries themselves among them, and the log of how many each stands for.

    No image of a row is within ``nearest`` bandwidths of its query, and none beyond ``reach`` matters.
    """
    repeats = domain.repeats / window.box
    inner, outer = {}, {}
    for k in np.flatnonzero(np.isfinite(repeats)).tolist():
        repeat, p = float(repeats[k]), window.p
        # What is left of the reach along this column, once the others have taken their part of the nearest distance.
        others = xp.maximum(nearest - repeat, 0) / xp.maximum(reach, 1e-300)
        outer[k] = xp.floor((reach if p == math.inf else reach * (1 - others**p) ** (1 / p)) / repeat) + 1
        inner[k] = xp.maximum(xp.floor(nearest / repeat) - 1, 0) * (p == math.inf)
    edges = {k: int((outer[k] - inner[k]).max()) for k in outer}
    shape = [(1 if domain.periodic[k] else 2) * (2 + 2 * edges[k] if k in edges else 1) for k in domain.columns]
    if (each := math.prod(shape)) > MOST_IMAGES:
        raise ValueError(
            f"A query lies {float(nearest.max()):.3g} bandwidths from the data. Under this window and these "
            f"{domain.settings}, {each:,} images of it count, and the limit is {MOST_IMAGES:,}. "
            "Use metric='euclidean' with no matrix, a compact kernel, or nearer queries."
        )
    for start in range(0, len(queries) * each, BATCH // 4):
        rows, choice = xp.divmod(xp.arange(start, min(start + BATCH // 4, len(queries) * each)), each)
        coordinates, log_counts = queries[rows], xp.zeros(len(rows))
        signs = xp.ones_like(coordinates)
        for k, count in zip(domain.columns, shape, strict=True):
            choice, place = xp.divmod(choice, count)
            if not domain.periodic[k]:
                place, mirrored = xp.divmod(place, 2)
                wall = float(domain.low[k] if np.isfinite(domain.low[k]) else domain.high[k])
                signs[:, k] -= 2 * mirrored
                coordinates[:, k] = coordinates[:, k] * signs[:, k] + 2 * wall * mirrored
            if k in edges:
                (step, side), held = xp.divmod(place, 2), inner[k][rows]
                turns = xp.where(step > 0, held + step, xp.sqrt(held * (held + 1) / 3))
                coordinates[:, k] += (1 - 2 * side) * turns * float(domain.repeats[k])
                log_counts += xp.log(xp.where(step > 0, 1.0, held + 0.5))
        yield Images(rows, coordinates, None, signs), log_counts
