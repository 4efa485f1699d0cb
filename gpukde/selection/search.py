"""The one search behind every criterion: scan log h, then descend from the scan's valleys.

Descent is Newton's method on differences over a wide stencil. It needs no derivative of the criterion, and sees past
both rounding and the small steps of a criterion that is not smooth.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from gpukde.bandwidth import log_determinant
from gpukde.progress import progress
from gpukde.selection.problem import Selection
from gpukde.selection.space import Space

SCAN_STEP, SWEEP_STEP = math.log(2) / 2, math.log(3.5)
# A score that is worse by this many rows' shares is worse by no accident.
CLEAR_ROWS = 20
WIDEST_STENCIL = 0.3
LONGEST_STEP = 0.6
POLISHED_ROWS = 2000
MOST_COUPLED = 6
MOST_ROUNDS = 12
TIE = 1e-9

Criterion = Callable[[Sequence[np.ndarray]], np.ndarray]


class Search:
    """Optimises a criterion of ``rows`` rows over a space, and remembers its trials.

    ``criterion`` scores bandwidths. Less is better, and differences count in proportion, unless its name is "mlcv".
    """

    def __init__(self, name: str, criterion: Criterion, space: Space, rows: float, polish: bool = True) -> None:
        self.name, self.criterion, self.space, self.rows = name, criterion, space, rows
        self.sign, self.precision = -1 if name == "mlcv" else 1, 0.01 if polish and rows <= POLISHED_ROWS else 0.1
        self.tried: dict[bytes, float] = {}
        self.line: set[bytes] = set()

    def scores(self, points: Sequence[np.ndarray]) -> np.ndarray:
        """Return scores for which less is better, and infinity where there is none."""
        new = {point.tobytes(): point for point in points if point.tobytes() not in self.tried}
        if new:
            found = self.sign * self.criterion([self.space.bandwidth(p) for p in new.values()])
            self.tried.update(zip(new, np.where(np.isfinite(found), found, np.inf).tolist(), strict=True))
        return np.array([self.tried[point.tobytes()] for point in points])

    def score(self, point: np.ndarray) -> float:
        return float(self.scores([point])[0])

    def row_share(self, score: float) -> float:
        """Return about what one row adds to this score."""
        return (1.0 if self.sign < 0 or not math.isfinite(score) else abs(score)) / self.rows

    def scan(self) -> list[np.ndarray]:
        """Widen all axes together, and return the local minima along that line, best first.

        Where the score has clearly risen, the line ends on the wide side, which costs the most. On the narrow side it
        goes on in long strides to the spacing of the rows, which among d columns is the d-th root of one column's.
        """
        space, step = self.space, SCAN_STEP * (1 if self.space.size == 1 else 2)
        places, first = [-step, 0.0, step], space.low[: space.axes].min() / space.axes + SWEEP_STEP

        def risen(end: int, before: int) -> bool:
            scores = self.scores([space.widened(np.zeros(space.size), place) for place in places])
            return max(scores[before], scores.min() + CLEAR_ROWS * self.row_share(scores.min())) < scores[end] < np.inf

        with progress(12) as advance:
            while places[-1] < space.high.max() and not risen(-1, -2):
                places.append(places[-1] + step)
                advance()
            while places[0] > first:
                places.insert(0, max(places[0] - (SWEEP_STEP if risen(0, 1) else step), first - step))
                advance()
        line = [space.widened(np.zeros(space.size), place) for place in places]
        scores, self.line = self.scores(line), {point.tobytes() for point in line}
        # Of equal scores the widest is taken: a level stretch is no reason to smooth less.
        falls = np.array([True] + [b <= a + TIE * self.rows * self.row_share(a) for a, b in itertools.pairwise(scores)])
        valleys = falls & np.append(~falls[1:], True) & np.isfinite(scores)
        return sorted(itertools.compress(line, valleys), key=self.score)

    def sweep(self, point: np.ndarray) -> np.ndarray:
        """Return the point after each axis in turn has tried its whole range. A descent sees only what is near."""
        space = self.space
        for k in range(space.axes if space.axes > 1 else 0):
            ladder = np.arange(min(space.flat[k], space.high[k]), space.low[k] + SWEEP_STEP / 2, -SWEEP_STEP)
            point = self.best([point, *(space.widened(point, np.eye(space.axes)[k] * (r - point[k])) for r in ladder)])
        return point

    def descend(self, point: np.ndarray) -> np.ndarray:
        stencil, few = WIDEST_STENCIL, len(point) <= MOST_COUPLED
        with progress(MOST_ROUNDS / 2) as advance:
            for _ in range(MOST_ROUNDS if math.isfinite(self.score(point)) else 0):
                before, point = point, self._improved(point, stencil)
                advance()
                moved, gain = abs(point - before).max(), self.score(before) - self.score(point)
                negligible = gain <= self.row_share(self.score(before)) * (10 * self.precision**2 if few else 0.5)
                if (stencil <= self.precision or not few) and (moved < stencil or negligible):
                    break
                stencil = min(max(moved / 2, self.precision), stencil / 2 if negligible else WIDEST_STENCIL)
        return point

    def record(self, point: np.ndarray | None) -> Selection:
        """Return what was tried within the limits, with this point, or else the reference, as the choice."""
        space, name = self.space, self.name
        points = {key: p for key in self.tried if (space.clip(p := np.frombuffer(key)) == p).all()}
        bandwidths = {key: space.bandwidth(p) for key, p in points.items()}
        keys = sorted(bandwidths, key=lambda key: log_determinant(bandwidths[key]))
        return Selection(
            space.reference if point is None else space.bandwidth(point),
            name,
            np.array([bandwidths[key] for key in keys]),
            self.sign * np.array([self.tried[key] for key in keys]),
            name,
            np.array([key in self.line for key in keys]),
        )

    def best(self, points: list[np.ndarray]) -> np.ndarray:
        return points[int(self.scores(points).argmin())]

    def _improved(self, point: np.ndarray, stencil: float) -> np.ndarray:
        """Return the best of the point, its stencil, and a few points along the Newton step."""
        space = self.space
        free = (point < space.high) | (point < space.flat)
        if not free.any():
            return self.best([point, *(space.widened(point, -k * stencil) for k in (1, 2))])
        offsets = stencil * np.eye(space.size)[free]
        slopes, curvatures = self._differences(point, offsets)
        pinned = ((point <= space.low)[free] & (slopes > 0)) | ((point >= space.high)[free] & (slopes < 0))
        curvatures[pinned], curvatures[:, pinned], slopes[pinned] = 0.0, 0.0, 0.0
        values, vectors = np.linalg.eigh(curvatures)
        along = vectors.T @ slopes
        bend = np.maximum(np.maximum(values, abs(along) * stencil / LONGEST_STEP), np.finfo(float).tiny)
        step = -(vectors @ (along / bend)) @ offsets

        trials = [point, space.clip(point + step)]
        if self.score(trials[1]) >= self.score(point):
            trials += [space.clip(point + step * share) for share in (0.5, 0.2) if abs(step).max() > stencil / 2]
        elif space.size > MOST_COUPLED or abs(step).max() > LONGEST_STEP / 2:
            trials.append(space.clip(point + 2 * step))
        best = self.best(trials + [p for p in (*(point + offsets), *(point - offsets)) if (space.clip(p) == p).all()])
        return self.best([np.where((best > space.flat) & (step > 0), space.high, best), best])

    def _differences(self, point: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the score's slopes and curvatures, with the offsets as units. Many parameters count as separable."""
        k = len(offsets)
        first, second = np.triu_indices(k if k <= MOST_COUPLED else 0, 1)
        around = np.concatenate([offsets, -offsets, offsets[first] + offsets[second]])
        rises = self.scores(list(point + around)) - self.score(point)
        finite = np.isfinite(rises)
        rises[~finite] = 4 * abs(rises[finite]).max(initial=0.0)
        up, down, across = np.split(rises, [k, 2 * k])
        curvatures = np.diag(up + down)
        curvatures[first, second] = curvatures[second, first] = across - up[first] - up[second]
        return (up - down) / 2, curvatures
