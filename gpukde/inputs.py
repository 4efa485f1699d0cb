"""Users' arrays in, checked and on a backend; results out, in the library that the queries came in."""

import math
import sys
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.validation import check_array

from gpukde.backends.protocol import Backend
from gpukde.backends.values import Array
from gpukde.dlpack import DLPACK_HOST_DEVICES, host_array
from gpukde.frames import as_frame, column_names, dates_message, frame_numbers
from gpukde.names import describe_column, refuse_gradient

TIGHTEST_RTOL = 1e-12
LOOSEST_RTOL = 0.1


class Table(NamedTuple):
    """A finite (n, d) float64 array on a backend, with its columns' extremes. ``flat`` is whether it came as 1-D."""

    array: Array
    low: np.ndarray
    high: np.ndarray
    flat: bool


class Library(NamedTuple):
    """Where a user's array lives: the name of its package, if not NumPy, and whether on a GPU."""

    package: str | None = None
    on_device: bool = False

    @staticmethod
    def of(array: Any) -> "Library":
        if not is_foreign(array):
            return Library()
        home = type(array).__module__
        package = home if hasattr(sys.modules.get(home), "from_dlpack") else home.partition(".")[0].removesuffix("lib")
        return Library(
            "jax.numpy" if package == "jax" else package, array.__dlpack_device__()[0] not in DLPACK_HOST_DEVICES
        )

    def export(self, backend: Backend, result: Array) -> Any:
        """Return a result as this library's array. Data frames, lists and NumPy arrays get NumPy arrays.

        So does JAX while it would round to float32.
        """
        module = sys.modules.get(self.package or "")
        rounds = self.package == "jax.numpy" and module and not sys.modules["jax"].config.jax_enable_x64
        if rounds or module is None or not hasattr(module, "from_dlpack"):
            return backend.to_host(result)
        result = (np if isinstance(result, np.ndarray) else backend.xp).ascontiguousarray(result)
        if not self.on_device:
            return module.from_dlpack(backend.to_host(result))
        if not isinstance(result, np.ndarray):
            return module.from_dlpack(result)
        moved = module.asarray(result)
        return moved.cuda() if hasattr(moved, "cuda") else moved


def is_foreign(array: Any) -> bool:
    """Whether this is another library's array, to be read through DLPack."""
    return hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray) and hasattr(array, "dtype")


def is_on_device(array: Any) -> bool:
    return is_foreign(array) and Library.of(array).on_device


def on_host(array: Any, name: str = "y") -> Any:
    """Return another library's array, frame or series as a NumPy array, and anything else as it is."""
    array = array.compute() if is_dask(array) else array
    if np.ma.is_masked(array):
        raise ValueError(f"{name} has masked entries. Drop such rows.")
    if (frame := as_frame(array)) is not None:
        return frame.to_numpy()
    return host_array(_plain_tensor(array)) if is_foreign(array) else array


def _plain_tensor(array: Any) -> Any:
    """Return an array that DLPack can carry to NumPy and CuPy, which have no floats of unusual widths."""
    array = array.detach() if hasattr(array, "detach") else array
    if "bfloat" in (dtype := str(array.dtype)) or "float8" in dtype:
        return array.float() if hasattr(array, "float") else array.astype("float32")
    return array


def is_dask(array: Any) -> bool:
    return type(array).__module__.startswith("dask.")


def is_mapped(array: Any) -> bool:
    """Whether this is a read-only memory map, which is read where it lies if it is large."""
    return isinstance(array, np.memmap) and not array.flags.writeable


def check_rtol(rtol: object) -> float:
    if not (isinstance(rtol, Real) and TIGHTEST_RTOL <= float(rtol) <= LOOSEST_RTOL):
        raise ValueError(f"rtol must be a number from {TIGHTEST_RTOL} to {LOOSEST_RTOL}, got {rtol!r}.")
    return float(rtol)


def read_table(
    data: Any,
    name: str,
    backend: Backend,
    *,
    copy: bool = False,
    allow_empty: bool = False,
    names: Sequence[str] | None = None,
) -> Table:
    """Return ``data`` as a table, a 1-D array as one column. ``name`` and the columns' ``names`` are for messages."""
    array = read_numbers(data, name, allow_empty)
    flat = array.ndim < 2
    array = backend.asarray(array, copy)
    array = array.reshape(-1, 1) if flat else array
    n, d = array.shape
    if d == 0 or (n == 0 and not allow_empty):
        raise ValueError(f"{name} is empty: it has shape {(n, d)}.")
    low, high = backend.extent(array) if n else (np.zeros(d), np.zeros(d))
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        raise ValueError(
            not_finite(backend, array, name, names or column_names(data), np.isfinite(low) & np.isfinite(high))
        )
    return Table(array, low, high, flat)


def read_weights(weights: Any, n: int, backend: Backend) -> Array | None:
    """Return the weights over the largest of them, or None if all are equal."""
    if weights is None:
        return None
    table = read_table(np.full(n, weights) if isinstance(weights, Real) else weights, "sample_weight", backend)
    check_weight_shape(table.array.shape[: 1 if table.flat else 2], n)
    check_weight_range(table.low[0], table.high[0])
    return None if table.low[0] == table.high[0] else table.array.ravel() / table.high[0]


