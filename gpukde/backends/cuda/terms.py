"""Serving any number of terms with kernels that hold a few in registers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gpukde.backends.values import Request, Sums, Term

Pass = Callable[[Request, Sequence[float]], list[Sums]]


def in_groups(
    xp: Any,
    run: Pass,
    request: Request,
    stretches: Sequence[float],
    most_terms: int,
    most_columns: int,
    with_axes: bool = False,
) -> list[Sums]:
    """Call ``run`` on groups of terms that fit, each led by the total weight, and join the results.

    A value column counts among the columns, and so does an axis ``with_axes``.
    """
    groups, columns = [[Term()]], {0}
    for term in request.terms[1:]:
        own = {term.value, *(~k for k in term.axes if with_axes)}
        if len(groups[-1]) == most_terms // len(stretches) or len(columns | own) > most_columns:
            groups, columns = [*groups, [Term()]], {0}
        groups[-1].append(term)
        columns |= own
    first, *others = (run(replace(request, terms=tuple(group)), stretches) for group in groups)
    for b, sums in enumerate(first if others else ()):
        sums.scaled = xp.concatenate([sums.scaled, *(other[b].scaled[1:] for other in others)])
    return first
