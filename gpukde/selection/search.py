"""The one search behind every criterion: scan log h, then descend from the scan's valleys.

Descent is Newton's method on differences over a wide stencil. It needs no derivative of the criterion, and sees past
both rounding and the small steps of a criterion that is not smooth.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gpukde.bandwidth import log_determinant
from gpukde.progress import progress
from gpukde.selection.problem import Selection
from gpukde.selection.space import Space

# Up to this many rows, the scan is fine and covers the whole range, and there are several descents.
THOROUGH_ROWS = 2000
FINE_STEP, COARSE_STEP = math.log(2) / 2, math.log(1.8)
# A short scan ends, at the latest, where the score has risen this far above its best.
CLEAR_RISE = 0.03
WIDEST_STENCIL, ROUGH_STENCIL, NARROWEST_STENCIL = 0.3, 0.15, 0.05
POLISHING_STENCIL = 0.01
LONGEST_STEP = 0.6
MOST_COUPLED = 6
MOST_ROUNDS = 12
TIE = 1e-9


@dataclass(frozen=True)
class Criterion:
    """``scores`` takes bandwidths. ``sign`` is −1 where greater is better.

    Differences count in proportion to the score, or as they are if it is ``logarithmic``. A short scan goes on
    until the score has risen by ``patience`` times the depth expected of its valley.
    """

    name: str
    scores: Callable[[Sequence[np.ndarray]], np.ndarray]
    sign: int = 1
    logarithmic: bool = False
    patience: float = 100.0


class Search:
    """Minimises a criterion of ``rows`` rows over a space, and remembers what it tried.

    Past ``flat_from``, a parameter that still gains by growing is tried at its ceiling. A ``rough`` search starts
    near its answer, and needs it only to a few percent.
    """

    def __init__(
        self, criterion: Criterion, space: Space, rows: int, flat_from: np.ndarray | None = None, rough: bool = False
    ) -> None:
        self.criterion, self.space, self.rows, self.rough = criterion, space, rows, rough
        self.flat_from = np.full(space.size, np.inf)
        if flat_from is not None and space.reference.ndim == 1:
            self.flat_from = np.log(flat_from / space.reference)[: space.size]
        self.thorough = rows <= (THOROUGH_ROWS / 5 if rough else THOROUGH_ROWS)
        self.widest_stencil = ROUGH_STENCIL if rough else WIDEST_STENCIL
        self.final_stencil = ROUGH_STENCIL if rough else NARROWEST_STENCIL * (1 if self.thorough else 2)
        self.clear_rise = min(CLEAR_RISE, criterion.patience * rows ** (-4 / (len(space.reference) + 4)))
        self.tried: dict[bytes, float] = {}
        self.line: set[bytes] = set()

    def scores(self, points: Sequence[np.ndarray]) -> np.ndarray:
        """Return scores for which less is better, and infinity where there is none."""
        new = {point.tobytes(): point for point in points if point.tobytes() not in self.tried}
        if new:
            found = self.criterion.sign * self.criterion.scores([self.space.bandwidth(p) for p in new.values()])
            self.tried.update(zip(new, np.where(np.isfinite(found), found, np.inf).tolist(), strict=True))
        return np.array([self.tried[point.tobytes()] for point in points])

    def score(self, point: np.ndarray) -> float:
        return float(self.scores([point])[0])

    def optima(self, valleys: list[np.ndarray]) -> list[np.ndarray]:
        """Return the local optima reached from the scan's valleys and from unequal bandwidths, best first."""
        space = self.space
        found: list[np.ndarray] = []
        starts = [self._centred(v) for v in valleys[: 2 if self.thorough and space.size <= MOST_COUPLED else 1]]
        if starts and 1 < space.axes <= 3 and not self.rough:
            unequal = [space.widened(starts[0], math.log(2) * (2 * unit - 1)) for unit in np.eye(space.axes)]
            starts = starts + unequal if self.thorough else [self._best(starts + unequal)]
        elif starts and space.axes > 3 and not self.rough:
            starts[0] = self._sharpened(starts[0])
        with progress(len(starts)) as advance:
            for start in starts:
                found.append(self._descend(start, found))
                advance()
        found.sort(key=self.score)
        if found and self.thorough and not self.rough and space.size <= MOST_COUPLED:
            found[0] = self._improved(found[0], POLISHING_STENCIL)
        return found

    def scan(self) -> list[np.ndarray]:
        """Widen all axes together, and return the local minima along that line, best first."""
        space = self.space
        step = FINE_STEP if self.thorough and space.size == 1 else COARSE_STEP
        first, last = math.floor(space.low[: space.axes].min() / step), math.ceil(space.high[: space.axes].max() / step)
        line = [space.widened(np.zeros(space.size), k * step) for k in range(first, last + 1)]
        if self.thorough and space.size <= MOST_COUPLED:
            self.scores(line)
        else:
            line = self._outwards(line, -first)
        self.line = {point.tobytes() for point in line}
        scores = self.scores(line)
        # Of equal scores the widest is taken: a level stretch is no reason to smooth less.
        falls = np.array([True] + [b <= a + TIE * self._unit(a) for a, b in itertools.pairwise(scores)])
        valleys = falls & np.append(~falls[1:], True) & np.isfinite(scores)
        return sorted(itertools.compress(line, valleys), key=self.score)

    def record(self, point: np.ndarray | None) -> Selection:
        """Return what was tried within the limits, with this point, or else the reference, as the choice."""
        space, name = self.space, self.criterion.name
        points = {key: p for key in self.tried if (space.clip(p := np.frombuffer(key)) == p).all()}
        bandwidths = {key: space.bandwidth(p) for key, p in points.items()}
        keys = sorted(bandwidths, key=lambda key: log_determinant(bandwidths[key]))
        return Selection(
            space.reference if point is None else space.bandwidth(point),
            name,
            np.array([bandwidths[key] for key in keys]),
            self.criterion.sign * np.array([self.tried[key] for key in keys]),
            name,
            np.array([key in self.line for key in keys]),
        )

    def _unit(self, score: float) -> float:
        return 1.0 if self.criterion.logarithmic or not math.isfinite(score) else abs(score)

    def _best(self, points: list[np.ndarray]) -> np.ndarray:
        return points[int(self.scores(points).argmin())]

    def _outwards(self, line: list[np.ndarray], middle: int) -> list[np.ndarray]:
        """Return the stretch of the line past which the score is level or clearly worse. Its ends cost the most."""
        start, stop = max(middle - 1, 0), min(middle + 2, len(line))

        def open_ended(scores: np.ndarray, widening: bool) -> bool:
            best = scores.min()
            if not math.isfinite(scores[-1]):
                return widening
            level = not widening and abs(scores[-1] - scores[-2]) <= TIE * self._unit(best)
            return not level and (scores[-1] < scores[-2] or scores[-1] < best + self.clear_rise * self._unit(best))

        with progress(12) as advance:
            self.scores(line[start:stop])
            while stop < len(line) and open_ended(self.scores(line[start:stop]), widening=True):
                stop += 1
                advance()
            while start > 0 and open_ended(self.scores(line[start:stop])[::-1], widening=False):
                start -= 1
                advance()
        return line[start:stop]

    def _centred(self, valley: np.ndarray) -> np.ndarray:
        """Return a better point on the scan's line. With many parameters that is far cheaper than a step of descent."""
        for step in (COARSE_STEP / 2, COARSE_STEP / 4) if self.space.size > 2 else ():
            valley = self._best([valley, self.space.widened(valley, -step), self.space.widened(valley, step)])
        return valley

    def _sharpened(self, point: np.ndarray) -> np.ndarray:
        """Return the point with those axes much narrower that gain by it. A ridge can hide that from a descent."""
        changes = -math.log(5) * np.eye(self.space.axes)
        trials = [self.space.widened(point, change) for change in changes]
        gains = self.scores(trials) < self.score(point)
        return self._best([point, *trials, self.space.widened(point, changes[gains].sum(axis=0))])

    def _revived(self, point: np.ndarray) -> np.ndarray:
        """Return the point, or a better one that takes back a column which was smoothed away too early."""
        gone = np.flatnonzero((point >= self.space.high) & (point > self.flat_from))
        back = [np.where(np.arange(len(point)) == k, self.flat_from, point) for k in gone]
        best = self._best([point, *map(self.space.clip, back)])
        # Of many useless columns, some gain a little by chance.
        chance = self._unit(self.score(point)) / self.rows * math.log(1 + len(gone)) * 2
        return best if self.score(best) < self.score(point) - chance else point

    def _descend(self, point: np.ndarray, known: list[np.ndarray]) -> np.ndarray:
        stencil = self.widest_stencil
        with progress(MOST_ROUNDS / 2) as advance:
            for _ in range(MOST_ROUNDS):
                before, score = point, self.score(point)
                if not math.isfinite(score):
                    break
                point = self._improved(point, stencil)
                advance()
                for other in known:
                    if abs(point - other).max() < WIDEST_STENCIL and self.score(other) <= self.score(point):
                        return other
                moved, gain = abs(point - before).max(), score - self.score(point)
                # A gain far below one row's share of the score means nothing.
                negligible = gain <= self._unit(score) / self.rows * (1e-3 if len(point) <= MOST_COUPLED else 0.5)
                if (stencil <= self.final_stencil or len(point) > MOST_COUPLED) and (moved < stencil or negligible):
                    if (revived := self._revived(point)) is point:
                        break
                    point, moved, negligible = revived, math.inf, False
                stencil = min(max(moved / 2, self.final_stencil), stencil if negligible else self.widest_stencil)
        return point

    def _improved(self, point: np.ndarray, stencil: float) -> np.ndarray:
        """Return the best of the point, its stencil, and a few points along the Newton step."""
        space = self.space
        free = (point < space.high) | (point < self.flat_from)
        if not free.any():
            return self._best([point, *(space.widened(point, -k * stencil) for k in (1, 2))])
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
        elif space.size > MOST_COUPLED:
            trials.append(space.clip(point + 2 * step))
        best = self._best(trials + [p for p in (*(point + offsets), *(point - offsets)) if (space.clip(p) == p).all()])
        return self._best([np.where((best > self.flat_from) & (step > 0), space.high, best), best])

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
