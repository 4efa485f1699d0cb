"""What makes a picture of two columns a map."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from gpukde.fitting.axes import scales_of

# Near a pole the true shape would be a sliver.
LEAST_COSINE = 0.2
MOST_ELONGATION = 8
# A map wider than this has no one true shape, and takes a degree for a degree.
WORLD_DEGREES = 120


def set_shape(ax: Axes, model: Any) -> None:
    """Give both axes one scale if the model takes their columns to share a unit: one bandwidth was set for both."""
    scales = scales_of(model.model_)
    if scales.sphere:
        (west, east), (south, north) = ax.get_xlim(), ax.get_ylim()
        middle = 0.0 if east - west > WORLD_DEGREES else math.radians(south + north) / 2
        ax.set_aspect(1 / max(math.cos(middle), LEAST_COSINE))
        ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 3, 5, 6, 10]))
        ax.xaxis.set_major_formatter(FuncFormatter(_longitude))
    elif _share_a_unit(model) and all(s.kind == "linear" and not s.time for s in scales.columns):
        across, up = np.ptp([ax.get_xlim(), ax.get_ylim()], axis=1)
        ax.set_aspect("equal" if max(across / up, up / across) < MOST_ELONGATION else "auto")


def _share_a_unit(model: Any) -> bool:
    bandwidth = getattr(model, "bandwidth", None)
    return isinstance(bandwidth, float | int) or getattr(model, "bandwidth_form", None) == "scalar"


def _longitude(degrees: float, _: Any) -> str:
    return f"{np.round(180 - (180 - degrees) % 360, 9):.9g}".replace("-", "−")
