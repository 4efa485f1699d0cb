"""One progress bar for a long job, however deeply its steps are nested."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

DELAY_SECONDS = 2.0


class _Bar:
    """Appears once the job has run for a while, and only in a terminal or a notebook."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.started = time.monotonic()
        self.done = 0.0
        self.meter: Any = None

    def show(self, share: float) -> None:
        self.done = min(max(self.done, share), 1.0)
        if self.meter is None:
            if time.monotonic() - self.started < DELAY_SECONDS:
                return
            from tqdm.auto import tqdm

            self.meter = tqdm(
                total=1.0,
                initial=self.done,
                desc=self.label,
                leave=False,
                disable=False if "ipykernel" in sys.modules else None,
                bar_format="{l_bar}{bar}| {remaining} left",
            )
        self.meter.update(self.done - self.meter.n)


class _Job:
    """Owns the part of the bar from ``start`` to ``start + span``. A job nested in it owns its next step."""

    def __init__(self, bar: _Bar, start: float, span: float, total: float) -> None:
        self.bar, self.position, self.end, self.step = bar, start, start + span, span / max(total, 1)

    def advance(self, steps: float = 1) -> None:
        self.position = min(self.position + steps * self.step, self.end)
        self.bar.show(self.position)


_current: ContextVar[_Job | None] = ContextVar("gpukde_job", default=None)


@contextmanager
def progress(total: float, label: str = "kernel sums") -> Iterator[Callable[..., None]]:
    """Track a job of ``total`` steps; call the yielded function with the number of steps just finished."""
    parent = _current.get()
    job = _Job(parent.bar, parent.position, parent.step, total) if parent else _Job(_Bar(label), 0.0, 1.0, total)
    token = _current.set(job)
    try:
        yield job.advance
    finally:
        _current.reset(token)
        if parent is None and job.bar.meter is not None:
            job.bar.meter.close()
