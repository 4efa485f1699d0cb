"""Reading training data that are not to be held whole: large memory maps, arrays beyond the GPU, and Dask arrays."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from gpukde import inputs
from gpukde.backends import HOST, get_backend
from gpukde.backends.protocol import Backend
from gpukde.backends.values import probe_rows
from gpukde.frames import column_names
from gpukde.geometry.refusals import refuse
from gpukde.limits import require_memory
from gpukde.rows import sizes
from gpukde.rows.chunks import Chunked, Conversion, Outline, Stream
from gpukde.rows.sample import Sample
from gpukde.rows.sizes import row_bytes, rows_that_fit, table_shape
from gpukde.rows.watch import Watch

NAMES = ("X", "sample_weight", "y")
SHARE_ROWS = 2**18
# A survey does little with each row, so on the host it gains nothing from large chunks.
HOST_SURVEY_BYTES = 2**25


class Survey(NamedTuple):
    """What one pass learns of the rows of positive weight. ``fault`` is a message if some number is not finite.

    ``low`` and ``high`` bound the columns of X and then of y. ``total`` and ``squares`` add up the weights and their
    squares in units of ``heaviest``. ``least`` is the least weight of all rows, and ``smallest`` the least
    magnitude in each column of y that is not zero.
    """

    fault: str | None
    kept: int = 0
    low: Any = math.inf
    high: Any = -math.inf
    least: float = 0.0
    lightest: float = math.inf
    heaviest: float = 0.0
    total: float = 0.0
    squares: float = 0.0
    share: tuple[Sample, ...] = ()
    backend: str = "numpy"
    smallest: Any = math.inf


def require_room(X: Any, backend: Backend, owner: str) -> None:
    """Refuse rows that ``owner`` must hold whole and has no room to work on."""
    others = "KernelDensity and KernelRegression work in chunks, under a norm as metric and without Nearest(k)."
    refuse("whole", inputs.is_dask(X) and "dask", whole=f"{owner} needs all the rows in one place here, so it")
    (n, d), what = table_shape(X), f"{owner} needs all the rows in memory here"
    # The host's trees keep fewer copies. A device must also leave room for a batch of queries.
    require_memory(
        backend, n * row_bytes(d) * (0.5 if backend is HOST else 1.1), what, f"Use a share of them. {others}"
    )


def surveyed(X: Any, weights: Any, y: Any, backend_name: str, columns: Sequence[str] | None) -> tuple[Chunked, Survey]:
    """Return the given tables in chunks, checked, and what one pass finds of them. X has these ``columns``."""
    if isinstance(weights, Real):
        weights = inputs.read_weights(weights, 1, HOST)
    given = X, weights, y
    arrays = [None if data is None else _kept_safe(data, name) for data, name in zip(given, NAMES, strict=True)]
    _check_shapes(*arrays)
    tables = [None if array is None else array if array.ndim == 2 else array[:, None] for array in arrays]
    rows: Chunked
    if any(map(inputs.is_dask, given)):
        from gpukde.rows.cluster import Cluster

        rows = small = Cluster.of(backend_name, tables)
    else:
        rows = Stream(get_backend(backend_name), tables, watches=list(filter(None, map(Watch.over, tables))))
        small = replace(rows, most_bytes=HOST_SURVEY_BYTES if rows.backend is HOST else None)  # type: ignore[assignment]
    wanted, names = min(SHARE_ROWS, rows_that_fit(rows.backend, rows.columns)), [columns, *map(column_names, given[1:])]
    survey = small.reduce(_merged, _survey, names, min(1.0, wanted / len(tables[0])))  # type: ignore[arg-type]
    if survey.fault:
        raise ValueError(survey.fault)
    inputs.check_weight_range(survey.least, survey.heaviest)
    if sum(map(len, survey.share)) < min(wanted, survey.kept) * 0.9:
        # Rows of weight zero have thinned the share.
        survey = small.reduce(_merged, _survey, names, min(1.0, wanted / survey.kept))
    return rows, survey._replace(share=(Sample.joined(survey.share),))


def outlined(rows: Chunked, survey: Survey, conversion: Conversion) -> Chunked:
    """Return surveyed chunks as rows to sum over. The survey knows the conversion's heaviest weight."""
    (X, weights, y), equal = rows.tables, survey.least == survey.heaviest
    conversion, d = conversion._replace(heaviest=survey.heaviest), X.shape[1]
    x, some_weights, values, numbers, *_ = survey.share[0].on_host()
    groups = None if conversion.groups is None else conversion.groups[numbers]
    share = conversion.of(
        Sample.from_host(rows.backend, x, None if equal else some_weights, values, None, None, groups)
    )
    weighing = survey.total, survey.total**2 / survey.squares, survey.lightest / survey.heaviest
    outline = Outline(survey.kept, *weighing, survey.low[:d], survey.high[:d], survey.backend)
    return replace(rows, tables=(X, None if equal else weights, y), conversion=conversion, outline=outline, share=share)


