"""Serving any number of terms with kernels that hold a few in registers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gpukde.backends.values import Request, Sums, Term

Pass = Callable[[Request, Sequence[float]], list[Sums]]


def in_groups(
    xp: Any, run: Pass, request: Request, stretches: Sequence[float], most_terms: int, most_columns: int
) -> list[Sums]:
    """Call ``run`` on groups of terms that fit, each led by the total weight, and join the results."""
    groups: list[list[Term]] = [[Term()]]
    for term in request.terms[1:]:
        if (
            len(groups[-1]) == most_terms // len(stretches)
            or len({term.value, *(t.value for t in groups[-1])}) > most_columns
        ):
            groups.append([Term()])
        groups[-1].append(term)
    first, *others = (run(replace(request, terms=tuple(group)), stretches) for group in groups)
    for b, sums in enumerate(first if others else ()):
        sums.scaled = xp.concatenate([sums.scaled, *(other[b].scaled[1:] for other in others)])
    return first
