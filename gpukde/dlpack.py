"""Other libraries' arrays, on the host."""

from typing import Any

import numpy as np

DLPACK_HOST_DEVICES = (1, 3)


def host_array(array: Any) -> Any:
    """Return a DLPack array as NumPy's, and anything else as it is. PyTorch before 2.9 cannot be asked for a device."""
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack__"):
        return array
    array = array.cpu() if hasattr(array, "cpu") else array
    return np.from_dlpack(array, device=None if array.__dlpack_device__()[0] in DLPACK_HOST_DEVICES else "cpu")
