"""What a selector is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpukde.bandwidth import Window
from gpukde.kernels import Kernel
from gpukde.sums import Summable

FORMS = ("scalar", "diagonal", "full")


@dataclass(frozen=True)
class Problem:
    """The data, the window's kernel and norm, the form of bandwidth to choose, and the columns' names, if any."""

    sample: Summable
    kernel: Kernel
    p: float
    form: str
    rtol: float
    names: Sequence[str] | None


class Loss(ABC):
    """A supervised estimator's cross-validation criterion.

    ``continuous`` is whether rows identical in X and y are copies, to be left out together, and not chance.
    """

    continuous: bool

    @abstractmethod
    def scores(self, sample: Summable, windows: Sequence[Window], rtol: float) -> np.ndarray:
        """Return the mean leave-one-out loss for each window."""


@dataclass(frozen=True, eq=False)
class Selection:
    """The chosen ``bandwidth``, the ``method`` that chose it, and the ``candidates`` tried with their ``scores``."""

    bandwidth: np.ndarray
    method: str
    candidates: np.ndarray
    scores: np.ndarray