def is_streamed(X: Any, y: Any, backend_name: str) -> bool:
    (n, d), backend = table_shape(X), get_backend(backend_name)
    if backend.costs.chunk_rows:
        return n > backend.costs.chunk_rows
    needed = n * row_bytes(d + table_shape(y)[1])
    return needed > sizes.SMALL_BYTES and (
        (inputs.is_mapped(X) and backend is HOST) or needed > backend.free_memory() / 2
    )


def _kept_safe(data: Any, name: str) -> Any:
    """Return a Dask array or a read-only memory map as it is, and anything else as a copy on the host."""
    if inputs.is_dask(data):
        from gpukde.rows.cluster import read_array

        return read_array(data, name)
    array = inputs.read_numbers(data, name)
    if inputs.is_mapped(data):
        return array
    require_memory(
        HOST,
        math.prod(array.shape) * getattr(array.dtype, "itemsize", 8),
        f"{name} must be copied, so that later changes to it leave the model alone",
        "Pass a read-only memory map, which is used in place: numpy.load(path, mmap_mode='r').",
    )
    return np.array(inputs.on_host(array), ndmin=1)


def _check_shapes(X: Any, weights: Any, y: Any) -> None:
    for array, name in ((X, "X"), (y, "y")):
        if array is not None and not array.size:
            raise ValueError(f"{name} is empty: it has shape {array.shape}.")
    if weights is not None:
        inputs.check_weight_shape(weights.shape, len(X))
    if y is not None:
        inputs.check_same_rows("y", len(y), len(X))


def _survey(part: Sample, columns: Sequence[Sequence[str] | None], rate: float) -> Survey:
    backend, xp, extents, first = part.backend, part.xp, {}, int(part.numbers[0])  # type: ignore[index]
    for table, name, names in zip(_tables(part), NAMES, columns, strict=True):
        if table is not None:
            extents[name] = np.array(backend.extent(table))
            if not (finite := np.isfinite(extents[name]).all(axis=0)).all():
                return Survey(inputs.not_finite(backend, table, name, names, finite, first))
    least, heaviest = map(float, extents.pop("sample_weight", np.ones((2, 1)))[:, 0])
    if least < 0 or heaviest == 0:
        return Survey(None, least=least, heaviest=heaviest)
    rows = part.without_weightless()
    count, spans = (
        len(rows),
        extents.values() if rows is part else [backend.extent(t) for t in _tables(rows)[::2] if t is not None],
    )
    weighed = rows.weighted(None if rows.weights is None else rows.weights / heaviest, None)
    weighing = least, rows.lightest, heaviest, weighed.total_weight, weighed.total_weight**2 / weighed.effective_size
    # A chunk's place decides the rounding. Small arrays that stayed on a GPU would each pin a large block of its pool.
    picked = math.floor((first + count) * rate + 1 - 1e-9) - math.floor(first * rate + 1 - 1e-9)
    share = Sample.from_host(HOST, *rows.take(xp.asarray(np.unique(probe_rows(count, picked)))).on_host())
    smallest = [inputs.least_magnitude(xp, y) for y in (() if rows.values is None else rows.values)]
    low, high = np.hstack(list(spans))
    return Survey(None, count, low, high, *weighing, (share,), backend.name, np.array(smallest))


def _tables(part: Sample) -> list[Any]:
    weights = None if part.weights is None else part.weights[:, None]
    return [part.coordinates, weights, None if part.values is None else part.xp.ascontiguousarray(part.values.T)]


def _merged(first: Survey, second: Survey) -> Survey:
    if first.fault or second.fault:
        return first if first.fault else second
    heaviest = max(first.heaviest, second.heaviest)
    a, b = (part.heaviest / heaviest if heaviest > 0 else 0.0 for part in (first, second))
    return Survey(
        fault=None,
        kept=first.kept + second.kept,
        low=np.minimum(first.low, second.low),
        high=np.maximum(first.high, second.high),
        least=min(first.least, second.least),
        lightest=min(first.lightest, second.lightest),
        heaviest=heaviest,
        total=a * first.total + b * second.total,
        squares=a * a * first.squares + b * b * second.squares,
        share=first.share + second.share,
        backend="cuda" if "cuda" in (first.backend, second.backend) else "numpy",
        smallest=np.minimum(first.smallest, second.smallest),
    )
