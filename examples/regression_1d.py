"""Nadaraya-Watson for Y = sin(8πX) + N(0, 1), with the Epanechnikov kernel and a cross-validated bandwidth."""

import matplotlib.pyplot as plt
import numpy as np

from gpukde import KernelRegression


def main(n=1000, picture="regression_1d.png"):
    rng = np.random.default_rng(0)
    x, q = rng.random(n), np.linspace(0, 1, 500)
    y, truth = np.sin(8 * np.pi * x) + rng.normal(size=n), np.sin(8 * np.pi * q)

    model = KernelRegression(kernel="epanechnikov").fit(x, y)
    fit, [h] = model.predict(q), model.bandwidth_
    error, noise = np.mean((fit - truth) ** 2), model.cv_scores([h])[0]
    print(f"bandwidth {h:.4f}, mean squared error {error:.4f}, leave-one-out score {noise:.3f} (the noise gives 1)")

    figure, ax = plt.subplots(figsize=(9, 3.4), layout="constrained")
    ax.plot(x, y, "s", markersize=2, markeredgewidth=0, color="0.6")
    ax.plot(q, truth, "k--", linewidth=1, label="sin(8πx)")
    ax.plot(q, fit, linewidth=2, label=f"estimate, h = {h:.3f}")
    ax.set(xlabel="x", ylabel="y", xlim=(0, 1), ylim=(-4, 4.8))
    ax.legend(ncols=2, frameon=False, loc="upper right")
    figure.savefig(picture, dpi=88)
    return {"bandwidth": h, "error": error, "noise": noise}


if __name__ == "__main__":
    main()
