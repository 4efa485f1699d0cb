"""Sums of a kernel's integral, for distribution functions and the masses of cells."""
