"""Regression on curves: the response is the height of a small peak, which rides on a large random baseline.

Plain L2 distance sees mostly the baseline. A second derivative removes it.
"""

import matplotlib.pyplot as plt
import numpy as np

from gpukde import KernelRegression, Nearest
from gpukde.curves import L2, Derivative


def main(n=300, picture="curve_regression.png"):
    rng, t = np.random.default_rng(0), np.linspace(0, 1, 100)
    height = rng.random(2 * n)
    baselines = rng.normal(0, 3, (2 * n, 3)) @ [np.ones_like(t), t - 0.5, (t - 0.5) ** 2]
    curves = baselines + height[:, None] * np.exp(-0.5 * ((t - 0.6) / 0.06) ** 2) + rng.normal(0, 0.01, (2 * n, 100))
    y = height + rng.normal(0, 0.05, 2 * n)

    figure, (first, *others) = plt.subplots(1, 3, figsize=(9, 3.2), layout="constrained")
    first.plot(t, curves[:8].T, linewidth=1)
    first.set(title="Eight of the curves", xlabel="t")
    errors = {}
    for ax, (name, metric) in zip(others, [("L2", L2(t)), ("Second derivative", Derivative(2, 15, t))], strict=True):
        model = KernelRegression(Nearest("cv"), kernel="epanechnikov", metric=metric).fit(curves[:n], y[:n])
        predicted = model.predict(curves[n:])
        errors[name] = np.mean((predicted - y[n:]) ** 2)
        print(f"{name:18} {model.bandwidth_}, test error {errors[name]:.4f} (the noise gives 0.0025)")
        ax.axline((0, 0), slope=1, color="k", linestyle="--", linewidth=1)
        ax.plot(y[n:], predicted, "s", markersize=3, markeredgewidth=0)
        ax.set(title=name, xlabel="test response", ylabel="prediction")
        ax.text(-0.08, 1.02, f"error {errors[name]:.4f}")
        ax.set(xlim=(-0.15, 1.15), ylim=(-0.15, 1.15))
    figure.savefig(picture, dpi=88)
    return errors


if __name__ == "__main__":
    main()
