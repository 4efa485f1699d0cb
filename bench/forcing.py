"""Timing the tiled path where the library would take a faster one."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from gpukde.backends import get_backend


@contextmanager
def tiles_only(backend):
    engine = get_backend(backend)
    with mock.patch.object(engine, "costs", replace(engine.costs, lattice_point=1.0)):
        yield
