"""Distances by the plain formula, one axis after another, as the CUDA kernels and the tests' oracle add them."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np


def fold(components: Iterable[np.ndarray], p: float) -> np.ndarray:
    """Return ``Σ |u_k|^p``, or the largest ``|u_k|``. The components are overwritten."""
    total = None
    for u in components:
        if p == 2:
            u *= u
        else:
            np.abs(u, out=u)
            if p not in (1, math.inf):
                u **= p
        total = u if total is None else (np.maximum if p == math.inf else np.add)(total, u, out=total)
    assert total is not None
    return total


def norm(components: Iterable[np.ndarray], p: float) -> np.ndarray:
    """Return the norm of vectors given one axis at a time. The components are overwritten."""
    total = fold(components, p)
    if p == 2:
        return np.sqrt(total, out=total)
    return total if p in (1, math.inf) else np.power(total, 1 / p, out=total)


def differences(points: np.ndarray, queries: np.ndarray, divisors: np.ndarray) -> Iterable[np.ndarray]:
    """Yield ``(x_k − q_k) / divisors[k]``, (n, m) each, for points (d, n) and queries (d, m)."""
    for x, q, divisor in zip(points, queries, divisors, strict=True):
        u = x[:, None] - q
        if math.frexp(divisor)[0] != 0.5:
            u /= divisor
        elif divisor != 1:
            u *= 1 / divisor
        yield u


def at_least(block: np.ndarray, least: float) -> np.ndarray:
    """NumPy vectorises ``clip`` against a scalar, but not ``maximum``."""
    return block.clip(least, np.inf, out=block)


def box_gaps(low: np.ndarray, high: np.ndarray, boxes: Any, scales: np.ndarray, p: float) -> np.ndarray:
    """Return the (m, boxes) distances from boxes ``low``, ``high`` (d, m) to ``boxes`` (2, d, boxes), over scales."""
    gaps = np.maximum(boxes[0][:, None] - high[..., None], low[..., None] - boxes[1][:, None])
    at_least(gaps, 0.0)
    gaps /= scales[:, None, None]
    return norm(gaps, p) if len(gaps) <= 8 else np.linalg.norm(gaps, p, axis=0)
