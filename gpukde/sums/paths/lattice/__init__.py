"""Gaussian sums in linear time, for up to three dimensions.

Gaussians compose: ``G_h = G_a ∗ G_b ∗ G_a`` with ``b² = h² − 2a²``. Points are spread onto a lattice with the narrow
window ``G_a``, ``G_b`` is applied along each axis as a matrix, and queries gather with ``G_a``. For a grid the matrix
goes straight to the user's axes. Every weight is positive and the trapezoid rule converges spectrally, so the error
is relative, pair by pair, out to a known reach. Nodes lie at fixed places, so the spreads of parts add up. Images
factor over the axes as the window does, so each axis's matrix takes them in.

`design` sizes the windows, `layout` places the nodes, `pricing` weighs the cost against tiles, `blur` and `shear`
make the matrices, `run` does the arithmetic, and `path` keeps what can serve again.
"""
