"""The package as it is installed."""

import ast
import graphlib
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def test_a_wheel_holds_the_device_code_and_types_and_runs_outside_the_checkout(tmp_path):
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(ROOT))
    [wheel] = builder.build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    script = """
import gpukde
from gpukde.backends.cuda.device import source
print(gpukde.__file__, "tile_sums" in source("tiles.cu"), gpukde.kernel_sum([0], [0, 0], bandwidth=1, backend="numpy"))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path / "site", capture_output=True, text=True, check=True
    )

    assert done.stdout.split() == [str(tmp_path / "site/gpukde/__init__.py"), "True", "[2.]"]
    assert (tmp_path / "site/gpukde/py.typed").exists()
    assert len(list(tmp_path.glob("site/kernels_cuda/*.cu*"))) == len(list(ROOT.glob("kernels_cuda/*.cu*")))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from [node.module] if isinstance(node, ast.ImportFrom) else (alias.name for alias in node.names)


def test_only_the_backends_import_cupy():
    users = {
        path.parent for path in ROOT.glob("gpukde/**/*.py") if any(name.startswith("cupy") for name in imports(path))
    }

    assert users == {ROOT / "gpukde/backends/cuda"}


MATHEMATICS = {
    "names",
    "kernels",
    "metrics",
    "bandwidth",
    "grid",
    "progress",
    "frames",
    "dlpack",
    "factors",
    "times",
    "raster",
}
LAYERS = [
    MATHEMATICS,
    {"backends"},
    {"inputs", "limits", "curves", "columns"},
    {"geometry"},
    {"rows"},
    {"sums"},
    {"selection"},
    {"statistics"},
    {"fitting", "stored"},
    {
        "density",
        "conditional",
        "region",
        "regression",
        "quantile",
        "classification",
        "neighbors",
        "empirical",
        "dimension",
        "plain_sum",
    },
    {"plot"},
    {"cli", "__main__"},
]


def module_imports():
    """Return each module's imports of other modules of ours. ``from package import module`` counts as the module."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in ROOT.glob("gpukde/**/*.py")
    }
    found = {name: set() for name in paths if name != "gpukde"}
    for name, targets in found.items():
        for node in ast.walk(ast.parse(paths[name].read_text())):
            if isinstance(node, ast.ImportFrom):
                targets |= {
                    whole if (whole := f"{node.module}.{alias.name}") in paths else node.module for alias in node.names
                }
    return {name: targets & found.keys() for name, targets in found.items()}


def test_imports_point_down():
    def layer(module):
        return next(k for k, names in enumerate(LAYERS) if module.split(".")[1] in names)

    assert not [
        (name, target)
        for name, targets in module_imports().items()
        for target in targets
        if layer(target) > layer(name)
    ]


def test_no_import_circle():
    imported = module_imports()

    assert len(list(graphlib.TopologicalSorter(imported).static_order())) == len(imported)
