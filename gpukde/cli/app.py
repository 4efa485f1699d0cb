"""The commands and their options. Work is imported inside each command, so that help comes at once."""

from pathlib import Path
from typing import Annotated, Any

import typer

from gpukde import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 120},
)


def option(*names: str, metavar: str | None = None, help: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


File = Annotated[Path, typer.Argument(metavar="FILE", help="CSV or other text (also gzipped), xlsx, Parquet or npy.")]
X = Annotated[list[str], option("-x", metavar="COLUMN", help="A column's name or number, or FIRST..LAST. Repeat it.")]
Weights = Annotated[list[str] | None, option(metavar="COLUMN", help="The column of sample weights.")]
Groups = Annotated[list[str] | None, option(metavar="COLUMN", help="Rows with one label here are left out together.")]
By = Annotated[list[str] | None, option(metavar="COLUMN", help="Make a separate fit for each label in this column.")]
Scales = Annotated[
    list[str] | None,
    option(
        metavar="COLUMN=SCALE", help="log, asinh, nominal, ordinal, or ordinal:LOW,MIDDLE,HIGH for text. Repeat it."
    ),
]
ExactLabels = Annotated[bool, option("--exact-labels", help="Take 'a', 'A' and 'NA' as three labels.")]
Log = Annotated[bool, option("--log", help="Add the log density.")]
Cdf = Annotated[bool, option("--cdf", help="Add the distribution function.")]
Quantile = Annotated[str | None, option(metavar="LIST", help="Estimate these quantiles, as in 0.1,0.5,0.9.")]
At = Annotated[Path | None, option(metavar="FILE", help="Estimate at the rows of this file, not on a grid.")]
GridText = Annotated[
    str | None, option("--grid", metavar="NODES", help="For all columns or each: N or LOW..HIGH:N, as in 0..10:101,64.")
]
Out = Annotated[
    Path | None, option("--out", "-o", metavar="FILE", help="A .csv, .tsv, .csv.gz, .parquet, .npz or .tif file.")
]
Crs = Annotated[str | None, option("--crs", metavar="CRS", help="A map's coordinate system, as in EPSG:32736.")]
Plot = Annotated[Path | None, option(metavar="FILE", help="A .png, .svg or .pdf picture of the fit.")]
Bandwidth = Annotated[
    str | None,
    option(
        metavar="H",
        help="One for all columns or one each (0.5 or 0.5,3d; on a sphere 80km), a matrix (4,1/1,2), or a selector: "
        "auto (the default), plugin; for densities lscv, mlcv, scott, silverman, normal_reference; otherwise cv, "
        "nearest:K, nearest:cv.",
    ),
]
Kernel = Annotated[
    str | None,
    option(metavar="NAME", help="gaussian (the default), epanechnikov, triangular, rectangular or biweight."),
]
Metric = Annotated[
    str | None,
    option(
        metavar="NAME",
        help="euclidean (the default), manhattan, chebyshev, minkowski:P, sphere (longitude, then latitude); except "
        "for densities, where each row is a curve, l2, derivative:ORDER[:KNOTS], pca:N or pls:N.",
    ),
]
Form = Annotated[
    str | None, option(metavar="FORM", help="What a selector chooses: scalar, diagonal (default) or full.")
]
Periods = Annotated[str | None, option(metavar="LIST", help="One for each column, as in 360,none or 24h.")]
Neighbors = Annotated[str | None, option("--n-neighbors", metavar="K", help="Use the K nearest rows; K may be cv.")]
Rtol = Annotated[float | None, option(metavar="ERROR", help="The tolerance, from 1e-12 to 0.1; by default 1e-5.")]
Backend = Annotated[str, option(metavar="NAME", help="auto (the default), cuda or numpy.")]
Decimal = Annotated[str | None, option(metavar="MARK", help="point or comma, where the file leaves it open.")]
DateFormat = Annotated[str | None, option(metavar="FORMAT", help="As in %d/%m/%Y, where the file leaves it open.")]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"gpukde {__version__}")
        raise typer.Exit


