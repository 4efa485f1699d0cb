"""The CUDA sources without a GPU: every variant compiles, and the harness notices planted faults."""

import io
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpukde import KernelDensity
from gpukde.backends.cuda import device, pacing
from gpukde.backends.cuda.backend import CudaBackend
from gpukde.sums.forcing import forced
from tests import oracle
from tests.conftest import use_as_cuda
from tests.harness import HostDevice, arrays

# Every value of every template parameter that selects code appears here.
PROFILES = ["0,0", "2,1", "1,1", "2,0", "2,2", "2,4", "1,9", "3,0"]
VARIANTS = {
    "tiles.cu": [
        *(f"tile_sums<float,{profile},{i % 4},{i % 3 + 1},2,1,false,0,0,0,1>" for i, profile in enumerate(PROFILES)),
        "tile_sums<float,0,0,2,3,4,1,false,0,0,0>",
        "tile_sums<float,0,0,2,2,4,1,true,0,0,0,1>",
        "tile_sums<float,0,0,2,12,2,4,false,0,0,0,1>",
        "tile_sums<float,0,0,2,2,2,1,false,0,0,0,1,16,33,528>",
        "tile_sums<double,0,0,2,2,1,1,false,0,0,0,1>",
        "tile_sums<double,2,0,0,2,1,1,false,0,0,0>",
        "tile_sums<float,0,0,2,2,4,1,false,2,1,0,1>",
        "tile_sums<double,2,1,2,2,1,1,false,2,1,0>",
    ],
    "careful.cu": [
        *(f"careful_sums<{norm},{norm},2,false>" for norm in range(4)),
        "careful_sums<2,0,16,true>",
        "careful_sums<0,2,2,true>",
        *(f"row_at_weight<{norm},{norm}>" for norm in range(4)),
    ],
    "grid.cu": ["grid_sums<3,4,2>"],
    "finish.cu": ["unscaled<0>"],
    "nearest.cu": [*(f"nearest<{norm},{norm},false>" for norm in range(4)), "nearest<2,3,true>", "nearest<2,0,true>"],
    "split.cu": ["split_rows<0>", "split_sums<3,2,false,false>", "split_sums<0,8,true,true>"],
    "tree.cu": ["extent<0>", "minima<float>", "minima<double>", *(f"curve_keys<{d}>" for d in range(1, 13))],
    "lattice.cu": [
        *(f"cell_keys<{d}>" for d in (1, 2, 3)),
        *(
            f"spread<{real},{d},20,{threads}>"
            for real in ("float", "double")
            for d, threads in ((1, 32), (2, 32), (3, 416))
        ),
        *(f"gather<{real},{d},20>" for real in ("float", "double") for d in (1, 2, 3)),
    ],
    "wide.cu": [
        *(
            f"wide_pairs<float,{i % 3 + 1},Summer<float,{profile},{i % 3 + 1},1,2,true,false>>"
            for i, profile in enumerate(PROFILES)
        ),
        "wide_pairs<float,2,Summer<float,0,0,2,1,2,false,true>>",
        "wide_pairs<double,2,Summer<double,0,0,2,4,1,false,false>>",
        *(f"wide_pairs<float,{norm},Screener<{norm}>>" for norm in range(4)),
    ],
    "tensor.cu": [
        *(f"tensor_pairs<{steps},true,false,false,Summer<float,0,0,2,1,1,false,false>>" for steps in (1, 2, 8)),
        "tensor_pairs<1,true,true,false,Summer<float,2,0,2,1,2,true,false>>",
        "tensor_pairs<4,false,false,false,Screener<2>>",
        "tensor_pairs<2,false,false,true,ShiftedSummer<2,true>>",
    ],
}


def compiled(file, kernels, arch):
    """Return the cubin and the assembler's report."""
    core, log = pytest.importorskip("cuda.core"), io.StringIO()
    options = core.ProgramOptions(
        std="c++17", arch=arch, ftz=True, device_as_default_execution_space=True, ptxas_options=["-v"]
    )
    program = core.Program(device.source(file), code_type="c++", options=options)
    return program.compile("cubin", name_expressions=kernels, logs=log).code, log.getvalue()


@pytest.mark.parametrize("arch", ["sm_75", "sm_120"])
@pytest.mark.parametrize("file", VARIANTS)
def test_every_variant_compiles_for_an_old_and_a_new_card(file, arch):
    cubin, _ = compiled(file, VARIANTS[file], arch)

    assert bytes(cubin[:4]) == b"\x7fELF"


def test_the_variants_cover_every_kernel_in_the_sources():
    for file, variants in VARIANTS.items():
        defined = re.findall(r"__global__.* void (\w+)\(", device.source(file))
        assert set(defined) == {variant.partition("<")[0] for variant in variants}


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("path", "d", "h"), [("tiles", 2, 0.3), ("linear", 2, 0.3), ("tiles", 20, 2.0), ("tiles", 20, 0.1)]
)
def test_a_job_in_many_launches_gives_the_same_answer(backend, take_path, monkeypatch, rng, path, d, h):
    take_path(path)
    monkeypatch.setattr(pacing, "LAUNCH_SECONDS", 1e-12)
    X, Q = rng.normal(size=(300, d)), rng.normal(size=(600, d))

    assert_allclose(KernelDensity(h, backend=backend).fit(X).score_samples(Q), oracle.log_density(Q, X, h), atol=1e-5)


def test_a_second_pdf_at_new_queries_is_few_device_operations(monkeypatch, rng):
    use_as_cuda(monkeypatch, CudaBackend(HostDevice()))
    X, Q = rng.normal(size=(2000, 2)), rng.normal(size=(140_000, 2)) / 2
    with forced("cuda", "lattice"):
        model = KernelDensity(0.3, backend="cuda").fit(X)
        model.pdf(X)
        monkeypatch.setattr(arrays, "operations", operations := [])
        found = model.pdf(Q)

    assert len(operations) <= 10, operations
    assert_allclose(np.log(found[:50]), oracle.log_density(Q[:50], X, 0.3), atol=1e-5)


FAULTS = {
    "a missing warp barrier": ("tiles", 2, "staged[lane][k] = x[k];\n        __syncwarp();", "staged[lane][k] = x[k];"),
    "a missing block barrier": (
        "linear",
        2,
        "__syncthreads();\n        for (int j = 0; has_line",
        "for (int j = 0; has_line",
    ),
    "a missing barrier before staging": (
        "tiles",
        20,
        "load_queries(chunk);\n            __syncthreads();",
        "load_queries(chunk);",
    ),
    "a read past the end": ("tiles", 2, "min(leaf * LEAF + tile.lane, a.points.count - 1)", "leaf * LEAF + tile.lane"),
    "a wrong index": ("linear", 2, "line_start + node * stride", "line_start + (node ^ 1) * stride"),
}


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize("fault", FAULTS)
def test_the_harness_notices_a_planted_fault(backend, engine, take_path, monkeypatch, rng, fault):
    path, d, right, wrong = FAULTS[fault]
    take_path(path)
    planted = []

    def plant(text):
        planted.append(right in text)
        return text.replace(right, wrong)

    faulty = CudaBackend(HostDevice(edit=plant))
    faulty.costs = engine.costs
    use_as_cuda(monkeypatch, faulty)
    X, h = rng.normal(size=(1001, d)), 0.4 * d**0.6
    with pytest.raises(AssertionError, match=r"Not equal to tolerance|outside every array"):
        assert_allclose(
            KernelDensity(h, backend="cuda").fit(X).score_samples(X[:99]), oracle.log_density(X[:99], X, h), atol=1e-5
        )
    assert any(planted)
