"""A method of an estimator, as the sums that it needs and what it makes of them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from gpukde.backends.protocol import Backend
from gpukde.backends.values import probe_rows
from gpukde.fitting.empty_windows import in_turn
from gpukde.fitting.model import Model
from gpukde.inputs import Library
from gpukde.sums import Array, Queries, Request, Sums, Targets
from gpukde.sums.paths.lattice.path import MOST_LATTICE_COLUMNS

SIZE_PROBE, LOOSEST = 64, 0.01
# The probe pays from sums that take as long as this many calls.
PROBED_CALLS = 40


class Job(NamedTuple):
    """``finish(model, targets, sums)`` gives an array with a row for each target, or a tuple of such arrays.

    It gets the sums of ``request``, or None if there is none. On Dask it runs on the workers, and has the model's rows
    only if it ``asks_again``. ``numbers`` is about how many it holds for each target, which sizes batches.
    A result that ``is_log`` may err by ``rtol`` times its size.
    """

    finish: Callable[[Model, Any, Any], Any]
    request: Request | None = None
    numbers: int = 1
    log_floor: float | None = None
    asks_again: bool = False
    export: Callable[[Library, Backend, Array], Any] = Library.export
    is_log: bool = False

    @staticmethod
    def pointwise(function: Callable[[Model, Queries], Array], numbers: int = 1, **more: Any) -> "Job":
        """Return the job of a function that takes a grid's nodes as it does any queries."""

        def finish(model: Model, targets: Targets, sums: None) -> Array:
            parts = in_turn((function(model, queries) for _, queries in targets.batches()), 1)
            return parts[0] if len(parts) == 1 else model.xp.concatenate(parts)

        return Job(finish, None, numbers, **more)

    def run(self, model: Model, targets: Targets, sums: Sums | None = None) -> Any:
        if self.request and sums is None:
            if self.is_log and _probe_pays(model, len(targets)):
                return self._by_size(model, cast(Queries, targets))
            sums = model.plan.sums(targets, self.request.window, self.request.rtol, self.request.terms)
        return self.finish(model, targets, sums)

    def _by_size(self, model: Model, queries: Queries) -> Array:
        """Loosen the tolerance by the size that nearly all of a probe have, and redo the results that are smaller."""
        assert self.request
        xp, request = model.xp, self.request

        def at(some: Queries, rtol: float) -> Array:
            return self._replace(request=replace(request, rtol=rtol), is_log=False).run(model, some)

        probe = model.backend.to_host(at(queries.take(xp.asarray(probe_rows(len(queries), SIZE_PROBE))), LOOSEST))
        size = min(0.9 * np.sort(abs(probe))[1], LOOSEST / request.rtol)
        if not size > 1.5:
            return at(queries, request.rtol)
        logs = at(queries, 0.98 * size * request.rtol)
        if len(small := xp.flatnonzero(abs(logs) < size)):
            logs[small] = at(queries.take(small), request.rtol)
        return logs

    def exported(self, model: Model, result: Any, library: Library) -> Any:
        return each(lambda array: self.export(library, model.backend, array), result)


def _probe_pays(model: Model, m: int) -> bool:
    rows, costs = model.plan.rows, model.backend.costs
    many = m > 8 * SIZE_PROBE and len(rows) * m * costs.pair > PROBED_CALLS * costs.call
    return many and len(rows.low) > MOST_LATTICE_COLUMNS and rows.resident


def each(function: Callable[..., Any], *results: Any) -> Any:
    """Apply a function to results, or to their parts if they are tuples."""
    return tuple(map(function, *results)) if isinstance(results[0], tuple) else function(*results)
