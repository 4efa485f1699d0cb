"""Choosing a backend. Nothing outside this package imports CuPy."""

import functools
import os
import re
import shutil
import subprocess
import warnings

from gpukde.backends.host.backend import HostBackend
from gpukde.backends.protocol import Backend

NAMES = ("auto", "cuda", "numpy")
HOST = HostBackend()
# CUDA 13 cannot compile for older cards, though their last driver reports it.
OLDEST_FOR_CUDA13 = 7.5


def get_backend(name: object = "auto") -> Backend:
    """Return the backend of that name. The environment's ``GPUKDE_BACKEND`` says what "auto" means."""
    source = "backend"
    if name == "auto":
        name, source = os.environ.get("GPUKDE_BACKEND") or "auto", "GPUKDE_BACKEND"
    if name not in NAMES:
        raise ValueError(f"{source} must be one of {list(NAMES)}, got {name!r}.")
    if name == "numpy":
        return HOST
    if (problem := cuda_problem()) is None:
        return _cuda_backend()
    if name == "cuda":
        raise RuntimeError(f"{source}='cuda' needs a usable GPU: {problem}. {remedy()}, or use backend='numpy'.")
    _warn_of_unused_gpu(problem)
    return HOST


def available_backend(name: str) -> Backend:
    """Return the backend of that name if it can run here, else the NumPy backend."""
    return _cuda_backend() if name == "cuda" and cuda_problem() is None else HOST


@functools.cache
def cuda_problem() -> str | None:
    """Return why the CUDA backend cannot run, or None if it can."""
    try:
        _cuda_backend().asarray([0.0]).sum()
    except ModuleNotFoundError as missing:
        return "CuPy is not installed" if missing.name == "cupy" else f"CuPy cannot be imported ({missing})"
    except Exception as failure:  # CuPy's driver, runtime and compiler errors share no narrower base.
        return f"CuPy cannot use a GPU ({failure})"
    return None


def _cuda_backend() -> Backend:
    from gpukde.backends.cuda.runtime import current_backend

    return current_backend()


def remedy() -> str:
    """Return what to install so that this machine's GPU is used."""
    if any(capability < OLDEST_FOR_CUDA13 for capability in _capabilities()):
        return "Install gpukde[cuda12] in place of any other CuPy, since CUDA 13 cannot serve this card"
    return "Install gpukde[cuda12] or gpukde[cuda13], whichever CUDA version nvidia-smi shows"


def _capabilities() -> list[float]:
    """Return the compute capability of each card, asking the driver's tool since CuPy may be missing."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not (tool := shutil.which("nvidia-smi")):
        return []
    asked = [tool, "--query-gpu=compute_cap", "--format=csv,noheader"]
    listed = subprocess.run(asked, capture_output=True, check=False).stdout
    return [float(found) for found in re.findall(rb"^\d+\.\d+", listed, re.MULTILINE)]


@functools.cache
def _warn_of_unused_gpu(problem: str) -> None:
    if _capabilities():
        warnings.warn(f"A GPU is present but {problem}, so gpukde runs on the CPU. {remedy()}.", stacklevel=3)
