"""How good the default bandwidths are: on real tables, by held-out rows, and on simulated data, against the truth."""

from bench.quality import adaptive, mixed, real, simulated


def rows(backend):
    yield from real.rows(backend)
    yield from mixed.rows(backend)
    yield from adaptive.rows(backend)
    yield from simulated.rows(backend)
