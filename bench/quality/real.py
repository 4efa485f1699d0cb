"""The default fit to real tables, judged on held-out rows beside Scott's rule and scaled nearest neighbours."""

import time

import numpy as np
from scipy.stats import multivariate_t
from sklearn.neighbors import KNeighborsRegressor

from bench.quality import tables
from bench.table import Row
from gpukde import KernelClassifier, KernelDensity, KernelRegression

LEAST_INSIDE = 0.82
LEAST_GAIN, LEAST_MEAN_GAIN = -0.2, 0.3
LEAST_LEAD = -0.07
MOST_SECONDS = 5


def held_out_score(model, old, new):
    """Return the mean log density of new rows. One percent of a wide Student's t keeps one row from deciding it."""
    background = multivariate_t(np.zeros(old.shape[1]), df=2).logpdf((new - old.mean(axis=0)) / old.std(axis=0))
    background -= np.log(old.std(axis=0)).sum()
    return np.logaddexp(model.score_samples(new) + np.log(0.99), background + np.log(0.01)).mean()


def fitted(model, *data, **more):
    start = time.perf_counter()
    return model.fit(*data, **more), time.perf_counter() - start


def judge_density(old, new, groups, backend):
    """Return the share of new rows in the 95% region, the gain in score over Scott's rule, and the seconds to fit."""
    model, seconds = fitted(KernelDensity(backend=backend), old, groups=groups)
    scott = KernelDensity("scott", backend=backend).fit(old)
    inside = np.mean(model.pdf(new) >= model.level(0.95))
    return inside, held_out_score(model, old, new) - held_out_score(scott, old, new), seconds


def judge_response(old, new, groups, classes, backend):
    """Return the R² of 5 scaled neighbours, each degree's lead over it, and the longest time to fit.

    For classes, R² is that of the probabilities against the classes' indicators.
    """
    (X, y), (queries, truth) = ((rows[:, :-1], rows[:, -1:]) for rows in (old, new))
    if classes:
        model, seconds = fitted(KernelClassifier(backend=backend), X, y.ravel(), groups=groups)
        y, truth = (1.0 * (labels == model.classes_) for labels in (y, truth))
        predictions = [model.predict_proba(queries)]
    else:
        fits = [fitted(KernelRegression(degree=degree, backend=backend), X, y, groups=groups) for degree in (0, 1)]
        predictions, seconds = [model.predict(queries) for model, _ in fits], max(seconds for _, seconds in fits)
    neighbours = KNeighborsRegressor().fit(X / X.std(axis=0), y).predict(queries / X.std(axis=0))
    peer, *ours = (1 - ((truth - p) ** 2).mean() / truth.var(axis=0).mean() for p in (neighbours, *predictions))
    return peer, np.subtract(ours, peer), seconds


def density_rows(title, listed, backend, grouped=False):
    found = []
    for table in listed:
        inside, gain, seconds = judge_density(*table.split(grouped), backend)
        found.append((inside, gain))
        met = inside >= LEAST_INSIDE and gain >= LEAST_GAIN
        yield Row(f"Density: {table}", seconds, note=f"{inside:.0%} inside; {gain:+.2f} on Scott's rule", met=met)
    inside, gains = np.transpose(found)
    note = f"least inside {inside.min():.0%}; gain {gains.mean():+.2f} on average, {gains.min():+.2f} at worst"
    met = inside.min() >= LEAST_INSIDE and gains.min() >= LEAST_GAIN and gains.mean() >= LEAST_MEAN_GAIN
    yield Row(f"Densities of {len(listed)} tables {title}", note=note, met=met)


def response_rows(title, listed, backend, grouped=False):
    found = []
    for table in listed:
        peer, leads, seconds = judge_response(*table.split(grouped), table.classes, backend)
        found.append(leads[[0, -1]])
        note = f"R² of neighbours {peer:.2f}; lead " + ", ".join(f"{lead:+.2f}" for lead in leads)
        kind = "Classes" if table.classes else "Regression"
        yield Row(f"{kind}: {table}", seconds, note=note, met=leads.min() >= LEAST_LEAD)
    means, worst = np.mean(found, axis=0), np.min(found, axis=0)
    note = "; ".join(f"degree {k}: lead {means[k]:+.3f} on average, {worst[k]:+.3f} at worst" for k in (0, 1))
    yield Row(
        f"Responses of {len(listed)} tables {title}", note=note, met=worst.min() >= LEAST_LEAD and means.min() > 0
    )


def small_table_rows(backend, n=5000):
    """Run with ``OMP_NUM_THREADS=1`` for the time on one core."""
    rng = np.random.default_rng(0)
    for d in (3, 6, 10):
        X = rng.lognormal(0, 0.5, (n, d)) + rng.integers(0, 3, (n, 1))
        y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 4 + rng.normal(0, 0.3, n)
        models = {
            "density": (KernelDensity(backend=backend), None),
            "regression": (KernelRegression(backend=backend), y),
            "degree=1": (KernelRegression(degree=1, backend=backend), y),
            "classes": (KernelClassifier(backend=backend), np.digitize(y, np.quantile(y, [0.3, 0.7]))),
        }
        seconds = {name: fitted(model, X, target)[1] for name, (model, target) in models.items()}
        note, worst = ", ".join(f"{name} {took:.1f} s" for name, took in seconds.items()), max(seconds.values())
        yield Row(f"Default fits of {n:,} × {d}, within {MOST_SECONDS} s", worst, note=note, met=worst <= MOST_SECONDS)


def rows(backend):
    yield from small_table_rows(backend)
    yield from density_rows("that shaped the rules", tables.DENSITIES, backend)
    yield from response_rows("that shaped the rules", tables.RESPONSES, backend)
    yield from density_rows("drawn afterwards", tables.FRESH_DENSITIES, backend)
    yield from response_rows("drawn afterwards", tables.FRESH_RESPONSES, backend)
