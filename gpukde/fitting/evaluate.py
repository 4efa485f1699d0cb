"""Running a `Job`: at rows, on a grid, or at the training rows; in batches, in slabs, or lazily on Dask."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from gpukde.fitting.axes import as_nodes, grid_axes, in_grid_shape
from gpukde.fitting.empty_windows import in_turn
from gpukde.fitting.job import Job, each
from gpukde.fitting.model import Model
from gpukde.grid import Grid
from gpukde.inputs import Library, is_dask
from gpukde.rows.sizes import table_shape
from gpukde.sums import Queries
from gpukde.sums.own_rows import loo_sums


def at_rows(model: Model, job: Job, X: Any) -> Any:
    """Return the job's results for the rows of X, in X's library."""
    model.columns.check(X, model.owner)
    if is_dask(X):
        from gpukde.fitting import lazy

        return lazy.at_rows(model, job, X)

    def whole(rows: Any) -> Any:
        return job.exported(model, job.run(model, model.queries(rows, job.log_floor)), Library.of(X))

    def batch(start: int) -> Any:
        try:
            return whole(X[start : start + size])
        except ValueError as error:
            error.add_note(f"X was read in batches, and this one's rows are counted from row {start}.")
            raise

    m = table_shape(X)[0]
    size = model.batch_size(m, job.numbers) or 0
    return joined(in_turn(map(batch, range(0, m, size)), math.ceil(m / size))) if size else whole(X)


def on_grid(model: Model, job: Job, grid: Any) -> Any:
    """Return the job's results on a grid, as a `Grid` or a tuple of them."""
    axes = grid_axes(model, grid, job.numbers)
    return each(lambda values: as_grid(model, axes.shown, values), on_axes(model, job, axes.placed))


def on_axes(model: Model, job: Job, axes: Sequence[np.ndarray]) -> Any:
    """Return the job's results in the shape of these axes, in the training data's library."""
    nodes = as_nodes(model, axes, job.log_floor)
    if not (size := model.batch_size(len(nodes), job.numbers)):
        shaped = each(lambda values: in_grid_shape(model, axes, values), job.run(model, nodes))
        return job.exported(model, shaped, model.columns.library)
    k = next(k for k, axis in enumerate(axes) if len(axis) > 1)
    pieces = np.array_split(axes[k], min(len(axes[k]), math.ceil(len(nodes) / size)))
    return joined(
        in_turn((on_axes(model, job, [*axes[:k], piece, *axes[k + 1 :]]) for piece in pieces), len(pieces)), k
    )


def as_grid(model: Model, axes: Sequence[np.ndarray], values: Any, averaged: bool = False) -> Grid:
    names = tuple(model.columns.names or [f"x{k}" for k in range(len(axes))])
    return Grid(tuple(axes), values, names, averaged, model.plan.geometry.sphere > 0)


def at_own_rows(model: Model, job: Job) -> Any:
    """Return the job's results at every training row, each with that row left out."""
    plan, xp, library = model.plan, model.xp, model.columns.library
    if not plan.rows.resident:
        assert job.request
        parts = loo_sums(plan, job.request)
        if plan.rows.is_lazy:
            from gpukde.fitting import lazy

            return lazy.at_own_rows(model, job, parts)
        return joined(in_turn((job.exported(model, job.run(model, *part), library) for part in parts), plan.rows.parts))
    if model.dropped is None:
        return job.exported(model, job.run(model, plan.own_queries(leave_out=True)), library)
    numbers, coordinates, keys, groups = cast(Any, (*model.dropped, None, None)[:4])
    weightless = Queries(coordinates, keys=keys, groups=groups, weights=np.zeros(len(numbers))).mapped(xp.asarray)
    both = (
        plan.own_queries(leave_out=True),
        replace(weightless, coordinates=plan.geometry.coordinates(xp, weightless.coordinates)),
    )
    order = xp.asarray(np.argsort(np.concatenate([model.kept_rows(), numbers])))
    results = in_turn((job.run(model, queries) for queries in both), 2)
    return job.exported(model, each(lambda *parts: xp.concatenate(parts)[order], *results), library)


def joined(parts: Sequence[Any], axis: int = 0) -> Any:
    """Join arrays of any one library, or tuples of these."""
    return each(lambda *same: sys.modules[Library.of(same[0]).package or "numpy"].concatenate(list(same), axis), *parts)
