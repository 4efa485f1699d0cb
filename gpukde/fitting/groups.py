"""Reading ``groups``."""

from typing import Any

import numpy as np

from gpukde.backends import HOST
from gpukde.backends.protocol import Backend
from gpukde.backends.values import Array
from gpukde.columns import given_columns
from gpukde.frames import column_names
from gpukde.inputs import check_same_rows, is_on_device, on_host


def read_groups(groups: Any, n: int, backend: Backend, weights: Array | None) -> tuple[Array, int]:
    """Return each row's group number, (n,) int32 on the backend, and the number of groups."""
    xp, names = backend.xp, column_names(groups)
    name = "groups" + (f" (column {names[0]!r})" if names else "")
    if is_on_device(groups) and backend is not HOST and len(groups.shape) == 1 and "int" in str(groups.dtype):
        found, numbers = xp.unique(xp.from_dlpack(groups), return_inverse=True)
    else:
        given = given_columns(groups if names else on_host(groups, "groups"), "groups")
        if not given or len(given[0]) != 1:
            raise ValueError("groups must be one column, with a label for each row.")
        found, numbers = given[0][0].distinct()
        if (numbers < 0).any():
            raise ValueError(f"{name} has a missing value, first in row {numbers.argmin()}. Drop or label such rows.")
    check_same_rows("groups", len(numbers), n)
    numbers = xp.asarray(numbers).astype(np.int32)
    present = numbers if weights is None else numbers[weights > 0]
    if int(present.min()) == int(present.max()):
        only = found[int(present[0])]
        raise ValueError(
            f"{name} has the one value {only.item() if hasattr(only, 'item') else only!r}. A group is left out whole, "
            "so at least 2 of positive weight are needed."
        )
    return numbers, len(found)
