"""Uploads that overlap the GPU's work.

Several threads each copy a piece of the host array into pinned memory of their own, and send it on a stream of their
own. Reading a memory map is the slow step, and one thread could not keep the bus busy.
"""

import functools
import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy
import cupyx
import numpy as np

from gpukde.backends.host.threads import thread_count
from gpukde.backends.values import Array

PIECE_BYTES = 2**22
MOST_THREADS = 8

_lane = threading.local()


@functools.cache
def _senders(device: int, process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(MOST_THREADS, thread_count()), thread_name_prefix="gpukde-upload")


def _send(device: int, piece: np.ndarray, target: Array) -> None:
    if not hasattr(_lane, "stream"):
        cupy.cuda.Device(device).use()
        _lane.pinned = cupyx.empty_pinned(PIECE_BYTES, np.uint8)
        _lane.stream = cupy.cuda.Stream(non_blocking=True)
    staged = _lane.pinned[: target.nbytes].view(target.dtype).reshape(target.shape)
    np.copyto(staged, piece, casting="unsafe")
    target.set(staged, stream=_lane.stream)
    _lane.stream.synchronize()


def fetch(device: Any, array: np.ndarray) -> Callable[[], Array]:
    """Start copying ``array`` to the current device. The returned function waits, and gives it as float64."""
    dtype = array.dtype if array.dtype.isnative and array.dtype.itemsize <= 8 else np.dtype(np.float64)
    rows = PIECE_BYTES // max(1, dtype.itemsize * math.prod(array.shape[1:]))
    if not (rows and array.size):
        return lambda: cupy.asarray(np.ascontiguousarray(array, np.float64))
    target = cupy.empty(array.shape, dtype)
    # The pool hands out memory that queued work may still use, and the other streams would not wait for it.
    cupy.cuda.get_current_stream().synchronize()
    senders = _senders(device.id, os.getpid())
    sent = [
        senders.submit(_send, device.id, array[start : start + rows], target[start : start + rows])
        for start in range(0, len(array), rows)
    ]

    def wait() -> Array:
        for piece in sent:
            piece.result()
        return target.astype(np.float64, copy=False)

    return wait
