"""Drawing a case from its seed: rows, queries, a window, weights, a domain and a response."""

import math
from dataclasses import dataclass, field

import numpy as np

from gpukde import Minkowski
from tests import oracle

CHECKED = 24
NORMS = {2: "euclidean", 1: "manhattan", math.inf: "chebyshev", 3: Minkowski(3)}


def pick(rng, options):
    """Return one option. Listing one twice makes it twice as likely."""
    return options[rng.integers(len(options))]


def _clusters(rng, n, d):
    centres = rng.normal(0, pick(rng, [3, 30, 1e4]), (pick(rng, [2, 5, 30]), d))
    return centres[rng.choice(len(centres), n, p=rng.dirichlet(np.ones(len(centres))))] + rng.normal(size=(n, d))


def _strays(rng, n, d):
    X, count = rng.normal(size=(n, d)), pick(rng, [1, 20, n // 12])
    X[:count] += rng.normal(0, pick(rng, [30, 1e4, 1e7]), (pick(rng, [1, count]), d))
    return X


ROWS = {
    "normal": lambda rng, n, d: rng.normal(size=(n, d)),
    "uniform": lambda rng, n, d: rng.uniform(-2, 2, (n, d)),
    "skewed": lambda rng, n, d: rng.lognormal(size=(n, d)),
    "long tails": lambda rng, n, d: rng.standard_t(1.5, (n, d)),
    "rounded": lambda rng, n, d: np.round(rng.normal(size=(n, d)) * 4) / 4,
    "thin": lambda rng, n, d: rng.normal(size=(n, 1)) + rng.normal(0, 0.03, (n, d)),
    "clusters": _clusters,
    "strays": _strays,
}
WEIGHTS = {
    "none": lambda rng, x: None,
    "mild": lambda rng, x: rng.exponential(size=len(x)),
    "zeros": lambda rng, x: np.r_[1.0, 1.0, rng.integers(0, 3, len(x) - 2)][::-1],
    "fading": lambda rng, x: np.exp(np.linspace(-pick(rng, [20, 100, 600]), 0, len(x))),
    "tiny side": lambda rng, x: np.where(x < np.median(x), pick(rng, [1e-20, 1e-160, 1e-290]), 1.0),
    "one heavy": lambda rng, x: np.r_[np.ones(len(x) - 1), pick(rng, [1e6, 1e14])],
}


def _coded(rng, t):
    y = np.sin(9 * t) + pick(rng, [0, 1e7])
    y[rng.integers(0, len(t), pick(rng, [1, 3]))] = pick(rng, [999_999, -1e9])
    y[0] = pick(rng, [y[0], -1e9])
    return y


# From each row's rank along the first column, as a share.
RESPONSES = {
    "noisy": lambda rng, t: np.sin(9 * t) + rng.normal(0, 0.3, len(t)),
    "smooth": lambda rng, t: np.sin(9 * t),
    "noise": lambda rng, t: rng.normal(size=len(t)),
    "offset": lambda rng, t: t + rng.normal(1e6, 0.1, len(t)),
    "growth": lambda rng, t: np.exp(pick(rng, [20, 150]) * t),
    "signed growth": lambda rng, t: np.exp(40 * t) * rng.normal(size=len(t)),
    "quiet part": lambda rng, t: np.where(t < 0.1, 1e-9, 1) * rng.normal(size=len(t)),
    "many zeros": lambda rng, t: (t > 0.6) * rng.lognormal(0, 2, len(t)),
    "codes": _coded,
}


@dataclass
class Case:
    """``checked`` lists the queries that are compared. ``drawn`` describes the case."""

    rng: np.random.Generator
    X: np.ndarray
    Q: np.ndarray
    checked: np.ndarray
    weights: np.ndarray | None
    h: np.ndarray
    kernel: str
    p: float
    rtol: float
    drawn: dict
    domain: dict = field(default_factory=dict)

    @property
    def settings(self):
        return {"kernel": self.kernel, "metric": NORMS[self.p], "rtol": self.rtol}

    def choose(self, name, options):
        self.drawn[name] = pick(self.rng, options)
        return self.drawn[name]

    def response(self):
        ranks = np.searchsorted(np.sort(self.X[:, 0]), self.X[:, 0]) / len(self.X)
        return RESPONSES[self.choose("y", list(RESPONSES))](self.rng, ranks)

    def confine(self, kinds):
        """Give one or two columns bounds or a period, in some cases that can have them."""
        d, kind = self.X.shape[1], self.choose("domain", [None, None, *kinds])
        if kind is None or self.h.ndim == 2 or d > 4:
            return
        entries = [None] * d
        for k in self.rng.permutation(d)[: pick(self.rng, [1, 2])]:
            low, high, h = self.X[:, k].min(), self.X[:, k].max(), self.h[k]
            period = 2.0 ** math.ceil(math.log2(h * pick(self.rng, [4, 30])))
            ends = pick(self.rng, [(low, None), (None, high + h / 3), (low, max(high, low + 4 * h))])
            entries[k] = period if kind == "periods" else ends
        self.domain = self.drawn["domain"] = {kind: entries}

    def axes(self):
        """Return a grid's axes over the data or over the queries, with about as many nodes as there are queries."""
        d, spanned = self.X.shape[1], pick(self.rng, [self.X, self.Q, self.X[-20:]])
        count = max(2, int(len(self.Q) ** (1 / d)))
        return [np.linspace(x.min(), max(x.max(), x.min() + 1), count) for x in spanned.T]


def draw(seed, most_rows):
    rng, drawn = np.random.default_rng(seed), {}

    def choose(name, options):
        drawn[name] = pick(rng, options)
        return drawn[name]

    d = choose("d", [1, 1, 1, 2, 2, 2, 2, 3, 3, 4, 6, 9, 13, 40])
    n, m = (choose(name, [most_rows // k + 1 for k in (1, 2, 5, 5, 12)]) // (1 + (d > 3) * 2) for name in "nm")
    rows = ROWS[choose("rows", list(ROWS))](rng, n + m, d)
    h = np.full(d, n ** (-1 / (d + 4)) * choose("width", [0.05, 0.3, 1, 1, 4]))
    kernel, p = choose("kernel", ["gaussian"] * 5 + oracle.KERNELS), choose("p", [2] * 7 + list(NORMS))
    h *= (1 if kernel == "gaussian" else math.sqrt(d + 4)) * d ** (max(1 / p - 0.5, 0))
    X, Q = rows[:n], rows[n:]
    match choose("queries", ["like", "like", "rows", "box", "tails"]):
        case "rows":
            Q = X.copy()
        case "box":
            Q = rng.uniform(X.min(axis=0), X.max(axis=0), (m, d))
        case "tails":
            Q = Q + rng.normal(size=(m, d)) * h * rng.uniform(0, 25, (m, 1)) / math.sqrt(d)
    form = choose("form", ["round", "round", "columns", "matrix"])
    units = np.exp(rng.normal(0, 2, d)) if form != "round" else np.ones(d)
    offset = choose("offset", [0, 0, 0, 1e3, 1e8])
    X, Q, h = (X + offset) * units, (Q + offset) * units, h * units
    if form == "matrix" and d > 1:
        h = np.outer(h, h) * (np.eye(d) + (1 - np.eye(d)) * rng.uniform(0.1, 0.9))
    weights = WEIGHTS[choose("weights", ["none"] * 4 + list(WEIGHTS))](rng, X[:, 0])
    rtol = choose("rtol", [1e-5] * 5 + [1e-2, 1e-4, 1e-8, 1e-12])
    checked = np.r_[0, Q[:, 0].argmin(), Q[:, 0].argmax(), rng.integers(0, len(Q), CHECKED - 3)]
    return Case(rng, X, Q, checked, weights, h, kernel, p, rtol, drawn)
