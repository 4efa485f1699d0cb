"""Bandwidth selection.

`density`, `density_auto` and `supervised` hold the selectors. They draw on `rules` of thumb, the two plug-ins, the
cross-validation `criteria`, and one `search` over a `space` of bandwidths. `summary` and `ties`
describe the rows, `untied` merges those that repeat, and "auto" works on a `share` of them.
"""

from gpukde.selection.density import select_density
from gpukde.selection.problem import FORMS, Loss, Problem, Selection, SelectionWarning
from gpukde.selection.supervised import select_supervised

__all__ = ["FORMS", "Loss", "Problem", "Selection", "SelectionWarning", "select_density", "select_supervised"]
