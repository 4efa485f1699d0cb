"""How close the selectors come to the best bandwidth, as medians over seeds. Peers are shown in the NumPy rows."""

import math
import warnings
from typing import NamedTuple

import numpy as np
from scipy.interpolate import RegularGridInterpolator
from scipy.optimize import minimize, minimize_scalar

from bench.table import Row
from gpukde import KernelDensity, KernelRegression
from gpukde.backends import get_backend
from gpukde.bandwidth import Window
from gpukde.kernels import GAUSSIAN
from gpukde.rows import Sample
from gpukde.sums import Plan
from gpukde.sums.own_rows import pair_total

SEEDS = range(25)


class Mixture(NamedTuple):
    """Round normal components: ``shares`` (k,), ``means`` (k, d) and ``deviations`` (k,)."""

    shares: np.ndarray
    means: np.ndarray
    deviations: np.ndarray

    def draw(self, n, seed):
        rng = np.random.default_rng(seed)
        which = rng.choice(len(self.shares), n, p=self.shares)
        return self.means[which] + self.deviations[which, None] * rng.normal(size=(n, self.means.shape[1]))

    def pdf(self, points, blur=0.0):
        """The density, after smoothing with a Gaussian of bandwidth ``blur``."""
        total = 0.0
        for share, mean, deviation in zip(*self, strict=True):
            variances = np.broadcast_to(deviation**2 + np.square(blur), len(mean))
            exponents = np.maximum((points - mean) ** 2 @ (-0.5 / variances), -200)
            total = total + share * np.exp(exponents) / np.sqrt(2 * np.pi * variances).prod()
        return total

    def roughness(self):
        return sum(share * self.pdf(mean[None], deviation)[0] for share, mean, deviation in zip(*self, strict=True))


def mixture(*components):
    shares, means, deviations = (np.array(part, dtype=float) for part in zip(*components, strict=True))
    return Mixture(shares, means.reshape(len(shares), -1), deviations)


# Marron and Wand (1992), table 1, as (share, mean, standard deviation).
MARRON_WAND = {
    "Gaussian": mixture((1, 0, 1)),
    "skewed": mixture((1 / 5, 0, 1), (1 / 5, 1 / 2, 2 / 3), (3 / 5, 13 / 12, 5 / 9)),
    "strongly skewed": mixture(*((1 / 8, 3 * ((2 / 3) ** k - 1), (2 / 3) ** k) for k in range(8))),
    "kurtotic": mixture((2 / 3, 0, 1), (1 / 3, 0, 0.1)),
    "outlier": mixture((0.1, 0, 1), (0.9, 0, 0.1)),
    "bimodal": mixture((0.5, -1, 2 / 3), (0.5, 1, 2 / 3)),
    "separated bimodal": mixture((0.5, -1.5, 0.5), (0.5, 1.5, 0.5)),
    "skewed bimodal": mixture((0.75, 0, 1), (0.25, 1.5, 1 / 3)),
    "trimodal": mixture((0.45, -1.2, 0.6), (0.45, 1.2, 0.6), (0.1, 0, 0.25)),
    "claw": mixture((0.5, 0, 1), *((0.1, k / 2 - 1, 0.1) for k in range(5))),
    "double claw": mixture((0.49, -1, 2 / 3), (0.49, 1, 2 / 3), *((1 / 350, (k - 3) / 2, 0.01) for k in range(7))),
    "asymmetric claw": mixture((0.5, 0, 1), *((2.0 ** (1 - k) / 31, k + 0.5, 2.0**-k / 10) for k in range(-2, 3))),
    "asymmetric double claw": mixture(
        *((0.46, mean, 2 / 3) for mean in (-1, 1)),
        *((1 / 300, -k / 2, 0.01) for k in (1, 2, 3)),
        *((7 / 300, k / 2, 0.07) for k in (1, 2, 3)),
    ),
    "smooth comb": mixture(*((2 ** (5 - k) / 63, (65 - 96 / 2**k) / 21, 32 / 63 / 2**k) for k in range(6))),
    "discrete comb": mixture(
        *((2 / 7, (12 * k - 15) / 7, 2 / 7) for k in range(3)), *((1 / 21, 2 * k / 7, 1 / 21) for k in (8, 9, 10))
    ),
}
TWO_SCALES = mixture((0.6, (0, 0), 1), (0.2, (1.5, 1), 1 / 30), (0.2, (-1, -1.5), 1 / 30))


def squared_error(truth, points, backend):
    """Return the function from a Gaussian bandwidth to ``∫ (f̂ − f)²``, in closed form."""
    engine = get_backend(backend)
    sample, roughness = Sample(engine, engine.asarray(points)), truth.roughness()
    # On a line the error is a far smaller share of the terms that make it.
    rtol = 1e-9 if points.shape[1] == 1 else 1e-5

    def error(bandwidth):
        widths = np.full(points.shape[1], bandwidth) * math.sqrt(2)
        overlap = pair_total(Plan(sample), Window(GAUSSIAN, widths), rtol) / (widths * math.sqrt(2 * math.pi)).prod()
        return overlap / len(points) ** 2 - 2 * truth.pdf(points, bandwidth).mean() + roughness

    return error


def least_error(error, start):
    """Return the least error of any bandwidth: on a line from a scan, else from the ``start`` given."""
    if len(start) > 1:
        simplex = np.log(start) + np.array([[0, 0], [0.1, 0], [0, 0.1]])
        options = {"initial_simplex": simplex, "xatol": 0.03, "fatol": 1.0}
        return minimize(lambda t: error(np.exp(t)), simplex[0], method="Nelder-Mead", options=options).fun
    scan = np.linspace(math.log(0.005), math.log(0.5), 14)
    best = scan[np.argmin([error(math.exp(t)) for t in scan])]
    return minimize_scalar(lambda t: error(math.exp(t)), bounds=(best - 0.4, best + 0.4), options={"xatol": 0.02}).fun


