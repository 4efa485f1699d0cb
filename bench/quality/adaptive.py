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
    """Return the best mixture of full normals, fitted to standardised columns, as a model with ``score_samples``.

    It has ``collapsed`` if a twentieth of its weight sits on repeated values, at the least variance allowed.
    """
    centre, spread = rows.mean(axis=0), rows.std(axis=0)
    scaled = (rows - centre) / spread
    with warnings.catch_warnings(action="ignore"):
        fits = [GaussianMixture(k, random_state=0).fit(scaled) for k in COMPONENTS]
    best = min(fits, key=lambda fit: fit.bic(scaled))
    return SimpleNamespace(
        score_samples=lambda new: best.score_samples((new - centre) / spread) - np.log(spread).sum(),
        collapsed=best.weights_[np.linalg.eigvalsh(best.covariances_).min(axis=1) < 3 * best.reg_covar].sum() > 0.05,
    )


def rows(backend):
    for title, listed in {
        "that shaped the rules": tables.DENSITIES,
        "drawn afterwards": tables.FRESH_DENSITIES,
    }.items():
        found, smooth = {"diagonal": [], "full": []}, []
        for table in listed:
            old, new, _ = table.split()
            rivals = KernelDensity(backend=backend).fit(old), mixture(old)
            peers = [real.held_out_score(rival, old, new) for rival in rivals]
            smooth.append(not rivals[1].collapsed)
            for form, gains in found.items():
                model, seconds = real.fitted(KernelDensity(adaptive=True, bandwidth_form=form, backend=backend), old)
                gains.append(gain := np.subtract(real.held_out_score(model, old, new), peers))
                note = f"α = {model.alpha_:.2f}; {gain[0]:+.2f} on the fixed default, {gain[1]:+.2f} on the mixture"
                yield Row(f"Adaptive, {form}: {table}", seconds, note=note, met=gain[0] >= WORST_LOSS)
        for form, gains in found.items():
            (fixed, mixed), worst = np.mean(gains, axis=0), np.min(gains, axis=0)[0]
            note = f"{fixed:+.2f} on the fixed default, {worst:+.2f} at worst; "
            note += f"{mixed:+.2f} on the mixture (median {np.median(gains, axis=0)[1]:+.2f})"
            note += f"; {np.array(gains)[smooth, 1].mean():+.2f} on the {sum(smooth)} that do not collapse"
            case = f"Adaptive densities, {form}, of {len(listed)} tables {title}"
            yield Row(case, note=note, met=fixed > 0 and worst >= WORST_LOSS and mixed >= 0)
