"""Ratios of a sum over all the coordinates to that without the last one, y."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpukde.backends.values import TOTAL, Array, Extent
from gpukde.bandwidth import Window
from gpukde.geometry import Domain
from gpukde.geometry.scales import Scales
from gpukde.sums.nodes import Nodes, Targets
from gpukde.sums.own_rows import loo_means
from gpukde.sums.plan import Plan


class WithoutLast:
    """The `Move` that drops y. With no other coordinate, it leaves one of zeros."""

    def place(self, xp: Any, coordinates: Array) -> Array:
        return xp.ascontiguousarray(coordinates[:, :-1]) if coordinates.shape[1] > 1 else xp.zeros(coordinates.shape)

    def extent(self, low: np.ndarray, high: np.ndarray) -> Extent:
        low, high = self.place(np, np.stack([low, high]))
        return low, high


def marginal_plan(joint: Plan) -> Plan:
    """Return the plan of the rows without y."""
    geometry, domain = joint.geometry, joint.geometry.domain
    assert geometry.scales
    domain = domain and Domain(domain.low[:-1], domain.high[:-1], domain.periodic[:-1])
    rows = joint.rows.keep("marginal", lambda: joint.rows.moved(WithoutLast()))
    return Plan(rows, replace(geometry, domain=domain, scales=Scales(geometry.scales.columns[:-1])), joint.scored)


def marginal_window(joint: Window) -> Window:
    return replace(joint, bandwidth=joint.bandwidth[:-1] if len(joint.bandwidth) > 1 else np.ones(1))


def log_densities(joint: Plan, targets: Targets, window: Window, rtol: float) -> Array:
    """Return ``log f(y | x)`` at each target: NaN where the window about x is empty."""
    xp, repeats, rtol = joint.xp, 1, rtol / 2
    if isinstance(targets, Nodes):
        given: Targets = Nodes(xp, targets.axes[:-1] or [np.zeros(1)], keys=targets.keys)
        repeats = len(targets.axes[-1])
    else:
        given = replace(targets, coordinates=WithoutLast().place(xp, targets.coordinates), extent=None)
    below = marginal_plan(joint).sums(given, marginal_window(window), rtol).log_total(xp)
    above = joint.sums(targets, window, rtol).log_total(xp).reshape(-1, repeats)
    with np.errstate(invalid="ignore"):
        return (above - below[:, None]).ravel() - log_width(window)


def log_width(window: Window) -> float:
    return math.log(window.bandwidth[-1] * math.sqrt(2 * math.pi))


def likelihoods(joint: Plan, windows: Sequence[Window], rtol: float) -> np.ndarray:
    """Return the mean of ``log f₋ᵢ(Y_i | X_i)`` for each window."""

    def mean_logs(plan: Plan, windows: Sequence[Window]) -> np.ndarray:
        return loo_means(plan, windows, rtol / 2, TOTAL, lambda xp, sums, *_: [sums.log_total(xp)])[:, 0]

    above, below = mean_logs(joint, windows), mean_logs(marginal_plan(joint), list(map(marginal_window, windows)))
    with np.errstate(invalid="ignore"):
        return np.where(below > -np.inf, above - below, -np.inf) - np.array(list(map(log_width, windows)))