def total_log_density(backend: Backend, logs: Any, weights: Any) -> float:
    """Return the sum of the logarithms, with the weights scaled to mean one."""
    logs = backend.asarray(logs)
    weights = read_weights(weights.compute() if is_dask(weights) else weights, len(logs), backend)
    return float(logs.sum() if weights is None else (logs[weights > 0] * weights[weights > 0]).sum() / weights.mean())


def read_shares(shares: Any, name: str, backend: Backend) -> Array:
    table = read_table(shares, name, backend, allow_empty=True)
    if table.array.shape[1] > 1 or table.low[0] < 0 or table.high[0] > 1:
        raise ValueError(f"{name} must be a number from 0 to 1, or a 1-D array of them.")
    return table.array.ravel()


def check_weight_shape(shape: tuple[int, ...], n: int) -> None:
    if shape != (n,):
        raise ValueError(f"sample_weight must have one entry for each of the {n} rows, got shape {shape}.")


def check_weight_range(least: float, greatest: float) -> None:
    if least < 0:
        raise ValueError(f"sample_weight has negative entries (the least is {least:g}). Weights must be zero or more.")
    if greatest == 0:
        raise ValueError("sample_weight is all zero. At least one weight must be positive.")


def least_magnitude(xp: Any, y: Array) -> float:
    """Return the least that is not zero, or infinity."""
    sizes = xp.abs(y)
    return float(sizes.min()) or float(xp.where(sizes > 0, sizes, math.inf).min())


def check_same_rows(name: str, rows: int, n: int, other: str = "X") -> None:
    if rows != n:
        hint = f" If {other} has a row for each variable, transpose it." * (rows > 5 * n)
        raise ValueError(f"{name} has {rows} rows but {other} has {n}: inconsistent numbers of samples.{hint}")


def refuse_transposed(n: int, d: int) -> None:
    if d > max(20, 10 * n, n * n):
        raise ValueError(
            f"X has {n} rows and {d:,} columns, so it looks transposed. Unlike SciPy, gpukde takes a row for each "
            "observation: pass X.T."
        )


def read_numbers(data: Any, name: str, allow_empty: bool = False) -> Any:
    """Return ``data`` as real numbers in at most two dimensions, if possible without a copy."""
    array = _numbers(data, name, allow_empty)
    check_dimensions(array, name)
    return array


def check_dimensions(array: Any, name: str) -> None:
    if array.ndim > 2:
        raise ValueError(
            f"{name} must be 1-D or 2-D, got shape {tuple(array.shape)}. Reshape it to one row per observation."
        )


def _numbers(data: Any, name: str, allow_empty: bool) -> Any:
    if is_foreign(data):
        if "complex" in str(getattr(data, "dtype", "")):
            raise ValueError(f"Complex data not supported in {name}.")
        refuse_gradient(data, name)
        return _plain_tensor(data)
    if isinstance(data, np.ma.MaskedArray):
        data = np.ma.filled(data.astype(np.float64), np.nan)
    if type(data) in (np.ndarray, np.memmap) and data.dtype.kind in "fiub" and data.size:
        return np.asarray(data)
    if is_dask(data):
        raise ValueError(f"{name} is a Dask collection, and here its rows are needed in one place. Compute it first.")
    if isinstance(data, Real):
        return np.array([data])
    if data is None:
        raise ValueError(f"{name} is None: an array is needed.")
    if (frame := as_frame(data)) is not None:
        return frame_numbers(frame, name)
    if hasattr(data, "collect"):
        raise ValueError(f"{name} is a lazy frame, and here its rows are needed. Collect it first.")
    if _holds_dates(data):
        raise ValueError(dates_message(name))
    try:
        return check_array(
            data,
            dtype=np.float64,
            ensure_2d=False,
            allow_nd=True,
            ensure_all_finite=False,
            ensure_min_samples=int(not allow_empty),
            input_name=name,
        )
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name} must hold numbers only: {error}") from None


def _holds_dates(data: Any) -> bool:
    """NumPy would turn dates into numbers silently, each array in a unit of its own."""
    if isinstance(data, list | tuple) and data:
        return any(map(_holds_dates, data[0] if isinstance(data[0], list | tuple) else data[:1]))
    dtype = getattr(data, "dtype", getattr(data, "type", type(data).__name__))
    dtype = getattr(getattr(dtype, "categories", None), "dtype", dtype)
    return str(dtype).lower().startswith(("date", "time", "duration", "period"))


def not_finite(
    backend: Backend, array: Array, name: str, names: Sequence[str] | None, finite: np.ndarray, first_row: int = 0
) -> str:
    """Return the message for a table whose columns are not all ``finite``."""
    k = int(np.argmin(finite))
    row = int(backend.xp.argmin(backend.xp.isfinite(array[:, k])))
    kind = "NaN" if np.isnan(float(array[row, k])) else "infinity"
    row += first_row
    place = f"row {row}" if array.shape[1] == 1 and names is None else f"{describe_column(k, names)}, row {row}"
    return f"{name} contains {kind}, first in {place}. Drop or fill such rows."
