"""One function for each kind of result. Each fits a case and holds it to the accuracy contract."""

import math

import numpy as np
from scipy.linalg import block_diag
from scipy.special import ndtr, xlogy

from gpukde import (
    KernelClassifier,
    KernelDensity,
    KernelQuantileRegression,
    KernelRegression,
    KNeighborsRegressor,
    Nearest,
    kernel_sum,
)
from tests import neighbour_oracle, oracle, smoothers
from tests.fuzz.cases import CHECKED, NORMS
from tests.fuzz.dense import EPS, centre_and_floor, dense

# Outside the Gaussian, weight times value is an ordinary float64 number, in units of the largest of each.
UNDERFLOW = 1e-300


def within(found, expected, allowed):
    """Both may be NaN or equally infinite. Where the formula itself is undecided, anything passes."""
    found, expected, allowed = np.broadcast_arrays(found, expected, allowed)
    same = (found == expected) | (np.isnan(found) & np.isnan(expected)) | (allowed == np.inf)
    misses = np.where(same, 0, np.nan_to_num(abs(found - expected) / allowed, nan=np.inf))
    k = np.unravel_index(misses.argmax(), misses.shape)
    assert misses[k] <= 1, f"{found[k]} for {expected[k]} at {k[0]}: {misses[k]:.3g} times the allowed error"


def targets(case, at_points, on_grid, left_out=None):
    """Return some of a model's results at the queries, on a grid or at its own rows; where; and the rows left out."""
    d = case.X.shape[1]
    target = case.choose("target", ["points"] * 2 + ["grid"] * (d <= 6) + ["left out"] * bool(left_out))
    if target == "points":
        return at_points(case.Q)[case.checked], case.Q[case.checked], None
    if target == "left out":
        rows = np.r_[0, len(case.X) - 1, case.rng.integers(0, len(case.X), CHECKED)]
        return left_out()[rows], case.X[rows], rows
    grid = on_grid(case.axes())
    places = tuple(np.r_[0, len(axis) - 1, case.rng.integers(0, len(axis), CHECKED)] for axis in grid.axes)
    return grid.values[places], np.stack([axis[k] for axis, k in zip(grid.axes, places, strict=True)], axis=1), None


def _log_density(case, formula):
    (n, d), h = case.X.shape, case.h
    total = n if case.weights is None else (case.weights / case.weights.max()).sum()
    volume = np.linalg.slogdet(h)[1] / 2 if h.ndim == 2 else np.log(h).sum()
    return formula.log_totals - math.log(total) - volume - oracle.log_mass(case.kernel, d, case.p)


def _density(case, backend):
    case.confine(["bounds", "periods"])
    return KernelDensity(case.h, **case.settings, **case.domain, backend=backend).fit(case.X, None, case.weights)


def density(case, backend):
    model = _density(case, backend)
    found, queries, _ = targets(case, model.pdf, model.pdf_grid)
    formula = dense(case, queries)
    expected = np.exp(_log_density(case, formula))
    within(found, expected, np.where(formula.slack < 1, (case.rtol + formula.slack) * expected + 1e-300, np.inf))


def log_density(case, backend):
    found, formula = _density(case, backend).score_samples(case.Q)[case.checked], dense(case, case.Q[case.checked])
    expected = _log_density(case, formula)
    within(found, expected, case.rtol * np.maximum(1, abs(expected).clip(0, 1e300)) + formula.slack)


def cumulative(case, backend):
    """Only the Euclidean Gaussian's has a closed form."""
    h = np.sqrt(case.h.diagonal()) if case.h.ndim == 2 else case.h
    model = KernelDensity(h, rtol=case.rtol, backend=backend).fit(case.X, None, case.weights)
    shares = ndtr((case.Q[case.checked, None] - case.X) / h).prod(axis=2)
    within(model.cdf(case.Q)[case.checked], np.average(shares, axis=1, weights=case.weights), case.rtol)


