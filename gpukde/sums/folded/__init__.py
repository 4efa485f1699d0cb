"""Sums over a sample and all its images under bounds and periods.

`sample` holds `Folded`, which takes one of two ways: `by_lattice` for Gaussians in few dimensions, at no cost for
the images, and `by_images` for everything else and for the queries that the lattice misses. `images` lists images.
"""

from gpukde.sums.folded.sample import Folded

__all__ = ["Folded"]
