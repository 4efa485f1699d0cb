"""Factors, groups and conditional densities, ``fit`` included. KeOps's plain sum stands for the dense formula."""

import math
import warnings

import numpy as np

from bench import peers
from bench.exact import checked_rows, log_weights
from bench.table import Row, timed
from gpukde import ConditionalDensity, KernelDensity, KernelRegression
from gpukde.backends import get_backend

RTOL = 1e-5


def table(n, levels, seed=0):
    """Return two normal columns and then the factors, and a y that depends on the numbers and the first factor."""
    rng = np.random.default_rng(seed)
    X = np.c_[rng.normal(size=(n, 2)), rng.integers(0, levels, (n, len(levels)))]
    effects = np.random.default_rng(0).normal(size=levels[0])[X[:, 2].astype(int)] if levels else 0
    return X, np.sin(2 * X[:, 0]) + np.cos(X[:, 1]) + effects + rng.normal(0, 0.3, n)


def scales(levels):
    return ["linear"] * 2 + ["nominal"] * len(levels)


def factor_row(backend, n, levels, target=None):
    xp, h = get_backend(backend).xp, n ** (-1 / 6)
    X, y, queries = map(get_backend(backend).asarray, (*table(n, levels), table(n, levels, 1)[0]))
    model = KernelRegression([h, h] + [0.1] * len(levels), scales=scales(levels), backend=backend)
    seconds, found = timed(lambda: model.fit(X, y).predict(queries), backend)
    error = 0.0
    for row in checked_rows(queries[:, :2], 48).tolist():
        logs = log_weights(xp, queries[row, :2], X[:, :2], h, "gaussian")
        logs += math.log(0.1) * (X[:, 2:] != queries[row, 2:]).sum(axis=1)
        weights = xp.exp(logs - logs.max())
        error = max(
            error, abs(float(found[row] - weights @ y / weights.sum())) / float(weights @ abs(y) / weights.sum())
        )
    assert error <= RTOL, f"factors: an error of {error:.1e}"
    case = f"Regression, n = m = {n:,}, 2 numeric columns, levels {levels}"
    numbers = xp.ascontiguousarray(queries[:, :2]), xp.ascontiguousarray(X[:, :2])
    if backend == "cuda":
        return Row(case, seconds, "KeOps", peers.keops(*numbers, h, y), target, error)
    plain = timed(lambda: KernelRegression(h, backend=backend).fit(numbers[1], y).predict(numbers[0]))[0]
    return Row(case, seconds, "no factors", plain, error=error)


def chosen_row(backend, n, levels):
    X, y = map(get_backend(backend).asarray, table(n, levels))
    seconds, model = timed(
        lambda: KernelRegression(scales=scales(levels), backend=backend).fit(X, y), backend, warm=backend == "cuda"
    )
    case, note = (
        f"The same, n = {n:,}, levels {levels}, all bandwidths chosen",
        f"h = {[float(f'{h:.2g}') for h in model.bandwidth_]}",
    )
    return (
        Row(case + ", within 2 s", seconds, note=note, met=seconds <= 2)
        if backend == "cuda"
        else Row(case, seconds, note=note)
    )


