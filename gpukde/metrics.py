"""Minkowski norms."""

import math
from dataclasses import dataclass
from numbers import Real

LARGEST_EXPONENT = 32
NAMED_EXPONENTS = {"euclidean": 2.0, "manhattan": 1.0, "chebyshev": math.inf}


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


def is_norm(metric: object) -> bool:
    return isinstance(metric, Minkowski) or (isinstance(metric, str) and metric in NAMED_EXPONENTS)


def norm_exponent(metric: object) -> float:
    """Return the ``p`` of a norm, given by name or as a `Minkowski`."""
    if not is_norm(metric):
        raise ValueError(f"metric must be one of {list(NAMED_EXPONENTS)} or Minkowski(p), got {metric!r}.")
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
