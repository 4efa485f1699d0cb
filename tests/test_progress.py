import io
import signal
import sys
import threading
import time

import pytest

import gpukde.progress
from gpukde import KernelDensity
from gpukde.progress import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "delay", "shown"), [(Terminal, 0, True), (Terminal, 60, False), (io.StringIO, 0, False)]
)
def test_a_bar_shows_only_for_a_long_job_in_a_terminal(monkeypatch, rng, stream, delay, shown):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(gpukde.progress, "DELAY_SECONDS", delay)
    X = rng.normal(size=(1500, 5))
    KernelDensity(1.0, backend="numpy").fit(X).pdf(X)

    assert ("kernel sums" in sys.stderr.getvalue()) == shown


def test_a_nested_job_fills_one_step_of_its_parent(monkeypatch):
    shares = []
    monkeypatch.setattr(gpukde.progress._Bar, "show", lambda _, share: shares.append(share))
    with progress(2) as outer:
        outer()
        with progress(4) as inner:
            inner(2)
        outer()

    assert shares == [0.5, 0.75, 1.0]


@pytest.mark.skipif(threading.current_thread() is not threading.main_thread(), reason="signals reach the main thread")
def test_ctrl_c_stops_a_long_job_and_leaves_the_model_usable(rng):
    on_gpu = KernelDensity(1.0).fit([0]).backend_ == "cuda"
    X = rng.normal(size=(8_000_000 if on_gpu else 400_000, 6))
    model = KernelDensity(3.0).fit(X)
    threading.Timer(0.7, signal.raise_signal, [signal.SIGINT]).start()
    started = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        model.pdf(X)

    assert time.monotonic() - started < 15
    assert model.pdf(X[:1]) > 0
