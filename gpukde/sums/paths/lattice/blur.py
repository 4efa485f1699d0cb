"""The middle Gaussian: a banded matrix along each axis, from lattice nodes to target coordinates."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from gpukde.backends.host.threads import serial_blas
from gpukde.backends.values import Array, Frame, Term
from gpukde.geometry.images import AxisImages, Mirrors

BLOCK = 64
GATHERED_NUMBERS = 2**23
LEAST_THREADED_NODES = 2**20


class AxisBlur:
    """Applies ``G_b`` along axis k of ``source``, where b completes the windows of ``source`` and ``target`` to h.

    ``target`` is a second lattice, or the coordinates of a grid's axis. Entries are multiplied by ``exp(boost)``.
    With ``mirrors`` it blurs to the targets' images too, and adds those to their targets.
    """

    def __init__(
        self,
        xp: Any,
        source: Frame,
        target: Frame | np.ndarray,
        k: int,
        h: float,
        reach: float,
        tail: float,
        boost: float,
        mirrors: Mirrors | None,
    ) -> None:
        frames = [source, target] if isinstance(target, Frame) else [source]
        nodes, targets = source.nodes(k), target.nodes(k) if isinstance(target, Frame) else target
        self.images = None
        if mirrors:
            margin = target.footprint * target.steps[k] / h if isinstance(target, Frame) else 0
            self.images = AxisImages(targets, k, mirrors, (reach + margin) ** 2)
            targets = self.images.nodes
        windows = sum((frame.sharpness * frame.steps[k] / h) ** 2 for frame in frames)
        self.xp, self.widening = xp, 1 / math.sqrt(1 - windows)
        b = h / self.widening
        band = b * (reach / self.widening + tail * math.sqrt(windows))
        self.rows, length = None, len(nodes)
        if is_banded(len(nodes), 1):
            blocks, self.kept = _blocks(xp, targets, 4 * band if isinstance(target, Frame) else math.inf)
            starts = np.searchsorted(nodes, blocks[:, 0] - band)
            length = max(1, int((np.searchsorted(nodes, blocks[:, -1] + band) - starts).max()))
        if is_banded(len(nodes), length):
            starts = np.minimum(starts, len(nodes) - length)
            self.rows = xp.asarray(starts)[:, None] + xp.arange(length)
            # Between lattices of one step, most blocks have the matrix of the one before.
            fresh = ~_alike(nodes[starts], nodes[starts + length - 1], source.steps[k] * (length - 1), blocks)
            self.which = xp.asarray(np.cumsum(fresh) - 1)
            own = self.rows[xp.asarray(np.flatnonzero(fresh))]
            t = xp.asarray(nodes)[own][:, :, None] - xp.asarray(blocks[fresh])[:, None]
        else:
            t = xp.asarray(nodes)[:, None] - xp.asarray(targets)
        t *= 1 / b
        self.t = t
        log_height = boost + math.log(
            self.widening / math.prod(frame.sharpness * math.sqrt(2 * math.pi) for frame in frames)
        )
        # Entries past the band are kept from underflowing, which is slow; they stay below the stated floor.
        self.cut = cut = min(band / b, math.sqrt(2 * (log_height + 705)))
        xp.clip(t, -cut, cut, out=t)
        exponents = t * t
        exponents *= -0.5
        exponents += log_height
        self.matrices = [xp.exp(exponents, out=exponents)]

    def _matrix(self, power: int) -> Array:
        """Return the matrix for ``u^power G_h``. Derivatives pass through the windows, giving a Hermite recurrence."""
        while (k := len(self.matrices) - 1) < power:
            following = self.matrices[k] * self.t * self.widening
            self.matrices.append(following + k * (1 - self.widening**2) * self.matrices[k - 1] if k else following)
        return self.matrices[power]

    def __call__(self, field: Array, power: int) -> Array:
        """Contract the field's first axis and append the targets as its last, so d steps restore the order."""
        matrix, flat = self._matrix(power), field.reshape(len(field), -1)
        if self.rows is None:
            return (flat.T @ self._folded(matrix, power)).reshape(*field.shape[1:], -1)
        out = self.xp.empty((flat.shape[1], len(self.rows), BLOCK))
        if self.xp is np and flat.shape[1] >= BLOCK:
            # A call costs NumPy little, so it takes each block where it lies. A GPU needs them batched.
            for block, rows in enumerate(self.rows):
                np.matmul(flat[rows[0] : rows[-1] + 1].T, matrix[self.which[block]], out=out[:, block])
        else:
            most = GATHERED_NUMBERS // 64 if self.xp is np else GATHERED_NUMBERS
            step = max(1, most // (self.rows.shape[1] * max(flat.shape[1], BLOCK)))
            for start in range(0, len(self.rows), step):
                some = slice(start, start + step)
                own = matrix[some] if len(matrix) == len(self.rows) else matrix[self.which[some]]
                out[:, some] = (flat[self.rows[some]].transpose(0, 2, 1) @ own).transpose(1, 0, 2)
        return self._folded(out.reshape(flat.shape[1], -1)[:, self.kept], power).reshape(*field.shape[1:], -1)

    def _folded(self, array: Array, power: int) -> Array:
        if not self.images:
            return array
        positions, signs = self.images.table
        if len(positions) == 1:
            return array.take(self.xp.asarray(positions[0]), axis=-1)
        parts = array.take(self.xp.asarray(positions), axis=-1)
        parts *= self.xp.asarray(signs if power % 2 else abs(signs))
        return parts.sum(axis=-2)


def _blocks(xp: Any, targets: np.ndarray, widest_gap: float) -> tuple[np.ndarray, Any]:
    """Return the targets in rows of `BLOCK`, and where each went. A row across a gap would meet all the nodes in it."""
    runs = np.split(targets, np.flatnonzero(np.diff(targets) > widest_gap) + 1)
    padded = np.concatenate([np.pad(run, (0, -len(run) % BLOCK), mode="edge") for run in runs])
    kept = slice(len(targets)) if len(runs) == 1 else xp.asarray(np.searchsorted(padded, targets))
    return padded.reshape(-1, BLOCK), kept


def _alike(firsts: np.ndarray, lasts: np.ndarray, span: float, blocks: np.ndarray) -> np.ndarray:
    """Return which blocks lie among their nodes, of which none is missing, as the block before does."""
    whole, offsets = lasts - firsts == span, blocks - firsts[:, None]
    return np.r_[False, whole[1:] & whole[:-1] & (offsets[1:] == offsets[:-1]).all(axis=1)]


def is_banded(nodes: int, length: int) -> bool:
    return nodes > 512 and 3 * length < nodes


def blur(fields: dict[int, Array], axes: Sequence[AxisBlur], terms: Sequence[Term]) -> Array:
    """Return the terms' fields at the targets, stacked. Terms that begin alike share their first steps."""
    partial: dict[tuple[int, ...], Array] = {(column,): field for column, field in fields.items()}
    keys = [(term.value, *(term.axes.count(k) for k in range(len(axes)))) for term in terms]
    small = axes[0].xp is np and next(iter(fields.values())).size < LEAST_THREADED_NODES
    with serial_blas() if small else nullcontext():
        for k, axis in enumerate(axes):
            partial = {key: axis(partial[key[:-1]], key[-1]) for key in dict.fromkeys(key[: k + 2] for key in keys)}
    return partial[keys[0]][None] if len(keys) == 1 else axes[0].xp.stack([partial[key] for key in keys])
