"""The adaptive density on the real tables, beside the fixed default and a Gaussian mixture chosen by BIC."""

import warnings
from types import SimpleNamespace

import numpy as np
from sklearn.mixture import GaussianMixture

from bench.quality import real, tables
from bench.table import Row
from gpukde import KernelDensity

WORST_LOSS = -0.05
COMPONENTS = (1, 2, 3, 4, 6, 8, 12, 16, 24)


def mixture(rows):
    """Return the best mixture of full normals, fitted to standardised columns, as a model with ``score_samples``."""
    centre, spread = rows.mean(axis=0), rows.std(axis=0)
    scaled = (rows - centre) / spread
    with warnings.catch_warnings(action="ignore"):
        fits = [GaussianMixture(k, random_state=0).fit(scaled) for k in COMPONENTS]
    best = min(fits, key=lambda fit: fit.bic(scaled))
    return SimpleNamespace(score_samples=lambda new: best.score_samples((new - centre) / spread) - np.log(spread).sum())


def rows(backend):
    for title, listed in {
        "that shaped the rules": tables.DENSITIES,
        "drawn afterwards": tables.FRESH_DENSITIES,
    }.items():
        found = []
        for table in listed:
            old, new, _ = table.split()
            model, seconds = real.fitted(KernelDensity(adaptive=True, backend=backend), old)
            ours, *peers = (
                real.held_out_score(m, old, new) for m in (model, KernelDensity(backend=backend).fit(old), mixture(old))
            )
            found.append(gains := np.subtract(ours, peers))
            note = f"α = {model.alpha_:.2f}; {gains[0]:+.2f} on the fixed default, {gains[1]:+.2f} on the mixture"
            yield Row(f"Adaptive: {table}", seconds, note=note, met=gains[0] >= WORST_LOSS)
        (fixed, mixed), worst = np.mean(found, axis=0), np.min(found, axis=0)[0]
        note = f"{fixed:+.2f} on the fixed default, {worst:+.2f} at worst; "
        note += f"{mixed:+.2f} on the mixture (median {np.median(found, axis=0)[1]:+.2f})"
        yield Row(
            f"Adaptive densities of {len(listed)} tables {title}",
            note=note,
            met=fixed > 0 and worst >= WORST_LOSS and mixed >= 0,
        )
