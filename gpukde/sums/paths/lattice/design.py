"""How fine a lattice and how wide a window a tolerance needs."""

import math
from dataclasses import dataclass

import numpy as np

from gpukde.backends.values import CELL, Frame, Request

LEAST_RATIO = 3.0
# A Gaussian is below 1e-345 here, so a lattice that reaches this far leaves no density for the careful pass.
FULL_REACH = 40.0


@dataclass(frozen=True)
class Design:
    """Windows of standard deviation ``a = sharpness * step`` on ``footprint`` nodes, for bandwidths ``h ≥ ratio * a``.

    Aliasing and truncation each stay below ``tolerance``, for every window along every axis.
    """

    tolerance: float
    sharpness: float
    footprint: int
    ratio: float
    single: bool

    @property
    def tail(self) -> float:
        """The standard deviations past which a Gaussian holds less than the tolerance."""
        return math.sqrt(-2 * math.log(self.tolerance))

    def reach(self, ratio: float) -> float:
        """Return the distance, in bandwidths, out to which a pair keeps its relative accuracy.

        For a pair r bandwidths apart the integrand peaks ``r / ratio`` of the window's deviations off its centre.
        """
        half_width = (self.footprint - CELL + 1) / 2 / self.sharpness
        return (half_width - self.tail * math.sqrt(1 - ratio**-2)) * ratio

    def ratio_of(self, bandwidth: np.ndarray, frame: Frame) -> float:
        """Return the least ratio of the bandwidth to a frame's window."""
        return float((bandwidth / (frame.sharpness * frame.steps)).min())

    def steps(self, bandwidth: np.ndarray) -> np.ndarray:
        """Return steps with short mantissas, so that a node's coordinate is exact however far it lies from zero."""
        mantissa, exponent = np.frexp(bandwidth / (self.ratio * self.sharpness))
        return np.ldexp(np.floor(mantissa * 64) / 64, exponent)

    def frame(self, steps: np.ndarray, runs: list[np.ndarray]) -> Frame:
        return Frame(steps, tuple(runs), self.footprint, self.sharpness, self.single)

    def serves(self, wanted: "Design") -> bool:
        return self.tolerance <= wanted.tolerance and (wanted.single or not self.single)


def relative_error(request: Request, single: bool) -> float:
    """Return the error of a sum within reach: a quarter of the tolerance by design, and rounding."""
    return request.rtol / 4 + (2e-6 if single else 1e-13)


def window_tolerance(request: Request) -> float:
    """Two kinds of error in two windows on each axis share the quarter; each derivative magnifies them."""
    return request.rtol / 4 / (4 * len(request.window.bandwidth)) / 2.5**request.order


def usual_reach(request: Request, total_weight: float, nearest: float = 6.0) -> float:
    """Return the reach that settles every query with a point of weight one within ``nearest`` bandwidths."""
    # Ordinary values, down to a thousandth of the largest, only take a little off ``nearest``.
    depth = math.log(max(5 * total_weight, 1.0) / request.rtol / min(1e3 * request.window.magnitudes.usual, 1.0))
    return min(FULL_REACH, math.sqrt(nearest**2 + 2 * depth + 7 * request.order))


def design(request: Request, reach: float, footprint: int | None = None) -> Design:
    """Return the coarsest lattice with this reach: by a wider window, or by a finer step if ``footprint`` is given."""
    tolerance, ratio, size = window_tolerance(request), LEAST_RATIO, footprint or 2 * CELL
    while True:
        sharpness = math.sqrt(math.log(2 / tolerance) / (2 * math.pi**2 * (1 - LEAST_RATIO**-2)))
        candidate = Design(tolerance, sharpness, size, ratio, request.single)
        if candidate.reach(ratio) >= reach:
            return candidate
        if footprint and candidate.reach(ratio) > 2 * ratio:
            ratio *= 1.05
        else:
            size += CELL
