"""What the launch code needs of a GPU, and how it packs arguments."""

import functools
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from importlib import resources
from typing import Any, Protocol

import numpy as np

from gpukde.backends.values import Array


class Device(Protocol):
    """CuPy on a real GPU, or the tests' host harness."""

    xp: Any
    multiprocessors: int
    has_tensor_cores: bool
    double_slowdown: float

    def __hash__(self) -> int: ...

    def launch(self, file: str, kernel: str, grid: tuple[int, ...], threads: int, *fields: Any) -> None:
        """Run a kernel of ``kernels_cuda/file`` on the struct that `pack` makes of the fields."""

    def asarray(self, array: Any, copy: bool = False) -> Array: ...

    def selected(self) -> AbstractContextManager[Any]: ...

    def to_host(self, array: Array) -> np.ndarray: ...

    def fetch(self, array: np.ndarray) -> Callable[[], Array]: ...

    def ndtr(self, array: Array) -> Array: ...

    def synchronize(self) -> None: ...

    def free_memory(self) -> int: ...


@functools.cache
def source(file: str, skip: tuple[str, ...] = ()) -> str:
    """Return a file with its headers written in, once each: CuPy's disk cache would not see edits to them."""
    seen = set(skip)

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = resources.files("kernels_cuda").joinpath(name).read_text()
        return re.sub(r'^#include "(.+)"$', lambda match: expand(match[1]), text, flags=re.MULTILINE)

    return expand(file)


def flatten(fields: Any) -> Iterator[Any]:
    for field in fields:
        if isinstance(field, tuple | list):
            yield from flatten(field)
        else:
            yield field


def pack(fields: Any, address: Any) -> bytes:
    """Lay nested fields out as a C struct of 8-byte members: floats, integers, and arrays or None as pointers."""
    codes, words = "", []
    for field in flatten(fields):
        codes += "d" if isinstance(field, float) else "q"
        words.append(0 if field is None else field if isinstance(field, float | int | np.integer) else address(field))
    return struct.pack(codes, *words)


def instance(template: str, *arguments: object) -> str:
    """Return the C++ name of a template's instance."""
    return f"{template}<{','.join(str(a).lower() if isinstance(a, bool) else str(a) for a in arguments)}>"


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def splits(device: Device, warps: int, most: int, waves: int = 1) -> int:
    """Return a power of two, at most ``most``, by which to split the points so that few warps still fill the chip."""
    wanted = blocks(waves * 32 * device.multiprocessors, warps)
    return 1 << max(0, min((wanted - 1).bit_length(), max(most, 1).bit_length() - 1, 15))
