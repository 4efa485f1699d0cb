"""Places on a sphere as three coordinates, between which the Euclidean distance is the chord."""

import math
from typing import Any

import numpy as np

from gpukde.backends.values import Array

DEGREE = math.pi / 180


def placed(xp: Any, radius: float, rows: Array) -> Array:
    """Return rows that start with longitude and latitude, with three coordinates in their stead."""
    # Whole turns are exact in degrees, and so is the pole.
    turn, across = (
        (rows[:, 0] - 360 * xp.rint(rows[:, 0] / 360)) * DEGREE,
        xp.sin((90 - abs(rows[:, 1])) * DEGREE) * radius,
    )
    result = xp.empty((len(rows), rows.shape[1] + 1))
    result[:, 0], result[:, 1], result[:, 2] = (
        across * xp.cos(turn),
        across * xp.sin(turn),
        radius * xp.sin(rows[:, 1] * DEGREE),
    )
    result[:, 3:] = rows[:, 2:]
    return result


def in_degrees(xp: Any, coordinates: Array) -> Array:
    """Undo `placed`. Longitudes run from −180 to 180."""
    x, y, z = (coordinates[:, k] for k in range(3))
    result = coordinates[:, 1:].copy()
    result[:, 0], result[:, 1] = xp.arctan2(y, x) / DEGREE, xp.arctan2(z, xp.hypot(x, y)) / DEGREE
    return result


def east_and_north(xp: Any, coordinates: Array) -> tuple[Array, Array]:
    """Return the unit vectors at each place, (m, 3) each."""
    turn, rise = (in_degrees(xp, coordinates[:, :3]) * DEGREE).T
    east = xp.stack([-xp.sin(turn), xp.cos(turn), xp.zeros(len(turn))], axis=1)
    return east, xp.stack([-xp.sin(rise) * xp.cos(turn), -xp.sin(rise) * xp.sin(turn), xp.cos(rise)], axis=1)


def moved(xp: Any, radius: float, coordinates: Array, chords: Array, bearings: Array) -> Array:
    """Return the places at these chords from the given ones, in directions counted from the east."""
    (east, north), half = east_and_north(xp, coordinates), xp.minimum(chords / (2 * radius), 1)[:, None]
    along = east * xp.cos(bearings)[:, None] + north * xp.sin(bearings)[:, None]
    return coordinates * (1 - 2 * half**2) + along * (2 * radius * half * xp.sqrt(1 - half**2))


def arcs(xp: Any, radius: float, chords: Array) -> Array:
    return 2 * radius * xp.arcsin(xp.minimum(chords / (2 * radius), 1))


def flattened(xp: Any, radius: float, coordinates: Array, centre: np.ndarray) -> Array:
    """Return rows on Lambert's equal-area map about a direction, turned to the principal axes of their places there."""
    east, north = east_and_north(np, centre[None])
    offsets = coordinates[:, :3] @ xp.asarray(np.r_[east, north].T)
    chords = xp.linalg.norm(coordinates[:, :3] - xp.asarray(centre * radius / np.linalg.norm(centre)), axis=1)
    offsets *= (chords / xp.maximum(xp.hypot(offsets[:, 0], offsets[:, 1]), 1e-300))[:, None]
    (a, b), (_, c) = (offsets.T @ offsets).tolist()
    angle, result = math.atan2(2 * b, a - c) / 2, coordinates[:, 1:].copy()
    result[:, :2] = offsets @ xp.asarray([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    return result


def check_latitudes(low: float, high: float, label: str, name: str) -> None:
    if max(-low, high) > 90:
        raise ValueError(
            f"{name} has {low if -low > high else high:g} in {label}, and a latitude lies from -90 to 90. "
            "The order is longitude, latitude."
        )