def group_rows(backend, n):
    xp, h = get_backend(backend).xp, n ** (-1 / 6)
    X, y = map(get_backend(backend).asarray, table(n, ()))
    model = KernelRegression(h, backend=backend)
    plain = timed(lambda: model.fit(X, y).cv_scores([h]), backend)[0]
    for name, groups in {"groups of 8 rows": xp.arange(n) // 8, "100 groups": xp.arange(n) % 100}.items():
        seconds = timed(lambda groups=groups: model.fit(X, y, groups=groups).cv_scores([h]), backend)[0]
        found, error = model.loo_predict(), 0.0
        for row in checked_rows(X, 48).tolist():
            logs = xp.where(groups == groups[row], -math.inf, log_weights(xp, X[row], X, h, "gaussian"))
            weights = xp.exp(logs - logs.max())
            error = max(
                error, abs(float(found[row] - weights @ y / weights.sum())) / float(weights @ abs(y) / weights.sum())
            )
        assert error <= RTOL, f"groups: an error of {error:.1e}"
        yield Row(
            f"Cross-validation, n = {n:,}, {name}",
            seconds,
            "no groups",
            plain,
            0.4 if backend == "cuda" else None,
            error,
        )


def conditional_rows(backend, n):
    xp, h = get_backend(backend).xp, n ** (-1 / 7)
    X, y, queries, heights = map(get_backend(backend).asarray, (*table(n, ()), *table(n, (), 1)))
    model = ConditionalDensity(h, backend=backend)
    seconds, found = timed(lambda: model.fit(X, y).pdf(queries, heights), backend)
    error = 0.0
    for row in checked_rows(queries, 48).tolist():
        logs = log_weights(xp, queries[row], X, h, "gaussian")
        weights, along_y = xp.exp(logs - logs.max()), xp.exp(-0.5 * ((y - heights[row]) / h) ** 2)
        error = max(
            error, abs(float(found[row] * weights.sum() / (weights @ along_y)) * h * math.sqrt(2 * math.pi) - 1)
        )
    assert error <= RTOL, f"conditional density: an error of {error:.1e}"
    case = f"Conditional density, n = m = {n:,}, 2 columns and y"
    if backend == "cuda":
        joint = (xp.concatenate([x, last[:, None]], axis=1) for x, last in ((queries, heights), (X, y)))
        yield Row(case, seconds, "KeOps", peers.keops(*joint, h), 25, error)
    else:
        yield Row(case, seconds, error=error)
    yield Row("Its quantiles at 3 levels", timed(lambda: model.fit(X, y).ppf(queries, [0.1, 0.5, 0.9]), backend)[0])


def statsmodels_rows(n=2000):
    from statsmodels.nonparametric.kernel_density import KDEMultivariate, KDEMultivariateConditional
    from statsmodels.nonparametric.kernel_regression import KernelReg

    X, y = table(n, levels := (5, 4))
    kinds, h = ["linear"] * 2 + ["nominal", "ordinal"], [0.3, 0.4, 0.2, 0.5]
    same = {"ukertype": "aitchison_aitken_reg", "okertype": "wangryzin_reg"}
    # Aitchison and Aitken give λ / (levels − 1) to each other level, and 1 − λ to a row's own.
    aitken = [0.3, 0.4, 0.8 / 1.8, 1.5 / 2.5]
    with warnings.catch_warnings(action="ignore"):
        pairs = {
            "regression": (
                KernelRegression(h, scales=kinds, rtol=1e-10).fit(X, y).predict(X[:200]),
                KernelReg(y, X, "ccuo", "lc", h, **same).fit(X[:200])[0],
            ),
            "density": (
                KernelDensity(h, scales=scales(levels), rtol=1e-10).fit(X).pdf(X[:200]),
                KDEMultivariate(X, "ccuu", aitken).pdf(X[:200]),
            ),
            "conditional density": (
                ConditionalDensity([*h, 0.2], scales=scales(levels), rtol=1e-10).fit(X, y).pdf(X[:200], y[:200]),
                KDEMultivariateConditional(y, X, "c", "ccuu", [0.2, *aitken]).pdf(y[:200], X[:200]),
            ),
        }
        for name, (ours, theirs) in pairs.items():
            error = abs(ours - theirs).max() / abs(theirs).max()
            yield Row(f"Agreement with statsmodels' {name}", error=error, met=error < 1e-9)
        seconds, model = timed(lambda: KernelRegression(scales=scales(levels), backend="numpy").fit(X, y), budget=3)
        peer_seconds, peer = timed(lambda: KernelReg(y, X, "ccuu", reg_type="lc", bw="cv_ls", **same), warm=False)
    ours, theirs = model.cv_scores([model.bandwidth_, np.clip(abs(peer.bw), 0, [np.inf, np.inf, 1, 1])])
    case = f"Regression, n = {n:,}, levels {levels}, all bandwidths chosen"
    yield Row(case, seconds, "statsmodels", peer_seconds, 20, note=f"score {ours:.5f} against {theirs:.5f}")


def rows(backend):
    n = 2**20 if backend == "cuda" else 10**5
    yield factor_row(backend, n, (5, 4), 12)
    yield factor_row(backend, n, (3000,))
    yield factor_row(backend, n, (5,) * 6)
    yield chosen_row(backend, n, (5, 4))
    yield chosen_row(backend, n, (3000,))
    yield from group_rows(backend, n)
    yield from conditional_rows(backend, n)
    if backend == "numpy":
        yield from statsmodels_rows()
