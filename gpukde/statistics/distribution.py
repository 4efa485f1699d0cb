"""A kernel density as a distribution: its distribution function, its quantiles, and draws from it."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, gammaincinv, ndtri

from gpukde.bandwidth import Window, whitening
from gpukde.geometry import Domain, Geometry
from gpukde.geometry.images import Mirrors
from gpukde.geometry.refusals import refuse
from gpukde.geometry.sphere import moved
from gpukde.kernels import Power, Tabulated, share_within
from gpukde.rows import Sample
from gpukde.sums import Array, Queries
from gpukde.sums.cumulative.lattice import normal_cumulative
from gpukde.sums.cumulative.line import gaussian_reach, line_cumulative
from gpukde.sums.cumulative.pairs import block_numbers
from gpukde.sums.cumulative.ranks import search_sorted
from gpukde.sums.paths.rungs import rungs_of

TIGHTEST_TOLERANCE = 1e-13
BRACKETS = 1024


class Distribution(NamedTuple):
    """The mixture of ``window`` about each row of ``sample``, folded into ``domain`` if there is one."""

    sample: Sample
    window: Window
    domain: Domain | None

    def cdf(self, queries: Array, rtol: float) -> Array:
        """Return the mass at or below each of the (m, d) queries in every column, within ``rtol``."""
        window = self.window
        if len(window.bandwidth) > 1:
            refuse(
                "joint cdf",
                window.profile.compact and "compact",
                window.p != 2 and "other norm",
                window.bandwidth.ndim == 2 and "matrix",
            )
        return self._cdf(rtol)(queries) if len(queries) else self.sample.xp.empty(0)

    def ppf(self, shares: Array, rtol: float) -> Array:
        """Return the least x at which the cdf reaches each share, by bisection. 0 and 1 give the support's ends."""
        xp, points, h = self.sample.xp, self.sample.points, float(self.window.bandwidth[0])
        cdf = self._cdf(TIGHTEST_TOLERANCE)
        widths = [width for width, *_ in rungs_of(self.sample)]
        h, least = h * widths[0], h * widths[-1]
        margin = h * self._reach(TIGHTEST_TOLERANCE)
        first, last = self._support(margin)
        rows = np.sort(self.sample.sketch.probe[:, 0])[:: -(-len(self.sample.sketch.probe) // BRACKETS)]
        tails = points.low[0] - margin, points.high[0] + margin
        marks = xp.asarray(np.unique(np.clip([first, last, *rows, *tails], first, last)))
        # Rounding must not carry a quantile across a gap in the data, where the cdf is flat.
        targets = shares - 1e-14 * self.window.profile.compact
        reached = xp.asarray(np.maximum.accumulate(self.sample.backend.to_host(cdf(marks[:, None]))))
        bracket = xp.clip(xp.searchsorted(reached, targets), 1, len(marks) - 1)
        low, high = marks[bracket - 1], marks[bracket]
        precision = min(least, last - first) * rtol / 16
        while True:
            middle = low / 2 + high / 2
            if not len(open_ := xp.flatnonzero((high - low > precision) & (low < middle) & (middle < high))):
                break
            middle = middle[open_]
            enough = cdf(middle[:, None]) >= targets[open_]
            low[open_], high[open_] = xp.where(enough, low[open_], middle), xp.where(enough, middle, high[open_])
        first, last = self._support(h if self.window.profile.compact else math.inf)
        return xp.where(shares == 0, first, xp.where(shares == 1, last, high))

    def draws(self, rows: Array, offsets: np.ndarray) -> Array:
        """Return these rows moved by (m, d) offsets in bandwidths, and folded into the domain. Overwrites offsets."""
        xp = self.sample.xp
        drawn, coordinates = xp.asarray(offsets), self.sample.points.coordinates
        matrix = xp.asarray(np.linalg.inv(whitening(self.window.bandwidth)))
        if self.sample.widths is not None:
            drawn *= self.sample.widths[rows, None]
        if self.window.sphere:
            return self._folded(self._on_sphere(rows, drawn))
        if self.window.mixing and self.window.mixing.factors.alone:
            return 0 * drawn
        step = max(1, block_numbers(self.sample) // len(matrix))
        for start in range(0, len(rows), step):
            some = slice(start, start + step)
            drawn[some] = coordinates.take(rows[some], axis=0) + drawn[some] @ matrix
        return self._folded(drawn)

    @property
    def dimension(self) -> int:
        return len(self.window.bandwidth) - bool(self.window.sphere)

    def _folded(self, drawn: Array) -> Array:
        return Geometry(domain=self.domain).folded(self.sample.xp, drawn)

    def _on_sphere(self, rows: Array, offsets: Array) -> Array:
        """The first two offsets make a chord, whose distribution is the plane's, cut at the diameter."""
        xp, radius, h, kernel = self.sample.xp, self.window.sphere, self.window.bandwidth, self.window.profile
        assert not isinstance(kernel, Tabulated)
        chords, places = xp.hypot(offsets[:, 0], offsets[:, 1]), self.sample.coordinates.take(rows, axis=0)
        radii = np.linspace(0, self._reach(TIGHTEST_TOLERANCE), 4097)
        for width, *_ in rungs_of(self.sample):
            if (diameter := 2 * radius / (width * h[0])) < radii[-1]:
                shares, kept = (share_within(kernel, self.dimension, r) for r in (radii, np.array(diameter)))
                table = xp.asarray(np.interp(shares * kept, shares, radii) * width)
                cut = xp.interp(chords, xp.asarray(radii * width), table)
                chords = cut if self.sample.widths is None else xp.where(self.sample.widths[rows] == width, cut, chords)
        places[:, :3] = moved(xp, radius, places[:, :3], chords * float(h[0]), xp.arctan2(offsets[:, 1], offsets[:, 0]))
        places[:, 3:] += offsets[:, 2:] * xp.asarray(h[3:])
        return places

    def random(self, count: int, rng: np.random.Generator) -> Queries:
        """Return independent draws. The random numbers are made on the host, so a seed means the same everywhere."""
        d, p, profile = self.dimension, self.window.p, self.window.profile
        rows = self._rows(rng.random(count), None)
        keys = self._keys(rows, rng.random((count, self._factors)))
        if self.window.is_normal:
            return Queries(self.draws(rows, rng.standard_normal((count, d))), keys=keys)
        sizes = 1.0 if p == math.inf else rng.gamma(1 + 1 / p, size=(count, d)) ** (1 / p)
        if isinstance(profile, Power):
            radii = rng.beta(d / profile.inner, profile.outer + 1, count) ** (1 / profile.inner)
        else:
            radii = np.sqrt(rng.chisquare(d, count))
        return Queries(self.draws(rows, _at_radii(sizes * rng.uniform(-1, 1, (count, d)), radii, p)), keys=keys)

    def even(self, log2_count: int) -> Queries:
        """Return draws from a Sobol sequence, whose averages settle far sooner than those of independent ones."""
        from scipy.stats.qmc import Sobol

        shares = Sobol((d := self.dimension) + 2 + self._factors, seed=0).random_base2(log2_count) + 2.0**-31
        rows = self._rows(shares[:, 0], self.sample.xp.argsort(self.sample.points.coordinates[:, 0]))
        return Queries(self.draws(rows, self.offsets(shares[:, 1 : d + 2])), keys=self._keys(rows, shares[:, d + 2 :]))

    def offsets(self, shares: np.ndarray) -> np.ndarray:
        """Return the kernel's (m, d) offsets, in bandwidths, for (m, d + 1) evenly spread numbers between 0 and 1."""
        d, p, profile = self.dimension, self.window.p, self.window.profile
        if self.window.is_normal:
            return ndtri(shares[:, :-1])
        directions = ndtri(shares[:, 1:]) if p == 2 else 2 * shares[:, 1:] - 1
        if p not in (2, math.inf):
            directions = np.sign(directions) * gammaincinv(1 / p, abs(directions)) ** (1 / p)
        if isinstance(profile, Power):
            radii = betaincinv(d / profile.inner, profile.outer + 1, shares[:, 0]) ** (1 / profile.inner)
        else:
            radii = np.sqrt(2 * gammaincinv(d / 2, shares[:, 0]))
        return _at_radii(directions, radii, p)

    @property
    def _factors(self) -> int:
        return len(self.window.mixing.factors) if self.window.mixing else 0

    def _keys(self, rows: Array, shares: np.ndarray) -> Array | None:
        if not (mixing := self.window.mixing):
            return None
        return self.sample.xp.asarray(mixing.drawn(self.sample.backend.to_host(self.sample.keys[rows]), shares))  # type: ignore[index]

    def _rows(self, shares: np.ndarray, order: Array | None) -> Array:
        """Return the row at each share of the total weight, counting the rows in this order."""
        xp, n, weights = self.sample.xp, len(self.sample), self.sample.points.weights
        if weights is None:
            rows = xp.asarray((shares * n).astype(np.int64))
        else:
            running = xp.cumsum(weights if order is None else weights[order])
            rows = search_sorted(xp, running, xp.asarray(shares) * running[-1], "right")
        rows = xp.minimum(rows, n - 1)
        return rows if order is None else order[rows]

    def _reach(self, tolerance: float) -> float:
        return 1.0 if self.window.profile.compact else gaussian_reach(tolerance)

    def _support(self, margin: float) -> tuple[float, float]:
        first, last = float(self.sample.points.low[0]) - margin, float(self.sample.points.high[0]) + margin
        if self.domain is None:
            return first, last
        low, high = float(self.domain.low[0]), float(self.domain.high[0])
        wraps = self.domain.periodic[0] and (first < low or last > high)
        return (low, high) if wraps else (max(first, low), min(last, high))

    def _cdf(self, rtol: float) -> Callable[[Array], Array]:
        """Return the cdf: the mass of the rows and their images in the box from the domain's low corner."""
        if self.sample.widths is not None:
            parts = [
                (
                    rows.total_weight / self.sample.total_weight,
                    Distribution(rows, self.window.scaled(width), self.domain)._cdf(rtol),
                )
                for width, rows, _ in rungs_of(self.sample)
            ]
            return lambda queries: self.sample.xp.minimum(sum(share * cdf(queries) for share, cdf in parts), 1.0)
        xp, domain, h, kernel = self.sample.xp, self.domain, self.window.bandwidth, self.window.profile
        assert not isinstance(kernel, Tabulated)
        closed = [] if domain is None else np.flatnonzero(np.isfinite(domain.low)).tolist()
        sample = self.with_images(rtol / 16 / len(h))
        tolerance = max(rtol / 2 ** len(closed) * self.sample.total_weight / sample.total_weight, TIGHTEST_TOLERANCE)
        on_line = line_cumulative(sample, kernel, float(h[0]), tolerance) if len(h) == 1 else None

        def below(corners: Array) -> Array:
            return on_line(corners[:, 0]) if on_line else normal_cumulative(sample, corners, h, tolerance)

        def cdf(queries: Array) -> Array:
            if domain is None:
                return xp.clip(below(queries) / self.sample.total_weight, 0, 1)
            queries, total = xp.clip(queries, xp.asarray(domain.low), xp.asarray(domain.high)), xp.zeros(len(queries))
            for count in range(len(closed) + 1):
                for lowered in itertools.combinations(closed, count):
                    corners = (queries[:1] if count == len(h) else queries).copy()
                    for k in lowered:
                        corners[:, k] = float(domain.low[k])
                    total += (-1) ** count * below(corners)
            for k in closed:
                total *= queries[:, k] > float(domain.low[k])
            return xp.clip(total / self.sample.total_weight, 0, 1)

        return cdf

    def with_images(self, tolerance: float, high: np.ndarray | None = None) -> Sample:
        """Return the rows, and those of their images that put more than ``tolerance`` of their mass in the domain.

        ``high`` moves the domain's upper corner, into later periods.
        """
        sample, domain, xp, points = self.sample, self.domain, self.sample.xp, self.sample.points
        if domain is None:
            return sample
        reach, high = self._reach(tolerance), domain.high if high is None else high
        further = (np.where(domain.periodic, high, 0) - np.where(domain.periodic, domain.high, 0)).clip(0)
        mirrors = Mirrors(domain, self.window, domain.low, high, reach + further / self.window.box)
        images = list(mirrors.of(xp, points.coordinates, xp.full(len(points), reach**2)))
        coordinates = xp.concatenate([points.coordinates, *(part.coordinates for part in images)])
        if points.weights is None:
            return Sample(sample.backend, coordinates)
        weights = xp.concatenate([points.weights, *(points.weights[part.rows] for part in images)])
        return Sample(sample.backend, coordinates, weights)


def _at_radii(directions: np.ndarray, radii: np.ndarray, p: float) -> np.ndarray:
    """Rescale draws whose density depends on their p-norm alone to these norms."""
    return directions * (radii / np.linalg.norm(directions, p, axis=1))[:, None]
