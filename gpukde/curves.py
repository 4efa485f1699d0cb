"""Semi-metrics for curves. Each is a linear map into Euclidean space, so curves use the same sums as points.

A curve is a row of X: its values at the points of ``grid``, which increase and need not be even.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from scipy.interpolate import BSpline
from sklearn.base import BaseEstimator

from gpukde.backends.protocol import Backend
from gpukde.backends.values import Array, Points, probe_rows
from gpukde.names import as_lists

__all__ = ["L2", "PCA", "PLS", "Derivative"]

MOST_DEFAULT_KNOTS = 20
NEGLIGIBLE = 1e-12


class LinearMap(NamedTuple):
    """``(curves − centre) @ matrix``. A 1-D ``matrix`` is a diagonal. The centre keeps an offset out of the product."""

    centre: np.ndarray
    matrix: np.ndarray

    def __call__(self, xp: Any, curves: Array) -> Array:
        centred, matrix = curves - xp.asarray(self.centre), xp.asarray(self.matrix)
        if matrix.ndim == 1:
            centred *= matrix
            return centred
        # BLAS may round two copies of a row differently, which would break their tie.
        return xp.ascontiguousarray(xp.einsum("nk,kj->nj", centred, matrix))


class SemiMetric(BaseEstimator, ABC):
    """Holds settings only. What is learnt from the data belongs to the estimator that uses it."""

    grid: Any

    def learn(self, backend: Backend, curves: Points) -> LinearMap:
        """Return the map for training curves of positive weight. Their values, if any, are the responses."""
        probe = backend.to_host(curves.coordinates[backend.xp.asarray(probe_rows(len(curves), 65))])
        return LinearMap(np.sort(probe, axis=0)[len(probe) // 2], np.ascontiguousarray(self._matrix(backend, curves)))

    @abstractmethod
    def _matrix(self, backend: Backend, curves: Points) -> np.ndarray: ...

    def _read_grid(self, curves: Points) -> np.ndarray:
        name, size = type(self).__name__, len(curves.low)
        if size < 2:
            raise ValueError(f"{name} needs a curve in each row of X, with 2 or more columns; X has 1 feature(s).")
        if self.grid is None:
            return np.linspace(0, 1, size)
        expected = f"{name}'s grid must be {size} finite, increasing numbers, one for each column of X"
        try:
            grid = np.array(as_lists(self.grid), dtype=np.float64)
        except (TypeError, ValueError):
            raise ValueError(f"{expected}; got {self.grid!r}.") from None
        if grid.shape != (size,):
            raise ValueError(f"{expected}; got shape {grid.shape}.")
        if not (np.isfinite(grid).all() and (np.diff(grid) > 0).all()):
            raise ValueError(f"{expected}. Sort the grid and the columns together, and drop repeated points.")
        return grid

    def _trapezoid_roots(self, curves: Points) -> np.ndarray:
        """Return the square roots of the trapezoid rule's weights."""
        return np.sqrt(np.convolve(np.diff(self._read_grid(curves)), [0.5, 0.5]))

    def _read_count(self, name: str, least: int) -> int:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
            raise ValueError(f"{type(self).__name__}'s {name} must be an integer of {least} or more, got {value!r}.")
        return int(value)


@dataclass(eq=False, repr=False)
class L2(SemiMetric):
    """``(∫ (f − g)²)^½`` by the trapezoid rule. The default ``grid`` is even on [0, 1]."""

    grid: Any = None

    def _matrix(self, backend: Backend, curves: Points) -> np.ndarray:
        return self._trapezoid_roots(curves)


