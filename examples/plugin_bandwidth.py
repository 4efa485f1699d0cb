"""The iterated plug-in against the best bandwidth on a grid, for Y = sin(8πX) + N(0, 1).

The error is U = E ∫ (estimate − truth)² g², with g the kernel density of X, averaged over training sets.
"""

import matplotlib.pyplot as plt
import numpy as np

from gpukde import KernelDensity, KernelRegression

Q = np.linspace(0, 1, 400)
TRUTH = np.sin(8 * np.pi * Q)


def weighted_error(x, y, h):
    fit, density = KernelRegression(h).fit(x, y).predict(Q), KernelDensity(h).fit(x).pdf(Q)
    return np.trapezoid(((fit - TRUTH) * density) ** 2, Q)


def main(n=600, repeats=20, picture="plugin_bandwidth.png"):
    rng, widths = np.random.default_rng(0), np.geomspace(0.004, 0.06, 19)
    samples = [(x, np.sin(8 * np.pi * x) + rng.normal(size=n)) for x in rng.random((repeats, n))]

    curve = np.mean([[weighted_error(x, y, h) for h in widths] for x, y in samples], axis=0)
    chosen = [KernelRegression("plugin").fit(x, y).bandwidth_[0] for x, y in samples]
    error = np.mean([weighted_error(x, y, h) for (x, y), h in zip(samples, chosen, strict=True)])
    best, typical = widths[curve.argmin()], np.median(chosen)
    print(f"best on the grid: h = {best:.4f}, U = {curve.min():.4f}")
    print(f"plug-in: median h = {typical:.4f}, U = {error:.4f}, {error / curve.min():.2f} times the best")

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), width_ratios=[1, 2], layout="constrained")
    left.loglog(widths, curve, color="0.4")
    left.plot(best, curve.min(), "o", markersize=9)
    left.plot(typical, error, "D", markersize=5)
    left.set(title=f"Error over {repeats} samples", xlabel="h", ylabel="U")
    left.set_xticks([0.005, 0.01, 0.02, 0.05], ["0.005", "0.01", "0.02", "0.05"])
    left.set_yticks([0.05, 0.1, 0.2], ["0.05", "0.1", "0.2"])
    left.minorticks_off()
    for name, h, thickness in ("best", best, 3), ("plug-in", chosen[0], 1.3):
        right.plot(Q, KernelRegression(h).fit(*samples[0]).predict(Q), lw=thickness, label=f"{name}, h = {h:.4f}")
    right.plot(Q, TRUTH, "k--", linewidth=1, label="truth")
    right.set(title="Both fits to the first sample", xlabel="x", xlim=(0, 1), ylim=(-1.5, 1.9))
    right.legend(ncols=3, frameon=False, loc="upper center")
    figure.savefig(picture, dpi=88)
    return {"best": best, "plugin": typical, "ratio": error / curve.min()}


if __name__ == "__main__":
    main()
