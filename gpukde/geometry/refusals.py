"""Every pair of features that cannot be combined. ``docs/api.md`` has the same table, and a test compares them."""

from typing import NamedTuple

WORDS = {
    "curves": "a semi-metric for curves",
    "callable": "a callable metric",
    "precomputed": "metric='precomputed'",
    "nearest": "bandwidth=Nearest(k)",
    "neighbours": "nearest neighbours",
    "full": "bandwidth_form='full'",
    "plugin": "bandwidth='plugin'",
    "widths": "a bandwidth for each column or a matrix",
    "plane": "degree=1",
    "mean's gradient": "gradient at degree=0",
    "grid": "predict_grid",
    "lscv": "'lscv'",
    "other norm": "a metric that is not Euclidean, in several columns",
    "mirrored matrix": "a matrix bandwidth under bounds",
    "joint cdf": "cdf in several columns",
    "matrix": "a matrix bandwidth",
    "compact": "a kernel that is not the Gaussian",
    "dask": "rows on Dask",
    "whole": "anything that needs all the rows in one place",
    "density": "a density",
    "chunks": "rows in chunks",
    "conditional": "ConditionalDensity",
    "sphere": "Sphere()",
    "adaptive": "adaptive",
    "response plugin": "bandwidth='plugin' for a response",
    "only factors": "a table of factors alone",
    "slope errors": "gradient(return_std=True)",
    "lscv score": "cv_scores under 'lscv'",
    "factor": "a factor",
    "round": "bandwidth_form='scalar'",
    "unlike units": "columns in unlike units, such as times or places beside numbers",
}
NO_COORDINATES = ("callable", "precomputed")
NO_COLUMNS = ("curves", *NO_COORDINATES)


class Refusal(NamedTuple):
    feature: str
    others: tuple[str, ...]
    reason: str


REFUSALS = (
    Refusal("nearest", ("density",), "The estimate would not integrate to one. Give numbers or a selector's name."),
    Refusal("nearest", ("chunks",), "It needs all the rows in memory."),
    Refusal(
        "whole",
        ("dask",),
        "Compute the array first. Densities and regression work in chunks, under a norm and without Nearest(k).",
    ),
    Refusal("periods", ("nearest", *NO_COLUMNS), "Only distances count there."),
    Refusal("scales", NO_COLUMNS, "Only distances count there."),
    Refusal("factor", ("nearest", "neighbours"), "It needs a λ, so use a kernel with a bandwidth for each column."),
    Refusal(
        "unlike units",
        ("nearest", "neighbours", "round"),
        "They share no unit of distance. Use a bandwidth for each column.",
    ),
    Refusal("conditional", ("matrix",), "Give a bandwidth for each column, with that of y last."),
    Refusal("sphere", ("full", "matrix"), "The window is round there."),
    Refusal("adaptive", ("only factors",), "Only numeric columns have widths."),
    Refusal("slope errors", ("sphere",), "Project the places onto a map first."),
    Refusal("response plugin", ("sphere",), "Use 'cv' or 'auto'."),
    Refusal("lscv score", ("sphere", "adaptive"), "K ∗ K is no function of distance there. Use criterion='mlcv'."),
    Refusal("cdf", ("factor", "sphere"), "Count draws from sample()."),
    Refusal("full", ("nearest", *NO_COLUMNS), "The window is round there."),
    Refusal("plugin", NO_COLUMNS, "Use 'cv' or Nearest('cv')."),
    Refusal("widths", NO_COLUMNS, "There bandwidth must be one number."),
    Refusal("plane", NO_COORDINATES, "Use a norm or a metric for curves."),
    Refusal("gradient", NO_COLUMNS, "It needs a norm as metric."),
    Refusal("mean's gradient", ("nearest",), "It needs a fixed bandwidth, and this radius moves with the query."),
    Refusal("grid", ("curves", "precomputed"), "Use predict."),
    Refusal("lscv", ("other norm", "mirrored matrix"), "K ∗ K is no function of distance there. Use 'mlcv' or 'auto'."),
    Refusal("joint cdf", ("compact", "other norm", "matrix"), "Count draws from sample()."),
)


def refuse(*features: str | bool | None, **words: str) -> None:
    """Raise an error if two of the features cannot be combined. Entries that are not names are passed over.

    ``words`` say more exactly what some features are.
    """
    for feature, others, reason in REFUSALS:
        if feature in features and (other := next((name for name in others if name in features), None)):
            raise ValueError(
                f"{(WORDS | words).get(feature, feature)} cannot be combined with {WORDS[other]}. {reason}"
            )
