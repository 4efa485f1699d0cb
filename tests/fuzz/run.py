"""Running one seed's case on a backend."""

import traceback
import warnings
from dataclasses import replace

import pytest

from gpukde import EmptyWindowWarning
from gpukde.backends import get_backend
from gpukde.backends.cuda.backend import CudaBackend
from gpukde.sums.forcing import forced
from tests.conftest import HAS_GPU, use_as_cuda, workstation_backend
from tests.fuzz.cases import draw
from tests.fuzz.checks import CHECKS, IN_CHUNKS
from tests.harness import HostDevice

MOST_ROWS = {"numpy": 12_000, "cuda": 100_000, "harness": 600}


def failure(seed, backend):
    """Return a description of the case and of what went wrong with it, or None."""
    on_harness = backend == "cuda" and not HAS_GPU
    case = draw(seed, MOST_ROWS["harness" if on_harness else backend])
    check = CHECKS[seed % len(CHECKS)]
    with pytest.MonkeyPatch.context() as monkeypatch, warnings.catch_warnings():
        warnings.simplefilter("ignore", EmptyWindowWarning)
        warnings.filterwarnings("error", category=RuntimeWarning, module="gpukde")
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="tests|numpy|scipy")
        if backend == "cuda":
            device = HostDevice() if on_harness else get_backend("cuda").device
            slow = case.choose("float64 at 1/64", [False, True])
            use_as_cuda(monkeypatch, engine := workstation_backend(device) if slow else CudaBackend(device))
            engine.costs = replace(engine.costs, fewest_in_two_passes=50) if on_harness else engine.costs
        path = case.choose("path", ["tiles", "linear", "flat" if on_harness else None, None][: 4 - on_harness])
        in_chunks = check in IN_CHUNKS and case.choose("in chunks", [False] * 4 + [True])
        try:
            with forced(backend, path, max(len(case.X) // 3, 1) if in_chunks else None):
                check(case, backend)
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            return f"seed {seed}: {check.__name__} {case.drawn}\n    {where.name}: {type(error).__name__}: {error}"
    return None
