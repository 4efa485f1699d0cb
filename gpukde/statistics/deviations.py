"""The deviation of a linear statistic ``Σ ℓ_i e_i``, whose weights are ``ℓ_i = w_i K(u_i) (a + b·u_i) / S``."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from gpukde.bandwidth import Window
from gpukde.kernels import Tabulated
from gpukde.progress import progress
from gpukde.rows.members import Members
from gpukde.sums import Array, Plan, Queries, Sums, Targets, Term

LOG_PART_SPAN = 600.0
MOST_BUCKETS = 256
SEED = 0

Form = dict[Term, Array | float]
"""A statistic's coefficient at each target on each term of the kernel: a on the total, and b on the first moments."""


class Deviations(NamedTuple):
    """For each form, its ``errors``, and the ``share`` of a local mean's variance that is left after cancellation."""

    errors: list[Array]
    shares: list[Array | float]


class Scatter(Protocol):
    def deviations(
        self, window: Window, targets: Targets, rtol: float, sums: Sums, forms: Sequence[Form]
    ) -> Deviations:
        """``sums`` holds the total weight S at the targets."""


class Independent:
    """``(Σ ℓ_i² e_i²)^½``, from rows with the weights ``(w e)²``, which give each variance a relative tolerance.

    Those span more than float64 does, so they come in parts. Every part keeps every row, so that distances stay.
    """

    def __init__(self, plan: Plan, sizes: Array) -> None:
        xp, rows = plan.xp, plan.sample
        with np.errstate(divide="ignore"):
            logs = 2 * (xp.log(sizes) + (0.0 if rows.weights is None else xp.log(rows.weights)))
        self.xp, self.parts = xp, []
        while (top := float(logs.max())) > -math.inf:
            held = logs > top - LOG_PART_SPAN
            self.parts.append((top, plan.over(rows.weighted(xp.exp(logs - top) * held, None))))
            logs = xp.where(held, -math.inf, logs)
        self.parts = self.parts or [(-math.inf, plan)]

    def deviations(
        self, window: Window, targets: Targets, rtol: float, sums: Sums, forms: Sequence[Form]
    ) -> Deviations:
        assert not isinstance(window.profile, Tabulated)
        xp, squared = self.xp, window.profile.squared()
        pairs = [list(itertools.combinations_with_replacement(form, 2)) for form in forms]
        terms = list(dict.fromkeys([Term(), *(_product(*pair) for pair in itertools.chain(*pairs))]))
        found = (
            (log_unit, rows.sums(targets, window.with_part(squared, "squared"), rtol, terms))
            for log_unit, rows in self.parts
        )
        squares = functools.reduce(Sums.plus, (Sums(part.log_scale + unit, part.scaled) for unit, part in found))
        # It is at most the largest noise, however the logarithms were rounded far from the data.
        with np.errstate(invalid="ignore"):
            plain = xp.exp(xp.minimum(0.5 * squares.log_total(xp) - sums.log_total(xp), 0.0))
        means, shares = dict(zip(terms, [1.0, *xp.nan_to_num(squares.means())], strict=True)), []
        for form, listed in zip(forms, pairs, strict=True):
            addends = [
                form[a] * form[b] * means[_product(a, b)] * (squared.width ** len(a.axes + b.axes) * (1 + (a != b)))
                for a, b in listed
            ]
            # A sum that rounding leaves undetermined must not be taken for small.
            shares.append(xp.maximum(sum(addends), 1e-15 * sum(map(abs, addends))) if len(addends) > 1 else addends[0])
        return Deviations([plain * share**0.5 for share in shares], shares)


class Grouped:
    """``(Σ_g (Σ_{i in g} ℓ_i e_i)²)^½``, from a sum over each group's rows.

    More than `MOST_BUCKETS` groups share so many sums, each with a random sign, which leaves the variance unbiased.
    They are dealt out in order of place, so that few in one window meet.
    """

    def __init__(self, plan: Plan, residuals: Array, groups: Array) -> None:
        xp, rows = plan.xp, plan.sample
        groups = xp.unique(groups, return_inverse=True)[1]
        ranks = xp.argsort(xp.argsort(xp.bincount(groups, rows.coordinates[:, 0]) / xp.bincount(groups)))[groups]
        count = int(ranks.max()) + 1
        signs = xp.asarray(np.random.default_rng(SEED).choice([-1.0, 1.0], count))
        signed, buckets = rows.with_values((residuals * signs[ranks])[None]), ranks % MOST_BUCKETS
        self.plan, self.buckets = plan, list(map(signed.take, Members.by(xp, buckets).each()))

    def deviations(
        self, window: Window, targets: Targets, rtol: float, sums: Sums, forms: Sequence[Form]
    ) -> Deviations:
        xp, log_totals = self.plan.xp, sums.log_total(self.plan.xp)
        kinds = list(dict.fromkeys(itertools.chain(*forms)))
        terms, squares = [Term(), *(kind._replace(value=1) for kind in kinds)], xp.zeros((len(forms), len(targets)))
        for index, queries in targets.batches():
            known = xp.where(sums.total[index] > 0, log_totals[index], 0.0)
            [queries] = self.plan.with_radii(queries, [window])
            queries: Queries = replace(queries, log_floor=known - math.log(len(self.buckets)), own=False)  # type: ignore[no-redef]
            with progress(len(self.buckets)) as advance:
                for rows in self.buckets:
                    # Each bucket's trees and lattices go with it, so that only one is held at a time.
                    part = self.plan.over(rows.replaced()).sums(queries, window, rtol, terms)
                    unit = xp.exp(xp.minimum(part.log_scale - known, 700))
                    found = dict(zip(kinds, part.scaled[1:] * unit, strict=True))
                    for total, form in zip(squares, forms, strict=True):
                        total[index] += (
                            sum(found[kind] * (c if isinstance(c, float) else c[index]) for kind, c in form.items())
                            ** 2
                        )
                    advance()
        return Deviations(list(xp.where(sums.total > 0, xp.sqrt(squares), math.nan)), [math.inf] * len(forms))


def _product(first: Term, second: Term) -> Term:
    return Term(0, tuple(sorted(first.axes + second.axes)))
