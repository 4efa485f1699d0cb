"""Launching the Gaussian's sums on a grid in many dimensions."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpukde.backends.cuda import split, structs
from gpukde.backends.cuda.device import Device, blocks, instance, splits
from gpukde.backends.cuda.pacing import paced
from gpukde.backends.cuda.terms import in_groups
from gpukde.backends.cuda.tree import Tree
from gpukde.backends.values import Array, Points, Request, Sums

WARPS, FIRST, LAST = 2, 16, 32
MOST_TERMS = 3


def grid_sums(tree: Tree, axes: Sequence[np.ndarray], request: Request) -> Array:
    device, xp, points, n = tree.device, tree.xp, tree.arranged.points, len(tree.points)
    scale, shape = structs.GAUSSIAN_UNIT / request.window.bandwidth, tuple(map(len, axes))
    scaled = [(axis - centre) * factor for axis, centre, factor in zip(axes, tree.centre, scale, strict=True)]
    cut = 1 + int(np.argmin(abs(2 * np.cumsum(np.log(shape[:-1])) - math.log(math.prod(shape) / 2))))
    first, last = _side(device, scaled[:cut], FIRST), _side(device, scaled[cut:], LAST)
    shared = n, *split.points_and_boxes(tree, scale)

    def run(group: Request, _: Sequence[float]) -> list[Sums]:
        amounts, out = xp.empty((len(group.terms), n), np.float32), xp.zeros((len(group.terms), math.prod(shape)))
        for row, term in zip(amounts, group.terms, strict=True):
            row[...] = Points.amounts(points, term.value)
        kernel = instance("grid_sums", cut, len(axes) - cut, len(amounts))
        allowance = math.log2(points.total_weight / request.skip_share)
        for start, stop in paced(device, first[2] * last[2], n * FIRST * LAST * (3 + len(amounts)), WARPS):
            grid = blocks(stop - start, WARPS), splits(device, stop - start, n // 1024)
            device.launch(
                "grid.cu", kernel, grid, 32 * WARPS, shared, amounts, first, last, start, stop, allowance, out
            )
        return [Sums(0.0, out)]

    return in_groups(xp, run, request, [1.0], MOST_TERMS, MOST_TERMS)[0].scaled


def _side(device: Device, axes: Sequence[np.ndarray], size: int) -> tuple[Any, ...]:
    """Nodes too far out to be split go where no point reaches them."""
    shape = tuple(map(len, axes))
    numbers = _in_tiles(shape, size)
    places = np.unravel_index(np.where(numbers < 0, numbers[-size], numbers), shape)
    nodes = np.column_stack([axis[place] for axis, place in zip(axes, places, strict=True)])
    nodes[~(abs(nodes) < 2 * split.SPAN)] = 2.0**52
    high = np.rint(nodes * split.STEPS) / split.STEPS
    parts = np.stack([high, nodes - high], axis=-1).astype(np.float32)
    return device.xp.asarray(parts), device.xp.asarray(numbers), len(numbers) // size, math.prod(shape)


@functools.lru_cache(maxsize=16)
def _in_tiles(shape: tuple[int, ...], size: int) -> np.ndarray:
    """Return a grid's node numbers in compact runs of ``size``. The last is filled with −1."""
    places = np.indices(shape).reshape(len(shape), -1)

    def ordered(numbers: np.ndarray) -> np.ndarray:
        if len(numbers) <= size:
            return numbers
        numbers = numbers[np.argsort(places[np.ptp(places[:, numbers], axis=1).argmax(), numbers], kind="stable")]
        half = blocks(len(numbers), size) // 2 * size
        return np.concatenate([ordered(numbers[:half]), ordered(numbers[half:])])

    return np.r_[ordered(np.arange(places.shape[1])), np.full(-places.shape[1] % size, -1)]
