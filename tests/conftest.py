"""Fixtures. ``backend`` runs a test on NumPy and on CUDA: on the GPU if there is one, else on the host harness."""

import copy
import functools
import logging
import shlex
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import gpukde.backends
import gpukde.cli
from gpukde.backends.cuda.backend import CudaBackend
from gpukde.sums.forcing import forced
from tests.commands import Outcome
from tests.harness import HostDevice

HAS_GPU = gpukde.backends.cuda_problem() is None

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@functools.cache
def harness_backend():
    return CudaBackend(HostDevice())


def workstation_backend(device=None):
    """Return a backend that takes the device, or else the harness, for a card whose float64 runs at 1/64."""
    device = copy.copy(device or HostDevice())
    device.double_slowdown = 64.0
    return CudaBackend(device)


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


@pytest.fixture
def take_path(backend):
    """Return `forced` as a function that holds until the test ends."""
    with ExitStack() as stack:
        yield lambda *how, **more: stack.enter_context(forced(backend, *how, **more))


@pytest.fixture
def budget():
    """Return the function that sets the seconds which "auto" may take on any backend, until the test ends."""
    with ExitStack() as stack:
        yield lambda seconds, backend="auto": stack.enter_context(forced(backend, selection=seconds))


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


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda line: Outcome(gpukde.cli.main(shlex.split(line)), *capsys.readouterr())