@app.callback()
def gpukde(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Exact kernel smoothing, from a file to a table and a picture. The table goes to standard output or --out.

    \b
      gpukde density  trips.parquet -x lon -x lat --grid 1024 --out density.npz --plot density.png
      gpukde regress  wells.csv -x east -x north -y depth --at sites.csv --out depth.csv
      gpukde classify patients.csv -x age -x glucose -y outcome --at new.csv
    """


@app.command()
def density(
    file: File,
    x: X,
    weights: Weights = None,
    groups: Groups = None,
    by: By = None,
    scale: Scales = None,
    at: At = None,
    grid: GridText = None,
    out: Out = None,
    plot: Plot = None,
    bandwidth: Bandwidth = None,
    bounds: Annotated[
        str | None, option(metavar="LIST", help="LOW..HIGH for each column, as in 0..,0..1,none.")
    ] = None,
    periods: Periods = None,
    adaptive: Annotated[bool, option("--adaptive", help="Widen the windows where rows are sparse.")] = False,
    alpha: Annotated[float | None, option(metavar="POWER", help="Adapt by this power, from 0 to 1.")] = None,
    log: Log = False,
    cdf: Cdf = False,
    intensity: Annotated[bool, option("--intensity", help="Give events per unit, not the density.")] = False,
    loo: Annotated[bool, option("--loo", help="Score each input row by the log density of the others.")] = False,
    region: Annotated[
        str | None, option(metavar="LIST", help="The regions of these masses, as in 0.5,0.95. --out may be .geojson.")
    ] = None,
    crs: Crs = None,
    kernel: Kernel = None,
    metric: Metric = None,
    bandwidth_form: Form = None,
    rtol: Rtol = None,
    backend: Backend = "auto",
    decimal: Decimal = None,
    date_format: DateFormat = None,
    exact_labels: ExactLabels = False,
) -> None:
    """Estimate the density of the x columns.

    \b
      gpukde density trips.parquet -x lon -x lat --grid 1024 --out density.npz --plot density.png
      gpukde density claims.csv -x amount --bounds 0.. --grid 0..5000:501
      gpukde density calls.csv -x started --bandwidth 3d
      gpukde density quakes.csv -x lon -x lat --metric sphere --bandwidth 80km --intensity --out map.tif
      gpukde density fixes.csv -x lon -x lat --metric sphere --by animal --region 0.5,0.95 --out ranges.geojson
    """
    _run("density", locals())


@app.command()
def regress(
    file: File,
    x: X,
    y: Annotated[list[str], option("-y", metavar="COLUMN", help="The response. Repeat it for several.")],
    weights: Weights = None,
    groups: Groups = None,
    by: By = None,
    scale: Scales = None,
    at: At = None,
    grid: GridText = None,
    out: Out = None,
    plot: Plot = None,
    bandwidth: Bandwidth = None,
    degree: Annotated[
        int | None, option(metavar="0|1", help="0 is a local mean (the default), 1 a local line.")
    ] = None,
    quantile: Quantile = None,
    std: Annotated[bool, option("--std", help="Add the standard error.")] = False,
    gradient: Annotated[bool, option("--gradient", help="Add the slope along each numeric x column.")] = False,
    band: Annotated[float | None, option(metavar="LEVEL", help="Add a confidence band, such as 0.95.")] = None,
    simultaneous: Annotated[bool, option("--simultaneous", help="Make the band hold at all points at once.")] = False,
    periods: Periods = None,
    crs: Crs = None,
    n_neighbors: Neighbors = None,
    kernel: Kernel = None,
    metric: Metric = None,
    bandwidth_form: Form = None,
    rtol: Rtol = None,
    backend: Backend = "auto",
    decimal: Decimal = None,
    date_format: DateFormat = None,
    exact_labels: ExactLabels = False,
) -> None:
    """Estimate the mean, or quantiles, of y at each x.

    \b
      gpukde regress wells.csv -x east -x north -y depth --at sites.csv --out depth.csv
      gpukde regress sales.csv -x day -y units --bandwidth 3d --degree 1 --band 0.95 --plot trend.png
      gpukde regress pay.csv -x years -x sector -y wage --scale years=asinh --groups firm --gradient --std
      gpukde regress growth.csv -x age -y height --quantile 0.1,0.5,0.9
    """
    _run("regress", locals())


@app.command()
def classify(
    file: File,
    x: X,
    y: Annotated[list[str], option("-y", metavar="COLUMN", help="The column of labels.")],
    weights: Weights = None,
    groups: Groups = None,
    by: By = None,
    scale: Scales = None,
    at: At = None,
    grid: GridText = None,
    out: Out = None,
    plot: Plot = None,
    bandwidth: Bandwidth = None,
    loss: Annotated[
        str | None, option(metavar="MATRIX", help="A row of costs for each true class, in sorted order: 0,1/5,0.")
    ] = None,
    periods: Periods = None,
    crs: Crs = None,
    n_neighbors: Neighbors = None,
    kernel: Kernel = None,
    metric: Metric = None,
    bandwidth_form: Form = None,
    rtol: Rtol = None,
    backend: Backend = "auto",
    decimal: Decimal = None,
    date_format: DateFormat = None,
    exact_labels: ExactLabels = False,
) -> None:
    """Estimate the class, and each class's probability, at each x.

    \b
      gpukde classify patients.csv -x age -x glucose -y outcome --at new.csv
      gpukde classify patients.csv -x age -x glucose -y outcome --loss 0,1/5,0 --plot regions.png --out regions.npz
    """
    _run("classify", locals())


@app.command()
def conditional(
    file: File,
    x: X,
    y: Annotated[
        list[str], option("-y", metavar="COLUMN", help="The response. It comes last in --grid and --bandwidth.")
    ],
    weights: Weights = None,
    groups: Groups = None,
    by: By = None,
    scale: Scales = None,
    at: At = None,
    grid: GridText = None,
    out: Out = None,
    plot: Plot = None,
    bandwidth: Annotated[
        str | None, option(metavar="H", help="One for each column, auto (the default) or mlcv.")
    ] = None,
    quantile: Quantile = None,
    log: Log = False,
    cdf: Cdf = False,
    periods: Periods = None,
    rtol: Rtol = None,
    backend: Backend = "auto",
    decimal: Decimal = None,
    date_format: DateFormat = None,
    exact_labels: ExactLabels = False,
) -> None:
    """Estimate the density of y at each x, or its smooth quantiles.

    \b
      gpukde conditional homes.csv -x area -y price --scale price=log --plot prices.png --out density.npz
      gpukde conditional homes.csv -x area -x district -y price --quantile 0.1,0.5,0.9 --at offers.csv
    """
    _run("conditional", locals())


@app.command()
def info() -> None:
    """Show the backend, versions, and why a GPU is not in use."""
    from gpukde.cli.machine import describe

    print(describe())


@app.command()
def demo(
    plot: Annotated[Path, option(metavar="FILE", help="Where to save the picture; demo.png by default.")] = Path(
        "demo.png"
    ),
    rows: Annotated[int | None, typer.Option(min=100, metavar="N", help="By default, sized to the machine.")] = None,
    backend: Backend = "auto",
) -> None:
    """Recover a known surface from noisy points, and draw it."""
    from gpukde.cli.demo import run_demo

    run_demo(plot, rows, backend)


def _run(command: str, given: dict[str, Any]) -> None:
    from gpukde.cli.job import Job
    from gpukde.cli.running import run

    run(Job.of(command, given))
