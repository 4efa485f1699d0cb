"""Lazy results on Dask. Rows in memory go to the workers. For rows on Dask too, the graph makes each block's sums."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import dask
import numpy as np
from dask.delayed import Delayed

from gpukde import stored
from gpukde.backends.protocol import Backend
from gpukde.fitting.job import Job
from gpukde.fitting.model import Model
from gpukde.inputs import Library
from gpukde.rows.cluster import held, in_blocks, read_array, row_blocks, stacked
from gpukde.sums import Queries, Sums
from gpukde.sums.promises import promise


def at_rows(model: Model, job: Job, X: Any) -> Any:
    X, plan, rows = read_array(X, "X"), model.plan, model.plan.rows
    # No rows at all show the results' shapes, and any fault in the call.
    metas = _finished(model.backend, model, job, model.queries(np.empty((0, *X.shape[1:]))))
    sizes, sent_job = row_blocks(X, model.columns.size + job.numbers), held(job)
    blocks = in_blocks(X, sizes).to_delayed().ravel()
    if rows.is_lazy and job.request:
        sent, prepared = _for_workers(model, job), plan.lattice.like_rows(job.request, len(X), lazily=True)
        asked = [rows.call(_asked, sent, block, job.log_floor) for block in blocks]
        parts = [rows.call(_answered, sent, sent_job, at, promise(plan, at[1], job.request, prepared)) for at in asked]
    else:
        whole = plan.whole("A model that is fitted off Dask and given Dask queries")
        sent = dask.delayed(stored.model_of)(held(stored.model_state(replace(model, plan=whole))), held(model.setting))
        parts = [dask.delayed(_in_memory)(sent, sent_job, block) for block in blocks]

    def array(meta: np.ndarray, parts: Sequence[Delayed]) -> Any:
        like = X._meta if meta.dtype.kind in "fiub" else meta
        return stacked(parts, sizes, np.empty_like(like, meta.dtype, shape=meta.shape))

    if isinstance(metas, tuple):
        return tuple(array(meta, [part[k] for part in parts]) for k, meta in enumerate(metas))
    return array(metas, parts)


def at_own_rows(model: Model, job: Job, pairs: Iterable[Any]) -> Any:
    """Return the job's results for each pair of `loo_sums`."""
    rows, sent, sent_job = model.plan.rows, _for_workers(model, job), held(job)
    meta = _finished(model.backend, model, job, rows.share.as_queries(False).take(slice(0)))
    return stacked([rows.call(_finished, sent, sent_job, pair[0], pair[1]) for pair in pairs], rows.sizes, meta)  # type: ignore[attr-defined]


def _for_workers(model: Model, job: Job) -> Delayed:
    rows = model.plan.rows if job.asks_again else replace(model.plan.rows, tables=())  # type: ignore[type-var]
    return held(replace(model, plan=replace(model.plan, rows=rows)))


def _in_memory(model: Model, job: Job, X: Any) -> Any:
    return job.exported(model, job.run(model, model.queries(X, job.log_floor)), Library.of(X))


def _asked(backend: Backend, model: Model, X: Any, log_floor: float | None) -> tuple[Any, ...]:
    """Return a block's queries, those in the domain, which lie beyond a bound, and the block's library."""
    inside, beyond = model.plan.inside(queries := model.queries(X, log_floor))
    return queries, inside, None if beyond is None else backend.to_host(beyond), Library.of(X)


def _answered(backend: Backend, model: Model, job: Job, asked: tuple[Any, ...], sums: Sums) -> Any:
    queries, _, beyond, library = asked
    sums = sums if beyond is None else Sums(sums.log_scale, sums.scaled * backend.xp.asarray(~beyond))
    return job.exported(model, job.run(model, queries, sums), library)


def _finished(backend: Backend, model: Model, job: Job, queries: Queries, sums: Sums | None = None) -> Any:
    return job.exported(model, job.run(model, queries, sums), Library())
