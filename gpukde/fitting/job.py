"""A method of an estimator, as the sums that it needs and what it makes of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gpukde.backends.protocol import Backend
from gpukde.fitting.empty_windows import in_turn
from gpukde.fitting.model import Model
from gpukde.inputs import Library
from gpukde.sums import Array, Queries, Request, Sums, Targets


class Job(NamedTuple):
    """``finish(model, targets, sums)`` gives an array with a row for each target, or a tuple of such arrays.

    It gets the sums of ``request``, or None if there is none. On Dask it runs on the workers, and has the model's rows
    only if it ``asks_again``. ``numbers`` is about how many it holds for each target, which sizes batches.
    """

    finish: Callable[[Model, Any, Any], Any]
    request: Request | None = None
    numbers: int = 1
    log_floor: float | None = None
    asks_again: bool = False
    export: Callable[[Library, Backend, Array], Any] = Library.export

    @staticmethod
    def pointwise(function: Callable[[Model, Queries], Array], numbers: int = 1, **more: Any) -> "Job":
        """Return the job of a function that takes a grid's nodes as it does any queries."""

        def finish(model: Model, targets: Targets, sums: None) -> Array:
            parts = in_turn((function(model, queries) for _, queries in targets.batches()), 1)
            return parts[0] if len(parts) == 1 else model.xp.concatenate(parts)

        return Job(finish, None, numbers, **more)

    def run(self, model: Model, targets: Targets, sums: Sums | None = None) -> Any:
        if self.request and sums is None:
            sums = model.plan.sums(targets, self.request.window, self.request.rtol, self.request.terms)
        return self.finish(model, targets, sums)

    def exported(self, model: Model, result: Any, library: Library) -> Any:
        return each(lambda array: self.export(library, model.backend, array), result)


def each(function: Callable[..., Any], *results: Any) -> Any:
    """Apply a function to results, or to their parts if they are tuples."""
    return tuple(map(function, *results)) if isinstance(results[0], tuple) else function(*results)
