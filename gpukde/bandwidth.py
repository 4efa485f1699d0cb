"""Bandwidths, and the window that a kernel, a norm and a bandwidth make together."""

import math
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Literal, NamedTuple

import numpy as np

from gpukde.factors import Affinity, Mixing
from gpukde.kernels import Gaussian, Profile, Scaled, Tabulated, log_mass, share_within
from gpukde.names import as_lists


@dataclass(frozen=True)
class Nearest:
    """A bandwidth for each query: the radius midway between its k-th distance and the next larger one.

    ``k`` is a positive integer, or ``"cv"`` to choose it by leave-one-out cross-validation.
    """

    k: int | str

    def __post_init__(self) -> None:
        if self.k != "cv" and not (isinstance(self.k, Integral) and self.k >= 1):
            raise ValueError(f"The bandwidth Nearest(k) needs a positive integer or 'cv', got {self.k!r}.")


def check_bandwidth(bandwidth: object, d: int) -> np.ndarray:
    """Return a number, one number per column or a covariance matrix as an array of shape (d,) or (d, d)."""
    forms = f"a positive number, {d} of them (one per column) or a {d}x{d} covariance matrix"
    listed = as_lists(bandwidth)
    try:
        if isinstance(bandwidth, str | bool | None) or np.asarray(listed).dtype.kind in "Mm":
            raise TypeError
        value = np.array(listed, dtype=np.float64)
    except (TypeError, ValueError):
        raise ValueError(f"bandwidth must be {forms}, got {bandwidth!r}.") from None
    if value.shape not in ((), (d,), (d, d)):
        raise ValueError(f"bandwidth must be {forms}, got shape {value.shape}.")
    sizes = value.diagonal() if value.ndim == 2 else value
    if not (np.isfinite(value).all() and (sizes >= np.finfo(float).tiny).all()):
        raise ValueError(f"bandwidth must be positive and finite, got {value.tolist()}.")
    if value.ndim < 2:
        return np.full(d, value)
    correlation = _correlation(value)
    if not np.allclose(correlation, correlation.T, atol=1e-10) or np.linalg.eigvalsh(correlation)[0] <= 1e-14:
        raise ValueError("A bandwidth matrix is a covariance: it must be symmetric and positive definite.")
    return (value + value.T) / 2


def column_widths(bandwidth: np.ndarray) -> np.ndarray:
    """Return the bandwidth along each column."""
    return np.sqrt(bandwidth.diagonal()) if bandwidth.ndim == 2 else bandwidth


def scale_bandwidth(bandwidth: np.ndarray, factor: float) -> np.ndarray:
    """Return the bandwidth whose window is ``factor`` times as wide."""
    return bandwidth * factor**bandwidth.ndim


