"""The package as it is installed."""

import ast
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


MATHEMATICS = {"names", "domain", "kernels", "metrics", "bandwidth", "grid", "progress", "frames", "limits"}


@pytest.mark.parametrize(
    ("layer", "below"),
    [
        ("backends", MATHEMATICS),
        ("sums", {"backends", *MATHEMATICS}),
        ("selection", {"sums", "backends", "inputs", *MATHEMATICS}),
        ("statistics", {"selection", "sums", "backends", "inputs", *MATHEMATICS}),
        ("fitting", {"statistics", "selection", "sums", "backends", "inputs", "curves", "distributed", *MATHEMATICS}),
    ],
)
def test_imports_point_down(layer, below):
    names = {name for path in ROOT.glob(f"gpukde/{layer}/**/*.py") for name in imports(path)}

    assert {name.split(".")[1] for name in names if name.startswith("gpukde.")} <= {layer, *below}
