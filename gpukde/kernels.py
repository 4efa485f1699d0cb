"""The kernels: profile, support, constants and self-convolution.

A profile is a function of the distance ``r = ‖q − x‖ / h`` with value one at zero.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial
from scipy.interpolate import CubicSpline
from scipy.special import betaln

from gpukde.metrics import ball_second_moment, log_ball_volume

TABLE_PIECES = 1024


@dataclass(frozen=True)
class Gaussian:
    """``exp(−r² / 2)``."""

    compact = False
    has_step = False

    def __call__(self, r: np.ndarray) -> np.ndarray:
        return np.exp(-0.5 * r * r)

    def log_radial_moment(self, k: int) -> float:
        """Return ``log ∫ K(r) r^(k−1) dr``."""
        return (k / 2 - 1) * math.log(2) + math.lgamma(k / 2)

    def squared(self) -> "Scaled":
        return Scaled(1.0, self, math.sqrt(0.5))


@dataclass(frozen=True)
class Power:
    """``(1 − r^inner)^outer`` for ``r < 1`` strictly, and zero beyond."""

    inner: int
    outer: int
    compact = True

    @property
    def has_step(self) -> bool:
        return self.outer == 0

    def __call__(self, r: np.ndarray) -> np.ndarray:
        if self.has_step:
            return (r < 1).astype(r.dtype)
        base = np.minimum(r, 1)
        base = 1 - (base * base if self.inner == 2 else base)
        return base if self.outer == 1 else base**self.outer

    def descent(self, r: np.ndarray) -> np.ndarray:
        """Return ``−K′(r)``."""
        inside = np.minimum(r, 1)
        rest = (1 - inside**self.inner) ** max(self.outer - 1, 0)
        return np.where(r < 1, self.inner * self.outer * inside ** (self.inner - 1) * rest, 0.0)

    @functools.cache  # noqa: B019 (there are only a few kernels)
    def polynomial(self) -> Polynomial:
        return (1 - Polynomial([0.0, 1.0]) ** self.inner) ** self.outer

    def log_radial_moment(self, k: int) -> float:
        """Return ``log ∫ K(r) r^(k−1) dr``."""
        return float(betaln(k / self.inner, self.outer + 1)) - math.log(self.inner)

    def squared(self) -> "Scaled":
        return Scaled(1.0, Power(self.inner, 2 * self.outer), 1.0)


@dataclass(frozen=True, eq=False)
class Tabulated:
    """A piecewise cubic in ``√(1 − r)``, a variable in which self-convolutions are smooth up to their edge.

    ``cubics`` has shape (TABLE_PIECES, 4), highest power first, in each piece's own coordinate from 0 to 1.
    """

    cubics: np.ndarray
    compact = True
    has_step = False

    def __call__(self, r: np.ndarray) -> np.ndarray:
        position = np.sqrt(1 - np.minimum(r, 1)) * TABLE_PIECES
        piece = np.minimum(position.astype(np.intp), TABLE_PIECES - 1)
        position -= piece
        value = self.cubics[:, 0].take(piece)
        for coefficients in self.cubics.T[1:]:
            value *= position
            value += coefficients.take(piece)
        return value


Kernel = Gaussian | Power
Profile = Gaussian | Power | Tabulated


class Scaled(NamedTuple):
    """The function ``height * profile(r / width)``."""

    height: float
    profile: Profile
    width: float


GAUSSIAN = Gaussian()
KERNELS: dict[str, Kernel] = {
    "gaussian": GAUSSIAN,
    "epanechnikov": Power(2, 1),
    "triangular": Power(1, 1),
    "rectangular": Power(2, 0),
    "biweight": Power(2, 2),
}

# K ∗ K on the line, as (height, b, width) for each height * (1 − r / width)^b.
_LINE_CONVOLUTIONS = {
    KERNELS["epanechnikov"]: [(5, 3, 2), (-5, 4, 2), (1, 5, 2)],
    KERNELS["triangular"]: [(2, 3, 2), (-1, 3, 1)],
    KERNELS["rectangular"]: [(1, 1, 2)],
    KERNELS["biweight"]: [(21, 5, 2), (-42, 6, 2), (30, 7, 2), (-9, 8, 2), (1, 9, 2)],
}


def get_kernel(name: object) -> Kernel:
    if not isinstance(name, str) or name not in KERNELS:
        ours = {"tophat": "rectangular", "uniform": "rectangular", "linear": "triangular", "quartic": "biweight"}
        hint = f" Use {ours[str(name)]!r}." if str(name) in ours else ""
        raise ValueError(f"kernel must be one of {list(KERNELS)}, got {name!r}.{hint}")
    return KERNELS[name]


def log_mass(kernel: Kernel, d: int, p: float = 2.0) -> float:
    """Return ``log c``, the integral of the profile over R^d under the norm with exponent ``p``."""
    return math.log(d) + log_ball_volume(d, p) + kernel.log_radial_moment(d)


def share_within(kernel: Kernel, d: int, radii: np.ndarray) -> np.ndarray:
    """Return the share of a Euclidean kernel's mass in d columns whose first two lie within each radius."""
    if isinstance(kernel, Gaussian):
        return -np.expm1(-0.5 * radii**2)
    nodes, weights = np.polynomial.legendre.leggauss(200)
    # The mass outside lies at distances s past the radius, in directions whose share is a beta tail.
    edge = np.minimum(radii, 1)[..., None]
    s = edge + (1 - edge) * ((nodes + 1) / 2) ** 2
    outside = kernel(s) * s ** (d - 1) * (1 - (edge / s) ** 2) ** (d / 2 - 1) * (1 - edge) * (nodes + 1) / 2
    return 1 - outside @ weights / math.exp(kernel.log_radial_moment(d))


