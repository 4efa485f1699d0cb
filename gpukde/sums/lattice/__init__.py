"""Gaussian sums in linear time, for up to three dimensions.

Gaussians compose: ``G_h = G_a ∗ G_b ∗ G_a`` with ``b² = h² − 2a²``. Points are spread onto a lattice with the narrow
window ``G_a``, ``G_b`` is applied along each axis as a matrix, and queries gather with ``G_a``. For a grid the matrix
goes straight to the user's axes. Every weight is positive and the trapezoid rule converges spectrally, so the error
is relative, pair by pair, out to a known reach.

`design` sizes the windows, `layout` places the lattice, `blur` applies the matrices, `plan` weighs the cost against
tiles, `run` carries a plan out, and `sampled` adds the points and queries that the lattice leaves to tiles.
"""
