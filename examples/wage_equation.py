"""A wage equation straight from a table of numbers and names, with one column that has no effect."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from gpukde import KernelRegression, plot

SCHOOLING = {"primary": 0.0, "secondary": 0.2, "college": 0.35, "graduate": 0.7}


def workers(n, rng):
    """Return simulated workers and their expected log wage, which peaks later in life the longer the schooling."""
    table = pd.DataFrame(
        {
            "experience": rng.uniform(0, 45, n),
            "schooling": pd.Categorical(rng.choice(list(SCHOOLING), n), list(SCHOOLING), ordered=True),
            "union": rng.choice(["no", "yes"], n, p=[0.75, 0.25]),
            "region": rng.choice(["east", "north", "south", "west"], n),
        }
    )
    premium = table.schooling.map(SCHOOLING).astype(float)
    return table, 2.5 + premium - ((table.experience - 22 - 12 * premium) / 35) ** 2 + 0.15 * (table.union == "yes")


def main(n=5000, picture="wage_equation.png"):
    rng = np.random.default_rng(0)
    X, truth = workers(n, rng)
    model = KernelRegression(degree=1).fit(X, (truth + rng.normal(0, 0.3, n)).rename("log wage"))
    figures = dict(zip(X, model.bandwidth_, strict=True), error=np.std(model.predict(X) - truth))
    print(", ".join(f"{name} {value:.3g}" for name, value in figures.items()))
    _, axes = plt.subplots(1, 4, figsize=(10, 3), sharey=True, width_ratios=[3, 3, 1.3, 2.2], layout="constrained")
    plot.effects(model, axes)[0].figure.savefig(picture, dpi=88)
    return figures


if __name__ == "__main__":
    main()
