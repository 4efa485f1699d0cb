"""A response with two branches, which no mean describes, and smooth quantiles beside a staircase."""

import matplotlib.pyplot as plt
import numpy as np

from gpukde import ConditionalDensity, KernelQuantileRegression, plot


def main(n=600, picture="conditional_density.png"):
    rng = np.random.default_rng(0)
    x = rng.random(n)
    y = rng.choice([-1, 1], n) * 2 * x + rng.normal(0, 0.25, n)
    model, q = ConditionalDensity().fit(x, y), np.linspace(0.6, 0.9, 300)
    figures = dict(zip(("branch", "between"), model.pdf([0.75, 0.75], [1.5, 0]), strict=True))
    print(f"At x = 0.75 the density is {figures['branch']:.2f} on a branch and {figures['between']:.0e} between them")
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.7), width_ratios=[5, 4], layout="constrained")
    plot.conditional(model, left, quantiles=[0.25, 0.75], names=["x", "y"])
    steps = KernelQuantileRegression(model.bandwidth_[0], quantile=0.75).fit(x, y)
    right.plot(q, steps.predict(q), color="0.5", label="KernelQuantileRegression")
    right.plot(q, model.ppf(q, 0.75), color="#d9480f", label="ConditionalDensity")
    right.plot(q, 2 * q, "k--", linewidth=1, label="truth")
    right.set(xlabel="x", ylabel="75% quantile")
    right.legend(frameon=False)
    figure.savefig(picture, dpi=88)
    return figures


if __name__ == "__main__":
    main()
