"""Kernel sums and nearest neighbours. `Plan` takes sums, by one of the `paths`.

The logger ``gpukde.sums`` names each path taken, at level DEBUG.
"""

from gpukde.backends.protocol import Neighbours
from gpukde.backends.values import TOTAL, Array, Queries, Request, Sums, Term
from gpukde.sums.nodes import Nodes, Targets
from gpukde.sums.plan import Plan

__all__ = ["TOTAL", "Array", "Neighbours", "Nodes", "Plan", "Queries", "Request", "Sums", "Targets", "Term"]
