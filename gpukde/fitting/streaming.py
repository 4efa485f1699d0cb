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
from gpukde.frames import column_names
from gpukde.limits import require_memory
from gpukde.statistics.responses import SMALLEST_SHARE, Responses, least_magnitude
from gpukde.sums.chunked import source as sizes
from gpukde.sums.chunked import tasks
from gpukde.sums.chunked.chunk import Chunk, Reading, Rows
from gpukde.sums.chunked.sample import Chunked, Outline
from gpukde.sums.chunked.source import Source, Stream, row_bytes, rows_that_fit
from gpukde.sums.chunked.watch import Watch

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
    share: tuple[Rows, ...] = ()
    backend: str = "numpy"
    smallest: Any = math.inf


def table_shape(data: Any) -> tuple[int, int]:
    """Return the rows and columns of an array or a data frame, and zeros for anything else."""
    shape = getattr(data, "shape", ())
    return (shape[0], math.prod(shape[1:])) if shape and isinstance(shape[0], int) else (0, 0)


def require_room(X: Any, backend: Backend, owner: str) -> None:
    """Refuse rows that ``owner`` must hold whole and has no room to work on."""
    others = "KernelDensity and KernelRegression work in chunks, under a norm as metric and without Nearest(k)."
    if inputs.is_dask(X):
        raise ValueError(f"{owner} needs all the rows in one place here, so compute the Dask array X first. {others}")
    (n, d), what = table_shape(X), f"{owner} needs all the rows in memory here"
    # The host's trees keep fewer copies. A device must also leave room for a batch of queries.
    require_memory(
        backend, n * row_bytes(d) * (0.5 if backend is HOST else 1.1), what, f"Use a share of them. {others}"
    )


def read_chunks(
    X: Any, weights: Any, y: Any, backend_name: str, scaled: bool = True
) -> tuple[Chunked, Responses | None] | None:
    """Return the rows in chunks and y's scaling, if it is ``scaled``; or None if the rows are better held whole."""
    on_dask = inputs.is_dask(X) or inputs.is_dask(weights) or inputs.is_dask(y)
    if not (on_dask or is_streamed(X, y, backend_name)):
        return None
    if isinstance(weights, Real):
        weights = inputs.read_weights(weights, 1, HOST)
    given = X, weights, y
    arrays = [None if data is None else _kept_safe(data, name) for data, name in zip(given, NAMES, strict=True)]
    _check_shapes(*arrays)
    tables = [None if array is None else array if array.ndim == 2 else array[:, None] for array in arrays]
    source: Source
    surveyed: Source
    if on_dask:
        from gpukde.distributed import Cluster

        source = surveyed = Cluster.of(tables, backend_name)
    else:
        source = Stream(
            get_backend(backend_name), tables, Reading(), watches=list(filter(None, map(Watch.over, tables)))
        )
        surveyed = replace(source, most_bytes=HOST_SURVEY_BYTES) if source.backend is HOST else source
    wanted = min(SHARE_ROWS, rows_that_fit(source.backend, source.columns))
    names = [column_names(data) for data in given]
    survey = surveyed.total(_merged, _survey, names, min(1.0, wanted / len(source)))
    if survey.fault:
        raise ValueError(survey.fault)
    inputs.check_weight_range(survey.least, survey.heaviest)
    if sum(len(rows.numbers) for rows in survey.share) < min(wanted, survey.kept) * 0.9:
        # Rows of weight zero have thinned the share.
        survey = surveyed.total(_merged, _survey, names, min(1.0, wanted / survey.kept))
    d = source.tables[0].shape[1]
    flat = arrays[2] is not None and arrays[2].ndim == 1
    responses = _responses(y, survey, d, flat) if y is not None and scaled else None
    return _chunked(source, survey, responses), responses


def _responses(y: Any, survey: Survey, d: int, flat: bool) -> Responses:
    """The centre comes from the share. Any row may hold the value nearest to it."""
    share = np.hstack([HOST.asarray(rows.values) for rows in survey.share])
    found = Responses.centred(y, np, share, survey.low[d:], survey.high[d:], flat)
    if share.shape[1] == survey.kept:
        return found
    least = np.where(found.centre == 0, survey.smallest, abs(np.spacing(found.centre))) / found.scale
    return found._replace(magnitudes=found.magnitudes._replace(least=float(np.clip(least.min(), SMALLEST_SHARE, 1))))


def _chunked(source: Source, survey: Survey, responses: Responses | None) -> Chunked:
    xp, (coordinates, weights, y) = source.backend.xp, source.tables
    equal, d = survey.least == survey.heaviest, coordinates.shape[1]
    reading = Reading(None if equal else survey.heaviest, *(responses[:2] if responses else ()))
    share = reading.rows(xp, Rows.joined(xp, [rows.moved(xp.asarray) for rows in survey.share])).sample(source.backend)
    outline = Outline(
        count=survey.kept,
        total_weight=survey.total,
        effective_size=survey.total**2 / survey.squares,
        lightest=None if equal else survey.lightest / survey.heaviest,
        low=survey.low[:d],
        high=survey.high[:d],
        workers=survey.backend,
    )
    return Chunked(
        replace(source, tables=(coordinates, None if equal else weights, y), reading=reading), outline, share
    )


def is_streamed(X: Any, y: Any, backend_name: str) -> bool:
    n, d = table_shape(X)
    needed = n * row_bytes(d + table_shape(y)[1])
    if needed <= sizes.SMALL_BYTES:
        return False
    backend = get_backend(backend_name)
    return (inputs.is_mapped(X) and backend is HOST) or needed > backend.free_memory() / 2


def _kept_safe(data: Any, name: str) -> Any:
    """Return a Dask array or a read-only memory map as it is, and anything else as a copy on the host."""
    if inputs.is_dask(data):
        from gpukde.distributed import read_array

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


def _survey(chunk: Chunk, columns: Sequence[Sequence[str] | None], rate: float) -> Survey:
    backend, extents = chunk.backend, {}
    for table, name, names in zip(chunk.tables, NAMES, columns, strict=True):
        if table is not None:
            extents[name] = np.array(backend.extent(table))
            if not (finite := np.isfinite(extents[name]).all(axis=0)).all():
                return Survey(inputs.not_finite(backend, table, name, names, finite, chunk.first))
    least, heaviest = map(float, extents.pop("sample_weight", np.ones((2, 1)))[:, 0])
    if least < 0 or heaviest == 0:
        return Survey(None, least=least, heaviest=heaviest)
    rows = chunk.kept
    count = total = squares = len(rows.numbers)
    low, high = np.hstack(list(extents.values()))
    if count < chunk.size:
        tables = [rows.coordinates] if rows.values is None else [rows.coordinates, rows.values.T]
        low, high = np.hstack([backend.extent(backend.asarray(table)) for table in tables])
    lightest = least or float(rows.weights.min())  # type: ignore[union-attr]
    if rows.weights is not None:
        weights = rows.weights / heaviest
        total, squares = float(weights.sum()), float(weights @ weights)  # type: ignore[assignment]
    # Small arrays that stayed on a GPU would each pin a large block of its pool.
    share = tuple(part.moved(backend.to_host) for part in tasks.spaced_rows(chunk, rate))
    smallest = [least_magnitude(backend.xp, y) for y in (() if rows.values is None else rows.values)]
    weighing = least, lightest, heaviest, float(total), squares
    return Survey(None, count, low, high, *weighing, share, backend.name, np.array(smallest))


def _merged(xp: Any, first: Survey, second: Survey) -> Survey:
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
