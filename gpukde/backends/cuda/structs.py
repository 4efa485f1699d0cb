"""Python's side of the structs that the kernels share. Each tuple lists a struct's fields in order."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpukde.backends.cuda.device import Device
from gpukde.backends.cuda.pacing import Slots
from gpukde.backends.values import Array, Points, Queries, comparisons
from gpukde.bandwidth import Window
from gpukde.kernels import Gaussian, Profile, Tabulated

LEAF = 32
MOST_LEVELS = 7
MOST_WINDOWS = 4
GAUSSIAN_UNIT = math.sqrt(0.5 / math.log(2))
# Above this exponent, powers of a distance leave float32's range.
LARGEST_SINGLE_P = 5


class PointsStruct(NamedTuple):
    x: Array
    size: int
    dims: int
    row_step: int
    axis_step: int
    weights: Array | None
    log_weights: Array | None
    values: Array | None
    rows: Array | None
    total_weight: float


def levels_struct(levels: Sequence[Array]) -> tuple[Any, ...]:
    return len(levels), *levels, *[None] * (MOST_LEVELS - len(levels))


class Screen(NamedTuple):
    """Levels of lower bounds, in ``unit``, on the distances to the leaves from the queries from ``first`` on."""

    levels: tuple[Any, ...] = levels_struct([])
    first: int = 0
    unit: float = 1.0


def queries_struct(queries: Queries, slots: Slots) -> tuple[Any, ...]:
    extras = queries.exclude, queries.radii, queries.origins, queries.log_floor
    return queries.coordinates, len(queries), slots, *extras


class KeysStruct(NamedTuple):
    size: int = 0
    tabled: int = 0
    of_rows: Array | None = None
    of_queries: Array | None = None
    rules: Array | None = None
    costs: Array | None = None
    single_costs: Array | None = None


def keys_struct(device: Device, points: Points, order: Array | None, queries: Queries, window: Window) -> KeysStruct:
    """``order`` lists the rows as the kernel meets them, if that is not their own order."""
    if not (compared := sorted(comparisons(points, queries, window), key=lambda each: each.affinity.table is None)):
        return KeysStruct()
    xp, unit, (affinities, *keys) = device.xp, -1 / math.log(2), zip(*compared, strict=True)
    tables = [each.table.ravel() * unit for each in affinities if each.table is not None]
    rules = [
        (each.same * unit, each.other * unit) if each.table is None else (sum(map(len, tables[:k])), each.size)
        for k, each in enumerate(affinities)
    ]
    of_rows, of_queries = (xp.ascontiguousarray(xp.stack(columns, axis=1)) for columns in keys)
    costs = xp.asarray(np.concatenate([*tables, [0.0]]))
    of_rows = of_rows if order is None else of_rows.take(order, axis=0)
    numbers = constant(device, np.array(rules, np.float64)), costs, costs.astype(np.float32)
    return KeysStruct(len(compared), len(tables), of_rows, of_queries, *numbers)


def window_struct(device: Device, window: Window) -> tuple[Any, ...]:
    divisors, radius = window.divisors_and_radius()
    both = constant(device, np.concatenate([divisors, 1 / divisors]))
    table = constant(device, window.profile.cubics) if isinstance(window.profile, Tabulated) else None
    divide = window.profile.compact and bool((np.frexp(divisors)[0] != 0.5).any())
    return (
        both,
        both[len(divisors) :],
        table,
        float(radius),
        float(window.p),
        int(divide),
        *profile_code(window.profile),
    )


def narrowing(stretches: Sequence[float]) -> list[float]:
    return [1 / stretch for stretch in stretches] + [1.0] * (MOST_WINDOWS - len(stretches))


def profile_code(profile: Profile) -> tuple[int, int]:
    """Return INNER and OUTER."""
    if isinstance(profile, Gaussian | Tabulated):
        return (0 if isinstance(profile, Gaussian) else 3), 0
    return profile.inner, profile.outer


def norm_code(p: float) -> int:
    return {1.0: 1, 2.0: 2, math.inf: 3}.get(p, 0)


def fits_single(p: float) -> bool:
    return p <= LARGEST_SINGLE_P or p == math.inf


def real(single: bool) -> str:
    return "float" if single else "double"


def constant(device: Device, array: np.ndarray) -> Array:
    """Return a small table on the device, uploading it only if it has not been seen lately."""
    return _uploaded(device, array.tobytes(), array.dtype.char)


@functools.lru_cache(maxsize=64)
def _uploaded(device: Device, data: bytes, dtype: str) -> Array:
    array = device.xp.asarray(np.frombuffer(data, dtype))
    device.synchronize()
    return array
