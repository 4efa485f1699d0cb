"""Noticing that the file behind a memory map has changed."""

import os
import zlib
from typing import Any

import numpy as np

from gpukde.backends.values import probe_rows

PROBE = 64


class Watch:
    """Writes through another map need not touch the file's time, so a few rows are compared too."""

    def __init__(self, table: np.ndarray, path: str) -> None:
        self.table, self.path = table, path
        self.file, self.digest = self._file(), self._digest()

    @staticmethod
    def over(table: Any) -> "Watch | None":
        owner = table
        while isinstance(owner, np.ndarray) and not getattr(owner, "filename", None):
            owner = owner.base
        return Watch(table, str(owner.filename)) if isinstance(owner, np.memmap) else None

    def check(self) -> None:
        # A file that was removed or replaced lives on in the map. One that was cut short must not be read.
        file = self._file()
        rewritten = file is not None and self.file is not None and file[0] == self.file[0] and file != self.file
        if rewritten or self._digest() != self.digest:
            raise ValueError(f"{self.path} has changed since fit, and the model reads its rows from there. Fit again.")

    def _file(self) -> tuple[int, int, int] | None:
        try:
            found = os.stat(self.path)
        except OSError:
            return None
        return found.st_ino, found.st_size, found.st_mtime_ns

    def _digest(self) -> int:
        return zlib.crc32(self.table[probe_rows(len(self.table), PROBE)].tobytes())
