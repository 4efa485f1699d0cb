"""The one base of the estimators."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar, cast

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from gpukde import stored
from gpukde.backends import HOST
from gpukde.bandwidth import Window
from gpukde.fitting.model import Model
from gpukde.names import as_lists
from gpukde.selection import Selection

Method = TypeVar("Method", bound=Callable[..., Any])


def on_own_device(function: Method) -> Method:
    """Let a function of a fitted estimator run on its GPU, whichever is current in the calling thread."""

    @functools.wraps(function)
    def selecting(estimator: Any, *arguments: Any, **options: Any) -> Any:
        with getattr(getattr(estimator, "model_", None), "backend", HOST).selected():
            return function(estimator, *arguments, **options)

    return cast(Method, selecting)


class Estimator(BaseEstimator):
    """``fit`` makes a `Training`, which leaves a `Model` as ``model_``. Other methods hand a `Job` to `evaluate`."""

    model_: Model
    n_features_in_: int
    bandwidth_: Any
    selection_: Selection | None

    def __init_subclass__(cls, **options: Any) -> None:
        for name, member in list(vars(cls).items()):
            # A fit takes the current device.
            if inspect.isfunction(member) and not name.startswith(("_", "fit")):
                setattr(cls, name, on_own_device(member))
        super().__init_subclass__(**options)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return stored.reduced(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return stored.reduced(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(stored.format1.migrated(type(self).__name__, state, stored.assembled))

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags, metric = super().__sklearn_tags__(), getattr(self, "metric", None)
        tags.input_tags.pairwise = tags.input_tags.positive_only = isinstance(metric, str) and metric == "precomputed"
        return tags

    @property
    def backend_(self) -> str:
        """The backend that runs: "cuda" or "numpy"."""
        return self._model.plan.rows.workers

    @property
    def _model(self) -> Model:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        return self.model_

    @property
    def _window(self) -> Window:
        return self._model.window(self.bandwidth_)

    def _windows(self, bandwidths: Any) -> list[Window]:
        """Return the windows to cross-validate."""
        model, listed = self._model, as_lists(bandwidths)
        windows = list(
            map(model.window, listed if isinstance(listed, Iterable) and not np.isscalar(listed) else [listed])
        )
        if not windows:
            raise ValueError("bandwidths is empty: give at least one.")
        if len(model.plan) < 2:
            raise ValueError("Cross-validation needs at least 2 rows of positive weight.")
        return windows
