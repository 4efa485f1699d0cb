"""Pictures of fitted models. Each function draws on ``ax``, or on the current axes, and returns the axes.

Labels come from the column names that the model was fitted with, or from ``names``, and are drawn as plain text.
"""

from importlib.util import find_spec

if find_spec("matplotlib") is None:
    raise ModuleNotFoundError("gpukde.plot needs Matplotlib. Install gpukde with its 'plot' extra: gpukde[plot]")

from gpukde.plot.classes import regions
from gpukde.plot.conditionals import conditional
from gpukde.plot.densities import cdf, density
from gpukde.plot.fits import fit
from gpukde.plot.profiles import effects
from gpukde.plot.scores import selection

__all__ = ["cdf", "conditional", "density", "effects", "fit", "regions", "selection"]
