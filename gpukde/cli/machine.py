"""What this machine runs gpukde on."""

import os
import platform
from importlib import metadata

from gpukde import __version__
from gpukde.backends import cuda_problem, get_backend, remedy
from gpukde.backends.host.threads import thread_count
from gpukde.backends.protocol import Backend

PACKAGES = ("numpy", "scipy", "scikit-learn", "cupy", "cupy-cuda12x", "cupy-cuda13x", "duckdb", "matplotlib")


def usable_backend(name: str) -> Backend:
    """Asking for a GPU that is not there is a user's mistake."""
    try:
        return get_backend(name)
    except RuntimeError as problem:
        raise ValueError(str(problem).replace("backend='numpy'", "--backend numpy")) from None


def device_text(backend: Backend) -> str:
    free = f"{backend.free_memory() / 2**30:.1f} GiB free"
    if backend.name != "cuda":
        return f"{platform.machine()} CPU, {thread_count()} thread{'s' * (thread_count() > 1)}, {free}"
    runtime = backend.xp.cuda.runtime
    device, driver = runtime.getDeviceProperties(runtime.getDevice()), runtime.driverGetVersion()
    return (
        f"{device['name'].decode()}, {free}, compute capability {device['major']}.{device['minor']}, "
        f"driver for CUDA {driver // 1000}.{driver % 1000 // 10}"
    )


def describe() -> str:
    """Describe what ``--backend auto`` gets. It must answer most of all when the GPU is broken."""
    asked, problem = os.environ.get("GPUKDE_BACKEND") or "auto", cuda_problem()
    lines = {"gpukde": __version__}
    if asked == "cuda" and problem:
        lines["backend"] = "none, since GPUKDE_BACKEND=cuda"
    else:
        backend = usable_backend("numpy" if problem and asked == "auto" else "auto")
        lines |= {"backend": backend.name, "device": device_text(backend)}
    if problem:
        lines["GPU"] = f"not in use: {' '.join(problem.split())}"
        lines["remedy"] = remedy()
    elif asked == "numpy":
        lines["GPU"] = "not in use: GPUKDE_BACKEND=numpy"
    lines["python"] = f"{platform.python_version()} on {platform.system()}"
    lines |= {name: found.version for name in PACKAGES for found in list(metadata.distributions(name=name))[:1]}
    return "\n".join(f"{name + ':':<14}{line}" for name, line in lines.items())
