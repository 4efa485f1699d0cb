"""A device that runs the CUDA sources on the CPU, behind the CUDA backend's own launch code."""

import ctypes
import functools
import hashlib
import os
import subprocess
import threading
from pathlib import Path

import numpy as np

from gpukde.backends import HOST
from gpukde.backends.cuda.device import flatten, pack, source
from tests.harness import arrays

HERE = Path(__file__).parent
BUILD = HERE.parent.parent / "build" / "harness"
# Kernels differ only in template arguments, so their statics must not be merged across libraries.
FLAGS = ["-std=c++17", "-O1", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-gnu-unique", "-w"]
_ONE_LAUNCH_AT_A_TIME = threading.Lock()


def _built(name, text, *flags):
    """Compile ``text`` once for all test processes, and return the output's path."""
    digest = hashlib.sha256((text + (HERE / "cuda_on_host.h").read_text()).encode()).hexdigest()[:20]
    path = BUILD / digest / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"draft{os.getpid()}")
        draft.with_suffix(".cpp").write_text(text)
        command = ["g++", *FLAGS, f"-I{HERE}", *flags, draft.with_suffix(".cpp"), "-o", draft]
        done = subprocess.run(command, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr
        draft.replace(path)
    return path


@functools.cache
def _scheduler():
    path = _built("fibers.so", (HERE / "fibers.cpp").read_text(), "-O2", "-shared", "-xc++")
    launch = ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL).launch
    launch.restype = ctypes.c_char_p
    launch.argtypes = [
        ctypes.c_void_p,
        ctypes.c_char_p,
        ctypes.c_ulong,
        *[ctypes.c_uint] * 3,
        ctypes.c_void_p,
        ctypes.c_int,
    ]
    return launch


@functools.cache
def _entry(text, kernel):
    _scheduler()
    header = _built("prelude.h.gch", (HERE / "cuda_on_host.h").read_text(), "-xc++-header").with_suffix("")
    text += f'\nextern "C" int entry(const void* a, unsigned long n) {{ return call_kernel({kernel}, a, n); }}'
    return ctypes.CDLL(_built("kernel.so", text, "-shared", "-include", header, "-xc++")).entry


class HostDevice:
    """``edit`` rewrites each source first, for tests that plant a fault. ``launched`` records (file, kernel)."""

    xp = arrays
    multiprocessors = 1
    has_tensor_cores = True
    double_slowdown = 2.0
    free_memory = staticmethod(HOST.free_memory)
    selected = staticmethod(HOST.selected)
    synchronize = staticmethod(HOST.synchronize)

    def __init__(self, edit=str):
        self.edit = edit
        self.launched = set()

    def asarray(self, array, copy=False):
        if not (on_device := isinstance(array, arrays.ndarray)):
            arrays.note("upload")
        return arrays.ndarray(HOST.asarray(array.host if on_device else array, copy or not on_device))

    def fetch(self, array):
        return functools.partial(self.asarray, array)

    def ndtr(self, array):
        return arrays.ndarray(np.asarray(HOST.ndtr(array.host)))

    def to_host(self, array):
        arrays.note("download")
        return np.array(array.host if isinstance(array, arrays.ndarray) else array)

    def launch(self, file, kernel, grid, threads, *fields):
        self.launched.add((file, kernel))
        arrays.note(kernel)
        given = [field.host for field in flatten(fields) if isinstance(field, arrays.ndarray)]
        assert all(array.flags.c_contiguous for array in given), f"{kernel} was given a strided array"
        ranges = np.array([(a.ctypes.data, a.ctypes.data + a.nbytes) for a in given], np.uint64)
        packed = pack(fields, lambda array: array.host.ctypes.data)
        with _ONE_LAUNCH_AT_A_TIME:
            entry = _entry(self.edit(source(file, skip=("ptx.cuh",))), kernel)
            failure = _scheduler()(entry, packed, len(packed), *(*grid, 1)[:2], threads, ranges.ctypes.data, len(given))
        assert failure is None, f"{kernel}: {failure.decode()}"