def _allowed_in_mean(case, formula, y):
    """Return the dense mean, and the error allowed in it."""
    centre, floor = centre_and_floor(y, case.weights)
    shares = formula.shares
    size = np.maximum(np.nan_to_num(shares @ abs(y - centre)), floor)
    allowed = (case.rtol + 2 * formula.slack) * size + 2 * EPS * abs(centre)
    if case.kernel != "gaussian":
        allowed += UNDERFLOW * np.ptp(y) * np.exp(-formula.log_totals.clip(-700))
    return shares @ (y - centre) + centre, np.where(formula.slack < 0.1, allowed, np.inf)


def regression(case, backend):
    case.confine(["periods"])
    ys = [case.response() for _ in range(case.choose("responses", [1, 1, 1, 2]))]
    model = KernelRegression(case.h, **case.settings, **case.domain, backend=backend)
    model.fit(case.X, np.transpose(ys), case.weights)
    found, queries, exclude = targets(case, model.predict, model.predict_grid, model.loo_predict)
    formula = dense(case, queries, exclude)
    for column, y in zip(found.T, ys, strict=True):
        within(column, *_allowed_in_mean(case, formula, y))


def errors(case, backend):
    """The residuals are the model's own, so only the sums over them are on trial."""
    case.kernel, y = "gaussian", case.response()
    model = KernelRegression(case.h, **case.settings, backend=backend).fit(case.X, y, case.weights)
    found, formula = model.predict(case.Q, return_std=True)[1][case.checked], dense(case, case.Q[case.checked])
    residuals = y - model.loo_predict()
    expected = np.hypot.reduce(formula.shares * residuals, axis=1)
    noise = np.hypot.reduce(formula.shares * (_allowed_in_mean(case, formula, y)[1].clip(0, 1e300))[:, None], axis=1)
    rounding = np.hypot.reduce(formula.shares * (4 * EPS * y), axis=1) + 1e-290 * np.ptp(y)
    within(found, expected, (2 * case.rtol + 4 * formula.slack) * expected + 2 * noise + rounding)


def planes(case, backend):
    """A plane magnifies the errors of its sums, so only windows that fix one well are compared."""
    case.X, case.Q, case.p, y = case.X[:, :6], case.Q[:, :6], 2, case.response()
    case.h, queries = case.h[:6, :6] if case.h.ndim == 2 else case.h[:6], case.Q[case.checked]
    model = KernelRegression(case.h, **case.settings, degree=1, backend=backend).fit(case.X, y, case.weights)
    kept = slice(None) if case.weights is None else case.weights > 0
    weights = None if case.weights is None else case.weights[kept]
    hat = smoothers.hat_matrix(queries, case.X[kept], case.h, case.kernel, weights)
    formula, (centre, floor) = dense(case, queries), centre_and_floor(y, case.weights)
    u, shares = oracle.offsets(queries, case.X, case.h), np.nan_to_num(formula.shares)
    u -= np.einsum("mn,mnk->mk", shares, u)[:, None]
    firm = np.linalg.eigvalsh((shares[..., None] * u).transpose(0, 2, 1) @ u)[:, 0] > 1e-3
    size = np.maximum(np.nan_to_num((abs(hat) + shares[:, kept]) @ abs(y - centre)[kept]), floor)
    allowed = 100 * (min(case.rtol, 1e-4) + formula.slack) * size + 2 * EPS * abs(centre)
    within(model.predict(case.Q)[case.checked], hat @ (y - centre)[kept] + centre, np.where(firm, allowed, np.inf))


def gradient(case, backend):
    """For the Euclidean Gaussian it is the window's covariance of the offsets with y."""
    case.kernel, case.p, y, queries = "gaussian", 2, case.response(), case.Q[case.checked]
    case.h = np.sqrt(case.h.diagonal()) if case.h.ndim == 2 else case.h
    model = KernelRegression(case.h, **case.settings, backend=backend).fit(case.X, y, case.weights)
    formula, u, (centre, floor) = (
        dense(case, queries),
        oracle.offsets(queries, case.X, case.h),
        centre_and_floor(y, case.weights),
    )
    shares, y = formula.shares, y - centre
    expected = np.einsum("mn,mnk->mk", shares * (y - (shares @ y)[:, None]), u)
    lever, size = 1 + np.linalg.norm(u, axis=2), np.maximum(shares @ abs(y), floor)
    allowed = 4 * (case.rtol + formula.slack) * (shares * lever * (abs(y) + size[:, None])).sum(axis=1)
    within(model.gradient(case.Q)[case.checked] * case.h, expected, allowed[:, None])


