"""Minkowski norms, and the sphere."""

import math
from dataclasses import dataclass
from numbers import Real

LARGEST_EXPONENT = 32
NAMED_EXPONENTS = {"euclidean": 2.0, "manhattan": 1.0, "chebyshev": math.inf}
# What scikit-learn and SciPy call ours.
OTHER_NAMES = {
    "l1": "'manhattan'",
    "cityblock": "'manhattan'",
    "l2": "'euclidean'",
    "infinity": "'chebyshev'",
    "minkowski": "Minkowski(p)",
    "haversine": "Sphere(), which takes longitude and then latitude, in degrees",
}


@dataclass(frozen=True)
class Minkowski:
    """The norm ``(Σ |u_k|^p)^(1/p)``, for ``1 ≤ p ≤ 32`` or ``p = inf``."""

    p: float

    def __post_init__(self) -> None:
        if not (isinstance(self.p, Real) and (1 <= self.p <= LARGEST_EXPONENT or self.p == math.inf)):
            raise ValueError(
                f"Minkowski(p) needs 1 <= p <= {LARGEST_EXPONENT} or p = inf, got {self.p!r}. "
                "For a larger p use metric='chebyshev'."
            )


@dataclass(frozen=True)
class Sphere:
    """The first two columns are longitude and latitude, in degrees. They share one bandwidth, in the radius's unit.

    The default is the Earth's mean radius in km. A kernel is taken of the chord between two places.
    """

    radius: float = 6371.0088

    def __post_init__(self) -> None:
        if not (isinstance(self.radius, Real) and 1e-100 < float(self.radius) < 1e100):
            raise ValueError(f"Sphere(radius) needs a positive number, got {self.radius!r}.")


def our_word(metric: object) -> str:
    """Return a sentence for the end of an error, if this is another library's name for a metric of ours."""
    return f" Use {OTHER_NAMES[metric]}." if isinstance(metric, str) and metric in OTHER_NAMES else ""


def is_norm(metric: object) -> bool:
    return isinstance(metric, Minkowski) or (isinstance(metric, str) and metric in NAMED_EXPONENTS)


def norm_exponent(metric: object) -> float:
    """Return the ``p`` of a norm, given by name or as a `Minkowski`."""
    if not is_norm(metric):
        raise ValueError(
            f"metric must be one of {list(NAMED_EXPONENTS)} or Minkowski(p), got {metric!r}.{our_word(metric)}"
        )
    return float(metric.p) if isinstance(metric, Minkowski) else NAMED_EXPONENTS[str(metric)]


def log_ball_volume(d: int, p: float) -> float:
    """Return the log volume of the unit ball, ``(2 Γ(1 + 1/p))^d / Γ(1 + d/p)``."""
    return d * (math.log(2) + math.lgamma(1 + 1 / p)) - math.lgamma(1 + d / p)


def ball_second_moment(d: int, p: float) -> float:
    """Return the mean of ``u_1²`` over the unit ball."""
    if p == math.inf:
        return 1 / 3
    gamma = math.lgamma
    return math.exp(gamma(3 / p) - gamma(1 / p) + gamma(1 + d / p) - gamma(1 + (d + 2) / p))
