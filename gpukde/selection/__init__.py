"""Bandwidth selection.

`density` and `supervised` hold the selectors by name. They draw on `rules` of thumb, the two plug-ins, the
cross-validation `criteria`, and one `search` over a `space` of bandwidths within `limits`. `summary` describes the
columns, `rows` deals with ties and subsamples, and `budget` says what "auto" can afford.
"""

from gpukde.selection.density import select_density
from gpukde.selection.problem import FORMS, Loss, Problem, Selection, SelectionWarning
from gpukde.selection.supervised import select_supervised

__all__ = ["FORMS", "Loss", "Problem", "Selection", "SelectionWarning", "select_density", "select_supervised"]
