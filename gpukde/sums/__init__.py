"""Kernel sums and nearest neighbours over points on a backend.

A sum is made in two passes. A fast pass, chosen by estimated cost, gives every query a value and an error estimate:

- `intervals`: compact kernels on a line, from prefix sums of moments;
- `lattice`: Gaussians in up to three dimensions, by spreading, blurring and gathering;
- tiles: everything else, in the backend.

The backend's careful pass then redoes the queries whose estimate misses ``rtol``. Small problems go straight to it.
The logger ``gpukde.sums`` names each path taken, at level DEBUG.
"""

from gpukde.backends.protocol import Neighbours
from gpukde.backends.values import TOTAL, Array, Queries, Sums, Term
from gpukde.sums.sample import Sample
from gpukde.sums.summable import Summable

__all__ = ["TOTAL", "Array", "Neighbours", "Queries", "Sample", "Summable", "Sums", "Term"]
