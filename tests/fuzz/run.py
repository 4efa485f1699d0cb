"""Running one seed's case on a backend."""

import traceback
import warnings
from dataclasses import replace

import numpy as np
import pytest

from gpukde import EmptyWindowWarning
from gpukde.backends import get_backend
from gpukde.backends.cuda.backend import CudaBackend
from tests.chunks import shrink_memory
from tests.conftest import HAS_GPU, force_path, harness_backend, use_as_cuda
from tests.fuzz.cases import draw
from tests.fuzz.checks import CHECKS, IN_CHUNKS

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
        if on_harness:
            use_as_cuda(monkeypatch, harness_backend())
            monkeypatch.setattr(CudaBackend, "costs", replace(CudaBackend.costs, fewest_in_two_passes=50))
        if path := case.choose("path", ["tiles", "linear", "flat" if on_harness else None, None][: 4 - on_harness]):
            force_path(monkeypatch, get_backend(backend), path)
        if check in IN_CHUNKS and case.choose("in chunks", [False] * 4 + [True]):
            _stream(monkeypatch, get_backend(backend), *case.X.shape)
        try:
            check(case, backend)
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            return f"seed {seed}: {check.__name__} {case.drawn}\n    {where.name}: {type(error).__name__}: {error}"
    return None


def _stream(monkeypatch, engine, n, d):
    """Cut the rows into three chunks, and leave room for grids and for a share that shows the centre of y."""
    shrink_memory(monkeypatch, engine, n // 3, d + 1)
    monkeypatch.setattr("gpukde.fitting.streaming.is_streamed", lambda *_: True)
    monkeypatch.setattr("gpukde.fitting.streaming.rows_that_fit", lambda *_: n)
    monkeypatch.setattr("gpukde.limits.SMALL_BYTES", np.inf)
