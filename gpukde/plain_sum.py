"""The kernel sum itself, with no statistics on top."""

from functools import partial
from typing import Any

import numpy as np

from gpukde.backends import get_backend
from gpukde.backends.values import count_true
from gpukde.bandwidth import Window, check_bandwidth
from gpukde.fitting.evaluate import joined
from gpukde.frames import check_labels, column_labels
from gpukde.geometry import Geometry
from gpukde.inputs import Library, check_rtol, check_same_rows, read_table
from gpukde.kernels import get_kernel
from gpukde.metrics import norm_exponent
from gpukde.names import by_label
from gpukde.rows import Sample
from gpukde.rows.sizes import batch_size, table_shape
from gpukde.sums import Plan, Queries, Term

LOG_UNDERFLOW = -720.0
LEAST_SHARE = 1e-250


def kernel_sum(
    queries: Any,
    points: Any,
    values: Any = None,
    *,
    bandwidth: Any,
    kernel: str = "gaussian",
    metric: Any = "euclidean",
    rtol: float = 1e-5,
    backend: str = "auto",
) -> Any:
    """Return ``Σ_j values[j] K(‖q − points[j]‖ / h)`` at each query, with ``K(0) = 1``.

    ``queries`` is (m, d) and ``points`` (n, d). ``values`` is None for ones, (n,), or (n, C) for a result of (m, C).
    The error is within ``rtol`` of the same sum over ``|values|``. With several columns a point counts there by its
    largest value, each column being measured against its own largest.
    """
    profile, p, rtol, engine = get_kernel(kernel), norm_exponent(metric), check_rtol(rtol), get_backend(backend)
    (m, d), n = table_shape(queries), table_shape(points)[0]
    check_labels(column_labels(queries), labels := column_labels(points), "queries", "points")
    bandwidth = by_label(bandwidth, labels and list(map(str, labels)), "bandwidth")
    columns = d + 1 + table_shape(values)[1]
    part = partial(kernel_sum, bandwidth=bandwidth, kernel=kernel, metric=metric, rtol=rtol, backend=backend)
    if size := batch_size(engine, m, columns):
        return joined([part(queries[k : k + size], points, values) for k in range(0, m, size)])
    if size := batch_size(engine, n, columns):
        check_same_rows("values", n if values is None else len(values), n, "points")
        spans = (slice(k, k + size) for k in range(0, n, size))
        return sum(part(queries, points[span], None if values is None else values[span]) for span in spans)
    xp, table = engine.xp, read_table(points, "points", engine)
    at = read_table(queries, "queries", engine, allow_empty=True).array
    n, d = table.array.shape
    if at.shape[1] != d:
        raise ValueError(f"queries has {at.shape[1]} columns but points has {d}. A 1-D array is one column.")
    window = Window(profile, check_bandwidth(bandwidth, d), p)
    weights, signed, scales, flat = None, None, np.ones(1), True
    if values is not None:
        given = read_table(values, "values", engine)
        check_same_rows("values", len(given.array), n, "points")
        scales, flat = np.maximum(-given.low, given.high), given.flat
        if count_true(xp, small := (abs(given.array) < xp.asarray(scales * LEAST_SHARE)) & (given.array != 0)):
            # As shares of the largest they would underflow, so they get a sum of their own.
            both = (given.array * kept for kept in (small, ~small))
            return sum(part(queries, points, some[:, 0] if flat else some) for some in both)
        if scales.any():
            columns = xp.ascontiguousarray((given.array / xp.asarray(np.where(scales > 0, scales, 1))).T)
            weights = abs(columns[0]) if len(columns) == 1 else abs(columns).max(axis=0)
            signed = None if len(columns) == 1 and given.low[0] >= 0 else columns / xp.where(weights > 0, weights, 1)
    sample = Sample(engine, table.array, weights, signed, extent=(table.low, table.high)).without_weightless()
    terms = [Term(column) for column in range(1 if signed is None else 1 + len(signed))]
    log_scales = np.log(np.where(scales > 0, scales, 1))
    sums = Plan(sample, Geometry(p)).sums(
        Queries(at, log_floor=float(LOG_UNDERFLOW - log_scales.max())), window, rtol, terms
    )
    result = (sums.scaled[0 if signed is None else 1 :] * xp.exp(sums.log_scale + xp.asarray(log_scales)[:, None])).T
    if not scales.all():
        result = result * xp.asarray(scales > 0)
    return Library.of(queries).export(engine, result[:, 0] if flat else result)