def classes(case, backend):
    labels = (np.argsort(np.argsort(case.X[:, 0])) * 5 // len(case.X) + case.rng.integers(0, 2, len(case.X))) % 3
    model = KernelClassifier(case.h, **case.settings, backend=backend).fit(case.X, labels, case.weights)
    found, queries, _ = targets(case, model.predict_proba, model.predict_proba_grid)
    formula = dense(case, queries)
    expected = formula.shares @ (labels[:, None] == model.classes_)
    within(found, expected, np.where(np.isnan(expected), np.inf, case.rtol + 2 * formula.slack[:, None]))


def quantiles(case, backend):
    y, level = case.response(), case.choose("level", [0.5, 0.05, 0.9])
    model = KernelQuantileRegression(case.h, quantile=level, **case.settings, backend=backend)
    found, queries, _ = targets(case, model.fit(case.X, y, case.weights).predict, model.predict_grid)
    formula = dense(case, queries)
    below, up_to = ((formula.shares * rows).sum(axis=1) for rows in (y < found[:, None], y <= found[:, None]))
    allowed = case.rtol + 2 * formula.slack
    within(np.where(np.isnan(found), np.nan, level), np.clip(level, below, up_to), allowed)


def bare_sum(case, backend):
    values = case.response() * (1 if case.weights is None else case.weights / case.weights.max())
    case.weights = None
    found = kernel_sum(case.Q, case.X, values, bandwidth=case.h, **case.settings, backend=backend)[case.checked]
    formula = dense(case, case.Q[case.checked])
    case.weights = abs(values) + 1e-300 * (not values.any())
    slack, kernels = dense(case, case.Q[case.checked]).slack, np.exp(formula.logs.astype(np.longdouble))
    allowed = np.where(slack < 1, (case.rtol + slack) * (kernels @ abs(values)).astype(float) + 1e-300, np.inf)
    within(found, (kernels @ values).astype(float), allowed)


def neighbours(case, backend):
    """Distances within rounding of the k-th may count or not, so queries that have such are passed over."""
    k, y, as_window = case.choose("k", [1, 5, 40]), case.response(), case.choose("as window", [False, True])
    kept = slice(None) if case.weights is None else case.weights > 0
    weights, queries = 1.0 if case.weights is None else case.weights[kept], case.Q[case.checked]
    matrix, k = neighbour_oracle.distances(queries, case.X[kept], case.p), min(k, len(case.X[kept]))
    kth = np.sort(matrix, axis=1)[:, k - 1 : k]
    rounding = 1e-11 * kth + 20 * EPS * abs(queries).max(axis=1, keepdims=True)
    clear = ~((matrix != kth) & (abs(matrix - kth) <= rounding)).any(axis=1)
    if as_window:
        model = KernelRegression(Nearest(k), **case.settings, backend=backend)
        radii = neighbour_oracle.midway_radii(matrix, k)
        logs = oracle.log_weights(np.zeros(1), (matrix / radii).ravel(), 1.0, case.kernel)
        shares = oracle.shares(logs.reshape(matrix.shape) + np.log(weights))
        # A window's edge may lie very near its last row.
        rtol = case.rtol + 8 * EPS * case.X.shape[1] / (1 - kth / radii).ravel()
    else:
        model, rtol = KNeighborsRegressor(k, metric=NORMS[case.p], backend=backend), 1e-11
        shares = oracle.shares(np.log(neighbour_oracle.members(matrix, k, weights)))
    centre, floor = centre_and_floor(y, case.weights) if as_window else (0.0, 1e-300)
    allowed = rtol * np.maximum(shares @ abs(y - centre)[kept], floor) + 2 * EPS * abs(centre)
    allowed += UNDERFLOW * abs(y).max() * np.max(weights) / np.min(weights)
    found = model.fit(case.X, y, case.weights).predict(case.Q)[case.checked]
    within(found, shares @ (y - centre)[kept] + centre, np.where(clear, allowed, np.inf))


def scores(case, backend):
    """A score needs the formula at every row, so it takes few of them."""
    rows = slice(-600, None)
    case.X, case.weights = case.X[rows], None if case.weights is None else case.weights[rows]
    kept = np.flatnonzero(np.ones(len(case.X)) if case.weights is None else case.weights)
    weights = np.ones(len(kept)) if case.weights is None else case.weights[kept] / case.weights.max()
    case.kernel, y = "gaussian", case.response()
    formula = dense(case, case.X[kept], kept)
    if case.choose("of", ["likelihood", "squares"]) == "likelihood":
        model = KernelDensity(case.h, **case.settings, backend=backend).fit(case.X, None, case.weights)
        others = (1 - np.eye(len(kept))) @ weights
        logs = _log_density(case, formula) + np.log(weights.sum() / others)
        expected = np.average(logs, weights=weights)
        within(model.cv_scores([case.h], "mlcv"), expected, max(case.rtol, 1e-11) * max(1, abs(expected)))
        return
    model = KernelRegression(case.h, **case.settings, backend=backend).fit(case.X, y, case.weights)
    centred = y - np.median(y)
    residuals = centred[kept] - formula.shares @ centred
    rounding = (formula.slack + 4 * EPS) * (formula.shares @ abs(centred) + abs(centred[kept]) + abs(np.median(y)))
    expected, known = (np.average(part, weights=weights) for part in (residuals**2, (abs(residuals) + rounding) ** 2))
    within(model.cv_scores([case.h]), expected, case.rtol * expected + known - expected)


def factors_and_groups(case, backend):
    case.confine(["periods"])
    rng, (n, d), y = case.rng, case.X.shape, case.response()
    sizes = [min(size, n) for size in case.choose("levels", [(), (2,), (5, 4), (3, 60), (600,), (2, 3, 4, 5, 6)])]
    kinds, smoothing = (
        rng.choice(["nominal", "ordinal"], len(sizes)).tolist(),
        rng.choice([0, 1e-9, 0.01, 0.3, 1], len(sizes)),
    )
    ranks, count = np.argsort(np.argsort(case.X[:, 0])), case.choose("groups", [n, n // 8 + 2, 40, 2])
    # Levels and groups are mixed among the rows, or lie side by side.
    *levels, groups = (
        rng.permutation(n) % size if rng.random() < 0.6 else ranks * size // n for size in (*sizes, count)
    )
    groups[-2:] = 0, 1
    h = np.r_[case.h, smoothing] if case.h.ndim == 1 else block_diag(case.h, np.diag(smoothing))
    periods = case.domain and {"periods": case.domain["periods"] + [None] * len(sizes)}
    model = KernelRegression(h, scales=["linear"] * d + kinds, **case.settings, **periods, backend=backend)
    model.fit(np.c_[case.X, *levels], y, case.weights, groups)
    if left_out := case.choose("left out", [False, True]):
        rows = rng.integers(0, n, CHECKED)
        found, queries = model.loo_predict()[rows], case.X[rows]
    else:
        rows = rng.integers(0, n, len(case.Q))
        found = model.predict(np.c_[case.Q, *(level[rows] for level in levels)])[case.checked]
        queries, rows = case.Q[case.checked], rows[case.checked]
    logs = np.where(left_out & (groups[rows, None] == groups), -np.inf, 0)
    for level, kind, share in zip(levels, kinds, smoothing, strict=True):
        gaps = abs(level[rows, None] - level)
        logs += xlogy(gaps if kind == "ordinal" else gaps > 0, share)
    formula = dense(case, queries, log_multiples=logs)
    expected, allowed = _allowed_in_mean(case, formula, y)
    within(found, expected, np.where((case.kernel != "gaussian") & (formula.log_totals < -690), np.inf, allowed))


CHECKS = [density, density, log_density, cumulative, regression, regression, regression, errors, planes, gradient]
CHECKS += [classes, quantiles, bare_sum, neighbours, scores, factors_and_groups, factors_and_groups]
IN_CHUNKS = {density, log_density, regression, planes, gradient, classes, scores, factors_and_groups}
