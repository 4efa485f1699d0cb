"""Fixtures. ``backend`` runs a test on NumPy and on CUDA: on the GPU if there is one, else on the host harness."""

import functools
import logging
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import gpukde.backends
import gpukde.sums.sample
from gpukde.backends.cuda.backend import CudaBackend
from tests.harness import HostDevice

HAS_GPU = gpukde.backends.cuda_problem() is None

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@functools.cache
def harness_backend():
    return CudaBackend(HostDevice())


def use_as_cuda(monkeypatch, engine):
    monkeypatch.setattr(gpukde.backends, "cuda_problem", lambda: None)
    monkeypatch.setattr(gpukde.backends, "_cuda_backend", lambda: engine)


@pytest.fixture(params=["numpy", "cuda"])
def backend(request, monkeypatch):
    """The name to pass as ``backend=``. The harness is about as fast as plain Python, so keep cases small."""
    if request.param == "cuda" and not HAS_GPU:
        use_as_cuda(monkeypatch, harness_backend())
    return request.param


@pytest.fixture
def engine(backend):
    """The backend itself."""
    return gpukde.backends.get_backend(backend)


def force_path(monkeypatch, engine, path):
    """Make small inputs go the way of large ones.

    "tiles" orders and skips, "flat" meets all pairs, and "linear" takes the lattice or intervals where they apply.
    """
    usual = type(engine).costs
    costs = {
        "tiles": replace(usual, call=0, ordered_point=0, lattice_point=1),
        "flat": replace(usual, call=1),
        "linear": replace(usual, call=0, pair=usual.pair * 300, ordered_point=usual.ordered_point * 10),
    }
    monkeypatch.setattr(gpukde.sums.sample, "DIRECT_PAIRS", 0)
    monkeypatch.setitem(vars(engine), "costs", costs[path])


@pytest.fixture
def take_path(engine, monkeypatch):
    return functools.partial(force_path, monkeypatch, engine)


@pytest.fixture
def paths(caplog):
    """Return a function that lists the paths taken since it was last called."""
    caplog.set_level(logging.DEBUG, "gpukde.sums")

    def taken():
        names = [record.getMessage() for record in caplog.records if record.name == "gpukde.sums"]
        caplog.clear()
        return names

    return taken


@pytest.fixture
def rng():
    return np.random.default_rng(0)
