"""Why local methods fail in many dimensions: two formulas, and a Monte Carlo split of an estimator's error."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import clone

from gpukde.backends import HOST
from gpukde.progress import progress


def neighbourhood_edge(share: ArrayLike, dimensions: ArrayLike) -> Any:
    """Return ``share ** (1 / dimensions)``, the edge of the cube that holds this share of a unit cube's uniform data.

    The arguments broadcast against each other.
    """
    share = np.asarray(share, dtype=np.float64)
    if not ((share >= 0) & (share <= 1)).all():
        raise ValueError(f"share must be from 0 to 1, got {share}.")
    return share ** (1 / _at_least_one(dimensions, "dimensions"))


def nearest_distance(n: ArrayLike, dimensions: ArrayLike) -> Any:
    """Return ``(1 − 2^(−1/n)) ** (1 / dimensions)``, the median distance from the centre to the nearest of n points.

    The points are uniform in the unit ball. The arguments broadcast against each other.
    """
    return neighbourhood_edge(-np.expm1(-np.log(2) / _at_least_one(n, "n")), dimensions)


@dataclass(frozen=True, eq=False)
class ErrorSplit:
    """An estimator's error at each point, over repeated training sets: ``mse = bias_squared + variance``.

    ``mean`` is the mean estimate, ``bias`` is ``mean − truth``, and ``mse_error`` the Monte Carlo standard error of
    ``mse``. These are the moments of the runs themselves, so ``bias_squared`` is high by ``variance / repeats`` or so.
    """

    mean: np.ndarray
    bias: np.ndarray
    variance: np.ndarray
    mse_error: np.ndarray

    @property
    def bias_squared(self) -> np.ndarray:
        return self.bias**2

    @property
    def mse(self) -> np.ndarray:
        return self.bias_squared + self.variance


def bias_variance(
    estimator: Any,
    draw: Callable[[np.random.Generator], Any],
    points: Any,
    truth: Any,
    *,
    repeats: int = 200,
    method: str | None = None,
    random_state: Any = None,
) -> ErrorSplit:
    """Fit a clone of ``estimator`` to each of ``repeats`` training sets, and split its error at ``points``.

    ``draw(rng)`` returns a training set: the tuple ``(X, y)``, or X alone for a density. ``truth`` is what is being
    estimated at the points, or a function of them that gives it. ``method`` names what is called on the points; by
    default it is the estimator's ``predict``, or else its ``pdf`` or ``cdf``.
    """
    if not (isinstance(repeats, Integral) and repeats >= 2):
        raise ValueError(f"repeats must be an integer of 2 or more, got {repeats!r}.")
    names = [method] if method else ["predict", "pdf", "cdf"]
    if (method := next((name for name in names if hasattr(estimator, name)), None)) is None:
        raise ValueError(f"{type(estimator).__name__} has no method {' or '.join(names)}. Name one as method.")
    rng = np.random.default_rng(random_state)
    truth = HOST.asarray(truth(points) if callable(truth) else truth)
    errors, squares = _Moments(), _Moments()
    with progress(repeats, "training sets") as advance:
        for _ in range(repeats):
            data, model = draw(rng), clone(estimator)
            model.fit(*(data if isinstance(data, tuple) else (data,)))
            estimates = HOST.asarray(getattr(model, method)(points))
            if truth.size > 1 and truth.squeeze().shape != estimates.squeeze().shape:
                raise ValueError(f"truth has shape {truth.shape}, but {method} gives shape {estimates.shape}.")
            truth = truth.reshape(estimates.shape if truth.size > 1 else ())
            errors.add(error := estimates - truth)
            squares.add(error**2)
            advance()
    return ErrorSplit(truth + errors.mean, errors.mean, errors.variance, np.sqrt(squares.variance / (repeats - 1)))


class _Moments:
    """A running mean and variance by Welford's recurrence, so that memory does not grow with the repeats."""

    def __init__(self) -> None:
        self.count = 0
        self.mean: Any = 0.0
        self.variance: Any = 0.0

    def add(self, value: np.ndarray) -> None:
        self.count += 1
        step = value - self.mean
        self.mean = self.mean + step / self.count
        self.variance = self.variance + (step * (value - self.mean) - self.variance) / self.count


def _at_least_one(number: ArrayLike, name: str) -> np.ndarray:
    number = np.asarray(number, dtype=np.float64)
    if not (number >= 1).all():
        raise ValueError(f"{name} must be 1 or more, got {number}.")
    return number
