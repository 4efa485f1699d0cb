"""Nadaraya-Watson on a grid, for Y = x² + y² + 1 plus noise of variance 0.25 on [−1, 1]²."""

import matplotlib.pyplot as plt
import numpy as np

from gpukde import KernelRegression


def main(n=10_000, picture="regression_2d.png"):
    rng = np.random.default_rng(0)
    X, axis = rng.uniform(-1, 1, (n, 2)), np.linspace(-1, 1, 101)
    y, truth = (X**2).sum(axis=1) + 1 + rng.normal(0, 0.5, n), axis[:, None] ** 2 + axis**2 + 1

    model = KernelRegression().fit(X, y)
    fit = model.predict_grid([axis, axis]).values
    error, noise = np.mean((fit - truth) ** 2), model.cv_scores([model.bandwidth_])[0]
    print(f"bandwidth {model.bandwidth_.round(3)}, mean squared error {error:.4f}")
    print(f"leave-one-out score {noise:.3f} (the noise gives 0.25)")

    figure, axes = plt.subplots(1, 3, figsize=(9, 3.1), sharey=True, layout="compressed")
    # values[i, j] belongs to (x[i], y[j]), and Matplotlib wants y down the rows.
    for ax, title, values in zip(axes, ["Truth", f"Estimate from {n:,} points"], [truth, fit], strict=False):
        filled = ax.contourf(axis, axis, values.T, np.linspace(0.8, 3, 12))
        ax.set(title=title, xlabel="x", aspect=1)
    figure.colorbar(filled, ax=axes[1])
    misses = axes[2].contourf(axis, axis, (fit - truth).T, np.linspace(-0.35, 0.35, 8), cmap="RdBu_r", extend="both")
    figure.colorbar(misses, ax=axes[2])
    axes[2].set(title="Estimate − truth", xlabel="x", aspect=1)
    axes[0].set(ylabel="y", yticks=[-1, 0, 1])
    figure.savefig(picture, dpi=88)
    return {"error": error, "noise": noise, "centre": fit[50, 50]}


if __name__ == "__main__":
    main()