def log_roughness(kernel: Kernel, d: int, p: float = 2.0) -> float:
    """Return ``log R(K) = log ∫ K²`` for the kernel scaled to unit mass."""
    _, square, width = kernel.squared()
    assert not isinstance(square, Tabulated)
    return log_mass(square, d, p) + d * math.log(width) - 2 * log_mass(kernel, d, p)


def second_moment(kernel: Kernel, d: int, p: float = 2.0) -> float:
    """Return ``μ₂(K) = ∫ u_1² K`` for the kernel scaled to unit mass."""
    mean_square_radius = math.exp(kernel.log_radial_moment(d + 2) - kernel.log_radial_moment(d))
    return mean_square_radius * ball_second_moment(d, p) * (d + 2) / d


def equivalent_width(kernel: Kernel, d: int, p: float = 2.0) -> float:
    """Return the bandwidth that smooths as much as a Euclidean Gaussian of bandwidth one.

    It is the ratio of the two kernels' ``(R(K) / μ₂²)^(1/(d+4))`` (Marron and Nolan 1988).
    """
    log_ratio = log_roughness(kernel, d, p) - log_roughness(GAUSSIAN, d) - 2 * math.log(second_moment(kernel, d, p))
    return math.exp(log_ratio / (d + 4))


@functools.cache
def self_convolution(kernel: Kernel, d: int) -> tuple[Scaled, ...]:
    """Return parts that add up to ``(K ∗ K)(r) / R(K)`` under the Euclidean norm."""
    if isinstance(kernel, Gaussian):
        return (Scaled(1.0, kernel, math.sqrt(2)),)
    if d == 1:
        return tuple(Scaled(height, Power(1, b), width) for height, b, width in _LINE_CONVOLUTIONS[kernel])
    knots = np.arange(TABLE_PIECES + 1)
    overlap = _overlap(kernel, d, 2 * (1 - (knots / TABLE_PIECES) ** 2))
    return (Scaled(1.0, Tabulated(np.ascontiguousarray(CubicSpline(knots, overlap / overlap[-1]).c.T)), 2.0),)


def _overlap(kernel: Power, d: int, shifts: np.ndarray) -> np.ndarray:
    """Integrate ``K(‖x‖) K(‖x − t e₁‖)`` over the half lens ``x₁ > t / 2``, up to a constant, for each shift t.

    With ``x₁ = cos φ`` the integrand is smooth, but for the triangular kernel's tip at ``x₁ = t``: split there.
    """
    nodes, weights = np.polynomial.legendre.leggauss(32 + d // 4)
    nodes, weights = (nodes + 1) / 2, weights / 2
    t = shifts[:, None, None]
    tip, end = np.arccos(np.minimum(t, 1)), np.arccos(t / 2)
    total = np.zeros(len(shifts))
    for start, stop in ((0 * tip, tip), (tip, end)):
        angle = start + (stop - start) * nodes[:, None]
        along, across = np.cos(angle), np.sin(angle) * nodes
        product = kernel(np.sqrt(along**2 + across**2)) * kernel(np.sqrt((along - t) ** 2 + across**2))
        total += (product * across ** (d - 2) * np.sin(angle) ** 2 * (stop - start)) @ weights @ weights
    return total
