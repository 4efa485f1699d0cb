"""The command line against its two parts: DuckDB's read into an array, and the estimator. Also the plots."""

import contextlib
import io
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from bench.table import Row, timed
from gpukde import KernelClassifier, KernelDensity, KernelRegression
from gpukde.backends import get_backend

ROWS, NODES, BANDWIDTH = 10**7, 512, 0.068
PLOT_ROWS = 10**6


def rows(backend):
    yield from command_rows(backend)
    yield from plot_rows(backend)


def command_rows(backend):
    """Both sides run in this process, so neither pays for imports. The command also writes its result."""
    import duckdb

    from gpukde.backends.host.threads import thread_count
    from gpukde.cli import main

    connection = duckdb.connect(config={"threads": thread_count()})
    connection.execute("SET enable_progress_bar = false")
    lon, lat = np.random.default_rng(0).normal(size=(2, ROWS))
    connection.register("made", {"lon": lon, "lat": lat})
    table = connection.sql("SELECT lon::DECIMAL(9, 6)::DOUBLE AS lon, lat::DECIMAL(9, 6)::DOUBLE AS lat FROM made")

    budget = 1 if backend == "cuda" else 8

    def parts(read, path):
        X = np.column_stack(list(read(path).fetchnumpy().values()))
        return KernelDensity(BANDWIDTH, backend=backend).fit(X).pdf_grid(NODES).values

    def command(path, out):
        options = f"-x lon -x lat --bandwidth {BANDWIDTH} --grid {NODES} --backend {backend}".split()
        with contextlib.redirect_stderr(io.StringIO()) as summary:
            assert main(["density", path, *options, "--out", out]) == 0, summary.getvalue()

    with tempfile.TemporaryDirectory() as folder:
        for name, write, read in [
            ("CSV", table.write_csv, connection.read_csv),
            ("Parquet", table.write_parquet, connection.read_parquet),
        ]:
            path, out = str(Path(folder, f"trips.{name.lower()}")), str(Path(folder, "density.npz"))
            write(path)
            peer_seconds, expected = timed(partial(parts, read, path), backend, budget=budget)
            seconds, _ = timed(partial(command, path, out), backend, budget=budget)
            with np.load(out) as arrays:
                error = np.max(abs(arrays["density"] - expected) / np.maximum(expected, 1e-300))
            assert error < 2e-5
            case = f"`gpukde density`, 10⁷ rows of {name} to a {NODES}² grid"
            yield Row(case, seconds, "DuckDB's read + estimator", peer_seconds, 1 / 1.5, error)


def plot_rows(backend):
    """From a fitted model to a PNG in memory."""
    from matplotlib.figure import Figure

    from gpukde import plot

    rng, asarray = np.random.default_rng(0), get_backend(backend).asarray
    X = rng.normal(size=(PLOT_ROWS, 2))
    y = np.sin(2 * X[:, 0]) + X[:, 1] + rng.normal(size=PLOT_ROWS)

    def draw(function, model):
        figure = Figure()
        function(model, figure.subplots())
        figure.savefig(io.BytesIO(), format="png")

    for name, function, estimator, columns, target in [
        ("1-D density", plot.density, KernelDensity, 1, None),
        ("2-D density with contours", plot.density, KernelDensity, 2, None),
        ("1-D fit with band and data", plot.fit, KernelRegression, 1, asarray(y)),
        ("classifier's regions", plot.regions, KernelClassifier, 2, y > 0),
    ]:
        model = estimator(0.1, backend=backend).fit(asarray(X[:, :columns]), target)
        yield Row(f"plot, 10⁶ rows: {name}", timed(partial(draw, function, model), backend, budget=0.1)[0])
