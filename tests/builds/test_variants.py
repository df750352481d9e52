"""The ops' own property tests again, on kernels that are sanitised, or built for aarch64 and emulated."""

import inspect
import shutil
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from aelfast import kernels
from tests.builds import remote
from tests.ops.conftest import ALL_SETS, poisoned_memory  # noqa: F401
from tests.ops.test_few_rows_accuracy import kernels_run  # noqa: F401

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not kernels.HAS_NATIVE, reason="needs Linux and the native back end"
)

# Each build takes half a minute. AVX-VNNI's has all of AVX2's code but one product, which AVX-512's has too.
SANITISED = [name for name in ALL_SETS if name != "avx2" or not {"avx_vnni", "avx512"} <= {*ALL_SETS}]
# With its tile instructions emulated, AMX needs only the set before it.
SANITISED += ["amx"] if ALL_SETS[-1:] == ["avx512_bf16"] else []
# Any other set has all of the portable kernels but their vector helpers.
WIDE = {"portable"} if len(SANITISED) > 1 else set()
VARIANTS = [pytest.param(name, marks=[pytest.mark.wide] * (name in WIDE)) for name in [*SANITISED, "aarch64"]]


def of_every_back_end():
    for path in sorted((remote.ROOT / "tests" / "ops").glob("test_*.py")):
        if path.stem.endswith(("_accuracy", "_edge_cases", "_packed")):
            for name, test in vars(import_module(f"tests.ops.{path.stem}")).items():
                if name.startswith("test_") and {"device", "int8_set"} & {
                    *inspect.signature(test).parameters
                }:
                    yield f"{path.stem}_{name.removeprefix('test_')}", test


# pytest finds them here, and gives them the fixtures below.
globals().update(of_every_back_end())


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request):
    if request.param == "aarch64" and not all(map(shutil.which, (remote.CROSS_COMPILER, remote.EMULATOR))):
        pytest.skip(f"needs {remote.CROSS_COMPILER} and {remote.EMULATOR}")
    name, command = remote.build(request.param)
    server = remote.Server(command)
    yield SimpleNamespace(name=name, server=server, sanitised=request.param in SANITISED)
    server.stop()


@pytest.fixture
def device(variant, monkeypatch):
    pair = remote.Kernels(variant.server, False), remote.Kernels(variant.server, True)
    monkeypatch.setattr(kernels.native.binding.module, "SETS", {variant.name: pair})
    monkeypatch.delenv("AELFAST_ISA", raising=False)
    monkeypatch.delenv("AELFAST_BACKEND", raising=False)
    # The server has no OpenMP, so three threads of our own pool take uneven shares.
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    return "cpu"


@pytest.fixture
def int8_set(device):
    if not kernels.native.multiplies_int8():
        pytest.skip("this instruction set has no 8-bit products")


def test_the_ops_reach_the_server(device, variant):
    before = variant.server.calls
    assert kernels.scaled(torch.arange(3.0), torch.tensor(2.0), torch.float32).tolist() == [0, 2, 4]
    assert variant.server.calls == before + 1


@pytest.mark.parametrize("side", ["read", "written"])
def test_one_element_past_the_end_is_caught(device, variant, side):
    if not variant.sanitised:
        pytest.skip("not a sanitised build")
    rows = {name: kernels.native.binding.row(torch.zeros(21)) for name in ("read", "written")}
    short = torch.zeros(20)
    rows[side] = short.data_ptr(), *rows[side][1:-1], short
    with pytest.raises(remote.Crash, match="heap-buffer-overflow"):
        kernels.native.binding.run("scaled", torch.float32, rows["read"], 1.0, rows["written"])
