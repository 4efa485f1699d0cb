"""A plan's two passes as a graph of tasks, for queries that are promises themselves."""

import numpy as np

from gpukde.backends.protocol import Backend
from gpukde.backends.values import Array, Queries, Request, Sums
from gpukde.rows import Pending
from gpukde.sums.paths.lattice.run import Blurred, Lattice
from gpukde.sums.paths.pairs import Pairs
from gpukde.sums.plan import Plan


def promise(plan: Plan, queries: Pending, request: Request, prepared: tuple[Lattice, Blurred] | None = None) -> Pending:
    """Return `Plan.sums` at queries in the domain, from a ``prepared`` lattice if one is given."""
    rows, pairs = plan.rows, plan.pairs
    if not rows.is_lazy:
        return plan.sums(queries, request.window, request.rtol, request.terms)
    if prepared:
        fast = rows.call(_from_lattice, *prepared, queries)
    else:
        fast = rows.merged(Pairs.merged, rows.each(pairs.fast, queries, (request,)))[0]
    missed = rows.call(_missed, fast, queries, request)
    return rows.call(_mended, fast, missed[0], rows.sweep(Sums.plus, pairs.careful, missed[1], request))


def _from_lattice(backend: Backend, lattice: Lattice, blurred: Blurred, queries: Queries) -> Sums:
    return lattice.at_points(backend, blurred, queries)


def _missed(backend: Backend, fast: Sums, queries: Queries, request: Request) -> tuple[np.ndarray, Queries]:
    xp = backend.xp
    if fast.error is None:
        return np.arange(0), queries.take(slice(0))
    index: Array = fast.missed(xp, request.rtol, queries.log_floor)
    return backend.to_host(index), queries.take(index).at_least(xp, fast.take(index).log_least(xp))


def _mended(backend: Backend, fast: Sums, positions: np.ndarray, exact: Sums) -> Sums:
    # Dask may use a task's result again.
    sums = Sums(fast.log_scale.copy(), fast.scaled.copy())
    sums.put(backend.xp.asarray(positions), exact)
    return sums
