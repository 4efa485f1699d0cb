"""What all kinds of rows offer: an outline, a share, and tasks over their parts."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from gpukde.backends.protocol import Backend
from gpukde.backends.values import Array, Extent
from gpukde.geometry.whitening import Whitening
from gpukde.progress import progress
from gpukde.rows.sketch import Sketch

Pending = Any
"""A result, or on Dask a promise of one. Either may be an argument of a further task."""

Merge = Callable[[Any, Any], Any]
"""From the results of two runs of parts to that of both."""

Kept = TypeVar("Kept")


class Move(Protocol):
    """A change of coordinates. One that leaves an extent as it is leaves all within it so."""

    def place(self, xp: Any, coordinates: Array) -> Array: ...

    def extent(self, low: np.ndarray, high: np.ndarray) -> Extent: ...


class Rows(ABC):
    """Rows of positive weight, the greatest weight being one at most. ``backend`` is this process's.

    A task takes a part, which is a `Sample`. Tasks and their arguments may be pickled. Samples, `Queries`, `Sums` and
    `Fields`, alone or in tuples, are moved to the backend that works on them; any other array stays on the host.

    Rows never change. What is derived from them lies in ``kept``, where it is replaced whole, so threads may share it.
    """

    backend: Backend
    kept: dict[str, Any]
    sketch: Sketch
    total_weight: float
    effective_size: float
    """``(Σw)² / Σw²``."""
    lightest: float
    share: Any
    """A `Sample` of all the rows if they are `resident`, else of an even share of them."""
    resident = False
    is_lazy = False
    parts = 1

    def __len__(self) -> int:
        return len(self.sketch)

    @property
    def xp(self) -> Any:
        return self.backend.xp

    @property
    def low(self) -> np.ndarray:
        return self.sketch.low

    @property
    def high(self) -> np.ndarray:
        return self.sketch.high

    @property
    def workers(self) -> str:
        """The name of the backend that meets the parts."""
        return self.backend.name

    @abstractmethod
    def each(self, task: Callable[..., Any], *arguments: Pending) -> Iterator[Pending]:
        """Yield ``task(part, *arguments)`` for each part, in order. A part may be empty."""

    @abstractmethod
    def moved(self, move: Move) -> Self:
        """Return these rows in other coordinates."""

    @abstractmethod
    def whole(self, purpose: str) -> Any:
        """Return all the rows as a `Sample`. Where they cannot be held, raise an error that names ``purpose``."""

    def merged(self, merge: Merge, results: Iterator[Pending], so_far: list[Any] | None = None) -> Pending:
        so_far = so_far or [None]
        with progress(self.parts) as advance:
            so_far[0] = next(results)
            for result in results:
                advance()
                so_far[0] = merge(so_far[0], result)
                # A result can be a whole lattice, which must go before the next is made.
                del result
        return so_far[0]

    def sweep(self, merge: Merge, task: Callable[..., Any], *arguments: Pending) -> Pending:
        """Merge ``task(part, *arguments, so_far)``, where ``so_far`` is None or the result of some earlier parts."""
        so_far = [None]
        return self.merged(merge, self.each(lambda part: task(part, *arguments, so_far[0])), so_far)

    def hold(self, value: Any) -> Pending:
        """Return a value in the form to give to many calls, so that it is sent only once."""
        return value

    def call(self, function: Callable[..., Any], *arguments: Pending) -> Pending:
        """Return ``function(backend, *arguments)``."""
        return function(self.backend, *arguments)

    def get(self, pending: Pending) -> Any:
        """Return the result itself, on this process's backend."""
        return pending

    def reduce(self, merge: Merge, task: Callable[..., Any], *arguments: Pending) -> Any:
        return self.get(self.merged(merge, self.each(task, *arguments)))

    def means(self, numbers: Callable[[Any, Any], Sequence[Array]]) -> np.ndarray:
        """Return the weighted means of ``numbers(xp, part)``."""
        return self.reduce(operator.add, _totals, numbers) / self.total_weight

    def keep(self, name: str, make: Callable[[], Kept], serves: Callable[[Kept], bool] = lambda _: True) -> Kept:
        """Return what is kept under this name if it serves, else make and keep it."""
        if (found := self.kept.get(name)) is not None and serves(found):
            return found
        self.kept[name] = found = None
        return self.store(name, make())

    def store(self, name: str, value: Kept) -> Kept:
        # Other threads have streams of their own.
        self.backend.synchronize()
        self.kept[name] = value
        return value

    def whitened(self, bandwidth: np.ndarray, triangular: bool = False) -> tuple[Whitening, Self]:
        """Return the change that makes a matrix bandwidth round, and the rows after it."""
        matrix = Whitening.matrix_for(bandwidth, triangular)

        def make() -> tuple[Whitening, Self]:
            change = Whitening(np.median(self.sketch.probe, axis=0), matrix)
            return change, self.moved(change)

        return self.keep(
            "sheared" if triangular else "whitened",
            make,
            lambda kept: np.allclose(kept[0].matrix, matrix, rtol=1e-14, atol=0),
        )


def _totals(part: Any, numbers: Callable[[Any, Any], Sequence[Array]]) -> np.ndarray | float:
    return part.totals(numbers(part.xp, part)) if len(part) else 0.0
