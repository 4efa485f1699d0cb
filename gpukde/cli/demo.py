"""The main job on made-up data: a surface from noisy points, with a cross-validated bandwidth, on a grid."""

import time
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from gpukde import plot
from gpukde.backends.host.threads import thread_count
from gpukde.cli import writing
from gpukde.cli.machine import device_text, usable_backend
from gpukde.plot import drawing
from gpukde.regression import KernelRegression

NOISE = 0.5
GPU_ROWS, GPU_NODES = 1_000_000, 1024
ROWS_A_CORE, MOST_CPU_ROWS, CPU_NODES = 100_000, 400_000, 512
SHOWN_ROWS = 6000
NAMES = ("east", "north", "height")


def surface(east: np.ndarray, north: np.ndarray) -> np.ndarray:
    """Ripples that change faster along the first axis, so that it needs the narrower bandwidth."""
    return np.sin(7 * east + 1.5 * np.sin(2.5 * north)) * np.cos(2 * north)


def run_demo(picture: Path, rows: int | None, backend_name: str) -> None:
    writing.check_target("--plot", picture, writing.PICTURE_FORMATS)
    backend = usable_backend(backend_name)
    on_gpu = backend.name == "cuda"
    rows = rows or (GPU_ROWS if on_gpu else min(ROWS_A_CORE * thread_count(), MOST_CPU_ROWS))
    axes = [np.linspace(-1, 1, GPU_NODES if on_gpu else CPU_NODES)] * 2
    random = np.random.default_rng(0)
    X = random.uniform(-1, 1, (rows, 2))
    y = surface(*X.T) + random.normal(0, NOISE, rows)
    print(f"Kernel regression on {rows:,} noisy points, to a {len(axes[0])} x {len(axes[1])} grid")
    print(f"backend:   {backend.name} ({device_text(backend)})", flush=True)

    started = time.perf_counter()
    model = KernelRegression("cv", backend=backend.name).fit(X, y)
    fitted = time.perf_counter()
    estimate = model.predict_grid(axes).values
    finished = time.perf_counter()
    truth = surface(*np.meshgrid(*axes, indexing="ij"))
    error = np.sqrt(np.mean((estimate - truth) ** 2))
    print(f"bandwidth: {model.bandwidth_[0]:.4f}, {model.bandwidth_[1]:.4f} (by leave-one-out cross-validation)")
    print(f"error:     {error:.4f} root mean square against the true surface; the noise was {NOISE}")
    print(
        f"time:      {finished - started:.2f} s (bandwidth {fitted - started:.2f}, grid {finished - fitted:.2f})"
        + ("; a first run also compiles the GPU code" if on_gpu else "")
    )
    with writing.staged(picture) as draft:
        _figure(model, X, y, axes, truth).savefig(draft)
    print(f"picture:   {picture}")


def _figure(model: KernelRegression, X: np.ndarray, y: np.ndarray, axes: list[np.ndarray], truth: np.ndarray) -> Figure:
    figure = Figure(figsize=(10.5, 8.6), dpi=110, layout="constrained")
    (data, estimate), (target, scores) = figure.subplots(2, 2)
    colours: dict[str, Any] = {"cmap": "viridis", "vmin": -1.1, "vmax": 1.1}
    dots = data.scatter(*X[:SHOWN_ROWS].T, c=y[:SHOWN_ROWS], s=9, linewidths=0, rasterized=True, **colours)
    data.set(xlim=(-1, 1), ylim=(-1, 1), title=f"Data: {min(len(y), SHOWN_ROWS):,} of {len(y):,} points")
    target.set_title("Truth")
    for ax, marks in ((data, dots), (target, drawing.colour_map(target, axes, truth, **colours))):
        drawing.label(ax, *NAMES[:2])
        drawing.colour_bar(ax, marks, NAMES[2], "neither")
    plot.fit(model, estimate, grid=axes, data=False, names=NAMES, **colours).set_title("Estimate")
    plot.selection(model, scores).set_title("Choice of bandwidth")
    return figure
