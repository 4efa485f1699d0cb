"""Time against n = m for a 2-D density, ``fit`` included. It saves the plot as ``growth-<backend>.png``."""

from bench import peers
from bench.sums import normal
from bench.table import timed

KERNELS = ("gaussian", "epanechnikov")


def scipy_seconds(case):
    """Time SciPy on up to 10⁸ pairs and scale up: its time is proportional to the queries."""
    from scipy.stats import gaussian_kde

    n = len(case.points)
    share = min(n, 10**8 // n)
    return (
        timed(lambda: gaussian_kde(case.points.T, case.h)(case.queries[:share].T), budget=0.1, warm=False)[0]
        * n
        / share
    )


def save_plot(backend, sizes, times):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    ax = figure.subplots()
    for name, seconds in times.items():
        ax.loglog(sizes[: len(seconds)], seconds, "o-" if name.startswith("gpukde") else "s--", label=name)
    ax.set(xlabel="points, and queries", ylabel="seconds", title="GPU" if backend == "cuda" else "CPU")
    ax.grid(alpha=0.3)
    ax.legend(frameon=False)
    figure.savefig(f"growth-{backend}.png", dpi=100)


def rows(backend):
    sizes = [10**power for power in range(3, 8 if backend == "cuda" else 7)]
    peer = "KeOps" if backend == "cuda" else "SciPy"
    times = {f"gpukde, {kernel.title()}": [] for kernel in KERNELS} | {f"{peer}, Gaussian": []}
    for n in sizes:
        for kernel in KERNELS:
            case = normal(backend, 2, n, kernel=kernel)
            row = case.row(f"{kernel.title()}, n = m = {n:,}")
            times[f"gpukde, {kernel.title()}"].append(row.seconds)
            if kernel == "gaussian" and n <= 10**6:
                row.peer = peer
                row.peer_seconds = (
                    peers.keops(case.queries, case.points, case.h) if backend == "cuda" else scipy_seconds(case)
                )
                times[f"{peer}, Gaussian"].append(row.peer_seconds)
            yield row
    save_plot(backend, sizes, times)
