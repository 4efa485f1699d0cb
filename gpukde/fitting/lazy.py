"""Lazy results for Dask queries.

A model whose rows are in memory goes to the workers, which call its method on each block of queries. A model whose
rows are on Dask too calls the method twice for each block: once to learn which sums it asks for, and once more when
the graph has made them.
"""

import copy
import inspect
import io
import pickle
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import cloudpickle
import dask
import numpy as np
from dask.delayed import Delayed

from gpukde.backends import get_backend
from gpukde.backends.protocol import Backend
from gpukde.backends.values import TOTAL, Queries, Sums, Term
from gpukde.bandwidth import Window
from gpukde.distributed import held, in_blocks, read_array, row_blocks, stacked
from gpukde.sums import Sample, Summable
from gpukde.sums.chunked.sample import Chunked

Call = tuple[str, tuple[Any, ...], dict[str, Any]]
"""A method's name, and its arguments after X."""


class _Question(Exception):
    """Carries the arguments of a call of `Summable.sums`."""


class _Answered(Summable):
    """Stands in for rows on Dask during one call. It gives ``answers``, asks at a None, and then turns to ``rows``."""

    def __init__(self, backend: Backend, outline: Any, rows: Chunked | None, answers: list[Sums | None]) -> None:
        self.backend, self.xp, self.points, self.rows = backend, backend.xp, outline, rows
        self.answers = answers

    def sums(self, queries: Queries, window: Window, rtol: float, terms: Sequence[Term] = TOTAL) -> Sums:
        if not self.answers:
            assert self.rows is not None
            return self.rows.sums(queries, window, rtol, terms)
        if (answer := self.answers.pop()) is None:
            raise _Question(queries, window, rtol, terms)
        return answer

    @property
    def held_rows(self) -> int:
        return 0

    @property
    def plain(self) -> NoReturn:
        raise NotImplementedError

    def like(self, sample: Sample) -> NoReturn:
        raise NotImplementedError


def lazy_rows(model: Any, name: str, X: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Return the model's method of that name on the rows of X, as Dask arrays with no block computed."""
    X, call, rows = read_array(X, "X"), (name, arguments, options), model._sample
    # No rows at all show the results' shapes, and any fault in the call.
    empty = np.empty((0, *X.shape[1:]))
    metas = _called(model, call, empty)
    sizes = row_blocks(X, model.n_features_in_ + model._sums_per_query)
    blocks = in_blocks(X, sizes).to_delayed().ravel()
    sent, shared = _send(model), held(call)
    if _is_on_dask(rows):
        source = rows.source
        _, *request = _question(rows.backend, _without_rows(model), call, empty)
        asked = [source.call(_asked, sent, shared, block) for block in blocks]
        answers = zip(blocks, rows.promises(asked, len(X), *request), strict=True)
        parts = [source.call(_answered, sent, shared, block, sums) for block, sums in answers]
    else:
        parts = [dask.delayed(_called)(sent, shared, block) for block in blocks]

    def array(meta: np.ndarray, parts: Sequence[Delayed]) -> Any:
        like = X._meta if meta.dtype.kind in "fiub" else meta
        return stacked(parts, sizes, np.empty_like(like, meta.dtype, shape=meta.shape))

    if isinstance(metas, tuple):
        return tuple(array(meta, [part[k] for part in parts]) for k, meta in enumerate(metas))
    return array(metas, parts)


def lazy_own_rows(model: Any, name: str, pairs: Iterable[Delayed]) -> Any:
    """Return ``model.name(queries, sums)`` for each pair of `Chunked.own_sums`, as a Dask array."""
    rows, sent = model._sample, _send(model)
    meta = getattr(model, name)(Queries(rows.xp.empty((0, model.n_features_in_))), None)
    parts = [rows.source.call(_at_own_rows, sent, name, pair) for pair in pairs]
    return stacked(parts, rows.source.tables[0].chunks[0], meta)


def _send(model: Any) -> Delayed:
    """Return the model as it is now, for the workers' own backends. Rows on Dask go along only if it may need them."""
    if _is_on_dask(model._sample):
        model = _without_rows(model)
    else:
        model = copy.copy(model)
        model._sample = model._sample.whole("A model that is fitted off Dask and given Dask queries")
    # Blocks have no column names, and the caller has been warned of that once.
    vars(model).pop("feature_names_in_", None)
    file = io.BytesIO()
    _ForWorkers(file, model.backend).dump(model)
    return dask.delayed(pickle.loads)(held(file.getvalue()))


def _with_answers(backend: Backend, model: Any, *answers: Sums | None) -> Any:
    """Return a copy of a model that was sent, which takes these for the first sums that it asks for."""
    (outline, rows), model = model._sample, copy.copy(model)
    model._sample = _Answered(backend, outline, rows, list(answers))
    return model


class _ForWorkers(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, setting: str) -> None:
        super().__init__(file)
        self.setting = setting

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Sample:
            restore, (_, *arrays) = value.__reduce__()
            return _restored, (restore, self.setting, *arrays)
        return super().reducer_override(value)


def _restored(restore: Any, setting: str, *arrays: Any) -> Sample:
    return restore(get_backend(setting).name, *arrays)


def _is_on_dask(rows: Summable) -> bool:
    return isinstance(rows, Chunked) and rows.source.is_lazy


def _without_rows(model: Any) -> Any:
    rows, model = model._sample, copy.copy(model)
    model._sample = rows.points, rows if model._sums_again else None
    return model


def _called(model: Any, call: Call, X: Any) -> Any:
    name, arguments, options = call
    return getattr(model, name)(X, *arguments, **options)


def _whole(model: Any, call: Call, X: Any) -> Any:
    """Call the method without batches, so that one set of sums answers it."""
    name, arguments, options = call
    return inspect.unwrap(getattr(type(model), name))(model, X, *arguments, **options)


def _question(backend: Backend, model: Any, call: Call, X: Any) -> tuple[Any, ...]:
    try:
        _whole(_with_answers(backend, model, None), call, X)
    except _Question as question:
        return question.args
    raise AssertionError(f"{call[0]} took no sums")


def _asked(backend: Backend, model: Any, call: Call, X: Any) -> Queries:
    return _question(backend, model, call, X)[0]


def _answered(backend: Backend, model: Any, call: Call, X: Any, sums: Sums) -> Any:
    return _whole(_with_answers(backend, model, sums), call, X)


def _at_own_rows(backend: Backend, model: Any, name: str, pair: tuple[Queries, Sums]) -> Any:
    return getattr(_with_answers(backend, model), name)(*pair)
