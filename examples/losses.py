"""The loss decides the predictor: mean against median under outliers, and a classifier under two loss matrices."""

import matplotlib.pyplot as plt
import numpy as np

from gpukde import KernelClassifier, KernelQuantileRegression, KernelRegression

# loss[truth][decision], for the classes "healthy" and "ill".
LOSSES = {"equal costs": [[0, 1], [1, 0]], "a miss costs 10": [[0, 1], [10, 0]]}


def mean_against_median(n, rng, ax):
    x, q = rng.random(n), np.linspace(0, 1, 300)
    y = np.sin(2 * np.pi * x) + rng.normal(0, 0.2, n) + (rng.random(n) < 0.15) * rng.uniform(3, 6, n)
    ax.plot(x, y, "s", markersize=2, markeredgewidth=0, color="0.6")
    errors = {}
    for name, model in ("mean", KernelRegression()), ("median", KernelQuantileRegression()):
        fit = model.fit(x, y).predict(q)
        errors[name] = np.mean(abs(fit - np.sin(2 * np.pi * q)))
        print(f"{name:6} is {errors[name]:.3f} from the clean curve on average")
        ax.plot(q, fit, linewidth=2, label=name)
    ax.plot(q, np.sin(2 * np.pi * q), "k--", linewidth=1, label="clean curve")
    ax.set(title="15% of the responses are outliers", xlabel="x", ylabel="y", xlim=(0, 1), ylim=(-1.7, 8.3))
    ax.legend(ncols=3, frameon=False, loc="upper center", columnspacing=1)
    return errors


def two_loss_matrices(n, rng, ax):
    ill = rng.random(n + 5000) < 0.3
    X, y = rng.normal(size=(len(ill), 2)) + 1.5 * ill[:, None], np.where(ill, "ill", "healthy")
    for name, colour in ("healthy", "0.6"), ("ill", "C3"):
        ax.plot(*X[:n][y[:n] == name].T, "s", markersize=2.5, markeredgewidth=0, color=colour, label=name)
    rates, axis = {}, np.linspace(-2, 3.5, 200)
    for (name, loss), style in zip(LOSSES.items(), ["solid", "dashed"], strict=True):
        model = KernelClassifier(loss=loss, bandwidth_form="scalar").fit(X[:n], y[:n])
        said_ill = model.predict(X[n:]) == "ill"
        rates[name] = missed, alarms = np.mean(~said_ill[ill[n:]]), np.mean(said_ill[~ill[n:]])
        print(f"{name}: {missed:.0%} of the ill are missed, and {alarms:.0%} of the healthy are called ill")
        ax.contour(axis, axis, model.predict_grid([axis, axis]).values.T == "ill", [0.5], colors="k", linestyles=style)
        ax.plot([], [], "k", linestyle=style, label=name)
    ax.set(title="Where the decision changes", xlabel="x₁", ylabel="x₂", xlim=(-2, 3.5), ylim=(-2, 3.5))
    ax.legend(loc="lower left", framealpha=1, markerscale=2, fontsize="small")
    return rates


def main(n=800, picture="losses.png"):
    rng = np.random.default_rng(0)
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.9), width_ratios=[5, 4], layout="constrained")
    figures = mean_against_median(n, rng, left) | two_loss_matrices(n, rng, right)
    figure.savefig(picture, dpi=88)
    return figures


if __name__ == "__main__":
    main()
