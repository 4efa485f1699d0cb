"""The time of a whole ``fit`` that chooses one bandwidth for each of two columns."""

import warnings

import numpy as np

from bench.table import Row, timed
from gpukde import KernelDensity, KernelRegression
from gpukde.backends import get_backend


def example(n):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 2))
    return X, np.sin(2 * X[:, 0]) + np.cos(X[:, 1]) + rng.normal(0, 0.3, n)


def gain_nearby(model):
    """Return the share by which a bandwidth 10% off in one column beats the chosen one, or zero if none does."""
    nearby = model.bandwidth_ * np.array([[1, 1], [1.1, 1], [0.9, 1], [1, 1.1], [1, 0.9]])
    scores = model.cv_scores(nearby)
    return (scores[0] - scores.min()) / abs(scores[0])


def described(model):
    selection = model.selection_
    rows = f" on {selection.subsample:,} rows" if selection.subsample else ""
    return f"{selection.method}{rows}, {len(selection.scores)} candidates, h = {model.bandwidth_.round(4).tolist()}"


def gpu_rows(n=2**20):
    X, y = map(get_backend("cuda").asarray, example(n))
    cases = [(KernelRegression, "cv"), (KernelDensity, "lscv"), (KernelRegression, "auto"), (KernelDensity, "auto")]
    for estimator, selector in cases:
        unfitted = estimator(selector, backend="cuda")
        seconds, model = timed(lambda model=unfitted: model.fit(X, y), "cuda")
        error = gain_nearby(model) if model.selection_.method != "plugin" else None
        case = f'{estimator.__name__}("{selector}"), n = {n:,}, within 1 s'
        yield Row(case, seconds, error=error, note=described(model), met=seconds <= 1 and (error or 0) < 1e-5)


def statsmodels_row(n=2000):
    from statsmodels.nonparametric.kernel_regression import KernelReg

    X, y = example(n)
    seconds, model = timed(lambda: KernelRegression("cv", backend="numpy").fit(X, y), budget=2)
    with warnings.catch_warnings(action="ignore"):
        peer_seconds, peer = timed(lambda: KernelReg(y, X, "cc", reg_type="lc", bw="cv_ls"), warm=False)
    ours, theirs = KernelRegression(1.0, rtol=1e-10).fit(X, y).cv_scores([model.bandwidth_, abs(peer.bw)])
    met = peer_seconds >= 20 * seconds and ours <= theirs * (1 + 1e-6)
    note = f"score {ours:.8f} against {theirs:.8f}"
    return Row(f'KernelRegression("cv"), n = {n:,}', seconds, "statsmodels", peer_seconds, 20, note=note, met=met)


def prediction_rows(n=10**5):
    X, y = example(n)
    for estimator, method in ((KernelDensity, "pdf"), (KernelRegression, "predict")):
        seconds, model = timed(lambda kind=estimator: kind(backend="numpy").fit(X, y), budget=2)
        fixed = estimator(model.bandwidth_, backend="numpy")
        once, _ = timed(lambda model=fixed, method=method: getattr(model.fit(X, y), method)(X))
        case = f'{estimator.__name__}("auto"), n = {n:,}, within 50 predictions at the data'
        yield Row(case, seconds, note=f"{seconds / once:.0f} predictions; {described(model)}", met=seconds <= 50 * once)


def rows(backend):
    if backend == "cuda":
        yield from gpu_rows()
    else:
        yield statsmodels_row()
        yield from prediction_rows()
