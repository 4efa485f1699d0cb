"""Estimates of N(0, 1) from one sample: by counting, and by a Gaussian kernel at three bandwidths."""

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import norm

from gpukde import ECDF, Histogram, KernelDensity, NaiveDensity


def main(n=300, picture="density_estimates.png"):
    x, q = np.random.default_rng(0).normal(size=n), np.linspace(-20, 20, 8001)
    figure, axes = plt.subplots(2, 3, figsize=(9, 4.4), sharex=True, layout="constrained")
    first, *others = axes.flat

    ecdf = ECDF().fit(x)
    first.fill_between(q, *ecdf.confidence_band(q, level=0.95), alpha=0.25, linewidth=0)
    first.plot(q, ecdf.cdf(q), label="estimate")
    first.plot(q, norm.cdf(q), "k--", linewidth=1, label="truth")
    first.set(title="ECDF and its 95% band", xlim=(-4, 4))
    first.legend(frameon=False)
    print(f"ECDF: largest error {abs(ecdf.cdf(q) - norm.cdf(q)).max():.3f}")

    models = {
        "Histogram": Histogram(),
        "Naive, h = 0.5": NaiveDensity(0.5),
        "h = 0.05: too rough": KernelDensity(0.05),
        "h = 0.5: about right": KernelDensity(0.5),
        "h = 5: too smooth": KernelDensity(5),
    }
    errors = {}
    for ax, (name, model) in zip(others, models.items(), strict=True):
        density = model.fit(x).pdf(q)
        errors[name] = np.trapezoid((density - norm.pdf(q)) ** 2, q)
        print(f"{name:22} integrated squared error {errors[name]:.4f}")
        ax.plot(q, density)
        ax.plot(q, norm.pdf(q), "k--", linewidth=1)
        ax.set(title=name, ylim=(0, 0.65))
    figure.savefig(picture, dpi=88)
    return errors


if __name__ == "__main__":
    main()
