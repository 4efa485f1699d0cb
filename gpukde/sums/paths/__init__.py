"""The ways to a sum. `pairs` meets one part of the rows at a time, and `lattice` all of them at once."""
