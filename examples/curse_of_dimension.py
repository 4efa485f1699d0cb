"""The nearest neighbour's estimate at 0 of Y = exp(−8‖X‖²), from 1,000 uniform points in [−1, 1]^p."""

from functools import partial

import matplotlib.pyplot as plt
import numpy as np

from gpukde import KNeighborsRegressor
from gpukde.dimension import bias_variance, nearest_distance, neighbourhood_edge


def draw(p, rng):
    """The second response is a point's distance from 0, so its prediction there is the nearest distance."""
    X = rng.uniform(-1, 1, (1000, p))
    distances = np.linalg.norm(X, axis=1)
    return X, np.column_stack([np.exp(-8 * distances**2), distances])


def main(dimensions=range(1, 11), repeats=1000, picture="curse_of_dimension.png"):
    print(f"At p = 10, a cube with 1% of the data has edge {neighbourhood_edge(0.01, 10):.2f},")
    print(f"and the nearest of 500 points in the unit ball lies at {nearest_distance(500, 10):.2f}.\n")
    print(" p  distance   bias²  variance     MSE")
    rows, model = [], KNeighborsRegressor(n_neighbors=1)
    for p in dimensions:
        split = bias_variance(model, partial(draw, p), np.zeros((1, p)), [[1, 0]], repeats=repeats, random_state=p)
        rows.append([split.mean[0, 1], split.bias_squared[0, 0], split.variance[0, 0], split.mse[0, 0]])
        print("{:2} {:9.3f} {:7.3f} {:9.3f} {:7.3f}".format(p, *rows[-1]))
    distance, bias_squared, variance, mse = np.transpose(rows)

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.4), sharex=True, layout="constrained")
    left.plot(dimensions, distance, "o-", color="0.3")
    left.set(title="Mean distance to the nearest point", xlabel="dimension p", xticks=dimensions)
    right.plot(dimensions, mse, "o-", color="0.3", label="mean squared error")
    right.plot(dimensions, bias_squared, ".--", label="bias²")
    right.plot(dimensions, variance, ".--", label="variance")
    right.set(title="Error of its value at 0", xlabel="dimension p")
    right.legend(frameon=False)
    figure.savefig(picture, dpi=88)
    return {"distance": distance, "bias_squared": bias_squared, "variance": variance, "mse": mse}


if __name__ == "__main__":
    main()
