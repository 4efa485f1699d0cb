"""Running independent pieces of NumPy work on all cores."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from gpukde.progress import progress

Item = TypeVar("Item")
Result = TypeVar("Result")


def thread_count() -> int:
    """Return the usable cores, or ``OMP_NUM_THREADS``, which joblib and Dask set for their workers."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(cores, int(limit))) if limit.isdigit() else cores


@functools.cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Keyed by process, because a forked child inherits the pool without its threads."""
    return ThreadPoolExecutor(threads, thread_name_prefix="gpukde")


@functools.cache
def _keep_blocks_mapped() -> None:
    """Once glibc has freed a block this large, it reuses smaller ones instead of faulting each in afresh."""
    np.empty(30 * 2**20, np.uint8)


class _SerialBlas:
    """Keeps BLAS to one thread while any caller is inside.

    Its threads would compete with the pool, and on small products they mostly wait for each other.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.limit: Any = None

    @functools.cached_property
    def controller(self) -> ThreadpoolController:
        return ThreadpoolController().select(user_api="blas")

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self.lock:
            if self.users == 0:
                self.limit = self.controller.limit(limits=1)
            self.users += 1
        try:
            yield
        finally:
            with self.lock:
                self.users -= 1
                if self.users == 0:
                    self.limit.restore_original_limits()


serial_blas = _SerialBlas()


def run_all(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    combine: Callable[[Result], None] | None = None,
    threads: int | None = None,
) -> None:
    """Call ``work`` on each item in threads, and ``combine`` on the results in order, in the calling thread.

    Only a few items are queued at a time: that bounds memory, and Ctrl-C waits for those alone.
    """

    def quietly(item: Item) -> Result:
        # Far pairs overflow and empty windows have log 0. Both give the right limits.
        with np.errstate(all="ignore"):
            return work(item)

    threads = min(threads or thread_count(), len(items))
    _keep_blocks_mapped()
    with progress(len(items)) as advance, serial_blas():

        def finish(result: Result) -> None:
            if combine:
                combine(result)
            advance()

        if threads <= 1:
            for item in items:
                finish(quietly(item))
            return
        pool = _pool(thread_count(), os.getpid())
        queued: deque[Future[Result]] = deque()
        try:
            for item in items:
                queued.append(pool.submit(quietly, item))
                if len(queued) > 3 * threads:
                    finish(queued.popleft().result())
            while queued:
                finish(queued.popleft().result())
        finally:
            for future in queued:
                future.cancel()
