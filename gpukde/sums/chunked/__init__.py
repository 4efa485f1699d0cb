"""Kernel sums over rows that are never all in one place.

Sums add over chunks of points. `Chunked` says once which task each chunk does and how the results merge; a `Source`
runs the tasks, in a loop here (`Stream`) or on Dask (`gpukde.distributed`).

`chunk` holds one chunk's rows, `source` maps tasks over chunks, `tasks` has the tasks, `shared` is the lattice that
all chunks add up to, `fringe` keeps the few rows that remote queries need, `passes` orders the passes over the
chunks, and `sample` offers them as a `Summable`.
"""
