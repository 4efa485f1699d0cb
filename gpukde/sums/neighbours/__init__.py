"""Nearest neighbours: the `search`, the `radii` that it sets, and `statistics` over what it finds."""
