"""Seeded random cases over all estimators, paths and options, held to the dense formulas. See ``make fuzz``."""
