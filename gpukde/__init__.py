"""Exact kernel smoothing on the GPU: densities, regression, bandwidth selection and nearest neighbours."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpukde.bandwidth import Nearest as Nearest
    from gpukde.classification import KernelClassifier as KernelClassifier
    from gpukde.conditional import ConditionalDensity as ConditionalDensity
    from gpukde.density import KernelDensity as KernelDensity
    from gpukde.empirical import ECDF as ECDF
    from gpukde.empirical import Histogram as Histogram
    from gpukde.empirical import NaiveDensity as NaiveDensity
    from gpukde.fitting.empty_windows import EmptyWindowWarning as EmptyWindowWarning
    from gpukde.grid import Grid as Grid
    from gpukde.metrics import Minkowski as Minkowski
    from gpukde.metrics import Sphere as Sphere
    from gpukde.neighbors import KNeighborsClassifier as KNeighborsClassifier
    from gpukde.neighbors import KNeighborsRegressor as KNeighborsRegressor
    from gpukde.plain_sum import kernel_sum as kernel_sum
    from gpukde.quantile import KernelQuantileRegression as KernelQuantileRegression
    from gpukde.region import Region as Region
    from gpukde.regression import KernelRegression as KernelRegression
    from gpukde.selection import SelectionWarning as SelectionWarning

__version__ = "0.1.0"

# Names load on first use, so that the command line's help need not wait for SciPy and scikit-learn.
_HOMES = {
    "ConditionalDensity": "conditional",
    "ECDF": "empirical",
    "EmptyWindowWarning": "fitting.empty_windows",
    "Grid": "grid",
    "Histogram": "empirical",
    "KNeighborsClassifier": "neighbors",
    "KNeighborsRegressor": "neighbors",
    "KernelClassifier": "classification",
    "KernelDensity": "density",
    "KernelQuantileRegression": "quantile",
    "KernelRegression": "regression",
    "Minkowski": "metrics",
    "NaiveDensity": "empirical",
    "Nearest": "bandwidth",
    "Region": "region",
    "SelectionWarning": "selection",
    "Sphere": "metrics",
    "kernel_sum": "plain_sum",
}
_SUBMODULES = ("curves", "dimension", "plot")
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"gpukde.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'gpukde' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gpukde.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_SUBMODULES, "__version__"])
