"""A real GPU, through CuPy."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import cupy
import numpy as np

from gpukde.backends.cuda import transfer
from gpukde.backends.cuda.backend import CudaBackend
from gpukde.backends.cuda.device import pack, source
from gpukde.backends.values import Array
from gpukde.dlpack import DLPACK_HOST_DEVICES

LARGEST_PLAIN_UPLOAD = 2**24

_ndtr = cupy.ElementwiseKernel("float64 x", "float64 y", "y = normcdf(x)", "gpukde_ndtr")


class CupyDevice:
    xp = cupy

    def __init__(self, number: int) -> None:
        self.device = cupy.cuda.Device(number)
        attributes = self.device.attributes
        self.multiprocessors = attributes["MultiProcessorCount"]
        self.has_tensor_cores = int(self.device.compute_capability) >= 75
        self.double_slowdown = float(attributes["SingleToDoublePrecisionPerfRatio"])
        self._kernels: dict[str, Any] = {}

    def launch(self, file: str, kernel: str, grid: tuple[int, ...], threads: int, *fields: Any) -> None:
        if kernel not in self._kernels:
            module = cupy.RawModule(code=source(file), options=("-std=c++17",), name_expressions=[kernel])
            self._kernels[kernel] = module.get_function(kernel)
        packed = pack(fields, lambda array: array.data.ptr)
        # CuPy passes a NumPy array of one element by value.
        self._kernels[kernel](grid, (threads,), (np.frombuffer(packed, _struct_type(len(packed))),))

    def asarray(self, array: Any, copy: bool = False) -> Array:
        if hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray | cupy.ndarray):
            kind, number = array.__dlpack_device__()
            if kind in DLPACK_HOST_DEVICES:
                array = np.from_dlpack(array)
            else:
                # DLPack orders the producer's stream with the current one of the array's own device.
                with cupy.cuda.Device(number):
                    array = cupy.from_dlpack(array)
        if not isinstance(array, cupy.ndarray):
            # CuPy would keep a pinned buffer of up to twice the array.
            if getattr(array, "nbytes", 0) > LARGEST_PLAIN_UPLOAD:
                return self.fetch(array)()
            array, copy = cupy.asarray(array), False
        elif array.device != self.device:
            with array.device:
                self.synchronize()
            array = cupy.asarray(array)
        return array.astype(np.float64, order="C", copy=copy)

    def selected(self) -> AbstractContextManager[Any]:
        return cupy.cuda.Device(self.device.id)

    def to_host(self, array: Array) -> np.ndarray:
        return cupy.asnumpy(array)

    def fetch(self, array: np.ndarray) -> Callable[[], Array]:
        return transfer.fetch(self.device, array)

    def ndtr(self, array: Array) -> Array:
        return _ndtr(array)

    def synchronize(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def free_memory(self) -> int:
        pool = cupy.get_default_memory_pool()
        free = self.device.mem_info[0] + pool.free_bytes()
        return int(min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free)


@functools.cache
def _struct_type(size: int) -> np.dtype:
    return np.dtype([("words", np.int64, size // 8)])


@functools.cache
def _backend(number: int) -> CudaBackend:
    return CudaBackend(CupyDevice(number))


def current_backend() -> CudaBackend:
    """Return the backend of CuPy's current device."""
    return _backend(cupy.cuda.runtime.getDevice())
