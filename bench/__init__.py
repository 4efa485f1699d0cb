"""Benchmarks. ``python -m bench`` runs every suite that the machine can; name suites to run only those.

A suite is a module here with a function ``rows(backend)`` that yields `bench.table.Row`, for "cuda" and for "numpy".
"""
