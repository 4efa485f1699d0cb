"""Least squares against the nearest neighbour where the truth is linear: Y = X₁ + N(0, 1), X uniform in [−1, 1]^p.

The error in predicting a new Y is the noise, 1, plus the estimate's mean squared error.
"""

from functools import partial

import matplotlib.pyplot as plt
import numpy as np
from sklearn.linear_model import LinearRegression

from gpukde import KNeighborsRegressor
from gpukde.dimension import bias_variance


def draw(n, p, rng):
    X = rng.uniform(-1, 1, (n, p))
    return X, X[:, 0] + rng.normal(size=n)


def main(n=500, dimensions=(1, 2, 5, 10, 15, 20, 30), repeats=200, picture="least_squares.png"):
    rng, rows = np.random.default_rng(0), []
    models = LinearRegression(fit_intercept=False), KNeighborsRegressor(n_neighbors=1)
    print(" p  1 + p/n  least squares    1-NN")
    for p in dimensions:
        Q = rng.uniform(-1, 1, (300, p))
        splits = [bias_variance(m, partial(draw, n, p), Q, Q[:, 0], repeats=repeats, random_state=rng) for m in models]
        rows.append([1 + p / n, *(1 + split.mse.mean() for split in splits)])
        print("{:2} {:8.3f} {:14.3f} {:7.3f}".format(p, *rows[-1]))
    theory, linear, nearest = np.transpose(rows)

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    left.plot(dimensions, nearest, "o-", color="C1", label="nearest neighbour")
    left.plot(dimensions, linear, "o-", label="least squares")
    left.set(title=f"Prediction error, n = {n}", xlabel="dimension p")
    right.plot(dimensions, theory, "k--", linewidth=1, label="σ²(1 + p/n)")
    right.plot(dimensions, linear, "o", label="least squares")
    right.set(title="Least squares, close up", xlabel="dimension p")
    for ax in left, right:
        ax.legend(frameon=False)
    figure.savefig(picture, dpi=88)
    return {"theory": theory, "least_squares": linear, "nearest": nearest}


if __name__ == "__main__":
    main()
