"""Running a command in this process."""

import csv
import io
from typing import NamedTuple

import numpy as np


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def table(self):
        assert self.status == 0, self.err
        header, *rows = csv.reader(io.StringIO(self.out))
        return {name: [row[k] for row in rows] for k, name in enumerate(header)}

    def numbers(self, *names):
        return np.array([[float(cell or "nan") for cell in self.table[name]] for name in names]).T.squeeze()