def fastkde_error(truth, points):
    """fastkde has no bandwidth, so its own estimate is integrated on a fine grid."""
    from fastkde import fastKDE

    d = points.shape[1]
    estimate = fastKDE.fastKDE(points.T)
    axis = np.linspace(-5, 5, 8001 if d == 1 else 701)
    nodes = np.stack(np.meshgrid(*[axis] * d), axis=-1).reshape(-1, d)
    values = RegularGridInterpolator(estimate.axes, estimate.pdf.T, bounds_error=False, fill_value=0.0)(nodes)
    return ((values - truth.pdf(nodes)) ** 2).sum() * (axis[1] - axis[0]) ** d


def peer_errors(truth, points, error):
    from KDEpy import FFTKDE
    from KDEpy.bw_selection import improved_sheather_jones
    from scipy.stats import gaussian_kde

    errors = {
        "SciPy": error(np.sqrt(gaussian_kde(points.T).covariance.diagonal())),
        "KDEpy": error(FFTKDE().fit(points).bw),
        "fastkde": fastkde_error(truth, points),
    }
    if points.shape[1] == 1:
        errors["KDEpy with ISJ"] = error(improved_sheather_jones(points))
    return errors


def density_row(name, truth, n, backend):
    ratios = []
    for seed in SEEDS:
        points = truth.draw(n, seed)
        error, chosen = squared_error(truth, points, backend), KernelDensity(backend=backend).fit(points).bandwidth_
        errors = {"auto": error(chosen)} | (peer_errors(truth, points, error) if backend == "numpy" else {})
        best = min(least_error(error, chosen), errors["auto"])
        ratios.append([value / best for value in errors.values()])
    medians = np.median(ratios, axis=0)
    note = ", ".join(f"{peer} {ratio:,.2f}" for peer, ratio in zip(errors, medians, strict=True))
    return Row(f"Density error over the best, at most 1.2: {name}, n = {n:,}", note=note, met=medians[0] <= 1.2)


class Example(NamedTuple):
    truth: object
    low: float
    d: int
    noise: float
    kernel: str
    bandwidths: np.ndarray


EXAMPLES = {
    "sine": Example(lambda x: np.sin(8 * np.pi * x[..., 0]), 0, 1, 1, "epanechnikov", np.geomspace(0.015, 0.08, 25)),
    "paraboloid": Example(lambda x: (x**2).sum(axis=-1) + 1, -1, 2, 0.5, "gaussian", np.geomspace(0.06, 0.3, 25)),
}


def weighted_error(example, X, y, bandwidth, backend):
    """Return ``∫ (r̂ − r)² ĝ²`` over the design's support, up to a constant."""
    count = 400 if example.d == 1 else 30
    axis = example.low + (1 - example.low) * (np.arange(count) + 0.5) / count
    nodes = np.stack(np.meshgrid(*[axis] * example.d), axis=-1).reshape(-1, example.d)
    settings = {"bandwidth": bandwidth, "kernel": example.kernel, "backend": backend}
    with warnings.catch_warnings(action="ignore"):
        misses = KernelRegression(**settings).fit(X, y).predict(nodes) - example.truth(nodes)
    return np.nansum((misses * KernelDensity(**settings).fit(X).pdf(nodes)) ** 2)


def regression_rows(name, example, backend, n=1000):
    ratios = {"cv": [], "plugin": []}
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        X = rng.uniform(example.low, 1, (n, example.d))
        y = example.truth(X) + rng.normal(0, example.noise, n)
        best = min(weighted_error(example, X, y, h, backend) for h in example.bandwidths)
        for selector, found in ratios.items():
            chosen = KernelRegression(selector, kernel=example.kernel, backend=backend).fit(X, y).bandwidth_
            found.append(weighted_error(example, X, y, chosen, backend) / best)
    for selector, found in ratios.items():
        case, median = f"Regression error over the best, at most 1.15: {name}, n = {n:,}", np.median(found)
        yield Row(case, note=f"{selector} {median:.3f}", met=median <= 1.15)


def tolerance_rows(backend, n=10**6):
    rng = np.random.default_rng(0)
    for d in (1, 2):
        X = rng.normal(size=(n, d))
        y = np.sin(2 * X).sum(axis=1) + rng.normal(0, 0.5, n)
        changes = {}
        for estimator, selector in [(KernelDensity, s) for s in ("auto", "lscv")] + [(KernelRegression, "cv")]:
            usual, exact = (estimator(selector, rtol=r, backend=backend).fit(X, y).bandwidth_ for r in (1e-5, 1e-12))
            changes[selector] = abs(usual / exact - 1).max()
        note = ", ".join(f"{selector} {change:.2%}" for selector, change in changes.items())
        case = f"Change in h at rtol=1e-12, at most 2%: n = {n:,}, d = {d}"
        yield Row(case, note=note, met=max(changes.values()) <= 0.02)


def rows(backend):
    for name, truth in MARRON_WAND.items():
        yield density_row(name, truth, 10**4, backend)
    yield density_row("2-D, scales 30-fold apart", TWO_SCALES, 2 * 10**5, backend)
    for name, example in EXAMPLES.items():
        yield from regression_rows(name, example, backend)
    yield from tolerance_rows(backend)
