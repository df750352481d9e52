import pytest
import torch

from aelfast import kernels

ALL_SETS = kernels.native.instruction_sets() if kernels.HAS_NATIVE else []
# AVX-VNNI differs from AVX2 in its 8-bit products alone.
SETS = [name for name in ALL_SETS if name != "avx_vnni"]


@pytest.fixture(params=["reference", *SETS, pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Selects each back end in turn, and gives the device that it runs on."""
    monkeypatch.setenv("AELFAST_BACKEND", "reference" if request.param == "reference" else "auto")
    monkeypatch.setenv("AELFAST_ISA", request.param if request.param in SETS else "")
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture(params=ALL_SETS[1:])
def int8_set(request, monkeypatch):
    """Selects each instruction set that has 8-bit products."""
    monkeypatch.setenv("AELFAST_ISA", request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def default_device(request):
    """Each device with the back end that it gets by default, for tests that are too slow to repeat."""
    return request.param


@pytest.fixture(autouse=True)
def poisoned_memory():
    """Fill torch.empty with NaN, so that a kernel which skips an element cannot pass by luck."""
    torch.manual_seed(0)
    # The public switch also imports the compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield
    torch._C._set_deterministic_algorithms(False)