@dataclass(eq=False, repr=False)
class Derivative(SemiMetric):
    """``(∫ (D^q f − D^q g)²)^½`` for q = ``order``, taken exactly on least-squares splines (Ferraty and Vieu 2006).

    The splines have degree ``order + 2`` and ``knots`` even interior knots: by default 20, or fewer where that would
    leave under two grid points between a pair of knots. The default ``grid`` is even on [0, 1].
    """

    order: int = 2
    knots: int | None = None
    grid: Any = None

    def _matrix(self, backend: Backend, curves: Points) -> np.ndarray:
        order, grid = self._read_count("order", 0), self._read_grid(curves)
        degree, length = order + 2, grid[-1] - grid[0]
        if self.knots is None:
            supported = min(int(length / np.diff(grid).max() / 2 + 1e-9), len(grid) - degree) - 1
            knots = min(max(supported, 0), MOST_DEFAULT_KNOTS)
        else:
            knots = self._read_count("knots", 0)
        size = knots + degree + 1
        refusal = ValueError(
            f"Derivative(order={order}, knots={knots}) fits {size} spline coefficients, which the {len(grid)} grid "
            "points do not determine: they are too few, or leave too wide a gap. Use fewer knots or a lower order."
        )
        if size > len(grid):
            raise refusal
        breaks = np.linspace(0, 1, knots + 2)
        basis = BSpline(np.pad(breaks, degree, mode="edge"), np.eye(size), degree)
        design = basis((grid - grid[0]) / length)
        if np.linalg.cond(design) > 1e10:
            raise refusal
        # The derivative is quadratic between knots, so three Gauss nodes integrate its square exactly.
        nodes, weights = np.polynomial.legendre.leggauss(3)
        half = 0.5 / (knots + 1)
        at_nodes = basis((breaks[:-1, None] + half * (nodes + 1)).ravel(), nu=order)
        at_nodes *= np.sqrt(np.tile(half * weights, knots + 1))[:, None]
        _, lengths, axes = np.linalg.svd(at_nodes, full_matrices=False)
        root = (lengths[:, None] * axes)[: size - order]
        return (root @ np.linalg.pinv(design)).T * length ** (0.5 - order)


@dataclass(eq=False, repr=False)
class _Projection(SemiMetric):
    n_components: int = 3
    grid: Any = None

    def _factor(self, backend: Backend, curves: Points) -> tuple[np.ndarray, np.ndarray]:
        """Return a small table with the cross-products of the centred, weighted curves, and then of any responses.

        Also return the factor that each column of the curves has been given for its share of the grid.
        """
        xp, (n, d), count = backend.xp, curves.coordinates.shape, self._read_count("n_components", 1)
        if count > min(n, d):
            raise ValueError(
                f"{type(self).__name__}'s n_components={count} is more than the {n} sample(s) of {d} feature(s) "
                f"in X allow. Use at most {min(n, d)}."
            )
        roots = np.ones(d) if self.grid is None else self._trapezoid_roots(curves)
        table = (curves.coordinates - curves.coordinates[0]) * xp.asarray(roots)
        if curves.values is not None:
            table = xp.concatenate([table, curves.values.T - curves.values[:, 0]], axis=1)
        weights = xp.ones(n) if curves.weights is None else curves.weights
        table -= weights @ table / curves.total_weight
        table *= xp.sqrt(weights)[:, None]
        return backend.to_host(xp.linalg.qr(table, mode="r") if n > table.shape[1] else table).copy(), roots


class PCA(_Projection):
    """The distance between scores on the first ``n_components`` principal axes of the centred training curves.

    With a ``grid``, inner products are integrals by the trapezoid rule; without one, plain sums over the columns.
    """

    def _matrix(self, backend: Backend, curves: Points) -> np.ndarray:
        table, roots = self._factor(backend, curves)
        _, spreads, axes = np.linalg.svd(table, full_matrices=False)
        # An axis along which the training curves do not vary is arbitrary.
        axes *= (spreads > NEGLIGIBLE * spreads[0])[:, None]
        return roots[:, None] * axes[: self.n_components].T


class PLS(_Projection):
    """The distance between scores on the first ``n_components`` partial least-squares axes (Wold's NIPALS).

    Each axis has the greatest covariance with the response, or the class indicators, that earlier ones leave.
    ``grid`` is as for `PCA`.
    """

    def _matrix(self, backend: Backend, curves: Points) -> np.ndarray:
        table, roots = self._factor(backend, curves)
        x, y = np.split(table, [len(roots)], axis=1)
        least = NEGLIGIBLE * np.linalg.norm(x) * np.linalg.norm(y)
        rotations, loadings = np.zeros((2, len(roots), self.n_components))
        for j in range(self.n_components):
            axes, covariances, _ = np.linalg.svd(x.T @ y, full_matrices=False)
            if covariances[0] <= least:
                break
            scores = x @ axes[:, 0]
            rotations[:, j] = axes[:, 0] - rotations @ (axes[:, 0] @ loadings)
            loadings[:, j] = scores @ x / (scores @ scores)
            x = x - np.outer(scores, loadings[:, j])
        return roots[:, None] * rotations
