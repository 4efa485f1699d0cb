"""Cards with a watchdog, with little memory, and in company."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

import gpukde
from gpukde import KernelDensity, KernelRegression, KNeighborsRegressor, limits, plot
from gpukde.backends.cuda import operands, pacing
from gpukde.backends.cuda.backend import CudaBackend
from gpukde.rows import sizes
from gpukde.sums.forcing import forced
from tests import oracle
from tests.conftest import use_as_cuda
from tests.harness import HostDevice

on_cuda = pytest.mark.parametrize("backend", ["cuda"], indirect=True)


def test_quick_launches_do_not_make_later_ones_longer():
    device = HostDevice()

    spans = list(pacing.paced(device, 100_000, instructions=1e7, multiple=128))

    assert max(stop - start for start, stop in spans) * 1e7 <= pacing.launch_instructions(device)
    assert [start for start, _ in spans] + [100_000] == [0] + [stop for _, stop in spans]
    assert all(start % 128 == 0 for start, _ in spans)


def test_walks_are_bounded_by_their_worst_case_and_still_fill_the_chip():
    device, leaves, each = HostDevice(), 2**19, 3e3
    needs = np.where(np.arange(10**6) % 10**5 == 0, leaves, 20)
    done, launches = np.zeros(len(needs), int), 0

    for slots in pacing.paced_walks(device, len(needs), None, leaves, each, 4):
        assert slots.size * min(slots.most_leaves, leaves) * each <= pacing.launch_instructions(device)
        span = np.arange(slots.first, slots.stop)
        queries = span if slots.order is None else slots.order.host[span]
        finished = needs[queries] <= slots.most_leaves
        done[queries[finished]] += 1
        if not finished.all():
            slots.unfinished.host[span[~finished]] = True
        launches += 1

    assert (done == 1).all()
    assert launches < len(needs) / pacing.BUSY_QUERIES + 5


@pytest.fixture
def short_walks(monkeypatch, take_path):
    """Allow a walk two leaves at first, and return the list of the launches' allowances."""
    take_path("tiles")
    allowances, slots = [], pacing.Slots
    monkeypatch.setattr(pacing, "LAUNCH_SECONDS", 1e-12)
    monkeypatch.setattr(pacing, "LEAST_LEAVES", 2)
    monkeypatch.setattr(pacing, "Slots", lambda *fields: allowances.append(fields[3:4]) or slots(*fields))
    return allowances


@on_cuda
@pytest.mark.parametrize(("d", "h"), [(2, 0.05), (20, 0.1)])
def test_sums_that_stop_short_are_done_again(backend, short_walks, rng, d, h):
    X = np.vstack([rng.normal(size=(500, d)), rng.normal(0, 0.01, (600, d))])
    Q = np.vstack([rng.normal(size=(600, d)), X[-9:], X[:9] + 30])

    model = KernelDensity(h, backend=backend).fit(X).model_
    found = model.plan.sums(model.queries(Q), model.window(h), 1e-5).log_total(model.xp)

    assert {(2,), ()} <= set(short_walks)
    assert_allclose(model.backend.to_host(found), logsumexp(oracle.log_weights(Q, X, h), axis=1), atol=1e-5, rtol=1e-9)


@on_cuda
@pytest.mark.parametrize("d", [2, 20])
def test_searches_that_stop_short_are_done_again(backend, short_walks, rng, d):
    X, Q = rng.normal(size=(700, d)), rng.normal(size=(300, d))

    rows = KNeighborsRegressor(40, backend=backend).fit(X, X[:, 0]).kneighbors(Q, return_distance=False)

    assert {(2,), ()} <= set(short_walks)
    assert_array_equal(rows, np.argsort(cdist(Q, X))[:, :40])


POOL = 3 * 2**20
IN_A_POOL = {
    "neighbours": lambda d: KNeighborsRegressor(5, backend="cuda").fit,
    "density": lambda d: KernelDensity(d**0.5 / 2, backend="cuda").fit,
    "float64": lambda d: KernelRegression(d**0.5 / 2, rtol=1e-9, backend="cuda").fit,
}


