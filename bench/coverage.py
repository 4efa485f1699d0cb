"""How often the default confidence band covers the true function, over simulated data sets."""

import warnings

import numpy as np

from bench.table import Row
from gpukde import KernelRegression

DATA_SETS = 200
ROWS = 600
LINE = np.linspace(0.1, 0.9, 81)[:, None]
SQUARE = np.stack(np.meshgrid(*[np.linspace(-0.6, 0.6, 9)] * 2), axis=-1).reshape(-1, 2)

# The true function, the noise's standard deviation, the range of X, the kernel, and where coverage is counted.
EXAMPLES = {
    "sine": (lambda X: np.sin(8 * np.pi * X[:, 0]), lambda X: 1.0, (0, 1), "epanechnikov", LINE),
    "paraboloid": (lambda X: (X**2).sum(axis=1) + 1, lambda X: 0.5, (-1, 1), "gaussian", SQUARE),
    "uneven noise": (lambda X: np.sin(2 * np.pi * X[:, 0]), lambda X: 0.1 + X[:, 0], (0, 1), "gaussian", LINE),
}


def coverage(example, degree, backend, data_sets=DATA_SETS):
    """Return the mean coverage of the pointwise band, of the simultaneous band, and of 1.96 standard errors."""
    function, deviation, limits, kernel, queries = EXAMPLES[example]
    truth, covered = function(queries), []
    for seed in range(data_sets):
        rng = np.random.default_rng(seed)
        X = rng.uniform(*limits, (ROWS, queries.shape[1]))
        y = function(X) + deviation(X) * rng.normal(size=ROWS)
        with warnings.catch_warnings(action="ignore"):
            model = KernelRegression(kernel=kernel, degree=degree, backend=backend).fit(X, y)
        pointwise, simultaneous = (
            (lower <= truth) & (truth <= upper)
            for lower, upper in (model.confidence_band(queries, simultaneous=s) for s in (False, True))
        )
        predicted, errors = model.predict(queries, return_std=True)
        covered.append([pointwise.mean(), simultaneous.all(), (abs(predicted - truth) <= 1.96 * errors).mean()])
    return np.mean(covered, axis=0)


def rows(backend):
    """Coverage is the same on either backend, so only NumPy counts it."""
    for example in EXAMPLES if backend == "numpy" else ():
        for degree in (0, 1):
            pointwise, simultaneous, plain = coverage(example, degree, backend)
            yield Row(
                f"95% band, {example}, degree {degree}, n = {ROWS}, {DATA_SETS} data sets",
                note=f"pointwise {pointwise:.1%} (target 92–98%); simultaneous {simultaneous:.1%}; "
                f"±1.96 standard errors {plain:.1%}",
                met=0.92 <= pointwise <= 0.98,
            )
