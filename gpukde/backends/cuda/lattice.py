"""Launching the lattice's spread and gather."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpukde.backends.cuda import structs
from gpukde.backends.cuda.device import Device, blocks, instance
from gpukde.backends.cuda.pacing import paced
from gpukde.backends.values import Array, Frame, Points

BLOCK_POINTS = 128
MOST_THREADS = 448


def _frame_struct(device: Device, frame: Frame, layers: Array | None) -> tuple[Any, ...]:
    most = max(len(runs) for runs in frame.runs)
    table = np.zeros((len(frame.runs), most, 3))
    for rows, runs, offsets in zip(table, frame.runs, frame.offsets, strict=True):
        rows[: len(runs), :2], rows[: len(runs), 2] = runs, offsets[:-1]
    return (
        structs.constant(device, table),
        most,
        frame.shape,
        frame.steps.tolist(),
        structs.GAUSSIAN_UNIT / frame.sharpness,
        None if layers is None else device.xp.ascontiguousarray(layers),
        frame.layers,
    )


def _cell_order(device: Device, points: Array, described: tuple[Any, ...]) -> Array:
    n, d = points.shape
    keys = device.xp.empty(n, np.int32)
    device.launch("lattice.cu", instance("cell_keys", d), (blocks(n, 256),), 256, described, points, n, keys)
    return device.xp.argsort(keys)


def _point_cost(device: Device, frame: Frame) -> float:
    return (500 + 4 * frame.footprint ** len(frame.steps)) * (1 if frame.single else device.double_slowdown)


def spread(device: Device, points: Points, columns: Sequence[int], frame: Frame, layers: Array | None) -> Array:
    n, d = points.coordinates.shape
    described = _frame_struct(device, frame, layers)
    order = _cell_order(device, points.coordinates, described)
    lines = frame.footprint ** (d - 1)
    groups = blocks(lines, MOST_THREADS)
    threads = 32 * blocks(lines, 32 * groups)
    kernel = instance("spread", structs.real(frame.single), d, frame.footprint, threads)
    fields = device.xp.zeros((len(columns), *frame.stacked))
    for field, column in zip(fields, columns, strict=True):
        values = points.values[column - 1] if column and points.values is not None else None
        for first, stop in paced(device, n, _point_cost(device, frame), BLOCK_POINTS):
            inputs = points.coordinates, points.weights, values, order, first, stop
            device.launch(
                "lattice.cu", kernel, (blocks(stop - first, BLOCK_POINTS), groups), threads, described, inputs, field
            )
    return fields


def gather(device: Device, queries: Array, fields: Array, frame: Frame, layers: Array | None) -> Array:
    m, d = queries.shape
    described = _frame_struct(device, frame, layers)
    # Ordering the queries pays once each reads enough of the lattice, and sooner where layers outgrow the cache.
    reads = len(fields) * frame.footprint**d * (1 if frame.single else 2) * frame.layers
    order = _cell_order(device, queries, described) if reads > 1000 and m * math.sqrt(reads) > 2**20 else None
    fields = fields.astype(np.float32 if frame.single else np.float64, order="C", copy=False)
    out = device.xp.empty((len(fields), m))
    kernel = instance("gather", structs.real(frame.single), d, frame.footprint)
    for first, stop in paced(device, m, len(fields) * _point_cost(device, frame), 128):
        device.launch(
            "lattice.cu",
            kernel,
            (blocks(stop - first, 128), len(fields)),
            128,
            described,
            queries,
            order,
            m,
            first,
            stop,
            fields,
            out,
        )
    return out
