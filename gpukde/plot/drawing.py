"""The marks that the plots share: text, maps, legends and the data."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import Collection, QuadMesh
from matplotlib.colorbar import Colorbar
from matplotlib.colors import LinearSegmentedColormap, to_rgb

PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
CURVE_NODES = 512
MOST_DOTS = 3000
MOST_MAP_DOTS = 1500
DATA_COLOUR = "0.35"
DATA_SHADES = LinearSegmentedColormap.from_list("data", [(0.4, 0.4, 0.4, 0.1), (0.4, 0.4, 0.4, 0.75)])


def axes_or_current(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.gca()


def label(ax: Axes, x: str, y: str) -> None:
    ax.set_xlabel(x, **PLAIN)
    ax.set_ylabel(y, **PLAIN)


def percent(share: float) -> str:
    return f"{100 * share:.4g}%"


def legend(ax: Axes, entries: Sequence[tuple[Artist, str]], among: np.ndarray | None = None) -> None:
    """Add a legend, in the corner with fewest of the (2, n) points ``among`` if they are given."""
    place: Any = "best" if among is None else _emptiest_corner(ax, among)
    handles, columns = [handle for handle, _ in entries], 1 + (len(entries) - 1) // 7
    # Matplotlib would pass over a label that starts with an underscore.
    box = ax.legend(handles, [" "] * len(entries), loc=place, fontsize="small", ncols=columns, framealpha=0.9)
    for text, (_, words) in zip(box.get_texts(), entries, strict=True):
        text.update({"text": words, **PLAIN})


def colour_map(ax: Axes, axes: Sequence[np.ndarray], values: np.ndarray, **style: Any) -> QuadMesh:
    """Colour the cell around each node by ``values``: numbers, or RGB(A) along a last axis."""
    mesh = ax.pcolormesh(*axes, values.swapaxes(0, 1), **{"shading": "nearest", "rasterized": True, **style})
    ax.set(xlim=axes[0][[0, -1]], ylim=axes[1][[0, -1]])
    return mesh


def veil(ax: Axes, axes: Sequence[np.ndarray], remoteness: np.ndarray | None) -> None:
    """Fade a map and its lines where no data stand behind them."""
    if remoteness is not None and remoteness.any():
        shades = np.concatenate(
            [np.broadcast_to(to_rgb(ax.get_facecolor()), (*remoteness.shape, 3)), 0.8 * remoteness[..., None]], axis=-1
        )
        colour_map(ax, axes, shades, zorder=2.1)


def colour_bar(ax: Axes, mesh: Collection, name: str, extend: Literal["neither", "min", "max", "both"]) -> Colorbar:
    bar = ax.figure.colorbar(mesh, ax=ax, extend=extend, fraction=0.05, pad=0.03, aspect=28)
    bar.set_label(name, **PLAIN)
    return bar


def within(points: np.ndarray, ranges: Sequence[np.ndarray]) -> np.ndarray:
    """Return which of the (d, n) points lie between the first and last entry of each range."""
    return np.logical_and.reduce([(x >= span[0]) & (x <= span[-1]) for x, span in zip(points, ranges, strict=True)])


def dots(ax: Axes, points: np.ndarray, size: float = 1.0, **style: Any) -> None:
    """Draw (2, n) points, smaller and fainter as they are more."""
    crowding = max(points.shape[1], 1) / 100
    usual = {
        "s": size * np.clip(16 / crowding**0.4, 4, 16),
        "alpha": np.clip(0.6 / crowding**0.2, 0.3, 0.6),
        "linewidths": 0,
    }
    ax.scatter(*points, **{**usual, **style})


def coloured_dots(ax: Axes, points: np.ndarray, **colours: Any) -> None:
    """Draw points that stand out on a map in their own colours, whole even at its edge."""
    dots(ax, points, 1.8, alpha=1.0, edgecolors="white", linewidths=0.4, clip_on=False, zorder=2.2, **colours)


def rug(ax: Axes, x: np.ndarray, colour: Any, height: float = 0.0) -> None:
    """Draw a tick at each x, at this share of the axes' height."""
    alpha = float(np.clip(6 / max(len(x), 1) ** 0.5, 0.15, 0.7))
    ax.vlines(x, height, height + 0.025, colors=colour, alpha=alpha, linewidth=0.8, transform=ax.get_xaxis_transform())


def cell_weights(points: np.ndarray, weights: np.ndarray | None, edges: Sequence[np.ndarray]) -> np.ndarray:
    """Return the weight of the (d, n) points in each cell between even edges, much faster than ``histogramdd``."""
    shape, inside = [len(e) - 1 for e in edges], within(points, edges)
    cells = np.zeros(np.count_nonzero(inside), dtype=np.int64)
    for x, e, count in zip(points, edges, shape, strict=True):
        cells = cells * count + np.minimum((x[inside] - e[0]) * (count / (e[-1] - e[0])), count - 1).astype(np.int64)
    return np.bincount(cells, None if weights is None else weights[inside], np.prod(shape)).reshape(shape)


def bin_edges(x: np.ndarray, low: float, high: float, count: int) -> np.ndarray:
    """Return about ``count`` even bins over a range. Each holds equally many steps of rounded data, lest it stripe."""
    width, distinct = (high - low) / count, np.unique(x[:: len(x) // 4096 + 1])
    gaps = np.diff(distinct)
    if len(gaps) and (step := np.median(gaps)) > width / 20 and np.mean(abs(gaps / step - 1) < 1e-3) > 0.5:
        width = step * np.ceil(width / step)
        low -= (low - distinct[len(distinct) // 2] + step / 2) % width
    return low + width * np.arange(np.ceil((high - low) / width - 1e-9) + 1)


def in_view(ax: Axes, points: np.ndarray) -> np.ndarray:
    """Return (n, 2) points as shares of the axes' width and height."""
    ends = ax.transScale.transform(np.transpose([ax.get_xlim(), ax.get_ylim()]))
    return (ax.transScale.transform(points) - ends[0]) / (ends[1] - ends[0])


def _emptiest_corner(ax: Axes, points: np.ndarray) -> Any:
    x, y = in_view(ax, points.T).T
    sides, levels = {"right": x > 0.72, "left": x < 0.28}, {"upper": y > 0.78, "lower": y < 0.22}
    counts = {f"{level} {side}": np.count_nonzero(a & b) for level, a in levels.items() for side, b in sides.items()}
    return min(counts, key=counts.__getitem__)