@pytest.mark.parametrize("kind", IN_A_POOL)
@pytest.mark.parametrize("d", [17, 65])
def test_the_most_rows_that_fit_holds_leave_room_to_predict(monkeypatch, rng, kind, d):
    """The harness's arrays are NumPy's, so their peak stands for the pool's."""
    engine = CudaBackend(HostDevice())
    use_as_cuda(monkeypatch, engine)
    for module, name in ((sizes, "SMALL_BYTES"), (limits, "SMALL_BYTES"), (operands, "SLAB_BYTES")):
        monkeypatch.setattr(module, name, POOL // 64)
    engine.device.free_memory = lambda: POOL - tracemalloc.get_traced_memory()[0]
    X = rng.normal(size=(POOL // (16 * d), d))

    def run(n):
        with forced("cuda", "tiles"):
            model = IN_A_POOL[kind](d)(X[:n], X[:n, 0])
            if held := n * model.model_.plan.rows.resident:
                getattr(model, "predict", getattr(model, "pdf", None))(X[:100])
        return held

    run(300)
    for n in (len(X) * 0.85 ** np.arange(20)).astype(int):
        tracemalloc.start()
        try:
            held, peak = run(n), tracemalloc.get_traced_memory()[1]
        except ValueError as refusal:
            held = 0
            assert "needs all the rows in memory" in str(refusal)
        finally:
            tracemalloc.stop()
        if held:
            break

    assert 8 * held * d > POOL / 12
    assert peak < POOL


class SecondCard(HostDevice):
    """A device that works only in a thread that has selected it."""

    current = threading.local()

    @contextmanager
    def selected(self):
        before, self.current.is_this = getattr(self.current, "is_this", False), True
        try:
            yield
        finally:
            self.current.is_this = before

    def asarray(self, array, copy=False):
        assert getattr(self.current, "is_this", False)
        return super().asarray(array, copy)

    def launch(self, *arguments):
        assert getattr(self.current, "is_this", False)
        super().launch(*arguments)


X1 = np.linspace(0, 1, 40)
USES = {
    "density": (KernelDensity(0.2), lambda m: (m.pdf(X1), m.pdf_grid(5), m.sample(2), m.score(X1), plot.density(m))),
    "regression": (KernelRegression(0.2), lambda m: (m.loo_predict(), m.score(X1, X1), m.cv_scores([1]), plot.fit(m))),
    "classes": (gpukde.KernelClassifier(0.2), lambda m: (m.predict_proba_grid(5), m.score(X1, X1 > 0.5))),
    "neighbours": (KNeighborsRegressor(2), lambda m: (m.kneighbors(), m.predict(X1))),
    "ecdf": (gpukde.ECDF(), lambda m: (m.cdf(X1), m.ppf(0.5))),
}


@pytest.mark.parametrize("kind", USES)
def test_a_model_runs_on_its_own_card_from_any_thread(monkeypatch, kind):
    engine, (model, use) = CudaBackend(SecondCard()), USES[kind]
    use_as_cuda(monkeypatch, engine)
    with engine.selected():
        model.set_params(backend="cuda").fit(X1, (X1 > 0.5) * 1)

    with ThreadPoolExecutor(1) as thread:
        assert all(result is not None for result in thread.submit(use, model).result())
    assert not SecondCard.current.is_this


@pytest.mark.parametrize(("capability", "advised"), [("6.1", False), ("7.0", False), ("7.5", True), ("12.0", True)])
def test_an_old_card_is_not_sent_to_cuda_13(monkeypatch, tmp_path, capability, advised):
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {capability}\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    assert "gpukde[cuda12]" in gpukde.backends.remedy()
    assert ("gpukde[cuda13]" in gpukde.backends.remedy()) == advised
