"""Rows shaped like real ones."""

import numpy as np


def towns(n, d, rng):
    """Return rows in 3,000 long-tailed clusters of very unequal size, which lie in 30 regions."""
    sizes, regions = 1 + rng.pareto(1.0, 3000), 15 * rng.normal(size=(30, d))
    centres = regions[rng.integers(0, 30, 3000)] + 5 * rng.normal(size=(3000, d))
    town = rng.choice(3000, n, p=sizes / sizes.sum())
    return centres[town] + 0.02 * sizes[town, None] ** 0.4 * rng.standard_t(4, (n, d))


def survey(n, d, rng):
    """Return columns that share three factors. Every other one is log-normal."""
    X = rng.normal(size=(n, 3)) @ rng.normal(size=(3, d)) + rng.normal(size=(n, d)) / 2
    X[:, ::2] = np.exp(X[:, ::2] / 2)
    return X
