"""The share of the device's time in float64 pair kernels, with the planner told that the card runs float64 at 1/64.

The times are those of the card at hand. The neighbour search's own return to float64, among ties, is not counted.
"""

import re
from contextlib import contextmanager

import numpy as np

from bench import defaults, lead
from bench.shapes import survey
from bench.table import Row
from gpukde import KernelDensity, KernelRegression
from gpukde.backends import get_backend
from gpukde.backends.cuda.backend import CudaBackend

FLOAT64_PAIRS = re.compile(r"careful_sums|row_at_weight|(tile_sums|wide_pairs)<double|nearest<.*(false|\(bool\)0)")
MOST_SHARE = 0.05


@contextmanager
def as_workstation():
    engine = get_backend("cuda")
    before, engine.device.double_slowdown = (engine.costs, engine.device.double_slowdown), 64.0
    engine.costs = CudaBackend(engine.device).costs
    try:
        yield
    finally:
        engine.costs, engine.device.double_slowdown = before


def calls(n=2**20):
    yield from ((job.case, job.call) for job in lead.jobs(n))
    yield from ((case, call) for case, call, _ in defaults.fits("cuda", 2 * n))
    for d in (6, 12, 20):
        X, y = defaults.table(survey, n // 16, d)
        plane, mean = (KernelRegression(degree=degree, backend="cuda").fit(X, y) for degree in (1, 0))
        yield f"`degree=1`, survey, d = {d}", lambda model=plane, X=X: model.predict(X)
        yield f"Gradients, survey, d = {d}", lambda model=mean, X=X: model.gradient(X)
    X, queries = np.random.default_rng(0).normal(size=(2, n // 4, 64))
    yield "Scott's rule, d = 64", lambda: KernelDensity("scott", backend="cuda").fit(X).pdf(queries)


def device_seconds(call):
    """Return each kernel's time, CuPy's own included."""
    from torch.profiler import ProfilerActivity, profile

    call()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        call()
        get_backend("cuda").synchronize()
    return {event.key: event.device_time_total / 1e6 for event in profiler.key_averages()}


def rows(backend):
    if backend != "cuda":
        return
    with as_workstation():
        for case, call in calls():
            times = device_seconds(call)
            share = sum(time for name, time in times.items() if FLOAT64_PAIRS.search(name)) / sum(times.values())
            yield Row(case, sum(times.values()), note=f"{share:.1%} in float64 pairs", met=share < MOST_SHARE)
