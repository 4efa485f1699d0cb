"""The curve from which a bandwidth, or a number of neighbours, was chosen."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from gpukde.bandwidth import log_determinant, scale_bandwidth
from gpukde.metrics import is_norm, norm_exponent
from gpukde.plot import drawing
from gpukde.plot.models import check_model
from gpukde.selection import Selection

CRITERIA = {"lscv": "least-squares CV score", "mlcv": "leave-one-out log likelihood"}
CHOICE_COLOUR = "#d9480f"


def selection(model: Any, ax: Axes | None = None, **style: Any) -> Axes:
    """Draw the scores in a model's ``selection_`` against the bandwidth, or k, and mark the choice.

    With several columns, the bandwidth is their geometric mean: the curve widens them together, and dots show the
    other shapes tried. The view is set around the best score. ``style`` goes to Matplotlib's ``plot``.
    """
    check_model(model, "selection", "fit", "estimator", most_columns=getattr(model, "n_features_in_", 1))
    record = getattr(model, "selection_", None)
    if record is not None and record.criterion is None and hasattr(model, "pdf_grid"):
        record = _scored_around(model, record)
    if record is None or not np.isfinite(record.scores).any():
        source = "was given" if record is None else f"came from {record.method!r}"
        raise ValueError(
            f"This model's bandwidth {source}, so there are no scores to draw. Choose it by cross-validation."
        )
    ax, counts = drawing.axes_or_current(ax), record.candidates.dtype.kind == "i"
    sizes, scores = (
        np.array([_size(h) for h in record.candidates]),
        np.where(np.isfinite(record.scores), record.scores, np.nan),
    )
    columns = 1 if counts else len(np.atleast_1d(record.bandwidth))
    on_curve = record.scanned if columns > 1 and record.scanned is not None else np.ones(len(sizes), dtype=bool)
    order = np.flatnonzero(on_curve)[np.argsort(sizes[on_curve])]
    [line] = ax.plot(
        sizes[order],
        scores[order],
        **{"marker": "." if len(order) < 80 else "", "markersize": 5, "linewidth": 1.4, **style},
    )
    entries: list[tuple[Artist, str]] = []
    if not on_curve.all():
        others = ax.scatter(sizes[~on_curve], scores[~on_curve], s=12, color="0.5", alpha=0.6, linewidths=0)
        entries += [(line, "all columns widened together"), (others, "other bandwidths tried")]
    chosen = getattr(record.bandwidth, "k", record.bandwidth)
    mark = ax.axvline(_size(chosen), color=CHOICE_COLOUR, linewidth=1.2, linestyle="dashed")
    exact = [k for k, h in enumerate(record.candidates) if np.allclose(h, chosen, rtol=1e-12, atol=0)]
    ax.scatter(sizes[exact[:1]], scores[exact[:1]], s=45, color=CHOICE_COLOUR, zorder=3)
    entries.append((mark, f"chosen by {record.method}: {_text(chosen)}"))

    ax.set_xscale("log")
    _focus(ax, sizes, scores, _size(chosen), greatest=record.criterion == "mlcv")
    few_decades = ax.get_xlim()[1] < 300 * ax.get_xlim()[0]
    ax.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5) if few_decades else (1,)), minor_formatter=NullFormatter())
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    name = "neighbours, k" if counts else "bandwidth" + (", geometric mean of the columns" if columns > 1 else "")
    drawing.label(ax, name, CRITERIA.get(record.criterion, "leave-one-out loss"))
    drawing.legend(ax, entries)
    return ax


def _scored_around(model: Any, record: Selection) -> Selection:
    """A density's rule or plug-in tried no other bandwidth, so cross-validate some to set beside it."""
    if getattr(model, "alpha_", 0):
        raise ValueError("An adaptive density has no one bandwidth to score. Draw the fit without adaptive.")
    is_flat = is_norm(model.metric) and (model.n_features_in_ == 1 or norm_exponent(model.metric) == 2)
    criterion = "lscv" if is_flat else "mlcv"
    candidates = np.array([scale_bandwidth(record.bandwidth, 2 ** (k / 3)) for k in range(-6, 5)])
    scores = model.cv_scores(candidates, criterion)
    return replace(record, candidates=candidates, scores=scores, criterion=criterion, scanned=None)


def _size(bandwidth: Any) -> float:
    widths = np.atleast_1d(bandwidth).astype(np.float64)
    return float(np.exp(log_determinant(widths) / len(widths)))


def _text(bandwidth: Any) -> str:
    widths = np.atleast_1d(bandwidth)
    if widths.dtype.kind == "i":
        return str(widths[0])
    return ", ".join(f"{h:.3g}" for h in widths) if widths.ndim == 1 and len(widths) <= 3 else f"{_size(widths):.3g}"


def _focus(ax: Axes, sizes: np.ndarray, scores: np.ndarray, chosen: float, greatest: bool) -> None:
    """Show the scores near the choice. Those of far too narrow a bandwidth would flatten the valley."""
    near = scores[np.isfinite(scores) & (abs(np.log(sizes / chosen)) < np.log(8))]
    if len(near) > 2 and np.ptp(near) > 0:
        best, worst = (near.max(), near.min()) if greatest else (near.min(), near.max())
        low, high = sorted([best - 0.08 * (worst - best), worst + 0.15 * (worst - best)])
        seen = np.append(sizes[(scores >= low) & (scores <= high)], chosen)
        ax.set(xlim=(seen.min() / 1.5, seen.max() * 1.5), ylim=(low, high))