def resized(bandwidth: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Return the bandwidth stretched along each column to these widths."""
    if bandwidth.ndim == 1:
        return widths
    factors = widths / column_widths(bandwidth)
    return bandwidth * np.outer(factors, factors)


def whitening(bandwidth: np.ndarray) -> np.ndarray:
    """Return the matrix A for which ``u = (x − q) @ A`` is in units of the bandwidth.

    Columns are scaled first and the symmetric root of their correlation is taken, so that the window depends on
    neither the columns' units nor their order, under any norm.
    """
    if bandwidth.ndim == 1:
        return np.diag(1 / bandwidth)
    values, vectors = np.linalg.eigh(_correlation(bandwidth))
    return (vectors / np.sqrt(values)) @ vectors.T / column_widths(bandwidth)[:, None]


def log_determinant(bandwidth: np.ndarray) -> float:
    """Return ``log h^d``, or half the log determinant of a matrix."""
    log_widths = float(np.log(column_widths(bandwidth)).sum())
    return log_widths + (0.5 * float(np.linalg.slogdet(_correlation(bandwidth))[1]) if bandwidth.ndim == 2 else 0)


def _correlation(matrix: np.ndarray) -> np.ndarray:
    widths = column_widths(matrix)
    return matrix / widths / widths[:, None]


class Magnitudes(NamedTuple):
    """The ``least`` value that must keep its digits, and a ``usual`` small one, as shares of the largest."""

    least: float = 1.0
    usual: float = 1.0


@dataclass(frozen=True, eq=False)
class Window:
    """The weight ``profile(‖(x − q) / bandwidth‖_p)`` of a point x at a query q.

    ``bandwidth`` has shape (d,), or (d, d) for a covariance matrix. Backends see the first form only.
    The smaller the ``magnitudes``, the farther its tails are followed. With ``neighbours = k``, the bandwidth is in
    units of the radius midway between a query's k-th distance and the next larger one. ``mixing`` multiplies the
    weight by that of the factors, which are no part of x. With a ``sphere``, the first three coordinates lie on one
    of that radius.
    """

    profile: Profile
    bandwidth: np.ndarray
    p: float = 2.0
    magnitudes: Magnitudes = field(default=Magnitudes(), kw_only=True)
    neighbours: int = field(default=0, kw_only=True)
    mixing: Mixing | None = field(default=None, kw_only=True)
    sphere: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        if self.bandwidth.ndim == 2 and np.count_nonzero(self.bandwidth) == len(self.bandwidth):
            object.__setattr__(self, "bandwidth", column_widths(self.bandwidth))
        if len(self.bandwidth) == 1:
            object.__setattr__(self, "p", 2.0)

    @property
    def is_normal(self) -> bool:
        """Whether the window is a normal density, which factors over the axes."""
        return isinstance(self.profile, Gaussian) and self.p == 2

    @property
    def affinities(self) -> tuple[Affinity, ...]:
        return self.mixing.affinities if self.mixing else ()

    @property
    def may_be_empty(self) -> bool:
        """Whether some query could give no row any weight."""
        return self.profile.compact or bool(self.mixing and 0 in self.mixing.smoothing)

    @property
    def hides_columns(self) -> bool:
        """Whether a long way along one column can hide the way along the others."""
        return self.p > 2 or self.bandwidth.ndim == 2

    @property
    def box(self) -> np.ndarray:
        """The farthest that a point one bandwidth away can lie along each column."""
        widening = len(self.bandwidth) ** max(0.5 - 1 / self.p, 0) if self.bandwidth.ndim == 2 else 1
        return column_widths(self.bandwidth) * widening

    @property
    def log_volume(self) -> float:
        """``log(h^d c)``, the integral of a kernel's window."""
        assert not isinstance(self.profile, Tabulated)
        over_levels = self.mixing.log_total if self.mixing else 0.0
        if self.mixing and self.mixing.factors.alone:
            return over_levels
        widths = self.bandwidth[1:] if self.sphere else self.bandwidth
        if self.sphere:
            # The area within a chord is the plane's, up to the diameter.
            over_levels += math.log(share_within(self.profile, len(widths), np.array(2 * self.sphere / widths[0])))
        return log_determinant(widths) + log_mass(self.profile, len(widths), self.p) + over_levels

    def scaled(self, factor: float) -> "Window":
        return replace(self, bandwidth=scale_bandwidth(self.bandwidth, factor))

    def with_part(self, part: Scaled, form: Literal["squared", "convolved"]) -> "Window":
        """Return the window of a function derived from this one's kernel, such as its square."""
        bandwidth = scale_bandwidth(self.bandwidth, part.width)
        mixing = self.mixing and replace(self.mixing, form=form)
        return replace(self, profile=part.profile, bandwidth=bandwidth, magnitudes=Magnitudes(), mixing=mixing)

    def stretch_from(self, other: "Window") -> float | None:
        """Return how many times wider this window is than ``other``, or None if they differ in shape."""
        ratios = self.bandwidth / other.bandwidth
        alike = (self.profile, self.p, self.mixing) == (other.profile, other.p, other.mixing)
        return float(ratios[0]) if alike and np.ptp(ratios) <= 1e-15 * ratios[0] else None

    def divisors_and_radius(self) -> tuple[np.ndarray, float]:
        """Return the form ``r = ‖(x − q) / divisors‖ / radius`` in which a window's edge is decided.

        A round window divides by a power of two, which is exact, so that ``r < 1`` means ``‖x − q‖ < h`` on the
        user's own numbers: (5, 12) lies on the edge of h = 13.
        """
        h = self.bandwidth
        if self.p not in (1, 2) or (h != h[0]).any():
            return h, 1.0
        radius, exponent = math.frexp(h[0])
        return np.full(len(h), math.ldexp(1.0, exponent)), radius
